"""`reprise launch`."""

import json
import shutil

import pytest

from prefect_reprise.tasks.compat.mpi_launcher import DEFAULT_FILE, ExperimentRequest
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.runs.launch import draft_plan, plan_run
from rank_runtime.errors import BadInput
from tests.support.user import PROJECTS, Run
from tests.support.wandb_files import offline_run_of


@pytest.fixture(autouse=True)
def experiment_project(project):
    shutil.copytree(PROJECTS / "experiment", project, dirs_exist_ok=True)


def seen(run, rank, element=0):
    return json.loads((run.folder.work(element) / f"seen-{rank}.json").read_text())


@pytest.mark.long
def test_four_ranks_under_mpirun_in_an_array_of_the_users_own(shell, mpirun):
    words = ["launch", "--array", "sweep.yaml", "--tags", "last", "--job_type", "search"]
    words += ["--config", "uses_mpi=true", "agent.env.mpi_repeat=2"]
    in_array = shell.with_(SLURM_ARRAY_TASK_ID="2", LOGLEVEL="debug")
    run = Run(in_array.json(*words, under=[*mpirun, "-n", "4"])["run_dir"])

    assert list(run.folder.elements) == [1]
    assert [seen(run, rank, 1)["env"] for rank in range(4)] == seen(run, 3, 1)["all"] == ["a", "a", "b", "b"]
    assert seen(run, 3, 1)["is_global"]
    assert seen(run, 3, 1)["config"] == {
        "call": "train",
        "uses_mpi": True,
        "template": "${left.alone}",
        "task_id": 2,
        "agent": {"_target_": "not.for.hydra", "size": 3, "layers": [9], "env": {"name": "b"}},
    }
    assert "a detail" in run.log(element=1)
    logged = offline_run_of(run, 1)
    assert (list(logged.run.tags), logged.run.job_type) == (["big", "first", "last"], "search")
    assert logged.config["agent"]["env"]["mpi_repeat"] == 2
    assert ([row["reward"] for row in logged.history], logged.summary["mpi_size"]) == ([3], 4)
    assert (run.folder.wandb(1) / "wandb-run-local").read_text() == logged.run.run_id


@pytest.mark.long
def test_on_slurm_comm_world_spans_the_ranks_of_each_element(slurm, shell, mpirun):
    shape = ["mode=slurm", "num_nodes=2", "max_parallel=1", "mpi=pmix"]
    words = ["launch", "--array", "sweep.yaml", "--subset", "0", "3", "--config", "uses_mpi=true"]
    summary = shell.json(*words, *(f"job.scheduler.{each}" for each in shape))

    run = Run(summary["run_dir"])
    assert [seen(run, 1, element)["all"] for element in (0, 3)] == [["a", "b"]] * 2
    assert offline_run_of(run, 3).summary["slurm_jobid"] == summary["elements"][1]["job_id"]
    assert "allocation-0000.log" in offline_run_of(run, 3).files


def test_a_world_of_one_is_never_silent(shell, mpirun):
    done = shell.reprise("launch", "--config", "uses_mpi=true", "job.scheduler.ranks_per_node=2", code=2)

    assert "Start it as `mpirun -n 2 reprise launch" in done.stderr


def request(project, *overrides, **options):
    return ExperimentRequest(DEFAULT_FILE, overrides, str(project), **options)


def test_the_command_line_beats_every_layer_and_a_plain_value_beats_a_split(project):
    texts = ["agent.size=7", "agent.env=plain", "note=a: b #c", "rate=1e-3", "limit=12:00:00", "list=[1, b]"]
    plan = draft_plan(request(project, *texts, array="sweep.yaml"), Site())
    configs = [plan.configs.of(index)["runner"]["config"] for index in range(4)]

    assert [(each["task_id"], each["agent"]["size"], each["agent"]["env"]) for each in configs] == [
        (task_id, 7, "plain") for task_id in (1, 2, 3, 4)
    ]
    assert [configs[0][key] for key in ("note", "rate", "limit", "list")] == [
        "a: b #c",
        0.001,
        "12:00:00",
        [1, "b"],
    ]
    assert "note is set by a layer, but no layer below has it." in plan.warnings


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda project: request(project, array="sweep.yaml").for_array_task(0), "task ids count from 1"),
        (
            lambda project: request(project, array="sweep.yaml", subset=[1, 3]).for_array_task(3),
            "Use --array=1-2",
        ),
        (lambda project: request(project, "call="), "has no `call`"),
        (lambda project: request(project, "size"), "write KEY=VALUE"),
        (lambda project: request(project, entry="experimant.Experiment"), "Did you mean experiment?"),
        (lambda project: request(project / "configs"), "Run this in the project's top folder"),
    ],
)
def test_bad_input_is_refused(project, make, message):
    with pytest.raises(BadInput) as refusal:
        plan_run(make(project))

    assert message in str(refusal.value)
