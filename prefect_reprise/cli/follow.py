"""Printing a run's progress from its folder, and then how it has ended."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.live import Live

from prefect_reprise.cli.flow_process import FlowProcess
from prefect_reprise.cli.output import Output, print_error
from prefect_reprise.cli.tables import elements_table, survived_faults
from prefect_reprise.tasks import control
from prefect_reprise.tasks.models.report import has_limits
from prefect_reprise.tasks.models.summary import Status
from prefect_reprise.tasks.models.verdict import Verdict, verdict_of
from prefect_reprise.tasks.results.outputs import describe_outputs
from prefect_reprise.tasks.status.summary import (
    describe_failure,
    describe_interruption,
    exit_code,
    has_live_flow,
    status,
    summarize,
)
from rank_runtime.backoff import Backoff
from rank_runtime.config.elements import REDUCER, element_label
from rank_runtime.record.binding import current_job_config
from rank_runtime.record.entries import Action, Allocation, Claim, Entry, Note, Outcome, Submitted
from rank_runtime.record.evaluations import is_evaluating
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.record.logs import LogFollower, tail

_MAX_PAUSE_S = 5
_REDRAW_EVERY_S = 0.5
_MAX_ELEMENTS_ONE_BY_ONE = 100
_MAX_JOBS_NAMED = 10
_NUM_PROGRESS_LINES = 20


class EventPrinter:
    """Prints a line for each new entry of the ledger, and the ranks' output if `job.echo` is set."""

    def __init__(self, ledger: Ledger, output: Output, *, since: float) -> None:
        self._ledger, self._output, self.since = ledger, output, since
        self._num_printed = dict.fromkeys((Note, Submitted, Claim, Outcome), 0)
        self._num_jobs = self._num_progress_lines = 0
        self._echoes: dict[int, LogFollower] = {}
        self._shows_output = current_job_config(ledger).echo and ledger.run.facts.launcher in (
            "local",
            "bash",
        )

    def print_new(self) -> None:
        for entry in sorted(self._new_entries(), key=lambda entry: entry.time):
            if entry.time >= self.since and (line := self._line(entry)):
                self._output.say(line)
        for allocation in self._ledger.all(Allocation) if self._shows_output else ():
            log = self._echoes.setdefault(allocation.number, LogFollower(self._ledger.run.log_of(allocation)))
            while allocation.time >= self.since and (lines := log.new_lines()):
                self._output.console.print("\n".join(lines))

    def _new_entries(self) -> Iterator[Entry]:
        for kind, num_printed in self._num_printed.items():
            entries: list[Entry] = self._ledger.all(kind)
            self._num_printed[kind] = len(entries)
            yield from entries[num_printed:]

    def _line(self, entry: Entry) -> str | None:
        has_table, size = self._output.console.is_terminal, len(self._ledger.run.elements)
        match entry:
            case Claim() | Outcome(action=Action.FINISH) if size > _MAX_ELEMENTS_ONE_BY_ONE and not has_table:
                num_done = self._ledger.tally()[State.SUCCEEDED]
                before, self._num_progress_lines = (
                    self._num_progress_lines,
                    num_done * _NUM_PROGRESS_LINES // size,
                )
                return (
                    f"{num_done:,} of {size:,} elements have succeeded"
                    if self._num_progress_lines > before
                    else None
                )
            case Note():
                return f"warning: {entry.text}" if entry.is_warning else entry.text
            case Submitted() if self._ledger.run.facts.submits_slurm_jobs:
                self._num_jobs += 1
                more = ", and `reprise status` has any further ones" * (self._num_jobs == _MAX_JOBS_NAMED)
                return f"queued Slurm job {entry.job_id}{more}" if self._num_jobs <= _MAX_JOBS_NAMED else None
            case Claim() if not has_table:
                return f"{element_label(entry.element)} running (attempt {entry.attempt})"
            case Outcome(action=Action.FINISH) if not has_table:
                return f"{element_label(entry.element)} succeeded"
            case Outcome(action=Action.RESTART | Action.REQUEUE | Action.MOVE):
                return f"{element_label(entry.element)} will {entry.action}: {describe_interruption(entry)}"
        return None


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    caught: list[int] = []
    usual = signal.signal(signal.SIGINT, lambda number, _frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if caught:
        signal.raise_signal(signal.SIGINT)


def follow(run: RunFolder, output: Output, *, since: float, detach: bool, flow: FlowProcess | None) -> int:
    """Give the run to `flow`, if there is one, and print its progress. Returns the command's exit code."""
    ledger = Ledger(run)
    printer = EventPrinter(ledger, output, since=since)
    try:
        if flow:
            with _ctrl_c_deferred():  # Or the run could be left with a flow that nobody is told of.
                flow.start(run)
        _watch(ledger, printer, output, flow, detach=detach)
    except KeyboardInterrupt:
        # On Slurm, Ctrl-C only leaves the run. On this machine, it stops it.
        detach = run.facts.submits_slurm_jobs
        if not detach:
            output.say("Saving and stopping. Press Ctrl-C again to leave that to go on in the background.")
            control.cancel(run)
    if flow and not detach:
        flow.wait()
    ledger.refresh()
    printer.print_new()
    if detach and has_live_flow(run) and (not ledger.run_state().is_final or is_evaluating(run)):
        run_id = run.facts.run_id
        output.say(
            f"Run {run_id} goes on. Look with `reprise status {run_id}`; stop with `reprise cancel {run_id}`."
        )
        output.result(status(run).as_json())
        return 0
    return _print_ending(ledger, output)


def _watch(
    ledger: Ledger, printer: EventPrinter, output: Output, flow: FlowProcess | None, *, detach: bool
) -> None:
    """Print until no flow is left, which is after the record is published. With `detach`, until a job is queued."""
    with ExitStack() as stack:
        has_table = output.console.is_terminal and not detach
        live = stack.enter_context(Live(console=output.console, transient=True)) if has_table else None
        redraw_at, backoff = 0.0, Backoff(0.1, _MAX_PAUSE_S)
        # A flow on another login node may be long dead, and would still seem alive for minutes.
        while has_live_flow(ledger.run, only_on_this_host=True):
            if ledger.refresh():
                backoff.reset()
            printer.print_new()
            if detach and not (flow and flow.is_starting) and _has_submitted_a_job(ledger, printer.since):
                return
            if live and time.monotonic() >= redraw_at:
                live.update(elements_table(summarize(ledger)))
                redraw_at = time.monotonic() + _REDRAW_EVERY_S * (1 + ledger.run.facts.num_elements / 200)
            backoff.sleep()


def _has_submitted_a_job(ledger: Ledger, since: float) -> bool:
    """Whether Slurm has accepted a job. `--detach` waits for that, so that a rejected `sbatch` is seen."""
    is_new = any(each.time >= since for each in ledger.all(Submitted))  # It may be over by now.
    return is_new or any(ledger.job_id(each.number) for each in ledger.working_allocations())


def _print_ending(ledger: Ledger, output: Output) -> int:
    """Print how the run has ended, and return the exit code."""
    run, summary = ledger.run, status(ledger.run)
    state = summary.state
    ledger.refresh()
    if state is State.FAILED:
        print_error(f"{describe_failure(ledger) or summary.reason}\n")
    elif not state.is_final and run.facts.launcher != "external":
        print_error(
            f"The flow ended before the run did. The end of {run.flow_log}:\n{tail(run.flow_log, 3)}\n"
        )
    output.console.print(elements_table(summary), soft_wrap=False)
    if state is State.SUCCEEDED:
        _print_reducer_output(ledger, output)
    told = {note.text for note in ledger.all(Note)}
    for line in [
        *summary.describe_evaluations(),
        *(f"warning: {text}" for text in summary.warnings if text not in told),
    ]:
        output.say(line)
    for line in [*survived_faults(summary), *([summary.time.describe()] if summary.time else [])]:
        output.say(line)
    verb = state if state in (State.SUCCEEDED, State.FAILED) else f"is {state}"
    output.say(f"Run {run.facts.run_id} {verb}: {run.root}")
    for line in describe_outputs(run) if state is State.SUCCEEDED and not run.facts.rerun else ():
        output.say(line)
    if run.facts.record:
        output.say(
            f"Record: {run.facts.record}" + (" (incomplete; see `reprise sync`)" if summary.unsynced else "")
        )
    if summary.wandb:
        output.say(f"W&B: {summary.wandb}")
    if state is not State.SUCCEEDED:
        output.say(
            summary.hint or _describe_live_jobs(summary, submits_slurm_jobs=run.facts.submits_slurm_jobs)
        )
    elif not (run.facts.rerun or run.facts.is_live or run.facts.is_reduction):
        output.say(f"Repeat it with: reprise rerun {run.facts.run_id}")
    if run.facts.rerun:
        return _print_verdict(ledger, summary, output)
    output.result(summary.as_json())
    if state is State.SUCCEEDED and has_limits(run):
        return _print_regression(summary, output)
    return exit_code(ledger) or int(state is not State.SUCCEEDED)


def _print_regression(summary: Status, output: Output) -> int:
    run_id = summary.run_id
    if not summary.regression:
        print_error(f"The flow ended before the regression check. `reprise resume {run_id}` makes up for it.")
        return 1
    output.say(summary.regression.describe(run_id))
    return summary.regression.exit_code


def _describe_live_jobs(summary: Status, *, submits_slurm_jobs: bool) -> str:
    run_id, ids = summary.run_id, ", ".join(job.job_id for job in summary.jobs[:8])
    what = f"Slurm still has its job(s) {ids}" if submits_slurm_jobs and ids else "It may still be training"
    return f"{what}. `reprise cancel {run_id}` stops the run, and `reprise resume {run_id}` watches it again."


def _print_verdict(ledger: Ledger, summary: Status, output: Output) -> int:
    stored = None if ledger.is_cancelled else verdict_of(ledger.run)
    verdict = stored or Verdict.unverifiable("the rerun was cut off before its verdict")
    output.say(verdict.describe())
    output.result(summary.as_json() | verdict.as_json())
    has_failed = not stored or (summary.state is not State.SUCCEEDED and not verdict.first_divergence)
    return max(exit_code(ledger), 1) if has_failed else verdict.exit_code


def _print_reducer_output(ledger: Ledger, output: Output) -> None:
    run = ledger.run
    if (claim := ledger.last_claim(REDUCER)) and (lines := tail(run.attempt(REDUCER, claim.attempt).log(0))):
        output.say(lines)
