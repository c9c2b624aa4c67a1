import json
import os

import pytest

from rank_runtime.record.entries import Claim
from rank_runtime.record.files import read_yaml
from tests.support.user import Run, finish
from tests.support.waiting import free_ports, wait_for
from tests.support.without_prefect import write_project

TRIVIAL = """
class Runner:
    def run(self):
        report(gpus=os.environ.get("CUDA_VISIBLE_DEVICES"), word=os.environ.get("WORD"))
"""
ON_SLURM = {"scheduler": {"mode": "slurm"}}


def test_a_dry_run_needs_nothing_and_writes_nothing(shell, project):
    write_project(project, "", reducer=True, scheduler={"mode": "slurm", "num_array_jobs": 2, "num_nodes": 3})
    (project / "mine.py").unlink()
    plan = shell.json(
        "run", "-c", "config.yaml", "job.scheduler.slurm.partition=far", "--tags", "a", "b", "--dry-run"
    )

    assert [(each["index"], each["tags"]) for each in plan["elements"]] == [(0, ["a", "b"]), (1, ["a", "b"])]
    assert plan["elements"][0]["config"]["runner"] == {"_target_": "mine.Runner"}
    assert ["--nodes=3" in script for script in plan["scripts"]] == [True, False]
    assert os.listdir(project) == ["config.yaml"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            ["run", "config.yaml", "job.scheduler.slurm.partition=lern"],
            "Set job.scheduler.slurm.partition",
        ),
        (["run", "config.yaml", "job.scheduler.slurm.time=3-0"], "would wait for ever"),
        (["run", "config.yaml", "job.scheduler.slurm.time=2"], "would interrupt the job as it starts"),
        (["run", "config.yaml", "job.scheduler.slurm.constraint=none"], "Invalid feature specification"),
        (
            ["run", "config.yaml", "job.scheduler.slurm.constraint=none", "--detach"],
            "Invalid feature specification",
        ),
        (["run", "config.yaml", "--detatch"], "--detatch"),
        (["run", "config.yaml", "--tags", "a", "job.seed=1"], "Put overrides before --tags"),
        (["run"], "Name a config file"),
        (["status", "nowhere"], "There is no run nowhere"),
    ],
)
def test_bad_input_is_refused_briefly_and_queues_nothing(slurm, shell, project, arguments, words):
    write_project(project, TRIVIAL, **ON_SLURM)
    done = shell.reprise(*arguments, "--json", code=2)

    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert isinstance(json.loads(done.stdout), dict)
    assert not slurm.queue()


def test_a_failing_setup_line_ends_the_run_with_its_words(slurm, shell, project):
    write_project(project, TRIVIAL, scheduler={"mode": "slurm", "slurm": {"setup": ["module-not-here load"]}})

    assert "module-not-here: command not found" in shell.reprise("run", "config.yaml", code=1).stderr
    assert len(Run.appearing_in(project / "runs").job_ids()) == 1


@pytest.mark.long
def test_one_allocation_serves_element_after_element(slurm, shell, project):
    comment = 'a "b" \\ #c $(d)'
    options = {
        "gpus_per_node": 1,
        "setup": ["export WORD=$SLURM_JOB_ID"],
        "additional_parameters": {"comment": comment},
    }
    scheduler = {"mode": "slurm", "num_array_jobs": 3, "max_parallel": 1, "slurm": options}
    write_project(project, TRIVIAL, scheduler=scheduler, run_dir="100%j 'odd\" #/runs")
    inside_a_job = shell.with_(
        SLURM_JOB_ID="999", SLURM_NTASKS="64", SLURM_CPU_BIND="mask_cpu:0x100", RANK="5"
    )
    summary = inside_a_job.json("run", "config.yaml")

    run = Run(summary["run_dir"])
    (job_id,) = run.job_ids()
    assert [run.result(f"{element}-0.json") for element in range(3)] == [{"gpus": "0", "word": job_id}] * 3
    assert run.ledger.get(Claim, 1, 0).time > run.outcomes(0)[0].time
    assert slurm.call("squeue", "-h", "-t", "all", "-j", job_id, "-o", "%k").strip() == comment
    assert "element 2, attempt 0: succeeded" in run.folder.allocation_log(0).read_text()
    assert summary["record"] is None


