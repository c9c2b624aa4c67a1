"""The content of `run.json`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class Rerun:
    """What a run plays again, and how much of it."""

    original: str
    """A folder or an address."""
    original_id: str
    first_step: int = 0
    end_step: int | None = None
    tolerance: float | None = None
    locate: bool = False
    replay: int | None = None
    """Numbers the replays that `locate` makes. Those have the next three set."""
    store_address: str | None = None
    """A replay has no record of its own, but its code may use `ctx.store`."""
    only_element: int | None = None
    trace_from: int | None = None
    interrupt_at: int | None = None
    """The step after which it is killed once."""
    changed: dict[str, list[Any]] = field(default_factory=dict)
    """The old and the new value of each overridden key, which the checkpoint of `first_step` must not undo."""
    own_places: dict[str, str] = field(default_factory=dict)
    """For each place outside its folder that the original wrote to, the one that this run gets instead."""

    @property
    def is_partial(self) -> bool:
        return self.first_step > 0 or self.end_step is not None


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
    """The elements that this run has, if not all."""
    has_reducer: bool
    record: str | None
    commit: str | None
    live_root: str
    """The tree that the snapshot stands for. Imports that lead there are turned to the snapshot."""
    start_folder: str
    """Where ranks start, relative to the snapshot."""
    input_links: dict[str, str]
    """For each relative input: its place relative to the snapshot, and the real path."""
    root: str
    """Where the folder was made."""
    digests: dict[str, str]
    """Of the other files that exist before anything is queued."""
    parent: str | None = None
    """The address of the run that this one goes on with."""
    rerun: Rerun | None = None
    dump_dir: str | None = None
    """Where a script of stool's kind was told to write."""
    is_live: bool = False
    """It runs the live tree, and has no snapshot."""
    runtime_version: int = 1
    """The format version whose way of summing and fingerprinting its ranks keep to.

    A rerun or a continuation takes its original's, or it could not have the same bits.
    """
    job_label: str | None = None
    """Stands for the run in the names of its Slurm jobs, where the user has chosen an id that need not be unique."""

    @property
    def has_jobs(self) -> bool:
        """Whether its supervisors run in Slurm jobs of their own, rather than beside the command."""
        return self.launcher in ("dask", "sbatch")

    @property
    def elements(self) -> Sequence[int]:
        if self.rerun and self.rerun.only_element is not None:
            return [self.rerun.only_element]
        return range(self.num_elements) if self.subset is None else self.subset

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        rerun = fields.pop("rerun")
        return cls(**fields, rerun=rerun and Rerun(**rerun))
