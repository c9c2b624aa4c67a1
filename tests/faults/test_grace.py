"""A run whose step and save do not fit between Slurm's signal and its kill."""

import math

import pytest

from rank_runtime.loop.grace import Grace
from rank_runtime.slurm import cluster
from tests.support.user import Run
from tests.support.without_prefect import warnings_of, write_project

CODE = """
class Runner:
    def run(self):
        rt.track(model=torch.nn.Linear(2, 2))
        for step in rt.steps(5):
            time.sleep(2.1)
"""


@pytest.fixture
def in_slurm(slurm, monkeypatch):
    for name, value in slurm.env.items():
        monkeypatch.setenv(name, str(value))


def test_the_grace_is_the_partitions_or_else_kill_wait(in_slurm):
    assert (cluster.grace_s("learn"), cluster.grace_s("missing")) == (60, 30)


def test_a_save_that_fits_changes_nothing_and_one_that_does_not_takes_a_twentieth(in_slurm, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_JOB_PARTITION", "learn")
    grace = Grace(120, (said := []).append)
    grace.interval_s((1, 40), 0)
    grace._asking.join()

    assert (grace.interval_s((1, 40), 0), said) == (math.inf, [])
    assert grace.interval_s((10, 55), 0) == 200
    assert "60 s of grace" in said[0]


def test_slow_steps_are_each_saved_and_the_run_says_so(slurm, shell, project):
    write_project(
        project, CODE, scheduler={"mode": "slurm", "slurm": {"signal_lead_s": 2}}, recovery={"keep": 9}
    )
    shell.reprise("run", "config.yaml")
    run = Run.appearing_in(project / "runs")

    assert run.folder.checkpoints(0).steps()[-2:] == [4, 5]
    assert "So it saves more often" in warnings_of(run)
