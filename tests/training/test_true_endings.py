"""How a run has ended is what it says, and its hint is a command that helps."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from prefect_reprise.flows.train import final_state
from prefect_reprise.tasks import control
from prefect_reprise.tasks.schedulers.dispatcher import Dispatcher
from prefect_reprise.tasks.schedulers.local import LocalScheduler
from prefect_reprise.tasks.status.summary import describe_failure, exit_code, history_entry, status
from rank_runtime.config.elements import Stage
from rank_runtime.errors import RepriseError
from rank_runtime.record.entries import Cause, Claim, Ending, Failure
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.pid_files import local_process
from rank_runtime.supervisor.outcomes import close_claim
from tests.support.waiting import wait_for
from tests.support.wandb_files import offline_run_of
from tests.support.without_prefect import carry_out, prepare, train, warnings_of, write_project

pytestmark = pytest.mark.slow
ENDLESS = """
class Runner:
    def run(self):
        rt.track(model=torch.nn.Linear(1, 1))
        for step in rt.steps(10**9):
            rt.log(step_again=step)
            time.sleep(0.02)
"""
GOES_TO_NAN = """
class Runner:
    def run(self):
        model, logs_its_loss = torch.nn.Linear(1, 1), rt.context().element == 0
        rt.track(model=model)
        for step in rt.steps(30):
            if step == 12:
                model.weight.data.fill_(float("nan"))
            rt.log(loss=model(torch.ones(1)) if logs_its_loss else 0, undefined=float("nan"))
