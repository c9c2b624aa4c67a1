"""A script's flags as a sweep's axes, and elements that are added later."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefect_reprise import open_run
from prefect_reprise.tasks import control
from prefect_reprise.tasks.runs.add import add_elements
from prefect_reprise.tasks.status.values import label_of
from rank_runtime.config.elements import REDUCER
from rank_runtime.config.script import script_of
from rank_runtime.errors import BadInput
from rank_runtime.record.folder import RunFolder
from tests.support.faulty import end_flow
from tests.support.user import REPOSITORY, Run
from tests.support.waiting import wait_for
from tests.support.without_prefect import (
    carry_out,
    fork,
    prepare,
    prepare_rerun,
    verdict_on,
    write_files,
    write_project,
)

SOURCE = """
class Runner:
    def __init__(self, rate, twice, hold=None):
        self.rate, self.twice, self.hold = rate, twice, hold

    def run(self):
        rt.track(model=torch.nn.Linear(1, 1))
        for _ in rt.steps(1):
            rt.log(loss=self.twice)
        while self.hold and self.rate == 1 and os.path.exists(self.hold):
            time.sleep(0.1)
        report(rate=self.rate)

class Reducer:
    def reduce(self):
        ctx = rt.context()
        rates = [json.loads((ctx.results_dir / f"{each}-0.json").read_text())["rate"] for each in ctx.elements]
        with open(ctx.results_dir / "all.jsonl", "a") as file:
            print(rates, file=file)
        Path("own.txt").write_text(Path("mine.py").read_text()[:6] + str(rates))
        rt.log(total=sum(rates))
