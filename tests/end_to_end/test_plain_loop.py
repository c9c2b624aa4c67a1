"""The README's first example."""

import shutil

import pytest

from tests.support.faulty import history
from tests.support.user import REPOSITORY, Run, finish
from tests.support.waiting import wait_for

# Until the test lets go, each step from the fourth epoch on is slow.
STEP = "        optimizer.step()\n"
CRAWL = """        __import__("time").sleep(epoch >= 3 and __import__("os").path.exists({flag!r}))\n"""


@pytest.mark.long
def test_it_is_preempted_on_slurm_and_its_rerun_is_identical(slurm, shell, project, tmp_path):
    script, flag = project / "train.py", tmp_path / "crawl"
    shutil.copy(REPOSITORY / "examples/plain_loop/train.py", script)
    script.write_text(script.read_text().replace(STEP, CRAWL.format(flag=str(flag)) + STEP))
    flag.touch()
    command = shell.with_own_torch().start("reprise", "run", "train.py", "--", "--epochs", "300")
    run = Run.appearing_in(project / "runs")
    run.wait_for_step(25)
    urgent = slurm.occupy("urgent")
    wait_for(lambda: slurm.queue()[urgent] == "RUNNING", "the urgent job")
    flag.unlink()
    slurm.call("scancel", urgent)
    said = finish(command).stdout
    verdict = shell.reprise("rerun", "last").stdout
    print(said, verdict)

    assert history(run) == [("interrupted", "preemption", "requeue"), ("succeeded", "none", "finish")]
    assert (run.proofs(), run.heartbeat().step) == (["exact"], 2400)
    assert "identical" in verdict.split()
