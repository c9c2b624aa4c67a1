import re
import shutil

import torch

from tests.support.faulty import history
from tests.support.user import REPOSITORY, Run, finish
from tests.support.waiting import wait_for

# Until the test lets go, each step from the fourth epoch on is slow.
CRAWL = """        points, sums = batch
        __import__("time").sleep(self.current_epoch >= 3 and os.path.exists({flag!r}))
"""


def test_the_example_is_preempted_and_resumes(slurm, shell, project, tmp_path):
    shutil.copytree(REPOSITORY / "examples", project / "examples")
    script, flag = project / "examples/lightning_script/train.py", tmp_path / "crawl"
    script.write_text(
        script.read_text().replace("        points, sums = batch\n", CRAWL.format(flag=str(flag)))
    )
    flag.touch()
    command = shell.start("reprise", "run", "examples/lightning_script/config.yaml")
    run = Run.appearing_in(project / "runs")
    wait_for(lambda: run.folder.attempt(0, 0).log(0).exists() and "epoch 3" in run.log(), "the fourth epoch")
    urgent = slurm.occupy("urgent")
    wait_for(lambda: slurm.queue()[urgent] == "RUNNING", "the urgent job")
    flag.unlink()
    slurm.call("scancel", urgent)
    finish(command)

    assert history(run) == [("interrupted", "preemption", "requeue"), ("succeeded", "none", "finish")]
    epochs = [int(number) for number in re.findall(r"^epoch (\d+)", run.log(attempt=1), re.MULTILINE)]
    assert epochs == list(range(max(3, epochs[0]), 12))
    torch.testing.assert_close(torch.load(run.folder.work(0) / "final.pt")["linear.weight"], torch.ones(1, 4))
