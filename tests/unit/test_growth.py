"""Long runs, long logs and large sweeps take neither more memory nor more of the screen."""

import subprocess
import tracemalloc

import pytest

from prefect_reprise.cli.tables import queued_jobs, warnings
from prefect_reprise.tasks.models.summary import Status
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs import code
from prefect_reprise.tasks.status.values import curves_of
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.record.files import write_atomically
from rank_runtime.record.logs import LogFollower
from rank_runtime.record.rows import encode_row
from rank_runtime.slurm.commands import SlurmError, SlurmNoAnswer, run_slurm
from rank_runtime.slurm.reasons import refusal_passes
from tests.support.by_hand import end
from tests.support.without_prefect import prepare, warnings_of, write_project


def run_of(project, rows):
    write_project(project, "")
    run = end(prepare(project))
    write_atomically(run.folder.metrics(0, 0), b"".join(map(encode_row, rows)))
    return run.folder


def test_compare_and_a_curve_hold_no_rows_in_memory(project):
    def peak_of(num_steps):
        rows = [{"step": step, "attempt": 0, "values": {"loss": step / 7}} for step in range(num_steps)]
        first, second = run_of(project, rows), run_of(project, rows)
        tracemalloc.start()
        verdict, curve = compare(Record(first), Record(second)), curves_of(first, 0)["loss"]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert f"steps 0 to {num_steps - 1}" in verdict.covered
        assert (curve[0][0], curve[-1][0], 150 <= len(curve) <= 301) == (0, num_steps - 1, True)
        return peak

    assert peak_of(500) + 200_000 > peak_of(5000)


def test_steps_are_compared_in_order_though_they_were_logged_out_of_it(project):
    def rows(changed):
        steps = [("train", 5), ("train", 6), ("val", 1), ("train", 7), ("val", 2)]
        return [{"step": step, "attempt": 0, "values": {name: int(step in changed)}} for name, step in steps]

    verdict = compare(Record(run_of(project, rows([]))), Record(run_of(project, rows([2, 6]))))
    assert [(each.name, each.step) for each in verdict.differences] == [("val", 2), ("train", 6)]


def test_a_long_log_is_read_in_blocks_of_whole_lines(tmp_path):
    lines = [f"{number} é" * 100 for number in range(5000)]
    (tmp_path / "log").write_text("\n".join(lines))
    log = LogFollower(tmp_path / "log")
    blocks = list(iter(lambda: log.new_lines(is_finished=True), []))

    assert (len(blocks), [line for block in blocks for line in block]) == (4, lines)


def test_thousands_of_jobs_and_warnings_take_a_few_lines():
    jobs = [{"job_id": f"7_{number}", "state": "PENDING", "reason": "Priority"} for number in range(9000)]
    status = Status(
        run_id="a", job_path="b", state="pending", elements=[], jobs=jobs, warnings=["text"] * 9000
    )

    assert queued_jobs(status) == [
        "Slurm job 7_0 and 8,999 more are queued: Priority (it waits for its turn)"
    ]
    assert len(warnings(status)) == 11


def test_a_large_file_that_packs_well_is_warned_of(project, monkeypatch):
    monkeypatch.setattr(code, "_LARGE_SNAPSHOT_MB", 2)
    write_project(project, "")
    (project / "corpus.txt").write_text("a" * 2_000_000)

    assert "its largest file is corpus.txt" in warnings_of(prepare(project))


def test_an_sbatch_that_waits_for_room_in_the_controller_has_answered(monkeypatch):
    def time_out(*_, **__):
        said = b"sbatch: error: Slurm temporarily unable to accept job, sleeping and retrying"
        raise subprocess.TimeoutExpired("sbatch", 60, stderr=said)

    monkeypatch.setattr(subprocess, "run", time_out)
    with pytest.raises(SlurmError, match="MaxJobCount") as caught:
        run_slurm("sbatch")
    assert refusal_passes(str(caught.value)) and not isinstance(caught.value, SlurmNoAnswer)
