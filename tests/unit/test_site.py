"""What a site denies, where no daemon is needed to show it."""

import errno
import os
import time
from dataclasses import asdict
from pathlib import Path

import pytest

from prefect_reprise.tasks.compat.stool import StoolRequest
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.runs.launch import draft_plan
from prefect_reprise.tasks.schedulers import bad_nodes
from prefect_reprise.tasks.schedulers.batch_script import submit_environment
from rank_runtime.backoff import Backoff
from rank_runtime.errors import BadInput
from rank_runtime.record import files
from rank_runtime.record.collectives import GroupPosition, StuckCollective, find_stuck_collective
from rank_runtime.slurm.reasons import fix_for_pending, fix_for_refusal, refusal_passes


@pytest.fixture
def site_file(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path))
    return tmp_path / "site.yaml"


def job_of_project(project, text=""):
    (project / "config.yaml").write_text(f"script: {{module: this}}\n{text}")
    return draft_plan(Request("config.yaml", [], str(project)), Site()).job


@pytest.mark.parametrize("heading", ["job.", ""])
def test_the_site_file_is_the_lowest_layer(site_file, project, monkeypatch, heading):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    lines = ["run_dir: ${oc.env:SCRATCH}/runs", "scheduler.slurm: {account: ours, partition: 100, qos: long}"]
    site_file.write_text("".join(f"{heading}{line}\n" for line in lines))
    job = job_of_project(project, "job: {scheduler: {slurm: {qos: short}}}")
    stool = draft_plan(
        StoolRequest.from_arguments(
            ["model_conf=config.yaml", "nodes=1", "name=a", "dump_dir=d"], project_dir=str(project)
        ),
        Site(),
    )

    assert job.run_dir == "/scratch/me/runs"
    assert [
        (each.account, each.partition, each.qos) for each in (job.scheduler.slurm, stool.job.scheduler.slurm)
    ] == [
        ("ours", "100", "short"),
        ("ours", "100", "long"),
    ]


@pytest.mark.parametrize(
    "text",
    ["job: {run_dri: a}", "job: {}\nrunner: {a: 1}", "job: 3", "- a", "job: {store: {url: a}}", "a: [b"],
)
def test_a_mistake_in_the_site_file_names_it(site_file, project, text):
    site_file.write_text(text)

    with pytest.raises(BadInput, match=r"site\.yaml"):
        job_of_project(project)


@pytest.mark.parametrize(
    ("reason", "key"),
    [
        *(
            (each, "slurm.time")
            for each in ("AssocMaxWallDurationPerJobLimit", "PartitionTimeLimit", "QOSMaxGRESMinutesPerJob")
        ),
        *(
            (each, "num_nodes")
            for each in ("QOSMaxGRESPerJob", "AssocMaxCpuPerNode", "QOSMinGRES", "PartitionConfig")
        ),
        ("AccountNotAllowed", "slurm.account"),
        ("InvalidQOS", "slurm.qos"),
    ],
)
def test_reasons_that_waiting_cannot_cure(reason, key):
    assert key in fix_for_pending(reason, "learn")
    assert fix_for_pending(reason, "learn,urgent") is None


@pytest.mark.parametrize(
    "reason",
    [
        "Priority",
        "QOSMaxGRESPerUser",
        "AssocGrpGRES",
        "MaxJobsPerAccount",
        "BeginTime",
        "ReqNodeNotAvail, Reserved",
        "FromTheFuture",
    ],
)
def test_reasons_that_pass(reason):
    assert fix_for_pending(reason, None) is None


def test_refusals():
    assert all(
        map(
            refusal_passes,
            [
                "Resource temporarily unavailable",
                "QOSMaxSubmitJobPerUserLimit",
                "System submissions disabled",
            ],
        )
    )
    assert not refusal_passes("You must name an account. Please try again")
    assert "slurm.account" in fix_for_refusal("Invalid account or account/partition combination specified")


def test_a_job_passes_on_neither_its_gpus_nor_its_scratch_folder_nor_another_cluster():
    own = {"CUDA_VISIBLE_DEVICES": "1", "TMPDIR": "/local/7"}

    assert submit_environment("", own | {"SLURM_CLUSTERS": "other", "SBATCH_CLUSTERS": "other"}) == own
    assert submit_environment("", own | {"SLURM_JOB_ID": "7"}) == {}


def test_a_stale_file_handle_passes(tmp_path, monkeypatch):
    (tmp_path / "a.json").write_text("1")
    errors, read_bytes = [OSError(errno.ESTALE, os.strerror(errno.ESTALE))], Path.read_bytes

    def read_once_stale(path):
        if errors:
            raise errors.pop()
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", read_once_stale)
    assert (files.read_json(tmp_path / "a.json"), errors) == (1, [])


def test_an_hour_of_waiting_takes_few_polls(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    backoff, pauses = Backoff(0.1, 60), []
    while clock[0] < 3600:
        pauses.append(backoff.pause_s)
        clock[0] += pauses[-1]
    backoff.reset()

    assert (pauses[0], pauses[-1], backoff.pause_s) == (0.1, 60, 0.1)
    assert len(pauses) < 200


def test_a_bad_node_is_forgotten_after_a_day(site_file):
    for name, hours in (("old", 25), ("new.cluster", 23)):
        node = bad_nodes.AvoidedNode(name, "why", time.time() - hours * 3600, "run")
        files.write_json(bad_nodes.folder() / f"{name}.json", files.with_version(asdict(node)))
    (bad_nodes.folder() / "damaged.json").write_text("{")

    assert list(bad_nodes.remembered()) == ["new.cluster"]


def test_the_rank_that_waits_nowhere_is_the_one_that_is_missing():
    """Rank 1 waits for rank 2 in their own group, and so is itself late for the collective of ranks 0 and 1."""
    reports = {
        0: {"a": GroupPosition([0, 1], 5, 5, "all_reduce")},
        1: {"a": GroupPosition([0, 1], 4), "b": GroupPosition([1, 2], 9, 8, "all_gather")},
        2: {"b": GroupPosition([1, 2], 7)},
    }

    assert find_stuck_collective(reports) == StuckCollective(8, "all_gather", [2])
    assert find_stuck_collective({0: reports[0]}).missing == [1]
    assert find_stuck_collective({2: reports[2]}) is None


@pytest.mark.parametrize(
    "reason", ["launch failed requeued held", "launch_failure_limit_exceeded_requeued_held"]
)
def test_a_job_that_slurm_has_given_up_on_is_not_waited_for(reason):
    assert "given up" in fix_for_pending(reason, None)
