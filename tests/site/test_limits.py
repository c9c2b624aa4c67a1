"""An ordinary user meets the site's accounts and limits."""

import os
import socket
from pathlib import Path

import pytest

from prefect_reprise.doctor.slurm import check_slurm
from prefect_reprise.tasks.config import site as site_module
from prefect_reprise.tasks.config import slurm_site
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.config.slurm_site import SlurmSite
from prefect_reprise.tasks.schedulers.batch_script import request
from rank_runtime.config.elements import Stage
from rank_runtime.config.schema import Job
from rank_runtime.errors import BadInput
from rank_runtime.record.entries import Ended, Started
from tests.support.faulty import Trial, end_flow
from tests.support.hosts import USER
from tests.support.user import Run, finish
from tests.support.waiting import wait_for

ONE_RANK = ["job.scheduler.num_nodes=1", "job.scheduler.ranks_per_node=1", "+runner.num_epochs=1"]


@pytest.fixture
def closed_default_account(slurm):
    def set_default(account):
        slurm.call("sacctmgr", "-i", "modify", "user", USER, "set", f"DefaultAccount={account}")
        wait_for(
            lambda: f"DefAccount={account}" in slurm.call("scontrol", "show", "assoc_mgr", f"users={USER}"),
            account,
        )

    set_default("closed")
    yield
    set_default("research")


@pytest.mark.long
def test_the_first_day_in_an_empty_folder(closed_default_account, slurm, shell):
    site_file, two_nodes = Path(os.environ["REPRISE_HOME"], "site.yaml"), "job.scheduler.num_nodes=2"
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        shell = shell.with_(http_proxy=f"http://127.0.0.1:{proxy.getsockname()[1]}", no_proxy="", NO_PROXY="")
        assert shell.json("init")["site"] == str(site_file)
        proposed = site_file.read_text()
        site_file.unlink()
        refusal = shell.reprise("run", "train.yaml", code=2).stderr
        assert "You cannot submit under the account closed. Yours that can: research." in refusal

        site_file.write_text(proposed)
        checks = shell.json("doctor", "train.yaml", two_nodes)["checks"]
        assert {each["name"] for each in checks if each["state"] != "ok"} == {"partition", "bucket", "W&B"}
        too_long = shell.json("run", "train.yaml", two_nodes, "job.scheduler.slurm.time=5:00:00", code=2)
        assert "would wait for ever (QOSMaxWallDurationPerJobLimit)" in too_long["reason"]
        assert "The QOS normal allows 240 minutes." in too_long["reason"]
        assert "job.scheduler.slurm.time=..." in too_long["hint"]
        assert slurm.queue() == {}
        run = Run(shell.json("resume", too_long["run_id"], "job.scheduler.slurm.time=null")["run_dir"])

        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert [each.nodes for each in run.ledger.all(Started)] == ["n[1-2]"]
    assert run.metrics(rank=1)[-1]["values"]["val_loss"] < 0.05


@pytest.mark.long
def test_refusals_that_pass_and_a_cap_on_jobs_hold_up_an_array_that_has_no_flow(slurm, shell):
    trial = Trial(shell)
    refusal = "sbatch: error: Batch job submission failed: MaxJobCount limit reached"
    trial.wrap(
        "sbatch", f'[[ -e refused ]] && exec "$REAL" "$@"; touch refused; echo "{refusal}" >&2; exit 1'
    )
    trial.hold_at(5)
    array = ["launcher=sbatch", "num_array_jobs=4", "slurm.qos=short"]
    run = trial.start(
        *ONE_RANK, *(f"job.scheduler.{each}" for each in array), "+reducer._target_=trainer.Reducer"
    )
    wait_for(lambda: len(slurm.queue()) == 2, "the two jobs that the QOS allows")
    end_flow(run)
    assert "MaxJobCount" in finish(trial.command, 1).stdout
    trial.hurry()
    wait_for(lambda: not slurm.queue(), "the run's jobs to end")

    assert (run.ledger.run_state(), run.ledger.halt) == ("succeeded", None)
    assert not any(each.was_fruitless for each in run.ledger.all(Ended))