"""


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder], capture_output=True
    ).returncode:
        pytest.skip("only root can mount a small file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_nan_is_a_warning_and_the_last_finite_checkpoint_stays(project):
    recovery = {"checkpoint_every_steps": 5, "keep": 1}
    run = train(project, GOES_TO_NAN, "job.scheduler.num_array_jobs=2", recovery=recovery, wandb=True)

    assert sorted(status(run.folder).warnings) == [
        "element 0: loss is nan at step 12 on rank 0.",
        "element 0: the weights hold NaN before step 15.",
        "element 1: the weights hold NaN before step 15.",
    ]
    assert history_entry(run.ledger).warnings == status(run.folder).warnings
    assert "Warning: element 0: loss is nan at step 12" in final_state(run.ledger).message
    assert "loss is nan at step 12" in offline_run_of(run).summary["warning"]
    for element in (0, 1):
        assert run.folder.checkpoints(element).steps() == [10, 30]
        saved = torch.load(run.folder.checkpoints(element).at(10) / "rank-000000.pt")
        assert saved["tracked"]["model"]["weight"].isfinite().all()


def test_on_nan_stop_fails_the_element_without_a_restart(project):
    run = train(project, GOES_TO_NAN, reducer=True, recovery={"on_nan": "stop"}, expect="failed")

    summary = status(run.folder).as_json()
    assert "loss is nan at step 12 on rank 0, and job.recovery.on_nan is stop" in summary["reason"]
    assert (run.ledger.num_attempts(0), exit_code(run.ledger), run.metrics()[-1]["step"]) == (1, 1, 12)
    assert summary["reducer"]["state"] == "cancelled"
    assert summary["hint"].endswith("start a new run: reprise run config.yaml")


def test_a_last_checkpoint_that_does_not_fit_fails_the_run_until_there_is_room(project, small_disk):
    source = """
    class Runner:
        def run(self):
            rt.track(model=torch.nn.Linear(1000, 1000))
            for step in rt.steps(3):
                pass
    """
    (small_disk / "other").write_bytes(bytes(5 << 20))
    run = train(project, source, run_dir=str(small_disk), expect="failed")

    summary = status(run.folder).as_json()
    assert (
        "the last checkpoint, of step 3, could not be saved: rank 0: [Errno 28] No space left"
        in summary["reason"]
    )
    assert summary["hint"].startswith("Make room on that disk. Then `reprise resume")
    assert "training goes on" not in warnings_of(run)
    (small_disk / "other").unlink()
    control.resume(run.folder)
    assert carry_out(run).folder.checkpoints(0).steps() == [3]


def test_a_disk_that_is_full_for_a_while_costs_no_line_and_is_named_afterwards(project, small_disk):
    source = f"""
    class Runner:
        def run(self):
            rt.track(model=torch.nn.Linear(1, 1))
            for step in rt.steps(9):
                if step == 1:
                    os.system("cat /dev/zero > {small_disk}/all 2> /dev/null")
                if step == 7:
                    os.remove("{small_disk}/all")
                print(f"line {{step}} " + "x" * 5000)  # In one write, which the warning cannot split.
    """
    run = train(project, source, run_dir=str(small_disk), recovery={"checkpoint_every_steps": 2})

    assert "the checkpoint of step 2 failed, and training goes on" in warnings_of(run)
    assert re.findall(r"line (\d) x{5000}", run.log()) == list("012345678")


def test_a_snapshot_that_does_not_fit_is_refused(project, small_disk):
    write_project(project, "", run_dir=str(small_disk))
    (project / "large").write_bytes(bytes(9 << 20))
    with pytest.raises(RepriseError, match=r"No space left on device at .* Make room there first"):
        prepare(project)

    assert list(small_disk.iterdir()) == []


def test_a_disk_that_fills_and_stays_full_is_named(project, small_disk):
    source = """
    class Runner:
        def run(self):
            for step in rt.steps(3):
                rt.log(loss=step)
            os.system(f"cat /dev/zero > {rt.context().results_dir}/all")
            rt.log(more="x" * 10_000)
    """
    shape = "job.scheduler.num_array_jobs=3", "job.scheduler.max_parallel=1"
    run = train(project, source, *shape, run_dir=str(small_disk), expect="failed")

    summary = status(run.folder).as_json()
    assert f"No space left on device at {run.root}" in summary["reason"]
    assert [row["state"] for row in summary["elements"]] == ["failed", "cancelled", "cancelled"]
    with pytest.raises(RepriseError, match="Make room there first"):
        control.resume(run.folder)


def test_a_run_whose_folder_is_moved_stops(project):
    write_project(project, ENDLESS)
    run = prepare(project)
    with ThreadPoolExecutor() as pool:
        dispatching = pool.submit(carry_out, run)
        run.wait_for_step(2)
        pids = run.heartbeat().pid, local_process(run.folder.supervisor_pid_file(0)).pid
        shutil.move(run.root, project / "moved")
        with pytest.raises(RepriseError, match=f"{run.root} has been moved or deleted"):
            dispatching.result()
    wait_for(lambda: all(map(is_gone, pids)), "the ranks and the supervisor to end")

    assert "has been moved or deleted" in (project / "moved/logs/allocation-0000.log").read_text()
    assert status(RunFolder(project / "moved")).state == "pending"


def test_a_supervisor_that_was_taken_for_dead_stops_its_ranks(project, own_torch):
    write_project(project, "class Runner:\n def run(self): rt.log(step=1); time.sleep(1000)")
    run = prepare(project)
    next(Dispatcher(LocalScheduler(run.folder), Stage.ARRAY).submit_and_poll())
    run.wait_for_step(1)
    supervisor = local_process(run.folder.supervisor_pid_file(0))
    supervisor.suspend()
    close_claim(run.ledger, run.ledger.get(Claim, 0, 0), Ending.LOST, Cause.NONE, Failure("went away"))
    supervisor.resume()
    wait_for(lambda: is_gone(supervisor.pid) and is_gone(run.heartbeat().pid), "both to end")

    assert run.ledger.num_attempts(0) == 1


def test_a_rank_that_was_frozen_too_writes_nothing_more(project, own_torch):
    write_project(project, ENDLESS, recovery={"checkpoint_every_steps": 5})
    run = prepare(project)
    next(Dispatcher(LocalScheduler(run.folder), Stage.ARRAY).submit_and_poll())
    wait_for(lambda: run.metrics() and run.folder.checkpoints(0).steps(), "some rows and a checkpoint")
    supervisor, rank = local_process(run.folder.supervisor_pid_file(0)), psutil.Process(run.heartbeat().pid)

    def written():
        return run.metrics(), run.folder.checkpoints(0).steps()

    supervisor.suspend()
    try:
        rank.suspend()
        wait_for(lambda: rank.status() == psutil.STATUS_STOPPED, "the rank to freeze")
        close_claim(run.ledger, run.ledger.get(Claim, 0, 0), Ending.LOST, Cause.NONE, Failure("went away"))
        rows, checkpoints = written()
        rank.resume()
        wait_for(lambda: is_gone(rank.pid), "the rank to end by itself")
    finally:
        supervisor.resume()

    # Only a write that had been checked, and had not begun, may still land.
    assert len(set(written()[1]) - set(checkpoints)) <= 1
    assert max(row["step"] for row in written()[0]) <= run.heartbeat().step <= max(checkpoints) + 2 * 5 + 1
    assert written()[0][: len(rows)] == rows


def test_ranks_with_different_numbers_of_batches_are_told_at_once(project):
    source = """
    class Runner:
        def run(self):
            model = rt.data_parallel(torch.nn.Linear(1, 1))
            for _, _, batch in rt.batches(iter(torch.ones(9 - 4 * rt.context().rank, 1))):
                model(batch).backward()
    """
    run = train(project, source, ranks=2, expect="failed")

    assert "different numbers of batches: rank 1 has no step 5" in describe_failure(run.ledger)
    assert run.ledger.num_attempts(0) == 1


def test_a_bug_in_the_reducer_takes_a_new_run_and_a_state_path_that_nobody_loads_is_a_warning(project):
    source = "class Runner:\n def run(self): pass\nclass Reducer:\n def reduce(self): 1 / 0"
    run = train(project, source, f"job.runner_state_path={project}/mine.py", reducer=True, expect="failed")

    assert "resume" not in status(run.folder).hint
    assert "training starts at step 0. To fork a run" in warnings_of(run)
