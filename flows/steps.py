"""The pipeline's steps as Prefect tasks: where each runs, what it waits for, and what it then shows."""

from collections import defaultdict
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prefect import Task, allow_failure, get_run_logger
from prefect.futures import PrefectFuture
from prefect.states import Completed, Crashed, Failed

from prefect_reprise.flows import artifacts, regression, results
from prefect_reprise.flows.decorators import say_if_on_a_node, uncached_task
from prefect_reprise.flows.elements import completed, run_elements
from prefect_reprise.flows.evaluations import Evaluations
from prefect_reprise.tasks.finishing import finishing_job, has_much_to_read, wait_until_seen
from prefect_reprise.tasks.models.report import NOT_JUDGED, REGRESSED, report_of
from prefect_reprise.tasks.models.verdict import verdict_of
from prefect_reprise.tasks.pipeline import Step, carry_out, do_step
from prefect_reprise.tasks.runs.rerun import original_of
from prefect_reprise.tasks.schedulers.slurm import scheduler_of
from rank_runtime.config.elements import Stage
from rank_runtime.errors import BadInput, RepriseError
from rank_runtime.record.entries import Claim, Note
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger
from rank_runtime.record.notes import read_note

if TYPE_CHECKING:
    from prefect_reprise.flows.nodes import Nodes

_STATE_NAMES = {REGRESSED: "Regressed", NOT_JUDGED: "NotJudged"}
_MAX_EVALUATIONS_AWAITED = 200
"""The event that announces a task lists all its upstream tasks."""


@uncached_task("upload snapshot")
def upload_snapshot(run: RunFolder) -> None:
    """Send the config and the code to S3 while the jobs queue."""
    do_step(Step.UPLOAD, run)


@uncached_task("compare")
def compare(run: RunFolder) -> None:
    """Compare a rerun's metrics, fingerprints and files with its original's."""
    say_if_on_a_node()
    do_step(Step.COMPARE, run)


@uncached_task("locate")
def locate(run: RunFolder) -> None:
    """Find the first module whose input or output differs between the two replays."""
    do_step(Step.LOCATE, run)


@uncached_task("check regression")
def check_regression(run: RunFolder) -> Any:
    """Judge the run against its job's baseline."""
    say_if_on_a_node()
    do_step(Step.CHECK, run)
    return state_of_check(run)


@uncached_task("publish")
def publish(run: RunFolder) -> None:
    """Complete the record. Failed and cancelled runs are published too."""
    say_if_on_a_node()
    do_step(Step.PUBLISH, run)
    get_run_logger().info("The record is in %s", run.facts.record or f"{run.root}, and stays local")


_TASKS: dict[Step, Task[[RunFolder], Any]] = {
    Step.COMPARE: compare,
    Step.LOCATE: locate,
    Step.CHECK: check_regression,
    Step.PUBLISH: publish,
}


def run_steps(run: RunFolder, *, only_training: bool = False) -> list[Any]:
    """Take the run through the pipeline. Returns the last tasks' states, for a later task's `wait_for`."""
    with ExitStack() as stack:
        driver = _FlowDriver(stack)
        carry_out(run, driver.train, (lambda *_: None) if only_training else driver.do)
    return driver.upstream


