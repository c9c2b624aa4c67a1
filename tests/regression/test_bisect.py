"""Bisections of real trainings, without Prefect. `test_story.py` has the flow and the command."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_reprise.tasks.bisection.commits import contents_of
from prefect_reprise.tasks.bisection.search import Noise, first_bad
from prefect_reprise.tasks.regression.check import check_regression
from rank_runtime.errors import BadInput
from tests.support.repositories import commit, edit, git
from tests.support.user import Run
from tests.support.without_prefect import bisect, carry_out, prepare, write_files

pytestmark = pytest.mark.slow

CONFIG = """\
job:
  regression: {limits: {loss: +0.01, step_time: +100000%, peak_memory: +50%}}
runner: {_target_: mine.Runner, rate: 0.1, size: 8, comment: none}
"""
# No optimizer, since the first use of one imports for a second in every trial.
SOURCE = """\
import os, pathlib, torch
import rank_runtime as rt
from local import TARGET

class Runner:
    def __init__(self, rate, size, comment):
        self.rate, self.size = rate, size

    def run(self):
        model = torch.nn.Linear(1, 1)
        rt.track(model=model)
        target = TARGET
        for step in rt.steps(60):
            points = torch.randn(self.size, 1)
            loss = (model(points) - target * points).square().mean()
            model.zero_grad()
            loss.backward()
            for each in model.parameters():
                each.data -= self.rate * each.grad
            rt.log(loss=loss)