@pytest.fixture
def visible(cluster, monkeypatch):
    """The ordinary user's limits on a site that hides nothing, since root asks for them."""
    monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
    monkeypatch.setattr(slurm_site, "user_name", lambda: USER)
    return SlurmSite()


def job_with(num_nodes=1, num_array_jobs=1, device_type="cuda", **slurm):
    scheduler = {"mode": "slurm", "num_nodes": num_nodes, "num_array_jobs": num_array_jobs, "slurm": slurm}
    return Job(run_name="any", device_type=device_type, scheduler=scheduler)


@pytest.mark.parametrize(
    ("slurm_keys", "minutes"), [({}, 240), ({"qos": "short"}, 30), ({"partition": "urgent"}, 240)]
)
def test_defaults_fit_the_qos_and_the_memory_that_a_node_can_give(visible, slurm_keys, minutes):
    job = job_with(**slurm_keys)
    options = request(job, visible.usable_partition(job.scheduler.slurm), Stage.ARRAY)

    assert (options["time"], options["mem"]) == (minutes, "63000M")


@pytest.mark.parametrize(
    ("job", "name", "state", "words"),
    [
        (job_with(time=300), "request", "failed", "300 minutes, and the QOS normal allows 240"),
        (job_with(gpus_per_node=3), "request", "failed", "gpus_per_node"),
        (job_with(account="closed"), "account", "failed", "job.scheduler.slurm.account: research"),
        (
            job_with(num_array_jobs=21),
            "job counts",
            "warning",
            "the account research allows 20 submitted jobs",
        ),
    ],
)
def test_doctor_foresees_what_slurm_would_not_start(visible, job, name, state, words):
    (finding,) = [each for each in check_slurm(job, visible, has_reducer=False) if each.name == name]

    assert finding.state == state
    assert words in f"{finding.detail} {finding.fix}"


@pytest.mark.parametrize(
    ("has_cuda", "slurm_keys", "device", "warns"),
    [
        (True, {"gpus_per_node": 1, "partition": "hidden"}, "cuda", False),
        (True, {"partition": "hidden"}, "cuda", False),
        (True, {"gpus_per_node": 0}, "cpu", False),
        (False, {"additional_parameters": {"gres": "gpu:1"}}, "cpu", True),
        (False, {}, "cpu", False),
    ],
)
def test_a_config_that_asks_for_gpus_never_gets_the_cpu_in_silence(
    visible, monkeypatch, has_cuda, slurm_keys, device, warns
):
    monkeypatch.setattr(site_module, "torch_has_cuda", lambda: has_cuda)
    site = Site()

    assert site.complete_job(job_with(device_type="auto", **slurm_keys), Path()).device_type == device
    assert bool(site.warnings) == warns


@pytest.mark.parametrize(
    ("slurm_keys", "words"),
    [
        ({"partition": "lern"}, "no such partition. Did you mean learn?"),
        ({"time": "3-0"}, "partition learn allows 2880 minutes"),
    ],
)
def test_what_a_visible_partition_rules_out_is_refused_before_anything_is_queued(visible, slurm_keys, words):
    with pytest.raises(BadInput, match=words):
        Site().check(job_with(**slurm_keys), has_reducer=False)


def test_a_controller_that_is_down_does_not_make_a_login_node_a_workstation(tmp_path, monkeypatch):
    (tmp_path / "sinfo").write_text(
        "#!/bin/sh\necho 'Unable to contact slurm controller (connect failure)' >&2; exit 1"
    )
    (tmp_path / "sinfo").chmod(0o755)
    job = Job(run_name="any", scheduler={"mode": "auto"})
    assert Site().complete_job(job, Path()).scheduler.mode == "local"

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert Site().complete_job(job, Path()).scheduler.mode == "slurm"


@pytest.mark.long
def test_each_rank_sees_the_gpus_of_its_neighbours(slurm, shell, project):
    (project / "train.py").write_text("import os; print(os.environ['CUDA_VISIBLE_DEVICES'])")
    options = [
        "job.scheduler.ranks_per_node=2",
        "job.scheduler.warm=false",
        "+job.scheduler.slurm.additional_parameters.gpus_per_task=1",
    ]
    summary = shell.json("run", "train.py", *options)

    assert [Run(summary["run_dir"]).log(rank) for rank in (0, 1)] == ["0,1\n"] * 2
