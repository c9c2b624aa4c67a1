"""These need a CUDA device, and neither Prefect nor Dask: `pytest -m gpu tests/gpu`."""

import pytest
import torch

from rank_runtime.record.entries import Note
from rank_runtime.record.files import read_yaml
from tests.support.faulty import Trial, assert_same_training, history, planned
from tests.support.user import Shell
from tests.support.without_prefect import carry_out, prepare, train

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
