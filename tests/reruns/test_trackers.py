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


REOPENS_ITS_WRITER = """
import os, torch
from torch.utils.tensorboard import SummaryWriter

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(8):
    model(torch.ones(1)).backward()
    optimizer.step()
    with SummaryWriter("events", filename_suffix=f".{step}") as writer:
        writer.add_scalar("score", step, step)
if "MORE" in os.environ:
    with SummaryWriter("events", filename_suffix=".9") as writer:
        writer.add_scalar("score", 8, int(os.environ["MORE"])) if os.environ["MORE"] else None
"""


@pytest.mark.long
@pytest.mark.parametrize(("more", "answer"), [("", "identical"), ("8", "diverged")])
def test_the_event_files_of_a_folder_count_as_one(project, more, answer):
    (project / "train.py").write_text(REOPENS_ITS_WRITER)
    original = carry_out(prepare_script(project, "script.adapt=observe"))

    assert verdict_on(carry_out(prepare_rerun(original, f"job.env.MORE='{more}'"))).answer == answer
