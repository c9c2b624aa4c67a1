"""What this machine and a Python environment offer in GPUs, found without importing torch."""

import os
import re
import subprocess
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def torch_has_cuda(environment: str | None = None) -> bool:
    """True if the torch of that environment, or else of this one, is built for CUDA or ROCm."""
    spec = find_spec("torch")
    files = [
        *(Path(environment).glob("lib/python*/site-packages/torch/version.py") if environment else ()),
        *([Path(spec.origin).with_name("version.py")] if spec and spec.origin else ()),
    ]
    return bool(files and re.search(r"^(cuda|hip)\b[^=]*= *['\"]", files[0].read_text(), re.MULTILINE))


def num_local_gpus() -> int:
    """Return how many GPUs of this machine are visible to this process."""
    listed = ""
    with suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
    num_present = len(re.findall(r"^GPU \d", listed, re.MULTILINE))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not num_present:
        return num_present
    return len([device for device in visible.split(",") if device.strip() not in ("", "-1")])
