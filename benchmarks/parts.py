"""Single parts of Reprise, each beside what one would use without it."""

import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import sysconfig
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.lab import Lab, in_turn, seconds
from benchmarks.rows import Row
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.launch import plan_run
from rank_runtime.record.files import read_json
from rank_runtime.s3.content import Content
from rank_runtime.s3.store import Store
from tests.support.s3 import BUCKET
from tests.support.user import Run, finish
from tests.support.without_prefect import carry_out, prepare, prepare_rerun, prepare_script


def _figures(lab: Lab, runner: str, *overrides: str, num_ranks: int = 1) -> dict[str, list[float]]:
    project = lab.project(runner, mode="local", ranks_per_node=num_ranks).cwd
    return carry_out(prepare(project, *overrides)).result("figures.json")


def steps(lab: Lab) -> Iterator[Row]:
    for num_ranks in (1, 4):
        figures = _figures(lab, "inside.EmptySteps", num_ranks=num_ranks)
        work, example_s = (
            f"`rt.steps` and `rt.log`, {num_ranks} rank(s)",
            statistics.median(figures["example"]),
        )
        yield Row(work, "µs a step", [1e6 * each for each in figures["ours"]])
        yield Row(
            f"{work}, share of the example's step", "%", [100 * each / example_s for each in figures["ours"]]
        )


def trainers(lab: Lab) -> Iterator[Row]:
    project = lab.project().cwd
    shutil.copy(project / "trainers.py", project / "train.py")

    def step_s(framework: str, adapt: str) -> float:
        run = carry_out(prepare_script(project, f"script.adapt={adapt}", arguments=[framework]))
        return read_json(run.folder.work(0) / "figures.json")

    for name in ("a plain loop", "Lightning", "the Trainer"):
        ours, bare = in_turn(partial(step_s, name, "auto"), partial(step_s, name, "off"), 3)
        more_s = [each - other for each, other in zip(ours, bare, strict=True)]
        yield Row(f"a step of {name}, over the script left alone", "µs", [1e6 * each for each in more_s])
    ours, bare = in_turn(partial(step_s, "a hot loop", "auto"), partial(step_s, "a hot loop", "off"), 3)
    ratios = [100 * (each / other - 1) for each, other in zip(ours, bare, strict=True)]
    yield Row("a Python loop that only calls a tiny function, over the script left alone", "%", ratios)


def walk(lab: Lab) -> Iterator[Row]:
    yield Row("the walk of 1,000 modules and a million paths", "s", _figures(lab, "inside.LargeWalk")["ours"])


def files(lab: Lab) -> Iterator[Row]:
    project = lab.project().cwd
    (scratch := project.with_name("scratch")).mkdir()
    (scratch / "data").write_text("sample")
    shutil.copy(project / "files.py", project / "train.py")
    more: dict[str, list[float]] = defaultdict(list)
    for _ in range(5):
        subprocess.run([sys.executable, "train.py", scratch], cwd=project, check=True)
        bare = read_json(project / "figures.json")
        run = carry_out(prepare_script(project, "job.scheduler.warm=false", arguments=[str(scratch)]))
        for kind, each in (("a run", run), ("a rerun", carry_out(prepare_rerun(run)))):
            for call, time_us in read_json(each.folder.work(0) / "figures.json").items():
                more[f"to {call} a file in {kind}, over plain Python"].append(time_us - bare[call])
    yield from (Row(work, "µs", figures) for work, figures in more.items())


def signals(lab: Lab) -> Iterator[Row]:
    shell = lab.project("inside.Endless", mode="local", ranks_per_node=4)
    command, delays = shell.start("reprise", "run", "config.yaml"), []
    run = Run.appearing_in(shell.cwd / "runs")
    for attempt in range(5):
        run.wait_for_step((run.heartbeat(attempt=attempt - 1).step or 0) + 100, attempt=attempt)
        time.sleep(random.random())
        began = time.time()
        os.kill(run.heartbeat(rank=3).pid, signal.SIGUSR2)
        delays.append(run.wait_for_outcome(attempt).time - began)
    shell.reprise("cancel", run.root)
    finish(command, 1)
    yield Row("signal to one of 4 ranks, until all have saved and left", "s", delays)
    redone = [
        run.heartbeat(attempt=each).step - run.heartbeat(attempt=each + 1).first_step for each in range(4)
    ]
    yield Row("steps that are then done again", "steps", redone)


