import fcntl

import pytest

from tests.support.faulty import Trial
from tests.support.user import Run


@pytest.fixture
def trial(slurm, shell):
    return Trial(shell)


@pytest.fixture(scope="session")
def clean(services, cluster, shared):
    """The run to which nothing happened, on cold ranks. The first test process that needs it makes it for all."""
    folder = shared / "clean" / "project"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "runs").exists():
            trial = Trial(services.with_(cwd=folder, **cluster.env).with_own_torch())
            trial.start("job.recovery.checkpoint_every_steps=null", "job.scheduler.warm=false")
            trial.finish()
    run = Run.appearing_in(folder / "runs")
    assert len(run.outcomes()) == 1
    return run
