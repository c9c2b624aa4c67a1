"""What a rank sees, in real processes on this machine."""

import bz2
import subprocess
import sys

import pytest

from prefect_reprise.tasks.status.summary import describe_failure, exit_code, summarize
from rank_runtime.config.elements import REDUCER
from rank_runtime.record.files import read_yaml
from tests.support.waiting import free_ports
from tests.support.without_prefect import carry_out, prepare, train, write_files, write_project

pytestmark = pytest.mark.slow


def test_seeds_context_and_file_rendezvous(project, monkeypatch):
    monkeypatch.setenv("PREFECT_API_KEY", "pnu_0123456789")
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    code = """
    class Runner:
        def __init__(self, token, out):
            self.token, self.out = token, out
            self.draws = [random.random(), np.random.rand(), torch.rand(1).item(), hash("text")]

        def run(self):
            ctx = rt.context()
            total = torch.tensor(ctx.rank + 1)
            dist.all_reduce(total)
            print("the token is", self.token)
            rt.log(nan=float("nan"), third=torch.tensor(1 / 3), step=4)
            report(
                draws=self.draws, total=int(total), rank_seed=ctx.rank_seed, out=self.out,
                has_token=self.token == os.environ["HF_TOKEN"] == os.environ["MY_TOKEN"],
                strict=torch.are_deterministic_algorithms_enabled(), seed=self.job_config.seed,
                foreign=[name for name in [*os.environ, *sys.modules] if name.lower().startswith(("prefect", "dask"))],
            )

    class Reducer:
        def reduce(self):
            print(self.runner_config._target_, len(list(rt.context().results_dir.iterdir())))
    """
    scheduler = {"distributed_init_method": "FILE", "reducer": {"ranks_per_node": 1}}
    overrides = ["+runner.token=hf_0123456789", "+runner.out=${job.metadata.results_dir}/x"]
    job = {
        "seed": 7,
        "deterministic": True,
        "scheduler": scheduler,
        "env": {"MY_TOKEN": "${oc.env:HF_TOKEN}"},
    }
    run = train(project, code, *overrides, ranks=2, reducer=True, **job)

    first, second = run.result("0-0.json"), run.result("0-1.json")
    assert first.pop("rank_seed") != second.pop("rank_seed")
    assert first == second
    assert first.pop("draws")[0] == 0.32383276483316237
    out = f"{run.folder.results}/x"
    assert first == {"total": 3, "out": out, "has_token": True, "strict": True, "seed": 7, "foreign": []}
    assert run.metrics(rank=1) == [
        {"step": 4, "attempt": 0, "values": {"nan": "nan", "third": 0.3333333432674408}}
    ]
    assert run.log(rank=1) == "the token is <HF_TOKEN>\n"
    assert run.log(element=REDUCER) == "mine.Runner 2\n"
    assert read_yaml(run.folder.cluster_env(0, 1))["backend"] == "gloo"
    stored = [path for path in run.root.rglob("*") if path.is_file()]
    assert not [path for path in stored if b"hf_0123456789" in path.read_bytes()]


