"""What the import linter cannot see: what is loaded at run time."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("modules", "forbidden"),
    [
        ("flows.train, flows.cli.app, tasks.launchers.dask_cluster", "torch"),
        ("rank_runtime.supervisor.main, rank_runtime.supervisor.slot", "torch prefect dask"),
        ("flows.cli.app, tasks.report.status, tasks.control", "torch prefect dask boto3"),
        (
            "tests.support.without_prefect, tests.support.faulty, rank_runtime.training.start_up",
            "prefect dask",
        ),
    ],
)
def test_heavy_libraries_stay_where_they_belong(modules, forbidden, pytestconfig):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", code], text=True, cwd=pytestconfig.rootpath
    ).split()

    assert not set(forbidden.split()) & set(loaded)
