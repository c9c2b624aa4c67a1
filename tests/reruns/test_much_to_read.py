"""Large files are compared on a node. The flow's own process stays small, and never loads torch."""

import json

import pytest

from rank_runtime.record.entries import Retired
from tests.support.faulty import Trial
from tests.support.user import Run, finish
from tests.support.waiting import free_ports, wait_for
from tests.support.without_prefect import carry_out, prepare, warnings_of, write_files, write_project

# The bytes of the two runs' files differ, so both must be opened to find that their weights do not.
SOURCE = """
class Runner:
    def run(self):
        ctx = rt.context()
        weights = {{f"layer{{index}}": torch.full((4 << 20,), float(index)) for index in range({size_mb} // 16)}}
        torch.save(weights | {{"run": ctx.run_id}}, ctx.results_dir / "model.pt")
"""
MEASURES_THE_FLOW = """
import atexit, json, os, sys
def report():
    peak_kb = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
    with open(os.environ["FLOW_FILE"], "w") as file:
        json.dump({"peak_mb": peak_kb >> 10, "has_torch": "torch" in sys.modules}, file)
if "prefect_reprise.background" in sys.orig_argv:
    atexit.register(report)
"""


def rerun_on_slurm(shell, project, size_mb, *options):
    write_project(project, SOURCE.format(size_mb=size_mb))
    write_files(project.parent / "hook", {"sitecustomize.py": MEASURES_THE_FLOW})
    original, measured = carry_out(prepare(project)), project.parent / "flow.json"
    shell = shell.with_(PYTHONPATH=str(project.parent / "hook"), FLOW_FILE=str(measured))
    verdict = shell.json("rerun", original.root, "job.scheduler.mode=slurm", *options)

    assert (verdict["verdict"], verdict["trained_state"]) == ("identical", "identical")
    flow = json.loads(wait_for(lambda: measured.exists() and measured.read_text(), "the flow to end"))
    print(flow)
    assert (flow["has_torch"], flow["peak_mb"] < 1024) == (False, True)
    return Run(verdict["run_dir"])


@pytest.mark.parametrize("size_mb", [272, pytest.param(2048, marks=pytest.mark.long)])
def test_the_comparison_runs_in_a_job_of_its_own(slurm, shell, deployed, project, size_mb):
    rerun = rerun_on_slurm(shell, project, size_mb)

    flow_run, (_, job_id) = deployed.flow_run_of(rerun), rerun.job_ids()
    deployed.assert_graph(
        flow_run, {"compare": {"restore record", "element 0"}, "publish": {"restore record", "compare"}}
    )
    assert f"runs in Slurm job {job_id}, on n" in deployed.logs(
        flow_run, deployed.tasks(flow_run)["compare"]["id"]
    )
    assert (slurm.job(job_id)["NumCPUs"], slurm.queue()) == ("1", {})


@pytest.mark.long
@pytest.mark.parametrize("fault", ["refused", "no way back"])
def test_without_a_worker_there_is_a_verdict_all_the_same(slurm, shell, project, fault):
    if fault == "refused":
        trial = Trial(shell)
        trial.wrap(
            "sbatch",
            'grep -q cpus-per-task=1 "${@: -1}" && { echo "sbatch: error: No" >&2; exit 1; }; exec "$REAL" "$@"',
        )
        rerun = rerun_on_slurm(trial.shell, project, 272)
        assert "Slurm has refused a job for the last steps" in warnings_of(rerun)
    else:
        elsewhere = f"https:\\\\/\\\\/127.0.0.1:{free_ports(1)[0]}"
        line = f"sed -i -E s/https:..127.0.0.1:[0-9]+/{elsewhere}/ private/dask.json || true"
        write_files(project, {"blocked.sh": line})
        rerun = rerun_on_slurm(shell, project, 272, "job.scheduler.slurm.setup=[bash code/blocked.sh]")
        assert "cannot reach the flow" in rerun.folder.allocation_log(1).read_text()
        assert rerun.folder.verdict_file.stat().st_mtime < rerun.ledger.get(Retired, 1).time


@pytest.mark.long
def test_a_rerun_has_not_succeeded_while_its_comparison_is_queued(slurm, shell, deployed, project):
    trial = Trial(shell)
    trial.wrap("sbatch", 'exec "$REAL" $(grep -q cpus-per-task=1 "${@: -1}" && echo --begin=now+1hour) "$@"')
    write_project(project, SOURCE.format(size_mb=272))
    original = carry_out(prepare(project))
    command = trial.shell.start("reprise", "rerun", original.root, "job.scheduler.mode=slurm")
    rerun = Run(
        wait_for(
            lambda: set(original.root.parent.glob("*/run.json")) - {original.root / "run.json"}, "the rerun"
        )
        .pop()
        .parent
    )
    wait_for(lambda: len(rerun.job_ids()) == 2 and len(slurm.queue()) == 1, "the finishing job")

    assert shell.json("status", rerun.root)["state"] == "pending"
    assert "is cancelled" in shell.reprise("cancel", rerun.root).stdout
    finish(command, 1)
    assert deployed.final_state(deployed.flow_run_of(rerun))["type"] == "CANCELLED"
    status = shell.json("status", rerun.root)
    assert (status["state"], "reprise resume" in status["hint"]) == ("cancelled", True)
    assert shell.json("resume", rerun.root)["verdict"] == "identical"
