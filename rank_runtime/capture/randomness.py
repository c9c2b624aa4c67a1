"""Seeds, deterministic mode, and the state of the global generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.utils.deterministic
import xxhash

_chosen_gpu: list[int] = []


def derive_seed(*parts: object) -> int:
    """Hash `parts` into a 32-bit seed, as NumPy needs. Unlike with `seed + rank`, nearby inputs do not collide."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) % 2**32


def seed_cpu_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_generators(seed: int, device: torch.device | None) -> None:
    """Seed those of the CPU, and of one GPU."""
    seed_cpu_generators(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def seed_everything(seed: int) -> None:
    seed_cpu_generators(seed)
    torch.cuda.manual_seed_all(seed)


def make_deterministic(*, fills_memory: bool) -> None:
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = fills_memory  # type: ignore[attr-defined]


def current_gpu() -> int | None:
    """Return its index, or None if the program has not started CUDA. That is left to the program."""
    if not torch.cuda.is_initialized():
        return None
    if (index := torch.cuda.current_device()) or not torch.distributed.is_initialized():
        return index
    # A rank may use its GPU by number, and leave the first as the current one.
    if not _chosen_gpu and any(taken := [*map(torch.cuda.memory_reserved, range(torch.cuda.device_count()))]):
        _chosen_gpu.append(taken.index(max(taken)))
    return _chosen_gpu[0] if _chosen_gpu else index


def _other_gpus(device: torch.device) -> dict[int, torch.Generator]:
    """A script may use several, or one that it has not made the current one. Reading these opens no context."""
    return {index: each for index, each in enumerate(torch.cuda.default_generators) if index != device.index}


def generator_states(device: torch.device | None = None) -> dict[str, Any]:
    states = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if device is not None and device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device)
        states["other_gpus"] = {index: each.get_state() for index, each in _other_gpus(device).items()}
    return states


def set_generator_states(states: dict[str, Any], device: torch.device | None = None) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if device is not None and device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)
        for index, generator in _other_gpus(device).items():
            if index in states.get("other_gpus", ()):
                generator.set_state(states["other_gpus"][index])


@contextmanager
def preserving_generators(device: torch.device | None = None) -> Iterator[None]:
    """Restore the global generators of the CPU and of `device` after the block, whatever it seeds or draws."""
    states = generator_states(device)
    try:
        yield
    finally:
        set_generator_states(states, device)
