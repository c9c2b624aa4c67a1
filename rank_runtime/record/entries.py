"""The entries of the ledger. An entry's class name and key make its file name, so each can exist only once."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, ClassVar, Self

from rank_runtime.config.elements import Stage
from rank_runtime.secrets import redact


class Ending(StrEnum):
    """How the ranks of an attempt ended."""

    SUCCEEDED = "succeeded"
    CRASHED = "crashed"
    STALLED = "stalled"
    REFUSED = "refused"
    """A rank found bad input, which a restart cannot fix."""
    NOT_FINITE = "not finite"
    """The loss or a weight became NaN, under `on_nan: stop`."""
    INTERRUPTED = "interrupted"
    LOST = "lost"
    """A node or the supervisor went away."""


class Cause(StrEnum):
    """What Slurm or the user was doing to the allocation when an attempt ended."""

    NONE = "none"
    CANCEL = "cancel"
    SCANCEL = "scancel"
    PREEMPTION = "preemption"
    REQUEUE = "requeue"
    TIME_LIMIT = "time limit"
    NODE_FAILURE = "node failure"
    OUT_OF_MEMORY = "out of memory"


class Action(StrEnum):
    """What follows an attempt, as `policy.decide` chooses."""

    FINISH = "finish"
    RESTART = "restart"
    """Run the element again in the same allocation."""
    REQUEUE = "requeue"
    """Give up the allocation, and run the element again when one starts."""
    MOVE = "move"
    """Give up the allocation for good, and run the element again in one without the bad node."""
    STOP = "stop"
    """The run or the element was cancelled. The element runs again only after a resume."""
    FAIL = "fail"


@dataclass(frozen=True)
class Failure:
    """Why an attempt failed and, if known, on which rank and at which step."""

    message: str
    rank: int | None = None
    host: str | None = None
    step: int | None = None
    detail: str = ""
    """The user's traceback, or the end of the log."""

    @property
    def headline(self) -> str:
        if self.rank is None:
            return self.message
        step = "" if self.step is None else f" at step {self.step}"
        return f"rank {self.rank} on {self.host}{step}: {self.message}"


@dataclass(frozen=True)
class BadNode:
    """A node that an attempt's end is blamed on."""

    name: str
    reason: str
    is_certain: bool = True
    """False if there is no sign of broken hardware, only failures that have stayed with this node."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """The base class of ledger entries. `KEY` names the fields that identify one."""

    KEY: ClassVar[tuple[str, ...]]
    time: float = field(default_factory=time.time)

    @property
    def key(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.KEY)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(**fields)

    def redacted(self) -> Self:
        """Return the entry as it may be stored, with no secret in its free text."""
        return self


@dataclass(frozen=True, kw_only=True)
class Claim(Entry):
    """An allocation's exclusive right to run one attempt of an element. It is open until it has an `Outcome`."""

    KEY = ("element", "attempt")
    element: int
    attempt: int
    allocation: int
    restart: int
    """Slurm's restart count of the job that made the claim."""
    log_offset: int = 0
    """The size that the job's log had then. What `srun` says of this attempt follows."""
    num_additions: int = 0
    """How often the run had been given more elements. A reducer's outcome holds only until the next time."""


@dataclass(frozen=True, kw_only=True)
class Outcome(Entry):
    """How an attempt ended, and what follows it."""

    KEY = ("element", "attempt")
    element: int
    attempt: int
    generation: int
    ending: Ending
    cause: Cause
    action: Action
    resume_point: str
    """Identifies what the next attempt would resume from. A change in it counts as progress."""
    made_progress: bool
    failure: Failure | None
    bad_node: BadNode | None = None

    def __post_init__(self) -> None:
        for name, kind in (("ending", Ending), ("cause", Cause), ("action", Action)):
            object.__setattr__(self, name, kind(getattr(self, name)))
        if isinstance(self.failure, dict):
            object.__setattr__(self, "failure", Failure(**self.failure))
        if isinstance(self.bad_node, dict):
            object.__setattr__(self, "bad_node", BadNode(**self.bad_node))

    def redacted(self) -> Self:
        if not (failure := self.failure):
            return self
        return replace(
            self, failure=replace(failure, message=redact(failure.message), detail=redact(failure.detail))
        )


