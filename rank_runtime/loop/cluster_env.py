"""The record of the hardware, versions and variables that a rank ran with, and of its speed and memory."""

import json
import platform
import resource
import socket
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from rank_runtime import environment
from rank_runtime.config.elements import REDUCER, element_label
from rank_runtime.config.limits import PEAK_MEMORY, STEP_TIME
from rank_runtime.distributed import gpus
from rank_runtime.distributed.process_group import Placement, node_name
from rank_runtime.environment import changes_between, differences
from rank_runtime.hooks.objects import instances_of
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.files import (
    digest_of,
    read_json,
    read_yaml,
    to_yaml,
    with_version,
    write_once,
    write_yaml,
)
from rank_runtime.record.notes import add_note
from rank_runtime.supervisor.slots.fork_server import is_warm

_MAX_PACKAGES_NAMED = 5


def record_rank(attempt: Attempt, place: Placement, device: torch.device) -> None:
    """Write this rank's description. It replaces an earlier attempt's, and lists what has changed."""
    path = attempt.run.cluster_env(attempt.element, place.rank)
    earlier = facts = describe_rank(place, device, attempt.number)
    if attempt.number and path.exists():
        earlier = read_yaml(path)
        changes = list(changes_between(earlier, facts))
        facts["changed_in_attempt"] = earlier.get("changed_in_attempt", {}) | (
            {attempt.number: changes} if changes else {}
        )
    write_yaml(path, facts)
    if place.rank == 0:
        _warn_of_other_packages(attempt, facts["packages"], earlier["packages"])


def _warn_of_other_packages(attempt: Attempt, packages: dict[str, str], earlier: dict[str, str]) -> None:
    """Compare with the run's first attempt. In a run that goes on from S3, only `earlier` tells of that."""
    run = attempt.run
    if attempt.element == REDUCER and _reducer_has_own_software(run.config["job"]["scheduler"]["reducer"]):
        return
    with suppress(OSError):
        if not run.packages_file.exists():
            write_once(run.packages_file, json.dumps(earlier))
        if changes := list(differences("", read_json(run.packages_file), packages)):
            rest = len(changes) - _MAX_PACKAGES_NAMED
            text = (
                f"Attempt {attempt.number} of {element_label(attempt.element)} starts with other packages than "
                f"the run's first, so a rerun may differ: {', '.join(changes[:_MAX_PACKAGES_NAMED])}"
                f"{f', and {rest} more' if rest > 0 else ''}."
            )
            add_note(run, f"packages-{digest_of(repr(changes).encode())}", text)


def _reducer_has_own_software(overrides: dict[str, Any]) -> bool:
    return bool(
        {"container", "environment", "rank_prefix", "setup"} & {*overrides, *(overrides.get("slurm") or ())}
    )


def add_measurements(
    path: Path, device: torch.device, step_time_s: float | None, ours: Collection[str]
) -> None:
    """Add the mean time of a step, and the most memory that the rank has held on its device, in GB.

    Also add the packages that the program has imported. `ours` are the modules that were there before it.
    """
    if device.type == "cuda":
        peak_bytes = torch.cuda.max_memory_allocated(device)
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    measured = {STEP_TIME: step_time_s, PEAK_MEMORY: peak_bytes / (1 << 30)}
    imported = sorted(
        {name for name in sys.modules.keys() - ours if "." not in name} - sys.stdlib_module_names
    )
    # The training has succeeded, and a full disk must neither undo that nor leave half a line.
    with suppress(OSError), path.open("ab", buffering=0) as file:
        size, text = file.tell(), to_yaml({"measured": measured, "imported": imported}).encode()
        if file.write(text) != len(text):
            file.truncate(size)


def has_changed_in(path: Path, attempt: int) -> bool:
    """Return whether `attempt` ran in another environment than the attempt before it."""
    return attempt in read_yaml(path).get("changed_in_attempt", {})


def add_loaders(path: Path) -> None:
    """Add the settings of every live DataLoader to the description.

    They often come from the environment, and they decide the order of an IterableDataset's batches.
    """
    loaders = instances_of(DataLoader)
    settings: dict[str, set[str]] = {}
    for each in loaders:
        with suppress(AttributeError):  # A subclass need not call DataLoader's constructor.
            text = f"num_workers={each.num_workers} batch_size={each.batch_size} drop_last={each.drop_last}"
            settings.setdefault(type(each.dataset).__name__, set()).add(text)
    if described := {name: ", ".join(sorted(texts)) for name, texts in settings.items() if name[0] != "_"}:
        write_yaml(path, read_yaml(path) | {"loaders": described})


def add_framework(path: Path, name: str, monitors: dict[str, str]) -> None:
    """Add the framework whose Trainer the script has called, and which way that takes each metric to be better."""
    write_yaml(path, read_yaml(path) | {"framework": name, "monitors": monitors})


def describe_rank(place: Placement, device: torch.device, attempt: int) -> dict[str, Any]:
    is_cuda = device.type == "cuda"
    facts = {
        "rank": place.rank,
        "local_rank": place.local_rank,
        "attempt": attempt,
        "host": socket.gethostname(),
        "node": node_name(),
        "is_warm": is_warm(),
        "device": str(device),
        "world_size": place.world_size,
        "backend": str(dist.get_backend()) if dist.is_initialized() else None,
        "hardware": {
            "cpu": environment.cpu_model(),
            "cpu_capability": torch.backends.cpu.get_cpu_capability(),
            "gpu": gpus.name_of(device) if is_cuda else None,
        },
        "gpu_links": gpus.links() if is_cuda and place.world_size > 2 and not place.local_rank else None,
        "threads": torch.get_num_threads(),
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "torch_commit": torch.version.git_version,
            "cuda": torch.version.cuda,
            "cudnn": gpus.cudnn_version() if is_cuda else None,
            "nccl": ".".join(map(str, torch.cuda.nccl.version())) if is_cuda else None,
            "driver": gpus.driver_version() if is_cuda else None,
        },
        "variables": environment.numerics_variables(),
        "job": environment.job_variables(),
    }
    if place.rank == 0:
        # Describing a build for CUDA starts the driver.
        may_ask = torch.cuda.is_initialized() or not torch.backends.cuda.is_built()
        facts |= {
            "torch_build": torch.__config__.show() if may_ask else None,
            "packages": environment.packages(),
        }
    return with_version(facts)
