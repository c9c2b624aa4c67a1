import os
import shutil
import signal

import pytest

from tests.support.user import REPOSITORY, Run, finish
from tests.support.waiting import wait_for


@pytest.mark.long
def test_the_example_was_preempted_on_slurm_and_comes_out_the_same_on_a_workstation(
    slurm, s3, shell, project, tmp_path
):
    shutil.copytree(REPOSITORY / "examples", project / "examples")
    overrides = [
        "runner.num_steps=60",
        "job.scheduler.max_parallel=1",
        "job.scheduler.reducer.ranks_per_node=1",
        *s3.overrides(),
    ]
    command = shell.start("reprise", "run", "examples/language_model/nightly.yaml", *overrides)
    run = Run.appearing_in(project / "runs")
    run.wait_for_step(1)
    os.kill(run.heartbeat().pid, signal.SIGSTOP)  # So that it cannot finish first. Preemption sends SIGCONT.
    urgent = slurm.occupy("urgent")
    wait_for(lambda: slurm.queue()[urgent] == "RUNNING", "the urgent job")
    slurm.call("scancel", urgent)
    finish(command)
    assert [(outcome.cause, outcome.made_progress) for outcome in run.outcomes()] == [
        ("preemption", True),
        ("none", True),
    ]
    record = run.folder.facts.record
    shutil.rmtree(project)

    keys = {name.upper(): value for name, value in s3.settings.items()} | {
        "AWS_ENDPOINT_URL": s3.settings["endpoint_url"]
    }
    verdict = shell.with_(cwd=tmp_path, **keys).json("rerun", record, "job.scheduler.mode=local")

    assert (verdict["verdict"], verdict["changes"]) == (
        "identical",
        ["config job.scheduler.mode: slurm -> local"],
    )
    assert "steps 0 to 59 of 2 element(s)" in verdict["covered"]