"""
HARMLESS = "torch.randn(self.size, 1)", "torch.randn(self.size + (step >= 9), 1)"
HARMFUL = "model.zero_grad()", "pass"


@pytest.fixture
def train(project):
    commit(project, "Begin", {"config.yaml": CONFIG, "mine.py": SOURCE})
    write_files(project, {"local.py": "TARGET = 2"})  # Every run needs it, and it is in no commit.
    return lambda *overrides: carry_out(prepare(project, *overrides))


def change(project, subject, *replacement, file="mine.py"):
    if replacement:
        edit(project / file, *replacement)
        git(project, "add", file)
    git(project, "commit", "--quiet", "--allow-empty", "--message", subject)
    return git(project, "rev-parse", "HEAD")


def trials_of(result, project):
    return [Run(project / result["folder"] / "trials" / each["run_id"]) for each in result["trials"]]


@given(st.data(), st.integers(1, 40))
def test_the_search_brackets_the_first_bad_one(data, count):
    culprit, broken = data.draw(st.integers(0, count - 1)), data.draw(st.sets(st.integers(0, count)))
    asked = []
    found = first_bad(
        count, lambda index: asked.append(index) or (None if index in broken else index >= culprit)
    )

    assert culprit in found
    assert broken.issuperset(found[:-1])
    assert len(set(asked)) == len(asked)
    assert broken or len(asked) <= (count - 1).bit_length()


NOISES = {
    "normal": lambda draw: draw.gauss(0, 1),
    "uniform": lambda draw: draw.uniform(-1, 1),
    "outliers": lambda draw: draw.paretovariate(1.5),
    "steps": lambda draw: draw.randint(-1, 1),
}


def simulated_search(draw, noise, effect):
    """The limit is 1, and so is the noise."""
    culprit, search = draw.randrange(16), Noise()

    def measure(index):
        return effect * (index >= culprit) + noise(draw)

    found = search.are_apart(lambda: measure(-1), lambda: measure(15)) and search.first_bad(16, measure)
    return "chance" if not found else "right" if effect and list(found) == [culprit] else "innocent"


@pytest.mark.parametrize("noise", NOISES)
def test_noise_of_the_size_of_the_limit_names_an_innocent_commit_in_under_1_of_100_searches(noise):
    draw = random.Random(0)
    counts = {
        effect: Counter(simulated_search(draw, NOISES[noise], effect) for _ in range(2000))
        for effect in (0, 1, 2, 3, 5, 20)
    }

    assert max(each["innocent"] for each in counts.values()) < 20
    assert counts[20]["right"] > 1700


def test_a_noisy_metric_is_not_blamed_on_a_commit_unless_that_stands_out(train, project):
    noisy = "rt.log(loss=loss)", "rt.log(loss=loss + NOISE)"
    change(project, "Noise", *noisy)
    # The good run, the bad one, and then the trials in their order.
    noise = (
        "NOISE = [0, .1, .001, .09, .05, .06, .07, .02][len([*pathlib.Path(RUNS).glob('**/run.json')]) - 1]"
    )
    change(project, "Draw", "\nclass Runner", f"RUNS = '{project}/runs'\n{noise}\nclass Runner")
    good = train()
    commit(project, "Only words", {"README.md": "words"})
    found = bisect(good, train())

    assert (found["cause"], found["commit"], len(found["trials"])) == ("nondeterminism", None, 6)


@pytest.mark.long
def test_a_harmful_commit_is_found_in_spite_of_noise(train, project):
    change(
        project,
        "Noise",
        "rt.log(loss=loss)",
        "rt.log(loss=loss + os.urandom(1)[0] * 1e-5 + os.getpid() * 1e-12)",
    )
    good = train()
    commit(project, "Only words", {"README.md": "words"})
    culprit = change(project, "Harm", *HARMFUL)
    commit(project, "More words", {"README.md": "more words"})

    assert bisect(good, train())["commit"] == culprit


def test_a_regression_that_was_reverted_is_passed_over(train, project):
    good = train()
    change(project, "Harm", *HARMFUL)
    change(project, "Wait")
    change(project, "Revert", *reversed(HARMFUL))
    culprit = change(project, "Another harm", "self.rate * each", "0.001 * each")

    assert bisect(good, train())["commit"] == culprit


def test_of_sixteen_commits_it_finds_the_harmful_one_and_the_one_that_changes_the_bits(train, project):
    good, commits = train(), []
    for number in range(16):
        replacement = {3: HARMLESS, 10: HARMFUL}.get(number, ("class Runner", f"# {number}\nclass Runner"))
        commits.append(change(project, f"Change {number}", *replacement))
    bad = train()
    check_regression(good.folder)
    judged = {row.name: row.verdict for row in check_regression(bad.folder).metrics}
    assert judged == {"loss": "regressed", "step_time": "passed", "peak_memory": "passed"}
    edit(project / "mine.py", "import os", "half a thought")

    def work_tree():
        return {name: each for name, each in contents_of(project).items() if not name.startswith("runs/")}

    before, harm = work_tree(), bisect(good, bad)
    bits = bisect(good, bad, "job.regression.limits.loss=null")

    assert (harm["cause"], harm["commit"], harm["changes"]) == ("code", commits[10], ["code mine.py"])
    assert (len(harm["trials"]), work_tree()) == (6, before)
    assert not any(trial.folder.checkpoints(0).steps() for trial in trials_of(harm, project))
    # The two runs first differ at step 1, which the harmless commit does not touch.
    assert (bits["commit"], {len(trial.metrics()) for trial in trials_of(bits, project)}) == (
        commits[10],
        {2},
    )


def test_without_a_broken_limit_it_trains_up_to_the_first_difference_and_skips_what_does_not_run(
    train, project
):
    good = train()
    change(
        project, "Log more", "rt.log(loss=loss)", "rt.log(loss=loss, seconds=os.times()[0], size=self.size)"
    )
    change(project, "Break", "import os", "import os, nowhere")
    change(project, "Mend", "import os, nowhere", "import os")
    culprit = change(project, "Grow", *HARMLESS)
    change(project, "Nothing")
    change(project, "Nothing again")
    found = bisect(good, train())

    assert (found["cause"], found["commit"]) == ("code", culprit)
    assert {len(trial.metrics()) for trial in trials_of(found, project)} == {10}

    good = train()
    broken = change(project, "Break", "import os", "import os, nowhere")
    edit(project / "mine.py", "import os, nowhere", "import os")
    mended = change(project, "Mend, and worse", *HARMFUL)
    found = bisect(good, train())
    assert (found["commit"], found["suspects"]) == (None, [broken, mended])
    assert "ModuleNotFoundError" in found["trials"][-1]["problem"]


def test_uncommitted_edits_are_the_last_candidate(train, project):
    good = train()
    change(project, "Grow", *HARMLESS)
    edit(project / "mine.py", *HARMFUL)
    found = bisect(good, train())

    assert (found["cause"], found["commit"], found["suspects"]) == ("code", None, ["uncommitted"])


@pytest.mark.long
def test_a_commit_is_not_blamed_for_lacking_the_good_runs_own_work(train, project):
    git(project, "branch", "other")
    change(project, "Move the target", "target = TARGET", "target = TARGET + 1")
    edit(project / "mine.py", *HARMLESS)
    good, own = train("job.regression.limits.loss=null"), (project / "mine.py").read_text()
    git(project, "checkout", "--quiet", "--force", "other")
    for number in range(3):
        change(project, f"Upstream {number}", "import os", f"# {number}\nimport os")
    (project / "mine.py").write_text(own)
    change(project, "All of it, rebased", "import os", "import os")
    culprit = change(project, "Later", "step >= 9", "step >= 20")

    assert bisect(good, train("job.regression.limits.loss=null"))["commit"] == culprit


def test_a_nan_that_stops_the_run_is_searched_for_and_a_crash_is_not(train, project):
    good = train()
    change(project, "Grow", *HARMLESS)
    culprit = change(project, "Overflow", "= TARGET", "= TARGET * 1e30")
    change(project, "Crash", "import os", "import os, nowhere")
    with pytest.raises(BadInput, match=r"no result to search for.*nowhere"):
        bisect(good, carry_out(prepare(project), "failed"))
    git(project, "reset", "--quiet", "--hard", "HEAD~")
    found = bisect(good, carry_out(prepare(project, "job.recovery.on_nan=stop"), "failed"))

    assert (found["commit"], "breaks a limit" in found["goal"]) == (culprit, True)


@pytest.mark.long
def test_a_value_of_the_config_is_told_from_the_code(train, project):
    good = train()
    change(project, "Grow", *HARMLESS)
    typed = bisect(good, train("runner.comment=new", "runner.rate=0.001", "runner.size=9"))
    change(project, "Rename", "size: 8", "batch: 8", file="config.yaml")
    change(project, "Rename there too", "size, comment):", "batch, comment):\n        size = batch")
    culprit = change(project, "Slow down", "rate: 0.1", "rate: 0.001", file="config.yaml")
    committed = bisect(good, train())

    assert (typed["cause"], typed["commit"], typed["changes"]) == (
        "config",
        None,
        ["config runner.rate: 0.1 -> 0.001"],
    )
    assert (committed["cause"], committed["commit"]) == ("config", culprit)
    assert committed["changes"] == ["config runner.rate: 0.1 -> 0.001", "code config.yaml"]


def test_changed_data_and_chance_are_not_blamed_on_a_commit(train, project):
    change(project, "Read the target", "= TARGET", "= float(pathlib.Path('target.txt').read_text())")
    write_files(project, {"target.txt": "2"})
    good = train("job.inputs=[target.txt]")
    write_files(project, {"target.txt": "3"})
    change(project, "Nothing", "import os", "import os ")
    data = bisect(good, train("job.inputs=[target.txt]"))
    change(project, "Add noise", "rt.track(", "torch.seed(); rt.track(")
    good = train("job.inputs=[target.txt]")
    change(project, "Nothing", "import os", "import os ")
    chance = bisect(good, train("job.inputs=[target.txt]"))

    assert (data["cause"], data["changes"]) == (
        "inputs",
        ["input target.txt: other content of the same size"],
    )
    assert (chance["cause"], chance["commit"], len(chance["trials"])) == ("nondeterminism", None, 2)


@pytest.mark.long
def test_a_file_of_the_reducer_is_followed_too_and_both_runs_keep_their_outputs(train, project, tmp_path):
    reducer = """
    class Reducer:
        def __init__(self, out): self.out = out
        def reduce(self): open(self.out, 'w').write('1')
    """
    write_files(project, {"report.py": reducer})
    git(project, "add", "report.py")
    change(
        project,
        "Report",
        "runner:",
        f"reducer: {{_target_: report.Reducer, out: {tmp_path}/a.txt}}\nrunner:",
        file="config.yaml",
    )
    good = train()
    with pytest.raises(BadInput, match="Both are run"):
        bisect(good, good)
    with pytest.raises(BadInput, match="nothing to bisect"):
        bisect(good, same := train(f"reducer.out={tmp_path}/b.txt"))
    culprit = change(
        project, "Two", "write('1')", "write('1'); open('more.txt', 'w').write('2')", file="report.py"
    )
    change(project, "Nothing")
    bad = train(f"reducer.out={tmp_path}/c.txt")
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.txt")}

    assert bisect(same, bad)["commit"] == culprit
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.txt")} == written


def test_a_commit_that_saves_to_a_path_of_its_own_leaves_that_file_alone(train, project, tmp_path):
    (precious := tmp_path / "model.pt").write_text("the user's")
    saving = "        target = TARGET", f"        target = TARGET; torch.save(1, '{precious}')"
    good = train()
    culprit = change(project, "Harm", *HARMFUL)
    change(project, "Save", *saving)
    change(project, "Wait")
    change(project, "Stop saving", *reversed(saving))
    result = bisect(good, train())

    assert result["commit"].startswith(culprit[:7]) and precious.read_text() == "the user's"
    assert any(list(trial.folder.outside.rglob("model.pt")) for trial in trials_of(result, project))
