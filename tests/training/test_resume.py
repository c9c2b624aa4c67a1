"""Exact resume, in real processes on this machine. Element 0 is the unbroken run that the others must equal."""

import pytest
import torch

from rank_runtime.config.elements import REDUCER
from tests.support.faulty import history
from tests.support.without_prefect import train

pytestmark = pytest.mark.slow
TWO = {"num_array_jobs": 2}


def assert_equal_elements(run, ranks, num_steps):
    for rank in range(ranks):
        assert [row["step"] for row in run.metrics(rank, 1)] == list(range(num_steps))
        assert run.metrics(rank, 1) == run.metrics(rank, 0)
        assert run.result(f"1-{rank}.json") == run.result(f"0-{rank}.json")


def test_sharded_state_resumes(project):
    code = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    class Runner:
        def run(self):
            ctx = rt.context()
            model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Dropout(0.3), torch.nn.Linear(7, 1))
            fully_shard(model, mesh=init_device_mesh("cpu", (ctx.world_size,)))
            optimizer = torch.optim.AdamW(model.parameters())
            torch.manual_seed(ctx.rank_seed)
            rt.track(model=model, optimizer=optimizer)
            for step in rt.steps(12):
                if (ctx.element, ctx.attempt, ctx.rank, step) == (1, 0, 1, 11):
                    os.kill(os.getpid(), signal.SIGKILL)
                loss = model(torch.randn(4, 5)).square().mean()
                loss.backward()
                if step % 2:
                    optimizer.step()
                    optimizer.zero_grad()
                rt.log(loss=loss)
            report(weights=[each.full_tensor().tolist() for each in model.parameters()])
    """
    run = train(project, code, ranks=3, scheduler=TWO, recovery={"checkpoint_every_steps": 3})

    assert run.outcomes(1)[0].resume_point in ("step-000000006", "step-000000009")
    assert run.proofs(1) == ["exact"]
    assert_equal_elements(run, 3, 12)


def test_early_stopping_and_timed_checkpoints(project):
    code = """
    class Runner:
        def run(self):
            ctx = rt.context()
            weights = torch.nn.Linear(300, 300)
            rt.track(weights=weights)
            state = rt.state(seen=[], best=np.float32(2.5))
            for step in rt.steps(1000):
                state.seen.append(step)
                if step == 2:
                    time.sleep(1.5)
                if step == 20 and ctx.rank in [[1], [0, 1, 2]][ctx.element]:
                    rt.stop()
                time.sleep(random.SystemRandom().random() / 20)
                dist.barrier()
            if (ctx.element, ctx.attempt) == (0, 0):
                raise RuntimeError("after the loop")
            report(seen=state.seen, best=type(state.best).__name__)
    """
    run = train(project, code, ranks=3, scheduler=TWO, recovery={"checkpoint_every_s": 1, "keep": 99})

    for rank in range(3):
        assert run.result(f"0-{rank}.json") == {"seen": list(range(22)), "best": "float32"}
        assert run.result(f"1-{rank}.json")["seen"] == list(range(21))
    *timed, last = run.folder.checkpoints(1).steps()
    assert timed
    assert last == 21
    first, second = (run.folder.checkpoints(1).at(21) / f"rank-00000{rank}.pt" for rank in (0, 1))
    assert torch.load(first, weights_only=True)["tracked"]["weights"]["weight"].shape == (300, 300)
    assert second.stat().st_size < first.stat().st_size / 10


def test_save_state_and_load_state_serve_runners_and_reducers(project):
    code = """
    class Runner:
        def load_state(self, path):
            self.done = int(Path(path, "done").read_text()) if path else 0

        def save_state(self, path, is_preemption=False):
            assert is_preemption and not os.path.lexists(path)
            print("saving")
            os.mkdir(path)
            Path(path, "done").write_text(str(self.done))
            return True

        def run(self):
            print("from", self.done)
            loader = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
            while self.done < 6:
                next(loader)
                rt.log(done=self.done, step=self.done)
                self.done += 1
                dist.barrier()
                if self.done == 3 and first_attempt():
                    if rt.context().rank == rt.context().world_size - 1:
                        os.killpg(0, signal.SIGTERM)
                    time.sleep(600)

    class Reducer(Runner):
        reduce = Runner.run
        run = None
    """
    run = train(project, code, ranks=2, reducer=True, recovery={"max_restarts": 0})

    for element in (0, REDUCER):
        assert history(run, element) == [("interrupted", "none", "requeue"), ("succeeded", "none", "finish")]
        assert [run.log(0, element, 0), run.log(1, element, 0)] == ["from 0\nsaving\n", "from 0\n"]
        assert run.log(1, element, 1) == "from 3\n"
        assert [[row["step"] for row in run.metrics(rank, element)] for rank in (0, 1)] == [
            list(range(6))
        ] * 2


def test_interruptions_without_progress_do_not_go_on_for_ever(project):
    code = """
    class Runner:
        def run(self):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)
    """
    run = train(project, code, expect="failed")

    assert [outcome.action for outcome in run.outcomes()] == ["requeue", "requeue", "fail"]
    assert "without saving anything new" in run.outcomes()[-1].failure.message


@pytest.mark.long
def test_a_slow_save_does_not_hold_up_the_steps_and_own_checkpoints_are_progress(project):
    code = """
    class Slow:
        def state_dict(self):
            time.sleep(0.6)
            return {}

        def load_state_dict(self, state): ...

    class Runner:
        def run(self):
            ctx = rt.context()
            if ctx.attempt < 3:
                if ctx.rank == 0:
                    Path(self.job_config.metadata.checkpoint_dir, "own").write_text(str(ctx.attempt))
                    os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(600)
            began, may_end, save = threading.Event(), threading.Event(), torch.save
            torch.save = lambda *arguments: (began.set(), may_end.wait(), save(*arguments))
            rt.track(slow=Slow())
            state = rt.state(steps_during_the_save=0)
            for _ in rt.steps(10**6):
                time.sleep(0.01)
                state.steps_during_the_save += began.is_set()
                if state.steps_during_the_save == 5:
                    may_end.set()
                    rt.stop()
                dist.barrier()
    """
    recovery = {"checkpoint_every_s": 5, "hang_timeout_s": 60, "max_restarts": 0}
    run = train(project, code, ranks=2, recovery=recovery, verify={"every_steps": 10**6})

    assert [outcome.action for outcome in run.outcomes()] == ["requeue"] * 3 + ["finish"]
