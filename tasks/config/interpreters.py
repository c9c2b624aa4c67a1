"""Asking the Python of another environment, or of a container, what it is and what it has."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prefect_reprise.tasks.containers import check_container, enter, image_digest
from prefect_reprise.tasks.find import reprise_home
from rank_runtime.config.schema import Shape
from rank_runtime.environment import versions_in
from rank_runtime.errors import BadInput
from rank_runtime.record.files import digest_of, read_json, write_json
from rank_runtime.slurm.environment import for_another_job

PYTHONS = ("3.11", "3.12", "3.13")
# It must run on any Python 3, so that a wrong one gets a clear answer.
_PROBE = """
import json, os, platform, re, sys
del sys.path[0]
folders = [each for each in sys.path if os.path.isdir(each)]
builds = [path for path in (os.path.join(each, "torch/version.py") for each in folders) if os.path.exists(path)]
gpu = builds and re.search(r"^(cuda|hip)\\b[^=]*= *['\\"]", open(builds[0]).read(), re.M)
names = [name for each in folders for name in os.listdir(each) if name.endswith("-info")]
print(json.dumps([platform.python_version(), names, bool(builds), gpu[1] if gpu else None]))
"""


@dataclass(frozen=True)
class Interpreter:
    """The ranks' Python."""

    version: str
    packages: dict[str, str]
    gpu_kind: str | None
    """What its torch is built for: cuda, hip or nothing."""

    @property
    def minor(self) -> str:
        return ".".join(self.version.split(".")[:2])


def has_own_python(shape: Shape) -> bool:
    return bool(shape.container) or shape.environment not in (None, sys.prefix)


def python_of(shape: Shape) -> str:
    return f"{shape.environment}/bin/python" if shape.environment else "python3"


def folders_of(shape: Shape) -> list[str]:
    """A venv that lies over an image's Python is bound. Any other environment is taken to be in the image."""
    return [shape.environment] if shape.environment and Path(shape.environment, "pyvenv.cfg").exists() else []


def interpreter_of(shape: Shape) -> Interpreter:
    """Raise BadInput unless ranks can run there. An image is asked only once, since with Pyxis that takes a job."""
    argv, where, known = (
        [python_of(shape), "-c", _PROBE],
        f"job.scheduler.environment={shape.environment}",
        None,
    )
    if container := shape.container:
        check_container(container, is_on_slurm=shape.mode == "slurm")
        added = [sorted(Path(each).glob("lib/*/site-packages/*-info")) for each in folders_of(shape)]
        key = repr([image_digest(container.image), shape.environment, added, _PROBE])
        known, where = (
            reprise_home() / "images" / f"{digest_of(key.encode())}.json",
            f"The image {container.image}",
        )
        entry = enter(container, folders_of(shape))
        argv = [*_small_job(shape, entry.srun_options), *entry.prefix, *argv]
    elif not os.access(argv[0], os.X_OK):
        raise BadInput(f"{where}: there is no {argv[0]}. Name a venv or conda folder.")
    version, names, has_torch, gpu_kind = _ask(argv, where, known)
    found = Interpreter(version, versions_in(names), gpu_kind)
    if found.minor not in PYTHONS:
        raise BadInput(f"{where} has Python {version}, and ranks need {PYTHONS[0]} to {PYTHONS[-1]}.")
    if not has_torch:
        raise BadInput(f"{where} has no torch, which is all that ranks need there.")
    return found


def _small_job(shape: Shape, options: list[str]) -> list[str]:
    place = (
        f"--{name}={value}"
        for name in ("partition", "account", "qos")
        if (value := getattr(shape.slurm, name))
    )
    gpus = ["--gpus-per-node=1"] * shape.slurm.asks_for_gpus
    return ["srun", "--job-name=reprise-image", "--time=10", *place, *gpus, *options] if options else []


def _ask(argv: list[str], where: str, known: Path | None) -> tuple[str, list[str], bool, str | None]:
    with suppress(FileNotFoundError):
        if known:
            return tuple(read_json(known))
    if argv[0] == "srun":
        print(f"{where} is new, so a short job looks at its Python.", file=sys.stderr)
    done = subprocess.run(
        argv, env=for_another_job(os.environ), stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode != 0:
        raise BadInput(f"{where}: its Python does not start. {done.stderr.strip()[-1000:]}")
    answer = json.loads(done.stdout.splitlines()[-1])
    if known:
        write_json(known, answer)
    return tuple(answer)
