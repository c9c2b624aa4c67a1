"""A local run through the same code as the flow's, with no Prefect and no server."""

import textwrap

from prefect_reprise.tasks.bisection.case import Case, create_bisection
from prefect_reprise.tasks.bisection.causes import Search
from prefect_reprise.tasks.bisection.finding import store_finding
from prefect_reprise.tasks.bisection.trials import create_trial, judge_trial
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.derived.fork import create_fork
from prefect_reprise.tasks.launch.scaler import JobScaler
from prefect_reprise.tasks.plan import make_plan
from prefect_reprise.tasks.reruns.origin import Origin
from prefect_reprise.tasks.reruns.records import Record
from prefect_reprise.tasks.reruns.rerun import create_rerun, original_of
from prefect_reprise.tasks.snapshot.create import create_run
from prefect_reprise.tasks.status.summary import describe_failure
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.config.trees import merged
from rank_runtime.record.entries import Note
from rank_runtime.record.files import to_yaml
from tests.support.shared_torch import SharedTorchLauncher
from tests.support.user import Run

PRELOAD_FRAMEWORKS = "job.scheduler.preload=[lightning.pytorch,transformers.trainer]"
_PREAMBLE = """\
import json, os, random, signal, sys, threading, time
from pathlib import Path
import numpy as np, torch, torch.distributed as dist
import rank_runtime as rt

def report(**facts):
    ctx = rt.context()
    (ctx.results_dir / f"{ctx.element}-{ctx.rank}.json").write_text(json.dumps(facts))

def first_attempt():
    return rt.context().attempt == 0

def die_once_saved():
    while not list(Path(rt.context().config.job.metadata.checkpoint_dir).parent.glob("step-*")):
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)

"""


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(content))


def write_project(project, source, ranks=1, reducer=False, **job):
    """`source` defines the class Runner, and Reducer if asked for. It can use what _PREAMBLE defines."""
    config = {
        "job": merged({"scheduler": {"ranks_per_node": ranks}}, job),
        "runner": {"_target_": "mine.Runner"},
    }
    config |= {"reducer": {"_target_": "mine.Reducer"}} if reducer else {}
    write_files(project, {"mine.py": _PREAMBLE + textwrap.dedent(source), "config.yaml": to_yaml(config)})


def prepare(project, *overrides, **options):
    return Run(create_run(make_plan(Request("config.yaml", overrides, str(project), **options))).root)


def prepare_script(project, *overrides, arguments=()):
    """As `reprise run train.py OVERRIDE... -- ARGUMENT...` does on a workstation."""
    request = Request(
        "train.py", ["job.scheduler.mode=local", *overrides], str(project), script_args=arguments
    )
    return Run(create_run(make_plan(request)).root)


def carry_out(run, expect="succeeded"):
    for for_reducer in (False, True):
        if not for_reducer or (run.folder.facts.has_reducer and not run.ledger.run_state().is_final):
            for _ in JobScaler(SharedTorchLauncher(run.folder, for_reducer=for_reducer)).submit_and_poll():
                pass
    assert expect in (None, run.ledger.run_state()), describe_failure(run.ledger)
    return run


def train(project, source, *overrides, expect="succeeded", **options):
    write_project(project, source, **options)
    return carry_out(prepare(project, *overrides), expect)


def prepare_rerun(run, *overrides, **options):
    options = {"steps": None, "from_step": None, "tolerance": None, "locate": False} | options
    return Run(create_rerun(Origin(str(run.root), overrides), **options).root)


def fork(run, *overrides, expect="succeeded", **options):
    origin = Origin(str(getattr(run, "root", run)), overrides)
    return carry_out(Run(create_fork(origin, **options).root), expect)


def verdict_on(rerun):
    return compare(original_of(rerun.folder), Record(rerun.folder))


def bisect(good, bad, *overrides):
    """As `reprise bisect` does. Returns its JSON."""
    origins = (Origin(str(getattr(run, "root", run)), overrides) for run in (good, bad))
    case = Case(create_bisection(*origins))

    def train_candidate(candidate):
        carry_out(Run(create_trial(case, candidate).root), expect=None)
        return judge_trial(case, candidate.name)

    return store_finding(case.folder, Search(case, train_candidate).find_cause())


def warnings_of(run):
    return "\n".join(note.text for note in run.ledger.all(Note) if note.is_warning)


def notes_of(run):
    return "\n".join(note.text for note in run.ledger.all(Note))
