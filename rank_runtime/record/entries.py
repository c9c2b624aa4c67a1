"""What a ledger can hold. An entry's kind and key name its file, so each can exist only once."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, ClassVar, Self

from rank_runtime.secrets import redact


class Ending(StrEnum):
    SUCCEEDED = "succeeded"
    CRASHED = "crashed"
    STALLED = "stalled"
    REFUSED = "refused"
    """A rank found bad input, which no restart can mend."""
    NOT_FINITE = "not finite"
    """The loss or a weight became NaN, under `on_nan: stop`."""
    INTERRUPTED = "interrupted"
    LOST = "lost"
    """A node or the supervisor went away."""


class Cause(StrEnum):
    """What the outside was doing to the allocation when an attempt ended."""

    NONE = "none"
    CANCEL = "cancel"
    SCANCEL = "scancel"
    PREEMPTION = "preemption"
    REQUEUE = "requeue"
    TIME_LIMIT = "time limit"
    NODE_FAILURE = "node failure"
    OUT_OF_MEMORY = "out of memory"


class Action(StrEnum):
    FINISH = "finish"
    RESTART = "restart"
    REQUEUE = "requeue"
    STOP = "stop"
    FAIL = "fail"


@dataclass(frozen=True)
class Failure:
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


@dataclass(frozen=True, kw_only=True)
class Entry:
    KEY: ClassVar[tuple[str, ...]]
    time: float = field(default_factory=time.time)

    @property
    def key(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.KEY)

    def redacted(self) -> Self:
        """As it may be stored: with no secret in its free text."""
        return self


@dataclass(frozen=True, kw_only=True)
class Claim(Entry):
    """The right to run one attempt."""

    KEY = ("element", "attempt")
    element: int
    attempt: int
    allocation: int
    restart: int


@dataclass(frozen=True, kw_only=True)
class Outcome(Entry):
    KEY = ("element", "attempt")
    element: int
    attempt: int
    generation: int
    ending: Ending
    cause: Cause
    action: Action
    resume_point: str
    made_progress: bool
    failure: Failure | None

    def __post_init__(self) -> None:
        for name, kind in (("ending", Ending), ("cause", Cause), ("action", Action)):
            object.__setattr__(self, name, kind(getattr(self, name)))
        if isinstance(self.failure, dict):
            object.__setattr__(self, "failure", Failure(**self.failure))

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
    for_reducer: bool
    lane: int = 0
    """The lowest number that no other live allocation had. It picks the GPUs of a local run, and `bash`'s nodes."""
    elements: list[int] | None = None
    """A job array is one entry. It stands for an allocation per element, numbered from `number` on."""
    array_index: int | None = None
    """Set in the members that such an entry is read as."""
    dependency: str | None = None
    """As `sbatch` takes it."""

    @property
    def submission(self) -> int:
        """The number under which it went to Slurm."""
        return self.number - (self.array_index or 0)

    def members(self) -> Iterator["Allocation"]:
        if self.elements is None:
            yield self
        for index, element in enumerate(self.elements or ()):
            yield replace(self, number=self.number + index, elements=[element], array_index=index)


@dataclass(frozen=True, kw_only=True)
class Submitted(Entry):
    KEY = ("allocation",)
    allocation: int
    job_id: str


@dataclass(frozen=True, kw_only=True)
class Started(Entry):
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


@dataclass(frozen=True, kw_only=True)
class Resume(Entry):
    """Begins a generation, in which earlier cancels, halts and failures no longer count."""

    KEY = ("generation",)
    generation: int
    overrides: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Cancel(Entry):
    KEY = ("generation",)
    generation: int


@dataclass(frozen=True, kw_only=True)
class Halt(Entry):
    """No more allocations are asked for. Those that are running go on."""

    KEY = ("generation",)
    generation: int
    reason: str
    exit_code: int = 1
    is_out_of_space: bool = False
    """Then those that are running begin nothing more."""

    def redacted(self) -> Self:
        return replace(self, reason=redact(self.reason))


@dataclass(frozen=True, kw_only=True)
class Note(Entry):
    """Something that the user is told once."""

    KEY = ("topic",)
    topic: str
    text: str
    is_warning: bool = True

    def redacted(self) -> Self:
        return replace(self, text=redact(self.text))
