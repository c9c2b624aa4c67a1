"""Reruns of programs that use a tracker as it comes."""

import shutil

import pytest

from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.verify.compare import compare
from tests.support.user import PROJECTS
from tests.support.without_prefect import carry_out, prepare_rerun, prepare_script, verdict_on

pytestmark = pytest.mark.slow
LONG = [pytest.param(each, marks=pytest.mark.long) for each in ("tensorboard", "mlflow", "mlflow-files")]


@pytest.mark.parametrize("tracker", ["wandb", *LONG])
def test_an_honest_rerun_is_identical_and_another_scalar_is_not(project, tracker):
    shutil.copy(PROJECTS / "tracked.py", project / "train.py")
    overrides = "job.metrics.clock=timing", "script.adapt=observe", "job.env.MLFLOW_DISABLE_TELEMETRY=true"
    original = carry_out(prepare_script(project, *overrides, arguments=[tracker]))
    same = verdict_on(carry_out(prepare_rerun(original)))
    other = compare(
        Record(original.folder), Record(carry_out(prepare_rerun(original, "job.env.SCALE=2")).folder)
    )

    assert same.answer == "identical", same.describe()
    assert [(each.name.rpartition("/")[2], each.size) for each in other.differences] == [("score", 1)], (
        other.describe()
    )