def test_the_snapshot_wins_over_an_editable_install_and_our_own_packages(project, tmp_path, monkeypatch):
    code = """
    import by_finder, by_path, config, tasks.theirs, flows

    def in_spawned_worker(_batch):
        return [by_finder.WORD, tasks.theirs.WORD]

    class Runner:
        def run(self):
            options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": in_spawned_worker}
            ((_, _, spawned),) = rt.batches(torch.utils.data.DataLoader([0], **options))
            child = os.popen(f"{sys.executable} -c 'import by_path; print(by_path.WORD)'").read().strip()
            words = [each.WORD for each in (by_finder, by_path, config, tasks.theirs, flows)]
            asset, data = (Path(name).read_text() for name in ("assets/note.txt", "data/big"))
            report(words=[*words, child, *spawned], asset=asset, data=data)
            Path("assets/note.txt").write_text("overwritten")
    """
    modules = [
        "lib/by_finder/__init__.py",
        "src/by_path.py",
        "config.py",
        "tasks/theirs.py",
        "flows/__init__.py",
    ]
    write_project(project, code, inputs=["data"])
    write_files(
        project, dict.fromkeys(modules, "WORD = 'then'") | {"assets/note.txt": "then", "data/big": "big"}
    )
    finder = f"""
    import importlib.util, sys
    class Finder:
        def find_spec(name, path=None, target=None):
            if name == "by_finder":
                return importlib.util.spec_from_file_location(name, "{project}/lib/by_finder/__init__.py")
    sys.meta_path.insert(0, Finder)
    """
    write_files(tmp_path / "site", {"sitecustomize.py": finder})
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/site:{project}/src")
    run = prepare(project)
    write_files(project, dict.fromkeys(modules, "WORD = 'now'") | {"assets/note.txt": "now"})
    carry_out(run)

    assert run.result("0-0.json") == {"words": ["then"] * 8, "asset": "then", "data": "big"}
    assert (project / "assets/note.txt").read_text() == "now"
    assert (run.folder.code / "assets/note.txt").read_text() == "then"
    left = sorted(str(path.relative_to(run.folder.work(0))) for path in run.folder.work(0).rglob("*"))
    assert left == ["assets", "assets/note.txt", "data"]


def test_the_first_to_fail_is_named_and_a_repeat_stops_early(project):
    code = """
    class Runner:
        def run(self):
            for step in rt.steps(9):
                if (rt.context().rank, step) == (1, 5):
                    open("ignored/table.csv")
                dist.barrier()

    class Reducer:
        def reduce(self): ...
    """
    write_files(project, {"ignored/table.csv": "", ".gitignore": "ignored/"})
    run = train(project, code, ranks=2, reducer=True, recovery={"max_restarts": 5}, expect="failed")

    summary = summarize(run.ledger).as_json()
    (element,) = summary["elements"]
    assert (element["attempts"], element["error"]["rank"], element["error"]["step"]) == (2, 1, 5)
    assert "add 'ignored/table.csv' to job.inputs" in element["error"]["message"]
    assert 'open("ignored/table.csv")' in element["error"]["detail"]
    assert "rank_runtime" not in element["error"]["detail"]
    assert summary["reducer"]["attempts"] == 0


@pytest.mark.parametrize(
    ("code", "words", "expected_exit"),
    [
        ("class Runner:\n def run(self): os._exit(0)", "exited with code 0 before its work was done", 1),
        ("class Runner:\n def __init__(self): 1 / 0", "ZeroDivisionError: division by zero", 1),
        ("import no_such_library", "No module named 'no_such_library'", 1),
        ("class Runner: ...", "mine.Runner has no method run()", 2),
        ("class Other: ...", "there is no mine.Runner", 2),
        ("class Runner:\n def run(self): list(rt.steps(1)); rt.steps(1)", "A rank can have one rt.steps", 1),
    ],
)
def test_failures_are_told_in_the_users_terms(project, code, words, expected_exit):
    run = train(project, code, recovery={"max_restarts": 0}, expect="failed")

    told = describe_failure(run.ledger)
    assert words in told.splitlines()[0]
    assert "hydra" not in told
    assert exit_code(run.ledger) == expected_exit


def test_a_rank_with_another_config_fails_the_run(project, tmp_path):
    stale_view = """
    import os, pathlib
    if os.environ.get("RANK") == "1":
        read = pathlib.Path.read_bytes
        pathlib.Path.read_bytes = lambda path: read(path).replace(b"seed: 0", b"seed: 1")
    """
    write_files(tmp_path / "site", {"sitecustomize.py": stale_view})
    job = {"env": {"PYTHONPATH": str(tmp_path / "site")}, "recovery": {"max_restarts": 0}}
    run = train(project, "class Runner:\n def run(self): ...", ranks=2, expect="failed", **job)

    assert "rank 1 has config digest" in describe_failure(run.ledger).splitlines()[0]


@pytest.mark.long
def test_quiet_code_and_long_work_with_heartbeats_are_not_stalls(project):
    code = """
    class Runner:
        def run(self):
            time.sleep(7)
            for step in rt.steps(2):
                for _ in range(70 if (rt.context().rank, step) == (0, 0) else 0):
                    time.sleep(0.1)
                    rt.heartbeat()
                dist.barrier()
            time.sleep(7)
    """
    run = train(project, code, ranks=2, recovery={"hang_timeout_s": 5})

    assert len(run.outcomes()) == 1


