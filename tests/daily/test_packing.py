"""Several elements side by side in one job."""

import pytest

from rank_runtime.errors import BadInput
from rank_runtime.record.entries import Allocation
from rank_runtime.supervisor.slots.share import gpus_of
from tests.support.faulty import history
from tests.support.user import Run
from tests.support.waiting import wait_for
from tests.support.without_prefect import carry_out, prepare, write_project

SOURCE = """
class Runner:
    def __init__(self, fault=None, together=1, hold=None):
        self.fault, self.together, self.hold = fault, together, hold

    def run(self):
        ctx, model = rt.context(), torch.nn.Linear(8, 8)
        rt.track(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters())))
        report(gpus=os.environ.get("CUDA_VISIBLE_DEVICES"), cores=os.environ.get("SLURM_CPUS_PER_TASK"))
        while len(list(ctx.results_dir.iterdir())) < self.together:
            time.sleep(0.05)
        for step in rt.steps(10**6 if self.hold else 5):
            model(torch.randn(4, 8)).square().sum().backward()
            optimizer.step()
            if self.fault == "crash":
                raise MemoryError
            if self.fault == "slot" and first_attempt():
                os.kill(os.getppid(), signal.SIGKILL)
                time.sleep(60)
            if self.hold and not os.path.exists(self.hold):
                rt.stop()
            time.sleep(0.1 * bool(self.hold))
"""


def test_seats_take_the_gpus_in_turn():
    assert [gpus_of(seat, 2, list("abcd")) for seat in range(3)] == [["a", "b"], ["c", "d"], ["a", "b"]]


def test_an_element_on_several_nodes_is_refused(project):
    write_project(project, SOURCE, scheduler={"elements_per_job": 2, "num_nodes": 2})
    with pytest.raises(BadInput, match="fit one node"):
        prepare(project)


def test_each_has_its_own_bits_and_its_own_faults(project):
    write_project(project, SOURCE)
    alone = carry_out(prepare(project))
    keys = ["job.scheduler.elements_per_job=3", "+runner.together=3", "+runner.fault=null,crash,slot"]
    run = carry_out(prepare(project, *keys, multirun=True), "failed")

    assert [history(run, each)[-1][2] for each in range(3)] == ["finish", "fail", "finish"]
    assert (len(history(run, 0)), history(run, 2)[0][0], run.ledger.count(Allocation)) == (1, "lost", 1)
    for element in (0, 2):
        assert run.folder.fingerprints(element, 0).read_text() == alone.folder.fingerprints(0, 0).read_text()


@pytest.mark.parametrize("launcher", ["sbatch", pytest.param("dask", marks=pytest.mark.long)])
def test_a_job_is_shared_out_takes_an_added_element_and_saves_all_when_it_is_preempted(
    slurm, shell, launcher
):
    (hold := shell.cwd.parent / "hold").touch()
    asked = {"gpus_per_node": 2, "mem_gb": 3}
    scheduler = {"mode": "slurm", "launcher": launcher, "elements_per_job": 3, "slurm": asked}
    write_project(shell.cwd, SOURCE, device_type="cpu", scheduler=scheduler)
    run = Run(
        shell.json("run", "-m", "config.yaml", f"+runner.hold={hold}", "job.seed=0,1", "--detach")["run_dir"]
    )
    run.wait_for_step(1)
    shell.reprise("add", run.root, "job.seed=2")
    for element in range(3):
        run.wait_for_step(2, element)
    (job_id,) = run.job_ids()
    seen = [run.result(f"{each}-0.json") for each in range(3)]
    assert (slurm.job(job_id)["CPUs/Task"], {each["cores"] for each in seen}) == ("3", {"1"})
    assert sorted(each["gpus"] for each in seen) == ["0", "0", "1"]

    urgent = slurm.occupy("urgent")
    assert all(run.wait_for_outcome(0, each).made_progress for each in range(3))
    slurm.call("scancel", urgent)
    wait_for(lambda: all(run.proofs(each) == ["exact"] for each in range(3)), "the proofs", every_s=1)
    hold.unlink()
    wait_for(lambda: run.ledger.run_state() == "succeeded" and not run.flows(), "the end")
    assert [history(run, each)[0] for each in range(3)] == [("interrupted", "preemption", "requeue")] * 3
