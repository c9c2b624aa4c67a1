"""A researcher's day, through the command line and on Slurm."""

import pytest

from tests.support.user import Run, finish
from tests.support.waiting import wait_for
from tests.support.without_prefect import write_project

CODE = """
class Runner:
    def __init__(self, lr=0, steps=4, hold=None):
        self.lr, self.steps, self.hold = lr, steps, hold

    def run(self):
        weight = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(weight.parameters(), lr=self.lr)
        rt.track(weight=weight, optimizer=optimizer)
        is_held = self.hold and rt.context().element < 2 and first_attempt()
        for step in rt.steps(10**6 if is_held else self.steps):
            rt.log(loss=optimizer.param_groups[0]["lr"])
            time.sleep(0.1 * bool(is_held))

class Reducer:
    def reduce(self):
        report(elements=list(rt.context().elements))
"""


@pytest.mark.long
def test_sweep_stop_some_elements_reduce_the_rest_rank_fork_and_clean(shell, slurm, project):
    write_project(project, CODE, reducer=True, scheduler={"mode": "slurm", "max_parallel": 1})
    command = shell.start("reprise", "run", "-m", "config.yaml", "+runner.lr=5,4,3,2,1", "+runner.hold=true")
    run = Run.appearing_in(project / "runs")
    run.wait_for_step(2)
    shell.reprise("cancel", "last", "--element", "0,2")
    run.wait_for_step(2, element=1)
    slurm.call("scancel", run.ledger.job_id(run.ledger.last_claim(1).allocation))

    assert "the other elements go on" in finish(command, code=1).stdout
    states = [row["state"] for row in shell.json("status", "last")["elements"]]
    assert states == ["cancelled", "failed", "cancelled", "succeeded", "succeeded"]
    assert run.folder.checkpoints(0).steps()
    wait_for(lambda: not slurm.queue(), "an empty queue")

    here = "job.scheduler.mode=local"
    reduced = shell.json("reduce", run.root.name[-6:], here)
    assert (reduced["parent"], Run(reduced["run_dir"]).result("0-0.json")) == (
        str(run.root),
        {"elements": [3, 4]},
    )

    best = shell.json("results", run.root, "--sort", "loss")["rows"][0]
    forked = shell.json(
        "fork", run.root, "--element", best["element"], "runner.lr=0.5", "+runner.steps=6", here
    )
    assert [(row["index"], row["step"], row["metrics"]) for row in forked["elements"]] == [
        (4, 6, {"loss": 0.5})
    ]
    assert (forked["parent"], forked["reducer"]["state"]) == (str(run.root), "succeeded")

    resumed = shell.json("resume", run.root, "--element", 2, code=1)
    assert [row["state"] for row in resumed["elements"]] == ["cancelled", *["succeeded"] * 4]
    assert shell.json("clean", run.root, "--yes")["freed_bytes"] > 0
    assert not run.root.exists()
