"""Every way to launch gives the same bits."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from rank_runtime.record.entries import Allocation
from rank_runtime.record.files import read_yaml
from tests.support.user import REPOSITORY, Run, finish
from tests.support.waiting import free_ports, wait_for
from tests.support.without_prefect import carry_out, prepare, write_files, write_project

SHORT = ["runner.num_steps=8", "job.scheduler.max_parallel=1", "job.scheduler.reducer.ranks_per_node=1"]
EXAMPLE = ["run", "examples/language_model/nightly.yaml", *SHORT]
ONE_RANK = ["job.scheduler.num_nodes=1", "job.scheduler.mode=slurm"]
# Writes down the jobs that a SLURMCluster holds when it is closed.
RECORDS_THE_CLUSTERS_JOBS = """
import os, sys
if "prefect_reprise.background" in sys.orig_argv:
    from dask_jobqueue import SLURMCluster

    def close(cluster, *args, close=SLURMCluster.close):
        with open(os.environ["JOBS_FILE"], "a") as file:
            print(*(job.job_id for job in cluster.workers.values()), file=file)
        return close(cluster, *args)

    SLURMCluster.close = close
"""
same_process = pytest.mark.xdist_group("launchers")


def torchrun(num_ranks):
    place = ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    return [
        Path(sys.executable).with_name("torchrun"),
        *place,
        f"--nproc-per-node={num_ranks}",
        "--no-python",
    ]


def weights(run):
    return [torch.load(run.folder.results / f"model-{element}.pt") for element in (0, 1)]


@pytest.fixture(scope="module")
def local_run(tmp_path_factory):
    project = tmp_path_factory.mktemp("local")
    shutil.copytree(REPOSITORY / "examples", project / "examples")
    shutil.copy(project / EXAMPLE[1], project / "config.yaml")
    return carry_out(prepare(project, *SHORT, "job.scheduler.mode=local"))


@pytest.fixture
def same_as_local(local_run, project):
    shutil.copytree(REPOSITORY / "examples", project / "examples")

    def check(summary, launcher):
        run = Run(summary["run_dir"])
        assert list(run.root.parent.iterdir()) == [run.root]
        assert (run.folder.facts.launcher, summary["reducer"]["state"]) == (launcher, "succeeded")
        torch.testing.assert_close(weights(run), weights(local_run), rtol=0, atol=0)
        assert run.result("held_out.json") == local_run.result("held_out.json")
        return run

    return check


def nodes_of(run):
    return {read_yaml(run.folder.cluster_env(0, rank))["node"] for rank in (0, 1)}


@same_process
def test_dask(slurm, shell, same_as_local, tmp_path):
    write_files(tmp_path / "hook", {"sitecustomize.py": RECORDS_THE_CLUSTERS_JOBS})
    jobs_file = tmp_path / "jobs"
    hooked = shell.with_(PYTHONPATH=str(tmp_path / "hook"), JOBS_FILE=str(jobs_file))
    blocker = slurm.occupy("urgent")  # A job that ends before the flow is there queues the reducer by itself.
    command = hooked.start("reprise", *EXAMPLE, "--json")
    wait_for(Run.appearing_in(shell.cwd / "runs").folder.dask_connection_file.exists, "the flow")
    slurm.call("scancel", blocker)
    summary = json.loads(finish(command).stdout)
    run = same_as_local(summary, "dask")

    array_job, reducer_job = run.job_ids()
    assert jobs_file.read_text().split() == [array_job, reducer_job]
    assert [element["job_id"] for element in summary["elements"]] == [array_job] * 2
    assert (summary["reducer"]["job_id"], len(nodes_of(run))) == (reducer_job, 2)


@same_process
def test_sbatch(slurm, shell, deployed, same_as_local):
    summary = shell.json(*EXAMPLE, "job.scheduler.launcher=sbatch")
    run = same_as_local(summary, "sbatch")

    array, _ = run.job_ids()
    assert [element["job_id"] for element in summary["elements"]] == [f"{array}_0", f"{array}_1"]
    assert run.ledger.last_claim(1).time > run.outcomes(0)[0].time
    assert run.ledger.get(Allocation, 2).dependency == f"afterok:{array}"
    assert run.ledger.get(Allocation, 2).time < run.outcomes(0)[0].time
    deployed.wait_for_tasks(
        deployed.flow_run_of(run), dict.fromkeys(["element 0", "element 1", "reduce"], "Completed")
    )


@same_process
@pytest.mark.long
def test_bash_inside_salloc(slurm, shell, same_as_local):
    summary = shell.json(*EXAMPLE, "job.scheduler.launcher=bash", under=["salloc", "--nodes=2"])

    assert len(nodes_of(same_as_local(summary, "bash"))) == 2
    assert "this shell is in none" in shell.reprise(*EXAMPLE, "job.scheduler.launcher=bash", code=2).stderr


@same_process
def test_started_by_torchrun(shell, same_as_local):
    summary = shell.json(*EXAMPLE, *ONE_RANK, under=torchrun(2))

    same_as_local(summary, "external")
    assert any("--shutdown-timeout=600" in text for text in summary["warnings"])


@same_process
def test_started_by_srun(slurm, shell, same_as_local):
    summary = shell.json(*EXAMPLE, *ONE_RANK, under=["srun", "--nodes=2", "--ntasks=2"])

    assert len(nodes_of(same_as_local(summary, "external"))) == 2


@same_process
@pytest.mark.long
def test_started_by_mpirun(shell, mpirun, same_as_local):
    same_as_local(shell.json(*EXAMPLE, *ONE_RANK, under=[*mpirun, "-n", "2"]), "external")


def test_bad_input_ends_every_started_rank_and_is_said_once(slurm, shell, project):
    write_project(project, "")
    done = shell.reprise("run", "config.yaml", "job.sed=1", under=["srun", "--ntasks=3"], code=2)

    assert done.stderr.count("Did you mean job.seed?") == 1


@pytest.mark.long
def test_started_ranks_save_on_a_signal_and_resume(slurm, shell, project):
    code = """
    class Runner:
        def run(self):
            state = rt.state(seen=[])
            for step in rt.steps(10**6 if first_attempt() else 0):
                state.seen.append(step)
                time.sleep(0.1)
            report(seen=state.seen)
    """
    write_project(project, code)
    srun = ["srun", "--ntasks=2"]
    command = shell.start("reprise", "run", "config.yaml", under=srun)
    run = Run.appearing_in(project / "runs")
    run.wait_for_step(3)
    slurm.call("scancel", "--signal=USR2", *slurm.queue())

    assert f"reprise resume {run.root.name}" in finish(command, 1).stdout
    assert "Start `reprise resume` in the same way" in shell.reprise("resume", run.root, code=2).stderr
    shell.reprise("resume", run.root, under=srun)
    assert run.result("0-1.json") == {"seen": list(range(run.heartbeat(attempt=1).first_step))}
    assert run.heartbeat(attempt=1).first_step >= 3


@pytest.mark.long
def test_a_rank_submits_a_run_of_its_own_in_another_environment(slurm, shell, project, tmp_path, own_torch):
    """As training code does for evaluations. The environment has what makes a folder conda's."""
    environment = tmp_path / "my env"
    shell.call("python", "-m", "venv", "--without-pip", environment)
    (environment / "conda-meta").mkdir()
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join([str(REPOSITORY), *filter(None, sys.path)]))
    (packages / "only_there.py").touch()
    inner = [
        f"job.scheduler.environment={environment}",
        f"job.run_dir={tmp_path}/inner/runs",
        "job.call=evaluate",
    ]
    code = f"""
    import subprocess

    class Runner:
        def run(self):
            subprocess.run({[str(shell.bin_folder / "reprise"), "run", "config.yaml", *inner, "--detach"]}, check=True)

        def evaluate(self):
            import only_there
            report(prefix=sys.prefix, conda=os.environ["CONDA_PREFIX"], job=os.environ["SLURM_JOB_ID"])
    """
    write_project(project, code, scheduler={"mode": "slurm", "launcher": "sbatch"})
    outer = Run(shell.json("run", "config.yaml")["run_dir"])
    run = Run.appearing_in(tmp_path / "inner/runs")
    wait_for(lambda: run.ledger.run_state().is_final and not run.flows(), "the inner run")

    assert run.job_ids() != outer.job_ids()
    assert run.result("0-0.json") == {
        "prefix": str(environment),
        "conda": str(environment),
        "job": run.job_ids()[0],
    }
    refused = shell.reprise("run", "config.yaml", "job.scheduler.environment=nowhere", code=2)
    assert "Name a venv or conda folder" in refused.stderr
