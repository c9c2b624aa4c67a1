"""Seeded programs with random state, stopped at random steps. Each ends as under `python`, or does not say exact."""

import os
import re
import subprocess
import sys

import pytest

from rank_runtime.record.files import to_yaml
from tests.projects.random_state import program
from tests.support.without_prefect import PRELOAD_FRAMEWORKS, carry_out, prepare, warnings_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("random state")]
SEEDS = range(*map(int, os.environ.get("TEST_STATE_SEEDS", "0:5").split(":")))
# It imports the frameworks once, and runs each program in a process of its own.
UNDER_PYTHON = """
import os, runpy, sys, lightning.pytorch, transformers.trainer
for name in sys.argv[1:]:
    if not os.fork():
        runpy.run_path(f"{name}.py", run_name="__main__")
        os.rename("result.json", f"{name}.json")
        sys.exit()
    assert os.wait()[1] == 0, name
"""


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    project, plain = (tmp_path_factory.mktemp(name) for name in ("project", "plain"))
    for folder in (project, plain):
        (folder / "other.py").touch()
        for seed in SEEDS:
            (folder / f"program{seed}.py").write_text(program(seed)[0])
    names = [f"program{seed}" for seed in SEEDS]
    job = {"scheduler": {"max_parallel": 1}, "recovery": {"checkpoint_every_steps": 4}}
    (project / "config.yaml").write_text(to_yaml({"job": job, "script": {"file": "other.py"}}))
    entries = [{"config": {"script": {"file": f"{name}.py"}}} for name in names]
    (project / "sweep.yaml").write_text(to_yaml({"array": entries}))
    with subprocess.Popen([sys.executable, "-c", UNDER_PYTHON, *names], cwd=plain) as reference:
        run = carry_out(prepare(project, PRELOAD_FRAMEWORKS, array="sweep.yaml"), expect=None)
    assert reference.returncode == 0
    return run, plain


@pytest.mark.parametrize("seed", SEEDS)
def test_it_ends_as_under_python_or_says_what_it_has_lost(trial, seed):
    (run, plain), element = trial, SEEDS.index(seed)
    resumes = [each for each in run.restarts(element) if each.step]

    assert run.ledger.state(element) == "succeeded", run.outcomes(element)[-1].failure
    is_same = (run.folder.work(element) / "result.json").read_text() == (
        plain / f"program{seed}.json"
    ).read_text()
    if program(seed)[1]:
        assert is_same or "exact" not in [each.proof for each in resumes]
        assert re.search(r"(HASH|generator)\) cannot be saved", warnings_of(run))
    else:
        assert is_same, resumes
        assert all(
            each.proof == "exact" or "no step" in each.detail or "not been" in each.detail for each in resumes
        ), resumes


def test_most_resumes_are_proved(trial):
    proofs = [each.proof for element in range(len(SEEDS)) for each in trial[0].restarts(element) if each.step]

    assert proofs.count("exact") > len(SEEDS)
