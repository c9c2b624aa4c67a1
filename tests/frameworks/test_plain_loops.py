"""An unedited loop is preempted and killed, and ends with the weights and the files that it has under `python`."""

import os
import re
import subprocess
import sys

import pytest

from rank_runtime.record.files import to_yaml
from tests.projects.plain_loops import DDP, HELPERS, SCRIPTS
from tests.support.without_prefect import carry_out, prepare, prepare_script, warnings_of, write_files

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("plain loops")]
NAMES = [name for name in SCRIPTS if re.search(os.environ.get("TEST_LOOPS", ""), name)]
FAULTS = os.environ.get("TEST_LOOP_FAULTS", "TERM@9 KILL@10")
# It imports torch once, and runs each script in a process and a folder of its own.
UNDER_PYTHON = """
import os, runpy, sys, torch._dynamo
sys.path.insert(0, os.getcwd())
for name in sys.argv[1:]:
    if not os.fork():
        os.mkdir(name), os.chdir(name), runpy.run_path(f"../{name}.py", run_name="__main__"), sys.exit()
    assert os.wait()[1] == 0, name
"""


def outputs_in(folder):
    paths = (path for path in folder.rglob("*") if path.suffix in (".txt", ".json", ".pt"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    project, plain = (tmp_path_factory.mktemp(name) for name in ("project", "plain"))
    sources = {f"script{index}": SCRIPTS[name] for index, name in enumerate(NAMES)}
    for folder in (project, plain):
        write_files(folder, {"helpers.py": HELPERS} | {f"{name}.py": text for name, text in sources.items()})
    job = {
        "scheduler": {"max_parallel": 1},
        "recovery": {"checkpoint_every_steps": 2},
        "env": {"FAULTS": FAULTS},
    }
    (project / "config.yaml").write_text(to_yaml({"job": job, "script": {"file": "helpers.py"}}))
    entries = [{"config": {"script": {"file": f"{name}.py"}}} for name in sources]
    (project / "sweep.yaml").write_text(to_yaml({"array": entries}))
    with subprocess.Popen([sys.executable, "-c", UNDER_PYTHON, *sources], cwd=plain) as reference:
        run = carry_out(prepare(project, array="sweep.yaml"), expect=None)
    assert reference.returncode == 0
    return run, plain


@pytest.mark.parametrize("name", NAMES)
def test_it_ends_as_under_python(trial, name):
    (run, plain), element = trial, NAMES.index(name)
    resumes = run.restarts(element)

    assert run.ledger.state(element) == "succeeded", run.outcomes(element)[-1].failure
    assert resumes[0].proof == "exact", resumes[0].detail
    assert resumes[1].proof == "exact" or "no step to compare" in resumes[1].detail, resumes[1].detail
    assert 1 < resumes[0].step < resumes[1].step
    assert outputs_in(run.folder.work(element)) == outputs_in(plain / f"script{element}")


def test_none_has_a_warning(trial):
    assert warnings_of(trial[0]) == ""


@pytest.mark.long
def test_three_ranks_end_as_under_torchrun(project, tmp_path):
    for folder in (project, plain := tmp_path / "plain"):
        write_files(folder, {"helpers.py": HELPERS, "train.py": DDP})
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "--nproc-per-node=3", "train.py"], cwd=plain, check=True)
    overrides = "job.scheduler.ranks_per_node=3", "job.recovery.checkpoint_every_steps=2"
    run = carry_out(prepare_script(project, *overrides, "job.env.FAULTS=TERM@8 KILL@9"))

    assert run.proofs()[0] == "exact"
    assert outputs_in(run.folder.work(0)) == outputs_in(plain)
