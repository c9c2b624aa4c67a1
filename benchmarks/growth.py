"""What long runs, long logs and large sweeps cost the commands that read them."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.lab import Lab, seconds
from benchmarks.rows import Row
from prefect_reprise.services.daemons import services_folder
from rank_runtime.record.files import write_atomically
from rank_runtime.record.rows import encode_row
from rank_runtime.secrets import StreamRedactor
from tests.support.by_hand import end
from tests.support.user import Run, Shell
from tests.support.waiting import wait_for
from tests.support.without_prefect import prepare

_LINES = (
    "step 1200 | loss 2.3417 | lr 3e-4 | ━━━╸ 41% [00:12<?, 8.1it/s] R&D user@host https://example.org/a?page=2\n"
    * 600
)
# A child's peak memory starts at its parent's, so a small process in between takes the measurement.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_CURVE = """
import pathlib, sys
from prefect_reprise.tasks.status.values import curves_of
from rank_runtime.record.folder import RunFolder
assert curves_of(RunFolder(pathlib.Path(sys.argv[1])), 0)["loss"]
"""


def _cost(work: str, *arguments: object) -> Iterator[Row]:
    began = time.perf_counter()
    peak_kb = subprocess.check_output([sys.executable, "-c", _MEASURE, sys.executable, *map(str, arguments)])
    yield Row(f"{work}: time", "s", [time.perf_counter() - began])
    yield Row(f"{work}: memory", "MB", [int(peak_kb) / 1024])


def _run_of(lab: Lab, num_steps: int) -> Run:
    run = end(prepare(lab.project(mode="local").cwd))
    generators = dict.fromkeys(["python", "numpy", "torch"], "0123456789abcdef")
    for path, row in (
        (run.folder.metrics(0, 0), {"values": {"loss": 0.123456789, "lr": 3e-4}}),
        (run.folder.fingerprints(0, 0), {"generators": generators}),
    ):
        write_atomically(path, b"".join(encode_row({"step": step} | row) for step in range(num_steps)))
    return run


def long_runs(lab: Lab) -> Iterator[Row]:
    for num_steps in (100_000, 1_000_000):
        first, second = (_run_of(lab, num_steps).root for _ in range(2))
        yield from _cost(
            f"`compare` of {num_steps:,} steps", "-m", "prefect_reprise", "compare", first, second
        )
        yield from _cost(f"the curve of {num_steps:,} steps", "-c", _CURVE, first)


def long_logs(lab: Lab) -> Iterator[Row]:
    piece, run = _LINES.encode(), _run_of(lab, 1)
    for size_mb in (50, 500):
        write_atomically(run.folder.attempt(0, 0).log(0), piece * (size_mb * 10**6 // len(piece)))
        yield from _cost(f"`logs` of {size_mb} MB", "-m", "prefect_reprise", "logs", run.root)
    redactor = StreamRedactor(
        {name: os.urandom(20).hex() for name in ("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET")}
    )
    for name, text in (
        ("plain lines", b"step 1200 | loss 2.3417 | lr 3e-4\n" * 2000),
        ("bars and URLs", piece),
    ):
        began = time.process_time()
        with run.folder.attempt(0, 0).log(0).open("wb", buffering=0) as log:
            size = sum(log.write(redactor.feed(text)) for _ in range(3000))
        yield Row(
            f"redacting and writing a rank's output: {name}",
            "MB a CPU second",
            [size / 1e6 / (time.process_time() - began)],
        )


def large_array(lab: Lab) -> Iterator[Row]:
    def next_run() -> float:
        return seconds(lambda: lab.project().reprise("run", "config.yaml"))

    def command(shell: Shell, name: str, *words: object) -> Iterator[Row]:
        began = time.perf_counter()
        done = shell.reprise(*words)
        yield Row(f"{name}, `{words[0]}`: time", "s", [time.perf_counter() - began])
        yield Row(f"{name}, `{words[0]}`: output", "lines", [(done.stdout + done.stderr).count("\n")])

    before = [next_run() for _ in range(3)]
    for launcher in ("dask", "sbatch"):
        held = {"additional_parameters": {"hold": True}}
        shell = lab.project(num_array_jobs=10_000, launcher=launcher, slurm=held)
        name = f"10,000 elements with `{launcher}`"
        yield from command(shell, name, "run", "config.yaml", "--detach")
        run = Run.appearing_in(shell.cwd / "runs")
        wait_for(lambda: len(lab.slurm.queue()) >= (64 if launcher == "dask" else 9000), "a full queue")  # noqa: B023
        yield from command(shell, name, "status", run.root)
        yield from command(shell, name, "cancel", run.root)
        wait_for(lambda: not run.flows(), "the flow to end")  # noqa: B023
    yield Row("a short run before those", "s", before)
    yield Row("a short run after those", "s", [next_run() for _ in range(3)])
    dropped = (services_folder() / "server.log").read_text().lower().count("dropping message")
    yield Row("messages that Prefect has dropped", "", [dropped])
