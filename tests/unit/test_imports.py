"""What the import linter cannot see: what is loaded at run time."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("modules", "forbidden"),
    [
        (
            "prefect_reprise.flows.train, prefect_reprise.cli.app, prefect_reprise.tasks.launch.dask_cluster",
            "torch",
        ),
        ("rank_runtime.supervisor.main, rank_runtime.supervisor.slot", "torch prefect dask"),
        (
            "prefect_reprise.cli.app, prefect_reprise.tasks.status.summary, prefect_reprise.tasks.control",
            "torch prefect dask boto3",
        ),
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
