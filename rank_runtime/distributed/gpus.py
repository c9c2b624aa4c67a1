"""What a node's GPUs are and how they are joined, found without starting CUDA."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import torch


def _ask(*arguments: str) -> list[str]:
    with suppress(OSError, subprocess.SubprocessError):
        output = subprocess.check_output(
            ["nvidia-smi", *arguments], text=True, timeout=30, stderr=subprocess.DEVNULL
        )
        return output.splitlines()
    return []


def name_of(device: torch.device) -> str | None:
    if torch.cuda.is_initialized():
        return torch.cuda.get_device_name(device)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[device.index :][:1]
    return (
        "".join(_ask("--query-gpu=name", "--format=csv,noheader", f"--id={''.join(visible) or device.index}"))
        or None
    )


def links() -> str | None:
    """Return the kind of link between each two visible GPUs. NCCL's rings, and so the order of sums, follow them."""
    rows = [
        row
        for line in _ask("topo", "-m")
        if (row := line.split()) and re.fullmatch(r"GPU\d+", line.split("\t")[0])
    ]
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    own = [int(each) for each in named if each.isdigit() and int(each) < len(rows)] or range(len(rows))
    return ", ".join(" ".join(rows[first][1 + second] for second in own) for first in own) or None


def cudnn_version() -> int | None:
    """The public function starts CUDA, and raises over a mismatch that a model with no need of cuDNN never meets."""
    with suppress(AttributeError, RuntimeError):
        return int(torch._C._cudnn.getVersionInt())
    return None


def driver_version() -> str | None:
    with suppress(OSError):
        if match := re.search(r"\b\d{3}\.\d+(\.\d+)?", Path("/proc/driver/nvidia/version").read_text()):
            return match[0]
    return None
