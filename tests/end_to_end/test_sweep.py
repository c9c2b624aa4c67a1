import shutil

import pytest
import torch

from tests.support.user import REPOSITORY, Run
from tests.support.without_prefect import write_project


def test_the_grid_example(shell, project):
    shutil.copytree(REPOSITORY / "examples", project / "examples")
    command = ["run", "examples/language_model/small.yaml", "--array", "examples/language_model/grid.yaml"]
    rows = [line.split() for line in shell.reprise(*command, "--dry-run").stdout.splitlines()]
    assert ["element", "job.tags", "runner.model.width", "runner.model.dropout"] in rows
    assert ["2", "['narrow',", "'dropout']", "32", "0.2"] in rows
    summary = shell.json(*command, "--subset", "1,2")

    run = Run(summary["run_dir"])
    assert [element["index"] for element in summary["elements"]] == [1, 2]
    widths = [torch.load(run.folder.results / f"model-{each}.pt")["bytes.weight"].shape[1] for each in (1, 2)]
    assert widths == [64, 32]


@pytest.mark.long
def test_in_a_large_sweep_only_the_first_short_elements_and_those_that_fail_get_tasks(
    shell, deployed, project
):
    code = "class Runner:\n def run(self): assert rt.context().element != 140"
    write_project(project, code, scheduler={"num_array_jobs": 150, "max_parallel": 1})
    said = shell.reprise("run", "config.yaml", "job.recovery.max_restarts=0", code=1).stdout
    flow_run = deployed.flow_run_of(Run.appearing_in(project / "runs"))

    deployed.wait_for_tasks(
        flow_run, {"element 99": "Completed", "element 140": "Failed", "publish": "Completed"}
    )
    assert len(deployed.tasks(flow_run)) < 130
    assert ("of 150 elements have succeeded" in said, said.count("\n") < 70) == (True, True)
