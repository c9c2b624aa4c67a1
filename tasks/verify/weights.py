"""Telling files of weights from others: by their first bytes, since they go by any name."""

import zipfile
from contextlib import suppress
from pathlib import Path

from prefect_reprise.tasks.verify.file_contents import LEGACY_TORCH

_OF_ARRAYS = (LEGACY_TORCH, b"\x93NUMPY", b"\x89HDF")
_SUFFIXES = {
    ".pt",
    ".pth",
    ".ckpt",
    ".bin",
    ".safetensors",
    ".distcp",
    ".npz",
    ".npy",
    ".pkl",
    ".msgpack",
    ".onnx",
}


def holds_weights(path: Path) -> bool:
    """A file that is gone, or whose format says nothing, is judged by its suffixes."""
    with suppress(OSError, zipfile.BadZipFile), path.open("rb") as file:
        start = file.read(32)
        if start.startswith(b"PK"):  # Hugging Face's `training_args.bin` is a torch file with no tensor.
            return any("/data/" in name or name.endswith(".npy") for name in zipfile.ZipFile(file).namelist())
        if start.startswith(_OF_ARRAYS):
            return True
    return not _SUFFIXES.isdisjoint(path.suffixes)
