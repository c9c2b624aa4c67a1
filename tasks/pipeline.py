"""The steps of a run, and their order. Whatever drives a run loops over `next_step`, through `carry_out`.

    upload → train → reduce → evaluate → compare → replay → locate → check → publish

A flow makes a Prefect task of each step, and waits for the jobs. A job that ends while no flow is alive calls
`finish`, and so does a schedule. Ranks that torchrun has started train in place (`external`). Any step can be done
again, by any number of these at once, and then keeps what is there.
"""

import math
import time
from collections.abc import Callable
from enum import StrEnum
from functools import partial

from prefect_reprise.tasks.config.inline_secrets import load_inline_secrets
from prefect_reprise.tasks.models.report import has_limits
from prefect_reprise.tasks.publish import begin_record, finish_record
from prefect_reprise.tasks.regression.check import check_regression
from prefect_reprise.tasks.schedulers.dispatcher import Dispatcher
from prefect_reprise.tasks.schedulers.slurm import scheduler_of
from prefect_reprise.tasks.verify.reruns import compare_rerun, locate_difference, replays_of
from rank_runtime.config.elements import Stage
from rank_runtime.record.entries import Retired, Started
from rank_runtime.record.evaluations import is_evaluating
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State

_QUEUE_TIMEOUT_S = 120  # The caller may be holding GPUs.


class Step(StrEnum):
    """In their order."""

    UPLOAD = "upload"
    TRAIN = "train"
    REDUCE = "reduce"
    EVALUATE = "evaluate"
    """Evaluations run beside the training. This step waits for the last."""
    COMPARE = "compare"
    REPLAY = "replay"
    LOCATE = "locate"
    CHECK = "check"
    PUBLISH = "publish"


def next_step(ledger: Ledger, after: Step | None = None) -> Step | None:
    """Return the first step beyond `after` that the run calls for, as it stands."""
    facts, state = ledger.run.facts, ledger.run_state()
    is_evaluated = not is_evaluating(ledger.run)
    may_judge = state.is_final and is_evaluated and not (ledger.is_cancelled and ledger.run.evaluations)
    wants_verdict = facts.gets_verdict and may_judge and not ledger.is_cancelled
    wants_replays = wants_verdict and bool(facts.rerun and facts.rerun.locate)
    is_called_for = {
        Step.UPLOAD: facts.record is not None,
        Step.TRAIN: True,
        Step.REDUCE: facts.has_reducer and ledger.array_has_succeeded,
        Step.EVALUATE: ledger.run.evaluations is not None,
        Step.COMPARE: wants_verdict,
        Step.REPLAY: wants_replays,
        Step.LOCATE: wants_replays,
        Step.CHECK: may_judge and state is State.SUCCEEDED and has_limits(ledger.run),
        Step.PUBLISH: is_evaluated and (state.is_final or not ledger.working_allocations()),
    }
    later = list(Step)[list(Step).index(after) + 1 :] if after else Step
    return next((step for step in later if is_called_for[step]), None)


_WORK: dict[Step, Callable[[RunFolder], object]] = {
    Step.UPLOAD: begin_record,
    Step.COMPARE: compare_rerun,
    Step.LOCATE: locate_difference,
    Step.CHECK: check_regression,
    Step.PUBLISH: finish_record,
}


def do_step(step: Step, run: RunFolder) -> None:
    """Do one of the steps that need no ranks, in this process."""
    load_inline_secrets(run)
    _WORK[step](run)


def carry_out(
    run: RunFolder,
    train: Callable[[RunFolder, Stage], None],
    do: Callable[[Step, RunFolder], None] = do_step,
    after: Step | None = None,
) -> None:
    """Take the run through its steps, and back to its training if it is given more elements.

    If `train` returns before its jobs are over, the rest waits for a later call.
    """
    num_additions = len(run.additions)
    while True:
        ledger = Ledger(run)
        if num_additions < (num_additions := len(run.additions)) and after not in (None, Step.UPLOAD):
            is_trained = after is Step.TRAIN and all(state.is_final for state in ledger.tally())
            after = after if is_trained else Step.UPLOAD
        if not (after := next_step(ledger, after)):
            return
        if after in (Step.TRAIN, Step.REDUCE):
            train(run, Stage.ARRAY if after is Step.TRAIN else Stage.REDUCER)
        elif after is Step.EVALUATE and run.evaluations:
            train(run.evaluations, Stage.ARRAY)
        elif after is Step.REPLAY:
            for replay in replays_of(run):
                if Ledger(run).is_cancelled:
                    break
                train(replay, Stage.ARRAY)
                if not Ledger(replay).run_state().is_final:
                    return
        else:
            do(after, run)


def finish(run: RunFolder, *, after: Step | None = Step.UPLOAD, retired_at: float = math.inf) -> None:
    """Do all that can be done now with no flow: queue the jobs that are missing or, if none is, end the run.

    A caller that is one of the run's jobs says when it has retired.
    """
    carry_out(run, partial(queue_missing_jobs, retired_at=retired_at), after=after)


def queue_missing_jobs(run: RunFolder, stage: Stage, retired_at: float = math.inf) -> None:
    """It waits briefly if Slurm puts a job off."""
    dispatcher, deadline = Dispatcher(scheduler_of(run), stage), time.monotonic() + _QUEUE_TIMEOUT_S
    if all(state.is_final for state in dispatcher.ledger.tally(stage)):
        return
    for _ in dispatcher.submit_and_poll():
        is_put_off = dispatcher.is_waiting_to_submit and time.monotonic() < deadline
        if not is_put_off or _has_later_job(dispatcher.ledger, retired_at):
            return


def _has_later_job(ledger: Ledger, retired_at: float) -> bool:
    """Whether another job will try again when it ends. This one then leaves, since it takes up room in the queue."""
    for each in ledger.unended_allocations(Stage.ARRAY):
        retired = ledger.get(Retired, each.number)
        is_later = not retired or (retired.time > retired_at and ledger.get(Started, each.number, 0))
        if is_later and ledger.job_id(each.number):
            return True
    return False