"""
KEYS = ["+runner.rate=1", "+runner.twice=${runner.rate}"]


def sweep(project, *overrides, **job):
    write_project(project, SOURCE, reducer=True, **job)
    return prepare(project, *KEYS, *overrides, multirun=True)


def labels(run):
    return [label_of(run.folder, each) for each in run.folder.elements]


def test_flags_become_words():
    flags = {"lr": -1e-3, "amp": True, "no": False, "n": None, "s": [1, 2], "m": {"w": "a b"}, "-j": 2}
    words = ["x", "--lr=-0.001", "--amp", "--s", "1", "2", "--m.w=a b", "-j=2"]
    assert script_of({"file": "a.py", "args": ["x"], "flags": flags}).arguments == words


@pytest.mark.parametrize(
    ("override", "arguments", "message"),
    [
        ("script.flags.lr=1", ["--lr", "2"], "--lr is among both"),
        ("script.flags.lr=[[1]]", [], "plain values"),
        ("script.flags=3", [], "script.flags"),
    ],
)
def test_bad_flags_are_refused(project, override, arguments, message):
    write_files(project, {"train.py": ""})
    with pytest.raises(BadInput, match=message):
        prepare(project, override, config="train.py", script_args=arguments)


def test_the_manuals_sweep_of_flags_and_its_addition(project):
    shutil.copytree(REPOSITORY / "examples/plain_loop", project, dirs_exist_ok=True)
    run = carry_out(prepare(project, "script.flags.epochs=1,2", config="train.py", multirun=True))
    assert add_elements(run.folder, ["script.flags.epochs=2,3"]) == range(2, 3)
    carry_out(run)

    assert [run.log(element=each).count("epoch") for each in range(3)] == [1, 2, 3]
    assert [row["epochs"] for row in open_run(run.root).results()] == [1, 2, 3]
    assert labels(run) == ["epochs=1", "epochs=2", "epochs=3"]


def test_a_sweep_file_sets_flags(project):
    write_files(project, {"train.py": "", "grid.yaml": "grid: {script.flags.batch-size: [8, 16]}"})
    run = prepare(project, config="train.py", array="grid.yaml")
    assert (labels(run), open_run(run.root).status()["warnings"]) == (["batch-size=8", "batch-size=16"], [])


def test_values_are_crossed_with_the_other_axes_and_none_is_added_twice(project):
    run = sweep(project, "runner.rate=1,2", "job.seed=0,1")
    (project / "config.yaml").write_text("broken: [")
    assert add_elements(run.folder, ["runner.rate=2.0,3"]) == range(4, 6)
    assert add_elements(run.folder, ["job.seed=2"]) == range(6, 9)
    assert not add_elements(run.folder, ["runner.rate=3", "job.seed=2"])

    configs = map(RunFolder(run.root).config_of, range(4, 9))
    found = [(each["runner"]["rate"], each["runner"]["twice"], each["job"]["seed"]) for each in configs]
    assert found == [(3, 3, 0), (3, 3, 1), (1, 1, 2), (2, 2, 2), (3, 3, 2)]


def test_additions_at_once_lose_nothing(project):
    run = sweep(project, "runner.rate=1,2")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rate: add_elements(RunFolder(run.root), [f"runner.rate={rate},9"]), range(3, 7)))
    rates = [RunFolder(run.root).config_of(each)["runner"]["rate"] for each in RunFolder(run.root).elements]
    assert sorted(rates) == [1, 2, 3, 4, 5, 6, 9]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("runner.rat=3", "Did you mean runner.rate"),
        ("job.scheduler.ranks_per_node=2", "all elements of a run share"),
        ("runner._target_=missing.Runner", "no module missing"),
        ("job.seed=range(200000)", "limit"),
        ("job.seed=-1", "job.seed"),
    ],
)
def test_a_bad_addition_changes_nothing(project, override, message):
    run = sweep(project, "runner.rate=1,2")
    with pytest.raises(BadInput, match=message):
        add_elements(run.folder, [override])
    assert list(RunFolder(run.root).elements) == [0, 1]


def test_the_reducer_starts_over_and_a_rerun_and_a_fork_have_the_added_elements(project):
    run = carry_out(sweep(project, "runner.rate=1,2"))
    add_elements(run.folder, ["runner.rate=3"])
    assert (run.ledger.run_state(), run.ledger.state(REDUCER)) == ("running", "pending")
    carry_out(run)

    assert [run.ledger.num_attempts(each) for each in run.folder.elements_and_reducer] == [1, 1, 1, 2]
    assert (run.result("all.jsonl"), run.restarts(REDUCER)) == ([1, 2, 3], [])
    rerun = carry_out(prepare_rerun(run))
    assert ((verdict := verdict_on(rerun)).answer, len(rerun.folder.elements)) == ("identical", 3), verdict
    child = fork(rerun, "runner.rate=7", elements=[2], expect=None)
    assert child.folder.config_of(2)["runner"]["twice"] == 7


def test_a_run_of_one_element_keeps_its_file_and_a_cancelled_one_stays_so(project, tmp_path):
    write_files(project, {"train.py": f"import sys; open('{tmp_path}/model', 'w').write(sys.argv[1])"})
    run = prepare(project, "script.flags.lr=1", config="train.py")
    with pytest.raises(BadInput, match="Wait for its end"):
        add_elements(run.folder, ["script.flags.lr=2"])
    carry_out(run)
    add_elements(run.folder, ["script.flags.lr=2"])
    control.cancel(run.folder)
    add_elements(run.folder, ["script.flags.lr=3"])
    carry_out(run, "cancelled")

    assert [run.ledger.state(each) for each in range(3)] == ["succeeded", "cancelled", "succeeded"]
    kept = next(run.folder.kept(0).rglob("model"))
    assert (kept.read_text(), (tmp_path / "model").read_text()) == ("--lr=1", "--lr=3")


@pytest.mark.parametrize(
    ("launcher", "has_flow"),
    [
        ("dask", False),
        *(
            pytest.param(*each, marks=pytest.mark.long)
            for each in [("dask", True), ("sbatch", False), ("sbatch", True)]
        ),
    ],
)
def test_a_running_sweep_takes_more_elements(slurm, shell, s3, launcher, has_flow):
    (hold := shell.cwd.parent / "hold").touch()
    write_project(
        shell.cwd, SOURCE, reducer=True, scheduler={"mode": "slurm", "launcher": launcher, "max_parallel": 1}
    )
    arguments = [*KEYS, f"+runner.hold={hold}", "runner.rate=1,2", *s3.overrides()]
    run = Run(shell.json("run", "-m", "config.yaml", *arguments, "--detach")["run_dir"])
    run.wait_for_step(1)
    if not has_flow:
        end_flow(run)
    assert len(shell.json("add", run.root, "runner.rate=3")["elements"]) == 3
    hold.unlink()
    wait_for(lambda: run.ledger.run_state().is_final and not slurm.queue() and not run.flows(), "the end")

    assert run.result("all.jsonl") == [1, 2, 3]
    if launcher == "dask":
        assert len(run.job_ids()) == 2
    if has_flow:
        assert shell.json("add", run.root, "runner.rate=4")["state"] == "succeeded"
        assert json.loads((run.folder.results / "all.jsonl").read_text()) == [1, 2, 3, 4]
        assert (
            shell.json("rerun", run.folder.facts.record, "--credentials", s3.credentials)["verdict"]
            == "identical"
        )
    assert len(shell.json("results", run.folder.facts.record)["rows"]) == 4 + has_flow
