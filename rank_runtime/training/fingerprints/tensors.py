"""A digest and a norm for each tensor, computed where the tensor lives.

The digest says whether two tensors are the same. The norm gives a difference its size, and serves a tolerance.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import TypedDict

import torch
import xxhash

from rank_runtime.record.rows import DEVICE_DIGEST_PREFIX, storable_number
from rank_runtime.training import cuda
from rank_runtime.training.fingerprints.device import checksums_and_norms
from rank_runtime.training.fingerprints.host import digest_and_norm
from rank_runtime.training.tensor_access import dense_values, identity

_SMALL_BYTES = 64 << 10


class Fingerprint(TypedDict):
    digest: str
    norm: float | str


def start_fingerprints(
    tensors: Mapping[str, torch.Tensor], *, on_host: bool = False
) -> Callable[[], dict[str, Fingerprint]]:
    """Fingerprint the tensors as they are now. Only the function that is returned waits for a GPU.

    With `on_host`, all are hashed on the host, which does wait. So is a subclass, whose bytes only it knows.
    """
    values = {name: dense_values(tensor) for name, tensor in tensors.items()}
    # Tied weights are read once. A small tensor is read again sooner than it is recognized.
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
        return {name: finished[key] for name, key in identities.items()}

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
