"""The objects whose state is not in slots: tensors, arrays, generators, iterators, and those that hold a resource."""

import array
import io
import itertools
import json
import logging
import mmap
import pickle
import random
import socket
import threading
import types
import weakref
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from rank_runtime.capture.randomness import current_gpu
from rank_runtime.capture.state import atoms
from rank_runtime.capture.state.slots import attributes
from rank_runtime.capture.tensor_access import blocks, dense_values, identity, is_sharded, local_part

GENERATORS = (
    random.Random,
    np.random.RandomState,
    np.random.Generator,
    np.random.BitGenerator,
    torch.Generator,
)
ARRAYS = (np.ndarray, bytearray, array.array)
LOCKS = {type(threading.Lock()), type(threading.RLock())}
RESOURCES = (
    io.IOBase,
    socket.socket,
    mmap.mmap,
    threading.Thread,
    *LOCKS,
    torch.distributed.ProcessGroup,
)
"""These belong to one process. A library's object that holds one, such as a writer, is left as it is."""
STATELESS = (logging.Logger, random.SystemRandom, weakref.ReferenceType, *weakref.ProxyTypes, threading.local)
ITERATOR_MAKERS: dict[str, Any] = {
    atoms.name_of(each): each
    for each in (iter, reversed, enumerate, zip, itertools.count, itertools.cycle, itertools.islice)
}
"""The iterators that can be made again from what their `__reduce__` returns. No other callable is ever used."""
_BLOCK_BYTES = 64 << 20
_NUM_SAMPLED = 256


def state_of_generator(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, random.Random):
        return json.dumps(random.Random.getstate(generator))
    if isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        bits = getattr(generator, "bit_generator", generator)
        state = bits.state | {"num_children": getattr(bits.seed_seq, "n_children_spawned", 0)}
    return json.dumps(state, default=np.ndarray.tolist)


def set_generator(generator: Any, text: str) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8))
        return
    state = json.loads(text)
    if isinstance(generator, random.Random):
        random.Random.setstate(generator, (state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        bits = getattr(generator, "bit_generator", generator)
        if (missing := state.pop("num_children") - getattr(bits.seed_seq, "n_children_spawned", 0)) > 0:
            bits.seed_seq.spawn(missing)
        bits.state = state


def new_generator(kind: Any, text: str, device: torch.device) -> Any:
    if kind is torch.Generator:
        return torch.Generator(device)
    if kind is np.random.Generator:
        return kind(getattr(np.random, json.loads(text)["bit_generator"])(0))
    return random.Random.__new__(kind) if issubclass(kind, random.Random) else kind(0)


def bare(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's memory as a plain tensor, past what a subclass such as a quantized weight makes of it."""
    if is_sharded(tensor):
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return local_part(tensor).as_subclass(torch.Tensor)


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Return a key that a tensor shares with what a `state_dict` has of it."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense(tensor):
        return identity(local_part(tensor))
    part = local_part(tensor) if is_sharded(tensor) else bare(tensor) if is_dense(tensor) else tensor
    return identity(part) if is_dense(part) else id(tensor)


def is_dense(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or hasattr(tensor, "__tensor_flatten__")
    return tensor.layout is torch.strided and not is_special and not torch.nn.parameter.is_lazy(tensor)


def place_of(device: torch.device) -> str:
    """The rank's own GPU may have another number in the next attempt."""
    is_own = device.type == "cuda" and device.index in (None, current_gpu())
    return "cuda" if is_own else str(device)


def has_memory(tensor: torch.Tensor) -> bool:
    """FSDP frees the memory under what it has gathered, and a CUDA graph takes that of its earlier outputs."""
    with suppress(RuntimeError):
        return not tensor.is_meta and (not tensor.numel() or bool(tensor.untyped_storage().data_ptr()))
    return False


def have_same_bits(live: Any, saved: Any) -> bool:
    """Compare two tensors, which may be on two devices, or two arrays."""
    if (type(live) is np.ndarray) != (type(saved) is np.ndarray):
        return False
    live = local_part(live) if hasattr(live, "ds_tensor") else live
    if (live.dtype, live.shape) != (saved.dtype, saved.shape):
        return False
    if isinstance(live, np.ndarray):
        return digest_of_array(live) == digest_of_array(saved)
    if is_dense(live) and not has_memory(live):
        return False
    pairs = zip(*(blocks(_values(each), _BLOCK_BYTES) for each in (live, saved)), strict=True)
    return all(
        torch.equal(mine.view(torch.uint8), its.to(mine.device).view(torch.uint8)) for mine, its in pairs
    )


def _values(tensor: torch.Tensor) -> torch.Tensor:
    return bare(tensor) if is_dense(tensor) else dense_values(tensor)


def digest_of_array(values: np.ndarray) -> str:
    return xxh3_64_hexdigest(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def sampled_digest(values: Any) -> str:
    """Return a digest of a few hundred of the values of an array or a tensor. It never waits for a GPU."""
    if isinstance(values, torch.Tensor):
        if not values.is_cpu or not is_dense(values) or values.is_complex():
            return ""
        values = bare(values)
        values = (values.view(torch.int16) if values.dtype is torch.bfloat16 else values).numpy()
    # The stride is odd, so that it does not keep to one column.
    return xxh3_64_hexdigest(values.flat[:: values.size // _NUM_SAMPLED | 1].tobytes())


def sign_of(opaque: Any) -> str:
    """Return a text that changes when the object does, or an empty one if nothing shows that."""
    if isinstance(opaque, types.GeneratorType):
        frame = opaque.gi_frame
        return f"{frame.f_lasti} {_digest_of_parts(frame.f_locals.values())}" if frame else "ended"
    if isinstance(opaque, Iterator) and attributes(opaque):
        counts = (each for name, each in attributes(opaque).items() if name in ("_num_yielded", "n"))
        return _digest_of_parts(counts)
    if attributes(opaque):
        return _digest_of_parts(
            len(each) for each in attributes(opaque).values() if type(each) in (list, dict, deque)
        )
    with suppress(Exception):  # It is pickled only for the digest.
        return xxh3_64_hexdigest(pickle.dumps(opaque))
    return ""


def _digest_of_parts(values: Any) -> str:
    def text(value: Any) -> str:
        write = state_of_generator if isinstance(value, GENERATORS) else atoms.writer_for(type(value))
        return write(value) if write else ""

    return xxh3_64_hexdigest(ascii(list(map(text, values))).encode())
