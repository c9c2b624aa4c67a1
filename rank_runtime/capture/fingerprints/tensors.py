"""A digest and a norm for each tensor, computed where the tensor lives.

The digest says whether two tensors are the same. The norm gives a difference its size, and serves a tolerance.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypedDict

import torch
import xxhash

from rank_runtime.capture.fingerprints.device import checksums_and_norms
from rank_runtime.capture.fingerprints.host import digest_and_norm
from rank_runtime.capture.tensor_access import dense_values, identity, local_part
from rank_runtime.distributed import cuda
from rank_runtime.record.rows import DEVICE_DIGEST_PREFIX, storable_number

_SMALL_BYTES = 64 << 10
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Fingerprint(TypedDict):
    """A tensor's digest and norm, as a row stores them. A norm that is not finite is a string."""

    digest: str
    norm: float | str


def start_fingerprints(
    tensors: Mapping[str, torch.Tensor], *, on_host: bool = False
) -> Callable[[], dict[str, Fingerprint]]:
    """Start fingerprinting the tensors' current values, and return a function that waits for the result.

    A plain GPU tensor is read on its GPU, without waiting. Tensor subclasses, and all tensors with `on_host`, are
    hashed on the host before this returns.
    """
    # The values of a quantized tensor are a copy, and only one such may exist at a time.
    apart = {
        name: start_fingerprints({name: dense_values(each)}, on_host=on_host)
        for name, each in tensors.items()
        if type(each) not in _PLAIN and hasattr(local_part(each), "__tensor_flatten__")
    }
    values = {name: dense_values(tensor) for name, tensor in tensors.items() if name not in apart}
    names = list(tensors)
    # Tied weights are read once. For a small tensor, looking for a duplicate costs more than hashing it.
    identities = {
        name: identity(tensor) if tensor.nbytes > _SMALL_BYTES else name for name, tensor in values.items()
    }
    finished: dict[Hashable, Fingerprint] = {}
    by_gpu: dict[torch.device, dict[Hashable, torch.Tensor]] = defaultdict(dict)
    for key, tensor in dict(zip(identities.values(), values.values(), strict=True)).items():
        if tensor.is_cuda and type(tensor) is torch.Tensor and not on_host:
            by_gpu[tensor.device][key] = tensor
        else:
            digest, norm = digest_and_norm(tensor)
            finished[key] = {"digest": digest, "norm": storable_number(norm)}
    pending = list(map(_start_on_gpu, by_gpu.values()))

    def collect() -> dict[str, Fingerprint]:
        for wait in pending:
            finished.update(wait())
        return {name: apart[name]()[name] if name in apart else finished[identities[name]] for name in names}

    return collect


def _start_on_gpu(tensors: dict[Hashable, torch.Tensor]) -> Callable[[], dict[Hashable, Fingerprint]]:
    checksums, norms = map(cuda.read_later, checksums_and_norms(list(tensors.values())))
    # No tensor may be kept from here on: the GPU's memory would stay taken until the row is written.
    headers = {key: f"{tensor.dtype}{tuple(tensor.shape)}" for key, tensor in tensors.items()}

    def wait() -> dict[Hashable, Fingerprint]:
        return {
            key: {
                "digest": DEVICE_DIGEST_PREFIX + xxhash.xxh3_64_hexdigest(f"{header}{checksum}".encode()),
                "norm": storable_number(norm),
            }
            for (key, header), checksum, norm in zip(headers.items(), checksums(), norms(), strict=True)
        }

    return wait


class Initial(NamedTuple):
    """A tensor as the program has built it. A fork compares its own with its parent's."""

    digest: str
    norm: float | str | None
    size: int


def initial_values(tensors: dict[str, torch.Tensor]) -> dict[str, Initial]:
    found = start_fingerprints(tensors)().items()
    return {
        name: Initial(each["digest"], each["norm"], local_part(tensors[name]).numel()) for name, each in found
    }
