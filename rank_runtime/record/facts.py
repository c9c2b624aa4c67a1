"""The content of `run.json`: the facts about a run that are fixed at its launch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from rank_runtime.record.versions import BEHAVIOURS, Behaviour


@dataclass(frozen=True)
class Part:
    """The part of the training that a run plays, and what is done to it on the way. By default, all and nothing."""

    first_step: int = 0
    end_step: int | None = None
    only_element: int | None = None
    trace_from: int | None = None
    """The step from which on each module's input and output get a fingerprint."""
    interrupt_at: int | None = None
    """The step after which the ranks are killed once."""
    changed: dict[str, list[Any]] = field(default_factory=dict)
    """The old and the new value of each overridden key, which the checkpoint of `first_step` must not undo."""

    @property
    def leaves_out_steps(self) -> bool:
        return self.first_step > 0 or self.end_step is not None

    @property
    def leaves_out_reducer(self) -> bool:
        return self.leaves_out_steps or self.only_element is not None


@dataclass(frozen=True)
class Rerun:
    """Which run this one repeats, and how the two are compared."""

    original: str
    """The original's folder or S3 address."""
    original_id: str
    tolerance: float | None = None
    locate: bool = False
    replay: int | None = None
    """The number of a replay of `--locate`, or of a trial of `bisect`."""
    not_rebuilt: list[str] = field(default_factory=list)
    """What `--rebuild` could not bring back."""


@dataclass(frozen=True)
class Fork:
    """The settings of a fork. Its rerun has them too."""

    steps: dict[str, int]
    """The step of the parent's checkpoint, by the element's index."""
    changed: dict[str, list[Any]]
    """The old and the new value of each key of `runner`, `script` and `job.env` that differs from the parent's."""
    has_new_seed: bool = False
    has_new_code: bool = False


@dataclass(frozen=True)
class RunFacts:
    """What never changes about a run. It is written last, so a folder that has it is whole."""

    run_id: str
    job_path: str
    created: float
    user: str
    launcher: str
    """local, dask, sbatch or bash; or external, where torchrun, srun or mpirun has started the ranks."""
    num_elements: int
    subset: list[int] | None
    """The elements that this run has, or None if it has all."""
    has_reducer: bool
    record: str | None
    """The S3 address of the run's copy, if it has one."""
    commit: str | None
    live_root: str
    """The user's tree from which the snapshot was taken. Imports from it are redirected to the snapshot."""
    start_folder: str
    """Where ranks start, relative to the snapshot."""
    input_links: dict[str, str]
    """Maps each relative input, as a path relative to the snapshot, to its real path."""
    root: str
    """The path at which the run folder was created."""
    digests: dict[str, str]
    """The digests of the other files that exist before anything is queued."""
    parent: str | None = None
    """The address or the folder of the run that this one continues, forks or reduces."""
    rerun: Rerun | None = None
    part: Part = Part()
    store_address: str | None = None
    """The address for `ctx.store` in a run that has no record of its own."""
    dump_dir: str | None = None
    """The folder to which a script written for stool was told to write."""
    is_live: bool = False
    """True if the run uses the user's tree directly, and has no snapshot."""
    runtime_version: int = 1
    """The row of `versions.BEHAVIOURS` that the ranks follow. A rerun or a continuation has its original's."""
    job_label: str | None = None
    """Replaces the run id in Slurm job names if the user chose the id, which then may not be unique."""
    fork: Fork | None = None
    is_reduction: bool = False
    """True if the run has taken its finished elements from its parent, and only runs a reducer."""
    own_places: dict[str, str] = field(default_factory=dict)
    """The paths that a run of format 2 has in its config in place of its original's. It needs them to resume."""
    private_links: dict[str, str] = field(default_factory=dict)
    """Maps each file of credentials, as a path relative to the snapshot, to its real path."""
    secret_variables: list[str] = field(default_factory=list)
    """The variables whose values the archive has placeholders for."""
    has_journals: bool = False
    """True if the ranks have recorded their writes from the first attempt on, as they do since format 3."""
    evaluates: str | None = None
    """The id of the run whose evaluations are this one's elements."""
    evaluates_in_fence: bool = False

    @property
    def is_fenced(self) -> bool:
        """True of a rerun, a fork and a reduction, which may change nothing outside their own folder."""
        return bool(self.rerun or self.fork or self.is_reduction or self.evaluates_in_fence)

    @property
    def behaviour(self) -> Behaviour:
        return BEHAVIOURS[self.runtime_version]

    @property
    def made_from(self) -> str | None:
        """The folder or the address of the run that this one repeats, continues, forks or reduces."""
        return self.rerun.original if self.rerun else self.parent

    @property
    def gets_verdict(self) -> bool:
        return bool(self.rerun) and not self.is_replay

    @property
    def is_replay(self) -> bool:
        """True for the runs that `--locate` and `bisect` make for themselves."""
        return bool(self.rerun and self.rerun.replay)

    def first_step_of(self, element: int) -> int:
        """The step at which the element's rows begin, unless a rerun starts it later."""
        return self.fork.steps.get(str(element), 0) if self.fork else 0

    @property
    def submits_slurm_jobs(self) -> bool:
        """Whether its supervisors run in Slurm jobs of their own, rather than beside the command."""
        return self.launcher in ("dask", "sbatch")

    @property
    def elements(self) -> Sequence[int]:
        if self.part.only_element is not None:
            return [self.part.only_element]
        return range(self.num_elements) if self.subset is None else self.subset

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        rerun, fork, part = stored.pop("rerun") or {}, stored.pop("fork", None), stored.pop("part", {})
        # Formats 1 and 2 have these in `rerun`.
        part |= {name: rerun.pop(name) for name in vars(Part()) if name in rerun}
        stored |= {name: rerun.pop(name) for name in ("store_address", "own_places") if name in rerun}
        return cls(
            **stored, rerun=Rerun(**rerun) if rerun else None, fork=fork and Fork(**fork), part=Part(**part)
        )
