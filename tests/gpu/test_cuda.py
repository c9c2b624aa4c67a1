"""These need a CUDA device, and neither Prefect nor Dask: `pytest -m gpu tests/gpu`."""

import importlib.util
import shutil

import pytest
import torch

from rank_runtime.capture.fingerprints.device import checksums_and_norms
from rank_runtime.capture.trees import leaves
from rank_runtime.record.entries import Note
from rank_runtime.record.files import read_yaml
from tests.support.faulty import Trial, assert_same_training, history, planned
from tests.support.user import PROJECTS, Shell
from tests.support.without_prefect import carry_out, prepare, prepare_script, train, warnings_of, write_files

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


def test_nccl_training_is_deterministic_and_resumes_exactly(project):
    world_size = min(torch.cuda.device_count(), 4)
    shape = [
        "job.scheduler.mode=local",
        "job.scheduler.num_nodes=1",
        f"job.scheduler.ranks_per_node={world_size}",
    ]
    overrides = [*Trial(Shell(project, {})).overrides, *shape]
    clean = carry_out(prepare(project, *overrides))
    hurt = carry_out(prepare(project, *overrides, planned(("kill", 0, 53), ("warn", 0, 60))))

    facts = read_yaml(clean.folder.cluster_env(0, 0))
    assert (facts["backend"], facts["device"]) == ("nccl", "cuda:0")
    assert facts["variables"]["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    assert facts["variables"]["NCCL_ALGO"] == "Ring"
    assert history(hurt)[0] == ("crashed", "none", "restart")
    assert_same_training(hurt, clean, world_size=world_size)


def test_steps_fingerprints_and_nvtx_never_wait_for_the_gpu(project):
    code = """
    class Runner:
        def run(self):
            model = torch.nn.Linear(8, 8).cuda()
            rt.track(model=model)
            for step in rt.steps(5):
                rt.log(loss=model(torch.ones(8, device="cuda")).sum())
                if step == 2:
                    torch.cuda._sleep(20 * 10**9)
                    is_done = torch.cuda.Event()
                    is_done.record()
                if step == 4:
                    report(has_waited=is_done.query())
    """
    run = train(project, code, telemetry={"enabled": True, "backends": ["nvtx"]})

    assert run.result("0-0.json") == {"has_waited": False}
    assert not [note for note in run.ledger.all(Note) if note.is_warning]
    assert read_yaml(run.folder.cluster_env(0, 0))["is_warm"]


def test_the_gpus_checksum_is_the_one_that_the_same_code_gives_on_the_cpu():
    values = torch.randn(3001, 3003) * 100
    dtypes = [
        torch.float32,
        torch.bfloat16,
        torch.float8_e5m2,
        torch.float64,
        torch.int64,
        torch.bool,
        torch.complex64,
    ]
    views = [lambda each: each, lambda each: each.T, lambda each: each.flatten()[1:], lambda each: each[0, 0]]
    on_cpu = [view(whole) for whole in (values.to(dtype) for dtype in dtypes) for view in views]
    on_gpu = [view(whole) for whole in (values.to(dtype).cuda() for dtype in dtypes) for view in views]
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        checksums, norms = checksums_and_norms(on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert torch.cuda.max_memory_allocated() - before < 200 << 20
    assert checksums.tolist() == checksums_and_norms(on_cpu)[0].tolist()
    exact = [torch.linalg.vector_norm(each.to(torch.complex128)).item() for each in on_cpu]
    assert norms.tolist() == pytest.approx(exact, rel=1e-4)


def test_a_graph_is_captured_in_the_default_way_while_our_threads_work(project):
    code = """
    class Runner:
        def run(self):
            model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(16))).cuda()
            given, graphs = torch.ones(4096, device="cuda"), []
            model(given)
            rt.track(model=model)
            for step in rt.steps(9):
                # Rows wait to be read in every step. Buffers are pinned in step 1, and written in steps 4 and 8.
                graphs.append(torch.cuda.CUDAGraph())
                with torch.no_grad(), torch.cuda.graph(graphs[-1]):
                    result = model(given).sum()
                    time.sleep(1.2)
                graphs[-1].replay()
                rt.log(result=result)
    """
    run = train(project, code, recovery={"checkpoint_every_steps": 4, "max_restarts": 0})

    assert len(run.metrics()) == 9
    assert len({row["values"]["result"] for row in run.metrics()}) == 1
    assert not [note for note in run.ledger.all(Note) if note.is_warning]


@pytest.mark.parametrize("kind", ["plain", "short of memory", "sharded", "compiled"])
def test_state_on_the_gpu_resumes_exactly_and_loads_without_one(project, kind):
    code = """
    from torch.distributed.fsdp import fully_shard
    from torch.utils.checkpoint import checkpoint
    from rank_runtime.capture.checkpoints import memory

    class Model(torch.nn.Sequential):
        def forward(self, given):
            return checkpoint(self[1], self[0](given), use_reentrant=True)

    class Runner:
        def __init__(self, kind):
            self.kind = kind

        def run(self):
            if self.kind == "short of memory":
                memory.free_in_cgroups = lambda: [1 << 20]
            layers = [torch.nn.Linear(512, 512), torch.nn.Linear(512, 512)]
            model = (Model if self.kind == "plain" else torch.nn.Sequential)(*layers).cuda()
            call = fully_shard(model) if self.kind == "sharded" else rt.data_parallel(model)
            call = torch.compile(call) if self.kind == "compiled" else call
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            rt.track(model=model, optimizer=optimizer)
            for step in rt.steps(8):
                if (rt.context().element, rt.context().attempt, step) == (1, 0, 5):
                    die_once_saved()
                optimizer.zero_grad()
                call(torch.randn(4, 512, device="cuda")).square().mean().backward()
                optimizer.step()
    """
    scheduler, recovery = {"num_array_jobs": 2, "max_parallel": 1}, {"checkpoint_every_steps": 4}
    run = train(
        project, code, f"+runner.kind='{kind}'", deterministic=True, scheduler=scheduler, recovery=recovery
    )

    assert run.heartbeat(element=1).first_step == 4
    unbroken, resumed = (run.folder.fingerprints(element, 0).read_text() for element in (0, 1))
    assert (unbroken, '"digest":"gpu:' in unbroken) == (resumed, True)
    assert bool(run.ledger.get(Note, "memory-0-0")) == (kind == "short of memory")
    assert bool(list(run.folder.compile_cache.glob("fxgraph/*"))) == (kind == "compiled")
    assert not list(run.folder.compile_cache.glob("triton/*"))
    for step in (4, 8):
        state = torch.load(run.folder.checkpoints(0).at(step) / "rank-000000.pt", weights_only=True)
        assert {leaf.device.type for leaf in leaves(state).values() if torch.is_tensor(leaf)} == {"cpu"}


def unbroken_and_hurt(project, *overrides, arguments=()):
    common = "job.deterministic=true", "job.recovery.checkpoint_every_steps=4", *overrides
    return (
        carry_out(prepare_script(project, *common, f"job.env.FAULTS={faults}", arguments=arguments))
        for faults in ("none", "TERM@9")
    )


@pytest.mark.parametrize(
    "case", ["plain fsdp2", "plain fsdp-orig", "plain zero3", "trainer fsdp2", "lightning fsdp"]
)
def test_sharded_training_resumes_exactly(project, case):
    needed = {"zero3": "deepspeed", "trainer": "transformers", "lightning": "lightning"}
    if not all(importlib.util.find_spec(needed.get(word, "torch")) for word in case.split()):
        pytest.skip("its library is not installed")
    shutil.copy(PROJECTS / "sharded/train.py", project)
    ranks = f"job.scheduler.ranks_per_node={min(torch.cuda.device_count(), 4)}"
    clean, hurt = unbroken_and_hurt(project, ranks, arguments=case.split())

    assert hurt.proofs() == ["exact"]
    assert len({(each.folder.work(0) / "result.json").read_text() for each in (clean, hurt)}) == 1


@pytest.mark.parametrize("kind", ["graphs", "rnn"])
def test_a_plain_script_starts_cuda_by_itself_and_resumes(project, kind):
    source = """
    import os, signal, sys, torch
    assert not torch.cuda.is_initialized()
    torch.manual_seed(0)
    is_rnn = sys.argv[1] == "rnn"
    model = (torch.nn.LSTM(8, 8, 2, dropout=0.5) if is_rnn else torch.nn.Linear(8, 8)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loss_of = torch.compile(lambda x: model(x)[0].square().mean(), mode="reduce-overhead", disable=is_rnn)
    for step in range(16):
        loss_of(torch.randn(4, 8, device="cuda")).backward()
        optimizer.step()
        optimizer.zero_grad()
        if (step, os.environ["FAULTS"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (9, "TERM@9", "0"):
            os.kill(os.getpid(), signal.SIGTERM)
    """
    write_files(project, {"train.py": source})
    clean, hurt = unbroken_and_hurt(project, arguments=[kind])

    if kind == "rnn":
        assert "cuDNN keeps the dropout state" in warnings_of(clean)
        assert hurt.proofs() != ["exact"]
    else:
        assert (hurt.proofs(), hurt.metrics()) == (["exact"], clean.metrics())
