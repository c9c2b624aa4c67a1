"""Which places are written directly by every run, and what the others are called in the journal."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from rank_runtime.config.paths import absolute
from rank_runtime.outputs.journal import OUTSIDE
from rank_runtime.record.folder import RunFolder

DEVICES = ("/dev", "/proc", "/sys")
_IN_DEVICES = tuple(f"{place}/" for place in DEVICES)
# These are libraries' own folders, and not all of ~/.cache, where some programs keep their models. A cache that
# is missing here is fenced like any other folder, so nothing is lost by that.
_CACHES = {
    "HF_HUB_CACHE": "{hf}/hub",
    "HF_DATASETS_CACHE": "{hf}/datasets",
    "HF_MODULES_CACHE": "{hf}/modules",
    "HF_METRICS_CACHE": "{hf}/metrics",
    "HF_EVALUATE_CACHE": "{hf}/evaluate",
    "HF_XET_CACHE": "{hf}/xet",
    "TRANSFORMERS_CACHE": None,
    "TORCH_HOME": "{cache}/torch",
    "TORCH_EXTENSIONS_DIR": "{cache}/torch_extensions",
    "TORCHINDUCTOR_CACHE_DIR": None,
    "TRITON_CACHE_DIR": "~/.triton",
    "CUDA_CACHE_PATH": "~/.nv",
    "MIOPEN_CUSTOM_CACHE_DIR": "{cache}/miopen",
    "MIOPEN_USER_DB_PATH": "~/.config/miopen",
    "MPLCONFIGDIR": "{cache}/matplotlib",
    "NUMBA_CACHE_DIR": None,
    "WANDB_DIR": None,
    "WANDB_CACHE_DIR": "{cache}/wandb",
    "WANDB_CONFIG_DIR": "~/.config/wandb",
    "WANDB_DATA_DIR": "~/.local/share/wandb",
}
CACHE_VARIABLES = frozenset({*_CACHES, "HF_HOME", "XDG_CACHE_HOME"})
_SUBFOLDERS = {"TORCH_HOME": "hub", "WANDB_DIR": "wandb"}
# People also point these variables at a folder that holds all their work, as in TRITON_CACHE_DIR=$SCRATCH.
_NAMED_FOR_A_CACHE = re.compile(
    r"(cache|torch|hub|hf|huggingface|triton|inductor|wandb|numba|mpl|miopen)[^/]*$", re.I
)
_WITHOUT_OUTPUTS = ("PYTHONPYCACHEPREFIX", "PMIX_SERVER_TMPDIR", "SLURM_TMPDIR")
_SHARED_MEMORY = ("/dev/shm/pym-", "/dev/shm/joblib_")


def _real(paths: Iterable[str | Path]) -> list[str]:
    return [os.path.realpath(os.path.expanduser(path)) for path in paths]


def caches(run: RunFolder, env: Mapping[str, str] = os.environ, *, with_defaults: bool = True) -> list[str]:
    """Return the libraries' caches, and the folders that last only as long as the job."""
    cache = env.get("XDG_CACHE_HOME") or "~/.cache"
    hf = env.get("HF_HOME") or f"{cache}/huggingface"
    found = [env.get(variable) for variable in _WITHOUT_OUTPUTS]
    for variable, default in _CACHES.items():
        named = env.get(variable)
        if folder := named or (with_defaults and default and default.format(cache=cache, hf=hf)):
            folder = os.path.normpath(os.path.join(folder, _SUBFOLDERS.get(variable, "") if named else ""))
            found += [folder] if not named or _NAMED_FOR_A_CACHE.search(folder) else []
    if len(job_id := env.get("SLURM_JOB_ID", "")) > 3 and job_id in env.get("TMPDIR", ""):
        found.append(env["TMPDIR"])
    precious = [Path(each) for each in _real([run.root, run.facts.live_root, "~", "/tmp"])]
    return [each for each in _real(filter(None, found)) if not any(p.is_relative_to(each) for p in precious)]


def shared_places(run: RunFolder, shared_paths: Iterable[str]) -> list[str]:
    """Return the places of `job.verify.shared_paths`, without its S3 addresses."""
    project = Path(run.facts.live_root, run.facts.start_folder)
    return _real(absolute(path, project) for path in shared_paths if "://" not in path)


class Places:
    """Sorts places into those of the run, those that runs share, and the rest. It asks the disk only once."""

    def __init__(self, run: RunFolder, shared: Iterable[str], temporary: str | None = None) -> None:
        """`temporary` is a fenced attempt's own folder for temporary files, which stands for the one above it."""
        self.root, results, dump = _real([run.root, run.results, run.dump])
        self._run, self.temporary = run, temporary
        self.shared: list[str] = []
        self.share([*shared, *filter(None, [temporary])])
        self._named = {f"{results}/": "results/", f"{dump}/": "dump/"}
        if run.facts.own_places:
            self._named[f"{self.root}/{OUTSIDE}/"] = f"{OUTSIDE}/"

    def share(self, places: Iterable[str]) -> None:
        self.shared += places
        self._shared = tuple(f"{place.rstrip('/')}/" for place in self.shared)

    def is_own(self, place: str) -> bool:
        return f"{place}/".startswith(f"{self.root}/")

    def is_shared(self, place: str) -> bool:
        # People keep their work in /dev/shm too.
        is_work = f"{place}/".startswith("/dev/shm/") and not place.startswith(_SHARED_MEMORY)
        return f"{place}/".startswith(self._shared) or (f"{place}/".startswith(_IN_DEVICES) and not is_work)

    def name_of(self, place: str) -> str | None:
        """Return the name in the journal, or None for a place whose writes are not recorded."""
        if (
            "/__pycache__/" in f"{place}/" or "/torchinductor_" in place
        ):  # Inductor keeps some of its cache in /tmp.
            return None
        if self.temporary and place.startswith(f"{self.temporary}/"):
            return OUTSIDE + os.path.dirname(self.temporary) + place.removeprefix(self.temporary)
        if self.is_shared(place) and not self.is_own(place):
            return None
        for folder, name in self._named.items():
            if place.startswith(folder) and self.is_own(place) == self.is_own(folder):
                return name + place.removeprefix(folder)
        if not self.is_own(place):
            return OUTSIDE + place
        name = place.removeprefix(self.root)[1:]
        return None if not name or self._run.is_in_layout(name) else name