def checkpoint(lab: Lab) -> Iterator[Row]:
    # Not a multiple of a step at which tensors are fingerprinted.
    figures = _figures(lab, "inside.LargeCheckpoints", "job.recovery.checkpoint_every_steps=7")
    yield Row("stall for a checkpoint of 1 GB", "s", figures["ours"], "torch.save", figures["peer"])


def large_state(lab: Lab) -> Iterator[Row]:
    with_write, without_write = [], []
    for _ in range(3):
        run = carry_out(prepare(lab.project("inside.LargeState", mode="local").cwd))
        (bare_s,), (loop_s,), (loop_ended_at,) = run.result("figures.json").values()
        # The last fingerprint comes after the user's code, and is the last thing written to its file.
        total_s = loop_s + run.folder.fingerprints(0, 0).stat().st_mtime - loop_ended_at
        with_write.append(100 * (total_s / bare_s - 1))
        without_write.append(100 * ((total_s - run.heartbeat().checkpoint_s) / bare_s - 1))
        shutil.rmtree(run.root)
    work = "1 GB tracked, 210 steps of 0.1 s: over the bare loop"
    yield Row(f"{work}, the final checkpoint aside", "%", without_write)
    yield Row(f"{work}, with it", "%", with_write)


def shared_state(lab: Lab) -> Iterator[Row]:
    figures = _figures(lab, "inside.SharedState", "job.recovery.checkpoint_every_steps=7", num_ranks=4)
    yield Row(
        "4 ranks with the same 1 GB: more memory for checkpoints", "GB", [figures["more_bytes"][0] / 2**30]
    )


def snapshot(lab: Lab) -> Iterator[Row]:
    project = lab.project(mode="local").cwd
    sources = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))[:10_000]
    assert len(sources) == 10_000
    for number, source in enumerate(sources):
        (folder := project / f"package{number // 500}/part{number // 20}").mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / f"module{number}.py")
    request = Request("config.yaml", [f"job.run_dir={project.parent}/runs"], str(project))
    copies = (project.with_name(f"copy-{number}") for number in range(100))

    def peer() -> None:
        subprocess.run(["rsync", "-a", f"{project}/", copy := next(copies)], check=True)
        subprocess.run(["tar", "czf", f"{copy}.tar.gz", "-C", copy, "."], check=True)

    ours, theirs = in_turn(lambda: seconds(partial(create_run, plan_run(request))), lambda: seconds(peer), 5)
    yield Row("snapshot and archive of 10,000 files", "s", ours, "rsync, tar czf", theirs)


def upload(lab: Lab) -> Iterator[Row]:
    path, store = lab.folder / "large.bin", Store(str(lab.s3.credentials))
    path.write_bytes(os.urandom(2**30))
    ours, peer = in_turn(
        lambda: seconds(lambda: store.put_content(f"s3://{BUCKET}/large", Content(path))),
        lambda: seconds(lambda: lab.s3.client.upload_file(str(path), BUCKET, "large")),
        3,
    )
    path.unlink()
    yield Row("upload of 1 GB", "s", ours, "boto3", peer)


def commands(lab: Lab) -> Iterator[Row]:
    shell = lab.project(num_array_jobs=8, max_parallel=1)
    run_id = shell.json("run", "config.yaml")["run_id"]
    for words in (["--help"], ["status", run_id]):
        times = [seconds(lambda words=words: shell.reprise(*words)) for _ in range(9)]
        yield Row(f"`reprise {words[0]}`", "s", times)
