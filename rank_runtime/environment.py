"""Facts about a process's environment that can change a result, and how two sets of them differ."""

import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import Any

from rank_runtime.secrets import is_secret, redact, secret_values

BROUGHT = "brought-by-reprise/site-packages"
"""In a kit, the folder with the packages that the user's environment lacks."""
KIT_START = Path(__file__).parents[1] / "start_in_kit.py"
"""It exists if this is a kit's copy of the package, and then stands for Python's `-m`."""
_NUMERICS = re.compile(
    r"(OMP|MKL|OPENBLAS|NUMEXPR)_NUM_THREADS|MKL_(CBWR|DYNAMIC|ENABLE_INSTRUCTIONS)|OPENBLAS_CORETYPE"
    r"|ATEN_CPU_CAPABILITY|(ONEDNN|DNNL)_(MAX_CPU_ISA|DEFAULT_FPMATH_MODE)|CUBLAS_WORKSPACE_CONFIG"
    r"|NVIDIA_TF32_OVERRIDE|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE|NCCL_(ALGO|PROTO)|PYTHONHASHSEED"
)


def numerics_variables(env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the environment variables that can change floating-point results."""
    return {name: value for name, value in sorted(env.items()) if _NUMERICS.fullmatch(name)}


def job_variables() -> dict[str, str]:
    """Return the scheduler's variables, without secrets."""
    named = (item for item in sorted(os.environ.items()) if item[0].startswith(("SLURM_", "SLURMD_", "NGC_")))
    secrets = secret_values()
    return {name: redact(value, secrets) for name, value in named if not is_secret(name, value)}


def _parsed(entry: str) -> tuple[str, str | None] | None:
    match = re.fullmatch(r"([^-]+)(?:-([^-]+).*)?\.(dist|egg)-info", entry)
    return match and (re.sub(r"[_.]+", "-", match[1]).lower(), match[2])


def versions_in(entries: list[str]) -> dict[str, str]:
    """Return each package's version by the names of the metadata folders, of which the first wins."""
    return dict(
        sorted(
            {name: version or "0" for name, version in filter(None, map(_parsed, reversed(entries)))}.items()
        )
    )


def distributions(folders: Iterable[str]) -> dict[str, tuple[str, Path]]:
    """Return each package's version and metadata folder. It goes by their names, since opening each is slow on NFS."""
    found: dict[str, tuple[str, Path]] = {}
    for folder in folders:
        with suppress(OSError):
            for entry in (name for name in os.listdir(folder or ".") if name.endswith("-info")):
                if parsed := _parsed(entry):
                    path = Path(folder, entry)
                    found.setdefault(parsed[0], (str(parsed[1] or PathDistribution(path).version), path))
    return dict(sorted(found.items()))


def packages() -> dict[str, str]:
    """Return the versions of the packages that this process can import, but for those that Reprise has brought."""
    own = (folder for folder in sys.path if not folder.endswith(f"/{BROUGHT}"))
    return {name: version for name, (version, _) in distributions(own).items()}


def cpu_model() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


_SECTIONS = {"hardware": "hardware", "versions": "version of", "variables": "variable", "packages": "package"}


def differences(label: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    """Yield a line "label key: old -> new" for each key whose value differs."""
    for key in old | new:
        if old.get(key) != new.get(key):
            yield f"{label} {key}: {old.get(key, 'none')} -> {new.get(key, 'none')}".strip()


def changes_between(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each difference between two reports of a rank's environment."""
    plain = ({"world size": facts["world_size"], "threads": facts["threads"]} for facts in (old, new))
    yield from differences("", *plain)
    if old.get("gpu_links") and new.get("gpu_links"):
        yield from differences("", *({"links between the GPUs": facts["gpu_links"]} for facts in (old, new)))
    if "loaders" in old and "loaders" in new:
        yield from differences("loader of", old["loaders"], new["loaders"])
    for key, label in _SECTIONS.items():
        yield from differences(label, old.get(key, {}), new.get(key, {}))
