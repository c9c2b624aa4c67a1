"""What large state and long streams cost."""

import shutil
from collections.abc import Iterator

from benchmarks.lab import Lab
from benchmarks.rows import Row
from rank_runtime.record.files import read_json
from tests.support.without_prefect import carry_out, prepare, prepare_script


def whole_cost(lab: Lab) -> Iterator[Row]:
    project = lab.project("large.WholeCost", mode="local").cwd
    overrides = "job.recovery={checkpoint_every_steps:250,keep:1}", "job.verify.every_steps=100000"
    figures = carry_out(prepare(project, *overrides)).result("figures.json")
    yield Row(
        "all the time that a checkpoint of 1 GB costs", "s", figures["ours"], "async_save", figures["peer"]
    )
    shutil.rmtree(project)


def signalled_save(lab: Lab) -> Iterator[Row]:
    project = lab.project("large.Signalled", mode="local").cwd
    notes = project.with_name("timeline")
    overrides = f"job.env.TIMELINE={notes}", f"job.verify.shared_paths=[{notes}]", "job.recovery.keep=9"
    checkpoints = carry_out(prepare(project, *overrides)).folder.checkpoints(0)
    steps, signals, plain, direct, more = zip(
        *(map(float, line.split()) for line in notes.read_text().splitlines()), strict=True
    )
    commits = ((checkpoints.at(int(step)) / checkpoints.MANIFEST).stat().st_mtime for step in steps)
    ours = [commit - signal for commit, signal in zip(commits, signals, strict=True)]
    yield Row("signal to a committed checkpoint of 1 GB", "s", ours, "write and fsync", list(plain))
    yield Row("the same", "s", ours, "with O_DIRECT", list(direct))
    yield Row("the most that a restore of it holds", "times the state", [1 + each for each in more[1:]])
    shutil.rmtree(project)


def stream(lab: Lab) -> Iterator[Row]:
    project = lab.project().cwd
    shutil.copy(project / "stream.py", project / "train.py")
    for batch in (10, 200_000):
        run = carry_out(prepare_script(project, arguments=[str(batch)]))
        assert run.proofs() == ["exact"]
        yield Row(
            f"a plain loop's resume at batch {batch:,} of a stream",
            "s",
            [read_json(run.folder.work(0) / "figures.json")],
        )
