"""A local run through the same code as the flow's, with no Prefect and no server."""

import textwrap

from prefect_reprise.tasks import pipeline
from prefect_reprise.tasks.bisection.case import Case, create_bisection
from prefect_reprise.tasks.bisection.causes import Search
from prefect_reprise.tasks.bisection.finding import store_finding
from prefect_reprise.tasks.bisection.trials import create_trial, judge_trial
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.fork import plan_fork
from prefect_reprise.tasks.runs.launch import plan_run
from prefect_reprise.tasks.runs.origin import Origin
from prefect_reprise.tasks.runs.rerun import RerunOptions, original_of, plan_rerun
from prefect_reprise.tasks.schedulers.dispatcher import Dispatcher
from prefect_reprise.tasks.schedulers.local import LocalScheduler
from prefect_reprise.tasks.status.summary import describe_failure
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.config.trees import merged
from rank_runtime.record.entries import Note
from rank_runtime.record.files import to_yaml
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


def prepare(project, *overrides, config="config.yaml", **options):
    return Run(create_run(plan_run(Request(config, overrides, str(project), **options))).root)


def prepare_script(project, *overrides, arguments=()):
    """As `reprise run train.py OVERRIDE... -- ARGUMENT...` does on a workstation."""
    request = Request(
        "train.py", ["job.scheduler.mode=local", *overrides], str(project), script_args=arguments
    )
    return Run(create_run(plan_run(request)).root)


def _train(run, stage):
    for _ in Dispatcher(LocalScheduler(run), stage).submit_and_poll():
        pass


def carry_out(run, expect="succeeded", *, only_training=True):
    """Most tests want to call the later steps themselves, or not at all."""
    pipeline.carry_out(run.folder, _train, (lambda *_: None) if only_training else pipeline.do_step)
    assert expect in (None, run.ledger.run_state()), describe_failure(run.ledger)
    return run


def train(project, source, *overrides, expect="succeeded", **options):
    write_project(project, source, **options)
    return carry_out(prepare(project, *overrides), expect)


def prepare_rerun(run, *overrides, **options):
    return Run(create_run(plan_rerun(Origin(str(run.root), overrides), RerunOptions(**options))).root)


def fork(run, *overrides, expect="succeeded", **options):
    origin = Origin(str(getattr(run, "root", run)), overrides)
    return carry_out(Run(create_run(plan_fork(origin, **options)).root), expect)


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
