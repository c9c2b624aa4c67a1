"""A run's state as data: what `reprise status --json` prints, and what its manifest on S3 holds."""

from collections import Counter
from typing import Any, Self

from pydantic import model_validator

from prefect_reprise.tasks.models.report import Report
from prefect_reprise.tasks.models.verdict import Answer
from rank_runtime.config.elements import REDUCER, element_label
from rank_runtime.record.entries import BadNode, Failure, Proof
from rank_runtime.record.ledger import State
from rank_runtime.record.model import Model
from rank_runtime.wording import describe_duration

_PHASES = {
    "queue_s": "queue",
    "start_up_s": "start-up",
    "training_s": "training",
    "checkpoints_s": "checkpoints",
    "lost_s": "lost to faults",
}


class Restart(Model):
    """An attempt after the first, and the step at which its loop began. That is None if the code owns its loop."""

    attempt: int
    step: int | None = None
    proof: Proof = Proof.UNPROVEN
    detail: str = "the release that ran it did not check resumes"

    def describe(self) -> str:
        place = "" if self.step is None else f" at step {self.step}"
        return f"attempt {self.attempt} went on{place}, {self.proof}: {self.detail}"


class ElementRow(Model):
    """One element, or the reducer, whose `index` is None."""

    index: int | None
    label: str = ""
    state: State
    is_skipped: bool = False
    attempts: int
    error: Failure | None = None
    survived: list[str] = []
    restarts: list[Restart] = []
    step: int | None = None
    num_steps: int | None = None
    steps_per_s: float | None = None
    metrics: dict[str, Any] = {}
    job_id: str | None = None

    @model_validator(mode="after")
    def _guess_restarts(self) -> Self:
        if "restarts" not in self.model_fields_set:  # Format 1 has only the number of attempts.
            self.restarts = [Restart(attempt=number) for number in range(1, self.attempts)]
        return self

    @property
    def element(self) -> int:
        return REDUCER if self.index is None else self.index


class Evaluation(Model):
    """The evaluation of one checkpoint. `index` is its number among the run's evaluations."""

    index: int
    element: int
    step: int
    state: State
    attempts: int
    error: Failure | None = None


class SlowestRank(Model):
    """The rank for which the others were most often found waiting, and in what share of the looks."""

    element: int
    rank: int
    behind: float


class TimeSpent(Model):
    """Sums over the elements. What was lost is not known where code that owns its loop was cut off."""

    queue_s: float
    start_up_s: float
    training_s: float
    checkpoints_s: float
    lost_s: float | None
    goodput: float | None
    slowest_rank: SlowestRank | None = None

    def describe(self) -> str:
        phases = (f"{words} {describe_duration(getattr(self, key))}" for key, words in _PHASES.items())
        text = f"Time: {', '.join(phases)}."
        if self.goodput is not None:
            text += f" Goodput {self.goodput:.0%}."
        if slowest := self.slowest_rank:
            text += (
                f" Slowest: rank {slowest.rank} of element {slowest.element}, "
                f"behind the others {slowest.behind:.0%} of the time."
            )
        return text


class Summary(Model):
    """What the run folder alone says."""

    run_id: str
    run_dir: str | None = None
    job_path: str
    state: State
    record: str | None = None
    parent: str | None = None
    rerun_of: str | None = None
    verdict: Answer | None = None
    regression: Report | None = None
    reason: str | None = None
    elements: list[ElementRow]
    reducer: ElementRow | None = None
    evaluations: list[Evaluation] = []
    time: TimeSpent | None = None
    wandb: str | None = None
    bad_nodes: list[BadNode] = []
    warnings: list[str] = []

    @property
    def rows(self) -> list[ElementRow]:
        """The elements, and then the reducer."""
        return [*self.elements, *([self.reducer] if self.reducer else [])]

    def describe_evaluations(self) -> list[str]:
        counts = Counter(each.state for each in self.evaluations)
        return (
            [f"Evaluations: {', '.join(f'{count} {state}' for state, count in counts.items())}."]
            if counts
            else []
        )

    def describe_resumes(self) -> list[str]:
        """Return a line for each restart, with the worst proofs last."""
        found = [(row.element, each) for row in self.rows for each in row.restarts]
        found.sort(key=lambda pair: list(Proof).index(pair[1].proof))
        return [f"{element_label(element)}: {each.describe()}." for element, each in found]


class LiveJob(Model):
    """A job that Slurm still has."""

    job_id: str
    state: str
    reason: str


class Status(Summary):
    """The summary, with what Slurm and the processes say. Of a record on S3, that is not known."""

    hint: str | None = None
    jobs: list[LiveJob] = []
    has_flow: bool | None = None
    needs_resume: bool = False
    unsynced: list[str] = []
