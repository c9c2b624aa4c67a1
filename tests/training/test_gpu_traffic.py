"""What a rank would ask of a GPU, counted on a simulated one."""

import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from rank_runtime.capture.checkpoints.manager import Checkpoints
from rank_runtime.capture.checkpoints.tracked import TrackedState
from rank_runtime.capture.fingerprints import device
from rank_runtime.capture.fingerprints.host import digest_and_norm
from rank_runtime.capture.nan_detector import NanDetector
from rank_runtime.capture.state.leaves import memory_of
from rank_runtime.config.meanings import Meanings
from rank_runtime.config.schema import Job
from rank_runtime.distributed.exchange import Exchange
from rank_runtime.loop.recorder import Recorder
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.rows import read_rows
from rank_runtime.tracking.row_writer import checked_metric
from tests.support.simulated_gpu import GPU, SimulatedGpu, on_gpu
from tests.support.without_prefect import prepare, write_project

STATE_BYTES = 4 * (1000 * 1100 + 300_000 + 1)


@pytest.fixture
def rank(project, monkeypatch):
    write_project(project, "")
    run, tracked = prepare(project).folder, TrackedState(GPU)
    weight = on_gpu(torch.rand(1000, 1100))
    state = {
        "weight": weight,
        "tied": weight,
        "moment": on_gpu(torch.rand(300_000)),
        "step": on_gpu(torch.ones(())),
    }
    tracked.add({"model": SimpleNamespace(state_dict=lambda: state, load_state_dict=state.update)})
    monkeypatch.setattr(tracked, "trained_memory", lambda: set(map(memory_of, state.values())))
    monkeypatch.setattr("rank_runtime.capture.checkpoints.memory._free_in", lambda *_: None)
    monkeypatch.setattr(device, "BLOCK_BYTES", 1 << 19)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    attempt, job = Attempt(run, 0, 0), Job(run_name="train", verify={"every_steps": 1})
    options = {
        "exchange": Exchange(),
        "keep": 9,
        "flush_rows": lambda: None,
        "nan_detector": NanDetector(run, 0, 0, Meanings()),
    }
    with SimulatedGpu(monkeypatch) as gpu:
        yield SimpleNamespace(
            run=run,
            state=state,
            gpu=gpu,
            checkpoints=Checkpoints(attempt, tracked=tracked, **options),
            recorder=lambda: Recorder(attempt, 0, job, tracked=tracked),
        )
    dist.destroy_process_group()


def flush_from_another_thread(recorder):
    thread = threading.Thread(target=recorder.flush)
    thread.start()
    thread.join()


def test_a_step_sends_only_digests_norms_and_metrics_and_never_waits(rank):
    recorder, gpu = rank.recorder(), rank.gpu
    for step in range(2):
        recorder.add_metrics({"step": step}, {"loss": checked_metric("loss", rank.state["step"] / 0)})
        recorder.after_step(step, is_last=False)
        rank.state["moment"][7] += 1
    flush_from_another_thread(recorder)

    assert (gpu.bytes_to_host, gpu.num_waits) == (2 * (3 * (8 + 4) + 4), 0)
    assert gpu.largest_result_bytes <= 2 * device.BLOCK_BYTES
    assert set(gpu.calls_from_other_threads) == {("synchronize", False)}
    first, second = (row["tensors"] for row in read_rows(rank.run.fingerprints(0, 0)))
    assert [name for name in first if first[name] != second[name]] == ["model/moment"]
    assert first["model/weight"]["norm"] == pytest.approx((1000 * 1100 / 3) ** 0.5, rel=0.01)
    assert [row["values"] for row in read_rows(rank.run.metrics(0, 0))] == [{"loss": "inf"}] * 2


def test_a_rerun_of_format_1_hashes_on_the_host_as_its_original_did(rank):
    object.__setattr__(rank.run.facts, "runtime_version", 1)
    recorder = rank.recorder()
    recorder.after_step(0, is_last=True)
    recorder.flush()

    assert rank.gpu.bytes_to_host == STATE_BYTES
    (row,) = read_rows(rank.run.fingerprints(0, 0))
    assert row["tensors"]["model/weight"]["digest"] == digest_and_norm(rank.state["weight"].cpu())[0]


def test_logging_inside_a_capture_is_refused_with_the_fix(rank):
    rank.gpu.is_capturing = True
    with pytest.raises(RuntimeError, match="after the graph's replay"):
        rank.recorder().add_metrics({"step": 0}, {"loss": rank.state["step"]})


def test_a_checkpoint_is_one_copy_into_buffers_that_another_thread_pinned_once(rank):
    gpu, checkpoints = rank.gpu, rank.checkpoints
    checkpoints.allocate_buffers()
    checkpoints.wait()
    pinned = dict(gpu.pinned)
    assert (sum(pinned.values()), gpu.bytes_to_host, gpu.num_waits) == (STATE_BYTES - 4, 0, 0)

    for step in (1, 2):
        checkpoints.save({"step": step}, waits=False)
        rank.state["weight"].fill_(step)
    checkpoints.wait()

    # The waits are for the one tensor that is too small for a buffer, and for the end of the copy.
    assert (gpu.pinned, gpu.bytes_to_host, gpu.num_waits) == (pinned, 2 * STATE_BYTES, 2 * 2)
    assert gpu.calls_from_other_threads == [("pin", False)] * 2
    assert (rank.run.checkpoints(0).at(2) / "rank-000000.pt").stat().st_size < 1.01 * STATE_BYTES
    assert checkpoints.restore() == {"step": 2}
    assert rank.state["tied"].is_cuda
    assert rank.state["tied"].unique().tolist() == [1]


def test_the_buffers_of_tensors_that_have_gone_or_grown_are_unpinned(rank):
    rank.checkpoints.save({"step": 1}, waits=False)
    del rank.state["weight"], rank.state["tied"]
    rank.state["moment"] = on_gpu(torch.ones(400_000))
    rank.checkpoints.save({"step": 2}, waits=True)

    assert list(rank.gpu.pinned.values()) == [4 * 400_000]
    assert not any(ruins_a_capture for _, ruins_a_capture in rank.gpu.calls_from_other_threads)


def test_a_run_whose_only_checkpoint_is_its_last_pins_nothing(rank):
    rank.checkpoints.save({"step": 1}, waits=True)

    assert (rank.run.checkpoints(0).steps(), rank.gpu.pinned) == ([1], {})