@dataclass(frozen=True, kw_only=True)
class Allocation(Entry):
    """The intent to start a supervisor, recorded before anything is submitted."""

    KEY = ("number",)
    number: int
    generation: int
    stage: Stage = Stage.ARRAY
    lane: int = 0
    """The lowest number that no other live allocation had. It picks the GPUs of a local run, and `bash`'s nodes."""
    elements: list[int] | None = None
    """A job array is one entry. It stands for an allocation per element, numbered from `number` on."""
    array_index: int | None = None
    """The index in the job array. It is set only in the allocations that `members` yields."""
    dependency: str | None = None
    """The value of `sbatch --dependency`."""
    mem_mb: int | None = None
    """The memory of a finishing job."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        stored = fields.pop(
            "stage", "reducer" if fields.pop("for_reducer", False) else "array"
        )  # Before format 3.
        return cls(**fields, stage=Stage(stored))

    @property
    def submission(self) -> int:
        """The number of the entry that was submitted, which for a member of a job array is the array's."""
        return self.number - (self.array_index or 0)

    def members(self) -> Iterator["Allocation"]:
        """Yield one allocation per member of a job array, or else this allocation itself."""
        if self.elements is None:
            yield self
        for index, element in enumerate(self.elements or ()):
            yield replace(self, number=self.number + index, elements=[element], array_index=index)


@dataclass(frozen=True, kw_only=True)
class Submitted(Entry):
    """The job id that an allocation got when it was submitted."""

    KEY = ("allocation",)
    allocation: int
    job_id: str


@dataclass(frozen=True, kw_only=True)
class Started(Entry):
    """An allocation's supervisor has started. There is one for each time that Slurm starts the job."""

    KEY = ("allocation", "restart")
    allocation: int
    restart: int
    nodes: str


@dataclass(frozen=True, kw_only=True)
class Retired(Entry):
    """The allocation takes no more work, even if Slurm should start it again."""

    KEY = ("allocation",)
    allocation: int


@dataclass(frozen=True, kw_only=True)
class Ended(Entry):
    """None of the allocation's processes is left."""

    KEY = ("allocation",)
    allocation: int
    generation: int
    state: str
    was_fruitless: bool = False
    """True if it ended unexpectedly without having claimed anything."""


@dataclass(frozen=True, kw_only=True)
class Resume(Entry):
    """The start of a new generation, in which earlier cancels, halts and failures no longer count."""

    KEY = ("generation",)
    generation: int
    overrides: dict[str, Any]
    revived: list[int] = field(default_factory=list)
    """The elements whose `Skip` ends here."""


@dataclass(frozen=True, kw_only=True)
class Cancel(Entry):
    """The user has cancelled the run. It holds until the next `Resume`."""

    KEY = ("generation",)
    generation: int


@dataclass(frozen=True, kw_only=True)
class Skip(Entry):
    """The user has cancelled one element. It holds until a `Resume` names that element."""

    KEY = ("element", "generation")
    element: int
    generation: int


@dataclass(frozen=True, kw_only=True)
class Halt(Entry):
    """No more allocations may be submitted. Those that are running continue."""

    KEY = ("generation",)
    generation: int
    reason: str
    exit_code: int = 1
    is_out_of_space: bool = False
    """True if the disk is full, in which case running allocations start no further element either."""

    def redacted(self) -> Self:
        return replace(self, reason=redact(self.reason))


class Proof(StrEnum):
    """What the check of a resume has found, from best to worst."""

    EXACT = "exact"
    """The restored state and the next steps were compared, and are those of the earlier attempt."""
    UNPROVEN = "unproven"
    """What could be compared is equal."""
    INEXACT = "inexact"


@dataclass(frozen=True, kw_only=True)
class Check(Entry):
    """A finding on an attempt's resume. A worse one may follow, and then holds."""

    KEY = ("element", "attempt", "proof")
    element: int
    attempt: int
    proof: Proof
    detail: str
    step: int

    def redacted(self) -> Self:
        return replace(self, detail=redact(self.detail))


class Seen(StrEnum):
    """What a rank can tell later attempts. The values are the topics of the notes that said so in format 2."""

    OWN_CHECKPOINT = "own-checkpoint"
    """The script gives its Trainer a checkpoint to resume from."""
    SECOND_TRAINING = "several-fits"
    """In that element's attempt, the script has begun another training after the one that was checkpointed."""
    SIMULATED_CRASH = "interrupted"
    """That element has been killed, as `--interrupt-at` asks."""


@dataclass(frozen=True, kw_only=True)
class Sighting(Entry):
    """Something that a rank has seen, in the whole run or `where` it says: an element, and maybe an attempt."""

    KEY = ("topic",)
    what: Seen
    where: Sequence[int] = ()

    @property
    def topic(self) -> str:
        return "-".join(map(str, [self.what, *self.where]))


@dataclass(frozen=True, kw_only=True)
class Note(Entry):
    """A message that is shown to the user, once per topic."""

    KEY = ("topic",)
    topic: str
    text: str
    is_warning: bool = True

    def redacted(self) -> Self:
        return replace(self, text=redact(self.text))
