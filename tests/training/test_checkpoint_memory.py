"""What checkpoints take of a node's memory."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rank_runtime as rt
from rank_runtime.capture.checkpoints.memory import HostBuffers, find_shortfall, free_in_cgroups
from rank_runtime.capture.checkpoints.staging import RankPart
from rank_runtime.capture.checkpoints.tracked import TrackedState
from rank_runtime.capture.trees import from_storable, map_leaves
from rank_runtime.record.entries import Note
from tests.support.without_prefect import train, write_files

MB = 1 << 20
CODE = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from rank_runtime.capture.checkpoints import memory

def parameters(tensor):
    return torch.nn.ParameterList([tensor])

class Runner:
    def run(self):
        ctx, made, allocate = rt.context(), [], memory._allocate
        memory._allocate = lambda size: (made.append([state.step, size >> 20]), allocate(size))[1]
        if ctx.element == 1:
            memory.free_in_cgroups = lambda: [1 << 20]
        mesh = init_device_mesh("cpu", (2, 2))
        objects = {
            "everywhere": parameters(torch.rand(4, 2**18)),
            "hybrid": parameters(distribute_tensor(torch.rand(6, 2**18), mesh, [Replicate(), Shard(0)])),
            "in_pairs": parameters(torch.rand(2, 2**18) + ctx.rank % 2),
            "own": parameters(torch.rand(3) + ctx.rank),
        }
        rt.track(**objects)
        state = rt.state(step=0, table=np.arange(2**17))
        for state.step in rt.steps(12):
            with torch.no_grad():
                for each in objects.values():
                    each[0].mul_(1.1)
            for thread in threading.enumerate():
                if thread.name == "reprise-buffers":
                    thread.join()
            if (ctx.element, ctx.attempt, state.step) == (1, 0, 9):
                die_once_saved()
            dist.barrier()
        report(made=made, table=int(state.table.sum()), maps="/checkpoints/" in Path("/proc/self/maps").read_text())
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Element 0 is unbroken. Element 1 is short of memory, and is killed once."""
    project = tmp_path_factory.mktemp("project")
    job = {"scheduler": {"num_array_jobs": 2, "max_parallel": 1}, "recovery": {"checkpoint_every_steps": 8}}
    return train(project, CODE, ranks=4, **job)


@pytest.mark.slow
@pytest.mark.xdist_group("checkpoint memory")
class TestFourRanks:
    def test_what_ranks_share_is_staged_and_written_once_in_buffers_made_ahead(self, run):
        made = [run.result(f"0-{rank}.json")["made"] for rank in range(4)]
        assert [[size for _, size in each] for each in made] == [[4, 3, 2], [3, 2], [], []]
        assert max(step for each in made for step, _ in each) <= 2

        for element in (0, 1):
            folder = run.folder.checkpoints(element).at(8)
            assert [(folder / f"rank-{rank:06}.pt").stat().st_size // MB for rank in range(4)] == [
                10,
                5,
                0,
                0,
            ]
            assert rt.load_checkpoint(folder)["hybrid"]["0"].shape == (6, 2**18)
            tracked = torch.load(folder / "rank-000000.pt", weights_only=True)["tracked"]
            assert tracked["everywhere"]["0"].shape == (4, 2**18)

    def test_where_memory_is_short_nothing_is_staged_and_the_run_says_so(self, run):
        assert [run.result(f"1-{rank}.json")["made"] for rank in range(4)] == [[]] * 4
        (note,) = (note for note in run.ledger.all(Note) if note.is_warning)
        assert note.text.startswith("element 1: ")
        assert "Training waits for each write instead" in note.text

    def test_every_rank_gets_its_own_state_back_and_lets_go_of_the_files(self, run):
        assert run.heartbeat(element=1).first_step == 8
        for rank in range(4):
            unbroken, resumed = (run.folder.fingerprints(element, rank).read_text() for element in (0, 1))
            assert unbroken == resumed
            assert run.result(f"1-{rank}.json") == {"made": [], "table": sum(range(2**17)), "maps": False}


