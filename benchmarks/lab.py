"""A real Slurm, S3 server and Prefect server on loopback, and a project to run on them."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rank_runtime.record.files import to_yaml
from tests.conftest import LOOPBACK_ONLY
from tests.support.s3 import S3
from tests.support.slurm import Slurm
from tests.support.user import REPOSITORY, Shell
from tests.support.waiting import wait_for


@dataclass(frozen=True)
class Lab:
    folder: Path
    slurm: Slurm
    s3: S3

    def project(self, runner: str = "short.ForReprise", **scheduler: object) -> Shell:
        """A shell in a fresh copy of the workloads, on an idle cluster."""
        wait_for(lambda: not self.slurm.queue(), "an empty queue")
        project = Path(tempfile.mkdtemp(dir=self.folder), "project")
        shutil.copytree(Path(__file__).with_name("work"), project)
        shutil.copytree(REPOSITORY / "examples/language_model", project / "examples/language_model")
        job = {"deterministic": True, "scheduler": {"mode": "slurm", **scheduler}}
        (project / "config.yaml").write_text(to_yaml({"job": job, "runner": {"_target_": runner}}))
        return Shell(project, {**self.slurm.env, "TIMELINE": str(project.with_name("timeline"))})


@contextmanager
def open_lab() -> Iterator[Lab]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        for name in [
            name for name in os.environ if name.startswith(("PREFECT_", "SLURM_", "PYTHONDONTWRITE"))
        ]:
            del os.environ[name]
        homes = {f"{name.upper()}_HOME": str(folder / name) for name in ("reprise", "prefect")}
        os.environ.update(LOOPBACK_ONLY | homes | {"OMP_NUM_THREADS": "1"})
        for name in ("slurm", "s3"):
            (folder / name).mkdir()
        lab = Lab(folder, Slurm(folder / "slurm", largest_array=1001), S3(folder / "s3"))
        for server in (lab.slurm, lab.s3):
            stack.callback(server.stop)
            server.start()
        shell = lab.project()
        stack.callback(shell.reprise, "down")
        # Starts the Prefect server, and warms the disk cache for both sides.
        shell.reprise("run", "config.yaml")
        yield lab


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_turn(
    ours: Callable[[], float], peer: Callable[[], float], times: int
) -> tuple[list[float], list[float]]:
    pairs = [(ours(), peer()) for _ in range(times)]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