class _FlowDriver:
    """Gives `carry_out` its two functions. Each task waits for those of the step before it."""

    def __init__(self, stack: ExitStack) -> None:
        self.upstream: list[Any] = []
        self._stack = stack
        self._uploads: list[PrefectFuture[Any]] = []
        self._clusters: dict[Path, Nodes] = {}
        self._finishing_job = ExitStack()
        self._finishing_worker: list[str | None] = []
        """Empty until a finishing job has been asked for."""
        self._has_shown_verdict = False
        self._evaluations: Evaluations | None = None
        self._seen: dict[Path, set[Claim | Note]] = defaultdict(set)

    def _nodes_of(self, run: RunFolder) -> "Nodes":
        from prefect_reprise.flows.nodes import open_nodes  # Dask takes a second to import.

        if run.root not in self._clusters:
            self._clusters[run.root] = self._stack.enter_context(open_nodes(run))
            self._stack.callback(self._finishing_job.close)  # Before its cluster.
        return self._clusters[run.root]

    def train(self, run: RunFolder, stage: Stage) -> None:
        if (inner := run if run.facts.evaluates else run.evaluations) and not self._evaluations:
            self._evaluations = Evaluations(inner, self.upstream, self._seen[inner.root])
            self._stack.callback(self._evaluations.abandon)
        if run.facts.evaluates and self._evaluations:
            self.upstream, self._evaluations = (
                [*self.upstream, *self._evaluations.finish()[-_MAX_EVALUATIONS_AWAITED:]],
                None,
            )
            return
        self._finishing_job.close()  # The replays may need its place in the queue.
        self._finishing_worker.clear()
        has_work = not all(state.is_final for state in Ledger(run).tally(stage))
        nodes = self._nodes_of(run) if run.facts.launcher == "dask" and has_work else None
        with nullcontext() if run.facts.is_replay else results.showing_progress(run):
            self.upstream = run_elements(
                nodes.scheduler if nodes else scheduler_of(run),
                stage,
                nodes,
                self.upstream,
                self._seen[run.root],
            )

    def do(self, step: Step, run: RunFolder) -> None:
        if step is Step.UPLOAD:
            self._uploads.append(upload_snapshot.submit(run))
            return
        if step is Step.PUBLISH:
            self.upstream += completed(self._uploads)
        state = self._on_node(step, run) if _needs_a_node(step, run) else None
        if step is Step.COMPARE and Ledger(run).is_cancelled:
            return
        # The job may have died, or its node may have no way to S3.
        if not state or (step is not Step.COMPARE and has_much_to_read(step, run)):
            state = _TASKS[step](run, wait_for=self.upstream, return_state=True)
        if step is Step.PUBLISH:
            state.result()  # Its failure is the flow's. That of another step shows in what is missing.
        self.upstream = [allow_failure(state)] if state.is_completed() or state.is_failed() else []
        self._show(step, run)

    def _on_node(self, step: Step, run: RunFolder) -> Any:
        """Run the step's task in the finishing job, and return its state, or None if it has not run to its end."""
        nodes = self._nodes_of(run)
        if not self._finishing_worker:
            job = finishing_job(nodes.scheduler, nodes.scheduler.has_worker)
            self._finishing_worker.append(self._finishing_job.enter_context(job))
        if not (worker := self._finishing_worker[0]) or not nodes.scheduler.has_worker(worker):
            return None
        task = nodes.submit(_TASKS[step], {"run": run}, worker, self.upstream)
        if task.wait_while_it_runs():
            if task.state.is_completed():
                wait_until_seen(step, run)
            return task.state
        task.end(_TASKS[step].name, Crashed(message="Its job has ended under it."), at_once=True)
        task.wait()
        return None

    def _show(self, step: Step, run: RunFolder) -> None:
        if step is Step.CHECK and (report := report_of(run)):
            regression.show_report(run, report)
        elif step is Step.PUBLISH:
            if problem := read_note(run, "store"):
                get_run_logger().warning("%s", problem)
            results.show_results(run)
        elif not self._has_shown_verdict and not run.verdict_draft.exists() and (verdict := verdict_of(run)):
            self._has_shown_verdict = True
            artifacts.show_verdict(verdict, run.facts.job_path)
            with suppress(BadInput):  # The verdict has said that the original is gone.
                artifacts.show_verdict_plot(verdict, original_of(run).folder, run)


def _needs_a_node(step: Step, run: RunFolder) -> bool:
    return run.facts.submits_slurm_jobs and not Ledger(run).is_cancelled and has_much_to_read(step, run)


def state_of_check(run: RunFolder) -> Any:
    if not (report := report_of(run)):
        return Failed(message=f"Run {run.facts.run_id} has trained, but its regression check has failed.")
    if not report.exit_code:
        return Completed(message=report.headline())
    message, name = report.describe(run.facts.run_id), _STATE_NAMES.get(report.verdict)
    return Failed(name=name, message=message, data=RepriseError(message))
