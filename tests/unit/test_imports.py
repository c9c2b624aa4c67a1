"""What the import linter cannot see: what is loaded at run time."""

import subprocess
import sys

import pytest

from tests.support.without_prefect import write_files


@pytest.mark.parametrize(
    ("modules", "forbidden"),
    [
        ("prefect_reprise.flows.reproduce, prefect_reprise.flows.nodes", "torch"),
        ("prefect_reprise.tasks.batch_job, rank_runtime.supervisor.slots.slot", "torch prefect dask"),
        ("prefect_reprise.tasks.pipeline", "torch prefect dask"),
        ("prefect_reprise.cli.app, prefect_reprise.cli.follow", "torch prefect dask boto3"),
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


@pytest.mark.parametrize("init", ["tasks/__init__.py", "README"], ids=["package", "plain folder"])
@pytest.mark.parametrize("order", [1, -1], ids=["theirs first", "ours first"])
def test_a_projects_own_tasks_and_flows_stay_its_own(project, init, order):
    write_files(project, {init: "", "tasks/find.py": "WHOSE = 'theirs'", "flows.py": "WHOSE = 'theirs'"})
    imports = ["import flows, tasks.find", "import prefect_reprise.tasks.find as ours"][::order]
    code = "; ".join([*imports, "print(tasks.find.WHOSE, flows.WHOSE, ours.find_run.__name__)"])

    assert subprocess.check_output([sys.executable, "-c", code], cwd=project) == b"theirs theirs find_run\n"