@pytest.mark.parametrize(
    "launcher", [[], ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-port={port}"]]
)
def test_the_same_code_runs_without_reprise(project, launcher):
    code = """
    ctx = rt.context()
    model = torch.nn.Linear(2, 1)
    ddp = rt.data_parallel(model)
    rt.track(model=model)
    for step in rt.steps(50):
        ddp(torch.ones(2)).backward()
        rt.log(loss=1.0)
        if step == 3:
            rt.stop()
    report(step=step, world_size=ctx.world_size)
    """
    write_project(project, code)
    options = [each.format(port=free_ports(1)[0]) for each in launcher]
    done = subprocess.run([sys.executable, *options, "mine.py"], cwd=project, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "find_unused_parameters" not in done.stderr
    world_size = 2 if launcher else 1
    assert (project / "results/0-0.json").read_text() == f'{{"step": 3, "world_size": {world_size}}}'


@pytest.mark.long
def test_a_prefix_wraps_each_rank_and_nothing_leaks_from_one_warm_element_to_the_next(project):
    code = """
    class Runner:
        def run(self):
            marks = [os.environ.get("MARK"), getattr(torch, "mark", None), torch.get_default_dtype() == torch.float64]
            held = [len(os.listdir("/proc/self/fd")), threading.active_count(), "wave" in sys.modules]
            report(marks=marks, draw=torch.rand(1).item(), held=held, numpy=np.random.rand())
            import wave
            os.pipe()
            threading.Thread(target=time.sleep, args=(3600,), daemon=True).start()
            os.environ["MARK"] = torch.mark = "left behind"
            torch.set_default_dtype(torch.float64)
    """
    write_project(project, code, scheduler={"max_parallel": 1})
    write_files(
        project,
        {
            "sweep.yaml": "array: [{}, {config: {job.seed: 0}}]",
            "env.yaml": "array: [{config: {job.env.MARK: first}}, {}]",
        },
    )
    warm, varied = (carry_out(prepare(project, array=name)) for name in ("sweep.yaml", "env.yaml"))
    wrapped = train(
        project, code, scheduler={"rank_prefix": ["sh", "-c", 'MARK=wrapped "$@"; exit $?', "sh"]}
    )

    assert warm.result("0-0.json")["marks"] == warm.result("1-0.json")["marks"] == [None, None, False]
    assert warm.result("0-0.json") == warm.result("1-0.json")
    assert warm.result("1-0.json")["draw"] == wrapped.result("0-0.json")["draw"]
    assert [varied.result(f"{element}-0.json")["marks"][0] for element in (0, 1)] == ["first", None]
    assert wrapped.result("0-0.json")["marks"][0] == "wrapped"


def test_a_warm_rank_loses_nothing_by_leaving_early(project):
    code = """
    import atexit, ctypes, bz2

    kept = []

    def open_file(): kept.append(open("out", "w")); kept[0].write("done")
    def open_archive(): kept.append(bz2.open("packed", "wt")); kept[0].write("done")
    def at_exit(): atexit.register(Path("out").write_text, "done")
    def thread(): threading.Timer(0.5, Path("out").write_text, ["done"]).start()
    def c_buffer(): ctypes.CDLL(None).printf(b"done")
    def generator():
        def hold(write):
            try: yield
            finally: write(os.open("out", os.O_WRONLY | os.O_CREAT), b"done")
        kept.append(hold(os.write)); next(kept[0])

    class Runner:
        def run(self):
            [open_file, at_exit, thread, generator, open_archive, c_buffer][rt.context().element]()
    """
    run = train(project, code, scheduler={"num_array_jobs": 6, "max_parallel": 1})

    assert [(run.folder.work(element) / "out").read_text() for element in range(4)] == ["done"] * 4
    assert (
        bz2.decompress((run.folder.work(4) / "packed").read_bytes()) == run.log(element=5).encode() == b"done"
    )
