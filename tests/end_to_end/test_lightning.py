import shutil

import pytest

from tests.support.faulty import history
from tests.support.user import REPOSITORY, Run, finish
from tests.support.waiting import wait_for

# Until the test lets go, each step from the fourth epoch on is slow.
STEP = "        return self.error(batch)\n"
CRAWL = """        __import__("time").sleep(self.current_epoch >= 3 and __import__("os").path.exists({flag!r}))\n"""


@pytest.mark.long
def test_the_example_is_preempted_on_slurm_and_goes_on_from_that_step(slurm, shell, project, tmp_path):
    script, flag = project / "train.py", tmp_path / "crawl"
    shutil.copy(REPOSITORY / "examples/lightning_script/train.py", script)
    script.write_text(script.read_text().replace(STEP, CRAWL.format(flag=str(flag)) + STEP))
    flag.touch()
    command = shell.with_own_torch().start(
        "reprise", "run", "train.py", "job.scheduler.ranks_per_node=2", "--", "--devices=2"
    )
    run = Run.appearing_in(project / "runs")
    run.wait_for_step(13)
    urgent = slurm.occupy("urgent")
    wait_for(lambda: slurm.queue()[urgent] == "RUNNING", "the urgent job")
    flag.unlink()
    slurm.call("scancel", urgent)
    said = finish(command).stdout

    assert history(run) == [("interrupted", "preemption", "requeue"), ("succeeded", "none", "finish")]
    assert 0 <= run.heartbeat(attempt=0).step - run.heartbeat(attempt=1).first_step <= 2
    assert run.proofs() == ["exact"]
    assert [row["step"] for row in run.metrics()] == list(range(32))
    assert "32/32" in said
    assert "exact: the state is as it was saved" in said
    assert "val_loss" in said
