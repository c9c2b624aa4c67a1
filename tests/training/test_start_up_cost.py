"""What deterministic mode sets, and what a restart need not do again."""

import pytest

from rank_runtime.record.entries import Allocation, Claim
from rank_runtime.supervisor.backends import Backend
from rank_runtime.supervisor.start_command import start_command
from rank_runtime.supervisor.working_folder import WorkingFolders
from tests.support.without_prefect import prepare, train, write_project

CACHE = "TORCHINDUCTOR_CACHE_DIR"


def variables(project, *overrides):
    write_project(project, "")
    ledger = prepare(project, *overrides).ledger
    ledger.add(Allocation(number=0, generation=0))
    claim = Claim(element=0, attempt=0, allocation=0, restart=0)
    return start_command(ledger, claim, Backend(), WorkingFolders(ledger.run, reuses=False), lane=0)["env"]


def test_deterministic_mode_fixes_nccls_algorithm_unless_the_user_has(project, monkeypatch):
    assert "NCCL_ALGO" not in variables(project)
    assert variables(project, "job.deterministic=true")["NCCL_ALGO"] == "Ring"
    monkeypatch.setenv("NCCL_ALGO", "Tree")
    assert variables(project, "job.deterministic=true")["NCCL_ALGO"] == "Tree"


@pytest.mark.parametrize(
    ("inherited", "is_kept"),
    [("/tmp/torchinductor_user", False), ("/runs/other/compile_cache", False), ("/scratch/inductor", True)],
)
def test_only_a_compile_cache_that_the_user_chose_is_kept(project, monkeypatch, inherited, is_kept):
    monkeypatch.setenv(CACHE, inherited)

    assert (CACHE not in variables(project)) == is_kept


@pytest.mark.slow
@pytest.mark.long
def test_a_restart_finds_the_compiled_graph_without_the_nodes_tmp(project, tmp_path):
    code = """
    import shutil, tempfile
    from torch._dynamo.utils import counters

    class Runner:
        def run(self):
            # A matrix product is left to torch's own kernel, which spares this test the C++ compiler.
            torch.compile(torch.mm)(torch.ones(2, 2), torch.ones(2, 2))
            if first_attempt():
                shutil.rmtree(tempfile.gettempdir())
                os.mkdir(tempfile.gettempdir())
                os.kill(os.getpid(), signal.SIGKILL)
            report(
                hits=counters["inductor"]["fxgraph_cache_hit"],
                misses=counters["inductor"]["fxgraph_cache_miss"],
                fills=torch.utils.deterministic.fill_uninitialized_memory,
            )
    """
    (tmp_path / "node").mkdir()
    run = train(project, code, deterministic=True, env={"TMPDIR": str(tmp_path / "node")})

    assert run.result("0-0.json") == {"hits": 1, "misses": 0, "fills": False}
