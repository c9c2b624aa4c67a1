"""Forks of unedited Lightning and Trainer scripts. Each case is an element, so that all share the imports."""

import shutil

import pytest
import torch

from rank_runtime.record.files import to_yaml
from tests.support.user import PROJECTS
from tests.support.without_prefect import PRELOAD_FRAMEWORKS, carry_out, fork, notes_of, prepare

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("framework forks")]
LIGHTNING, TRAINER = ["with_lightning.py"], ["with_transformers.py", "--variant=constant"]
# An epoch has six steps. The fork's arguments come last, and so they win.
PARENTS = {
    "lightning, whole epochs": [*LIGHTNING, "--epochs=2"],
    "lightning, in mid-epoch": [*LIGHTNING, "--steps=14"],
    "trainer, whole epochs": [*TRAINER, "--steps=12"],
    "trainer, in mid-epoch": [*TRAINER, "--steps=10"],
}
LONGER = ["--epochs=3", "--steps=18"]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """The parents, and then a longer run of each framework."""
    project = shutil.copytree(PROJECTS / "trainers", tmp_path_factory.mktemp("forks") / "project")
    commands = [*PARENTS.values(), [*LIGHTNING, *LONGER], [*TRAINER, *LONGER]]
    entries = [{"config": {"script": {"file": file, "args": arguments}}} for file, *arguments in commands]
    job = {"scheduler": {"max_parallel": 1}, "recovery": {"checkpoint_every_steps": 4, "keep": 9}}
    (project / "config.yaml").write_text(to_yaml({"job": job, "script": {"file": "common.py", "args": []}}))
    (project / "sweep.yaml").write_text(to_yaml({"array": entries}))
    return carry_out(prepare(project, PRELOAD_FRAMEWORKS, array="sweep.yaml"))


def weights(run, element):
    return torch.load(run.folder.work(element) / "final-0.pt")["weights"]


def test_trained_longer_they_end_with_the_weights_of_a_longer_run(parent):
    run = fork(parent, elements=range(6), script_args=LONGER)

    for element, straight in enumerate([4, 4, 5, 5, 4, 5]):
        torch.testing.assert_close(weights(run, element), weights(parent, straight), rtol=0, atol=0)
    assert [run.heartbeat(element=each).first_step for each in range(6)] == [12, 14, 12, 10, 18, 18]
    assert notes_of(run).count("only the code after it runs") == 2
    assert list(run.folder.work(0).rglob("last.ckpt"))


def test_on_two_ranks_with_another_learning_rate(parent):
    arguments = [*LONGER, "--lr=0.02"]
    run = fork(parent, "job.scheduler.ranks_per_node=2", elements=[0, 2], from_step=4, script_args=arguments)

    for element, rate in ((0, 0.02 * 0.9**2), (2, 0.02)):
        last = torch.load(run.folder.checkpoints(element).at(8) / "rank-000000.pt")
        assert last["tracked"]["optimizer"]["param_groups"][0]["lr"] == pytest.approx(rate)
        assert (run.heartbeat(element=element).first_step, run.heartbeat(element=element).step) == (4, 18)
    assert notes_of(run).count("seeded anew") == 2