def test_the_users_exception_fails_the_command_and_the_reducer_does_not_run(shell, project):
    code = "class Runner:\n def run(self): raise KeyError('[bold]x')\nclass Reducer:\n def reduce(self): ..."
    write_project(project, code, reducer=True, recovery={"max_restarts": 0})
    done = shell.reprise("run", "config.yaml", code=1)

    first, *rest = done.stderr.splitlines()
    assert first.startswith("element 0 failed: rank 0 on ")
    assert first.endswith("KeyError: '[bold]x'")
    assert [line for line in rest if "File " in line and "mine.py" not in line] == []
    assert "the record stays local" in done.stdout
    assert "private Prefect server at http://127.0.0.1" in done.stdout
    summary = shell.json("status", Run.appearing_in(project / "runs").root)
    assert (summary["state"], summary["reducer"]["attempts"]) == ("failed", 0)


def test_detach_and_follow_the_logs(shell, project, tmp_path):
    code = f"""
    class Runner:
        def run(self):
            print("attempt", rt.context().attempt, "of rank", rt.context().rank)
            dist.barrier()
            while not os.path.exists("{tmp_path}/go"):
                time.sleep(0.1)
            assert not first_attempt()
    """
    write_project(project, code, ranks=2)
    summary = shell.json("run", "config.yaml", "--detach")
    assert summary["state"] in ("pending", "running")
    logs = shell.start("reprise", "logs", summary["run_id"], "--rank", "1", "--follow")
    assert logs.stdout.readline() == "attempt 0 of rank 1\n"
    (tmp_path / "go").touch()

    assert finish(logs).stdout.endswith("attempt 1 of rank 1\n")
    assert "has ranks 0 to 1" in shell.reprise("logs", summary["run_id"], "--rank", "2", code=2).stderr
    wait_for(lambda: not Run(summary["run_dir"]).flows(), "the flow to end")
    assert read_yaml(Run(summary["run_dir"]).folder.launch_info_file)["cmd"] == "reprise run config.yaml"


@pytest.mark.long
def test_a_configured_server_is_used_and_never_stopped(deployed, shell, project, tmp_path):
    write_project(project, TRIVIAL)
    own = {"REPRISE_HOME": str(tmp_path / "home"), "PREFECT_HOME": str(tmp_path / "prefect")}
    guest = shell.with_(**own, PREFECT_API_URL=deployed.url, PREFECT_API_AUTH_STRING=deployed.password)
    run = Run(guest.json("run", "config.yaml")["run_dir"])

    assert guest.json("down") == {"stopped": [], "running": []}
    assert deployed.final_state(deployed.flow_run_of(run))["type"] == "COMPLETED"
    nobody = f"http://127.0.0.1:{free_ports(1)[0]}/api"
    refused = guest.with_(PREFECT_API_URL=nobody).reprise("run", "config.yaml", code=1)
    assert f"The Prefect server at {nobody} cannot be used" in refused.stderr


@pytest.mark.long
def test_a_rerun_with_no_store_and_nothing_to_compare_is_unverifiable_and_joins_the_history(shell, project):
    write_project(project, "class Runner:\n def run(self): print('hello')", group="quiet")
    run_id = shell.json("run", "config.yaml")["run_id"]
    verdict = shell.json("rerun", run_id, code=4)

    assert (verdict["verdict"], verdict["first_divergence"]) == ("unverifiable", None)
    runs = shell.json("history", "demo/quiet")["runs"]
    assert [(each["rerun_of"], each["verdict"]) for each in runs] == [(None, None), (run_id, "unverifiable")]
