import shutil

import torch

from tests.support.user import REPOSITORY, Run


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
