"""What the GPU's code does that a CPU can show too."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial

from rank_runtime.capture.fingerprints.tensors import start_fingerprints
from rank_runtime.distributed import gpus
from rank_runtime.environment import changes_between
from rank_runtime.tracking.row_writer import checked_metric
from tests.support.simulated_gpu import SimulatedGpu, on_gpu
from tests.support.without_prefect import carry_out, prepare_script, write_files

TOPOLOGY = """\
\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\x1b[0m
GPU0\t X \tNV4\tSYS\tPIX\t0-31
GPU1\tNV4\t X \tPHB\tSYS\t0-31
GPU2\tSYS\tPHB\t X \tSYS\t32-63
NIC0\tPIX\tSYS\tSYS\t X
"""


def test_a_sharded_value_is_logged_as_a_number():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        norm = DTensor.from_local(torch.tensor(2.5), init_device_mesh("cpu", (1,)), [Partial()])
        assert checked_metric("norm", norm) == 2.5
    finally:
        dist.destroy_process_group()


def test_a_logged_value_outlives_the_next_replay_of_its_graph(monkeypatch):
    with SimulatedGpu(monkeypatch):
        kept = checked_metric("loss", output := on_gpu(torch.ones(())))
        output.zero_()

        assert kept.item() == 1


def test_packed_types_have_fingerprints():
    tensors = {
        str(each): torch.full((6,), each, dtype=torch.uint8).view(torch.float4_e2m1fn_x2) for each in (1, 2)
    }
    first, second = start_fingerprints(tensors)().values()

    assert first["digest"] != second["digest"]


def test_other_links_between_the_visible_gpus_are_a_change(monkeypatch):
    monkeypatch.setattr(gpus, "_ask", lambda *_: TOPOLOGY.splitlines())
    facts = []
    for visible in ("0,1", "1,2"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        facts.append({"world_size": 2, "threads": 1, "gpu_links": gpus.links()})

    assert list(changes_between(*facts)) == ["links between the GPUs: X NV4, NV4 X -> X PHB, PHB X"]


@pytest.mark.slow
def test_a_script_of_one_rank_is_not_distributed_and_has_tritons_cache_on_its_node(project):
    source = """
    import os, accelerate.state as state
    seen = []
    prepare = state.PartialState._prepare_backend
    state.PartialState._prepare_backend = lambda *rest: (seen.append(os.environ.get("LOCAL_RANK")), prepare(*rest))[1]
    state.PartialState()
    assert (seen, os.environ["LOCAL_RANK"]) == ([None], "0")
    assert not os.environ["TRITON_CACHE_DIR"].startswith(os.path.dirname(os.environ["TORCHINDUCTOR_CACHE_DIR"]))
    """
    write_files(project, {"train.py": source})

    assert carry_out(prepare_script(project)).ledger.run_state() == "succeeded"