@pytest.mark.parametrize("assign", [False, True])
def test_weights_load_straight_from_the_file_and_do_not_stay_mapped_from_it(tmp_path, assign):
    class Model(torch.nn.Linear):
        def load_state_dict(self, state):
            self.address_given = state["weight"].data_ptr()
            super().load_state_dict(state, assign=assign)

    def tracking(model):
        state = TrackedState(torch.device("cpu"))
        state.add({"model": model})
        return state

    original, resumed = Model(4, 4), Model(4, 4)
    torch.save(RankPart(tracking(original).capture()).in_place(), tmp_path / "state.pt")
    saved = map_leaves(from_storable, torch.load(tmp_path / "state.pt", mmap=True))
    tracking(resumed).restore(saved)

    assert resumed.address_given == saved["tracked"]["model"]["weight"].data_ptr()
    assert resumed.weight.data_ptr() != resumed.address_given
    assert resumed.weight.equal(original.weight)


def test_a_staged_tensor_keeps_its_memory_format():
    live = {"kernel": torch.rand(64, 32, 3, 3).to(memory_format=torch.channels_last)}
    part, buffers = RankPart(live), HostBuffers()
    buffers.reserve(part.large, part.paths)
    buffers.wait()
    staged = part.stage(buffers)["kernel"]

    assert (staged.stride(), staged.equal(live["kernel"])) == (live["kernel"].stride(), True)
    assert staged.data_ptr() != live["kernel"].data_ptr()


def test_a_save_without_staging_copies_only_views_that_would_drag_in_more(tmp_path):
    flat, corpus, mixed = torch.rand(MB), torch.rand(MB), torch.rand(10)
    live = {"halves": flat.chunk(2), "window": corpus[:10], "mixed": [mixed, mixed.view(torch.int32)]}
    state = RankPart(live).in_place()
    torch.save(state, tmp_path / "state.pt")

    assert [half.data_ptr() for half in state["halves"]] == [half.data_ptr() for half in live["halves"]]
    assert (tmp_path / "state.pt").stat().st_size < 1.01 * flat.nbytes
    torch.testing.assert_close(torch.load(tmp_path / "state.pt"), live)


def test_a_save_without_staging_copies_no_array_unless_a_tensor_shares_it(tmp_path):
    tensor = torch.rand(9)
    live = {
        "replay": np.arange(MB),
        "tensor": tensor,
        "same": tensor.numpy(),
        "strided": np.ones((2, 3)).T,
    }
    state = RankPart(live).in_place()
    torch.save(state, tmp_path / "state.pt")

    assert state["replay"]["data"].data_ptr() == live["replay"].ctypes.data
    torch.testing.assert_close(map_leaves(from_storable, torch.load(tmp_path / "state.pt")), live)


@pytest.mark.parametrize(
    ("request_mb", "is_short"), [("1000", True), ("1200", False), ("0", False), ("1", False)]
)
def test_the_ranks_of_a_node_share_what_the_job_asked_for(monkeypatch, request_mb, is_short):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", request_mb)
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    everyone = [[node, 150 * MB, 400 * MB, 9000 * MB] for node in ("n1", "n1", "n2")]

    assert bool(find_shortfall(150 * MB, SimpleNamespace(gather=lambda _: everyone))) == is_short


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job_7/task_0\n",
            {
                "job_7/memory.max": "1000\n",
                "job_7/memory.stat": "anon 300\nfile 600\nshmem 50\n",
                "job_7/task_0/memory.max": "max\n",
                "job_7/task_0/memory.stat": "anon 100\nshmem 0\n",
            },
        ),
        (
            "5:cpu,cpuacct:/\n4:memory:/job_7/task_0\n0::/\n",
            {
                "memory/job_7/memory.limit_in_bytes": "1000\n",
                "memory/job_7/memory.stat": "rss 0\ntotal_cache 600\ntotal_rss 300\ntotal_shmem 50\n",
            },
        ),
    ],
)
def test_a_jobs_limit_is_found_above_the_ranks_own_cgroup(tmp_path, membership, files):
    write_files(tmp_path, files | {"cgroup": membership})

    assert list(free_in_cgroups(tmp_path / "cgroup", tmp_path)) == [650]
