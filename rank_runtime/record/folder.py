"""The layout of a run folder. Nothing else builds a path inside one."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rank_runtime.config.elements import REDUCER, Configs, Stage, with_changes
from rank_runtime.errors import BadInput, RepriseError
from rank_runtime.record.checkpoints import CheckpointFolder
from rank_runtime.record.entries import Allocation
from rank_runtime.record.facts import RunFacts
from rank_runtime.record.files import (
    DRAFT_PREFIX,
    check_version,
    read_json,
    read_yaml,
    with_version,
    write_json,
)
from rank_runtime.record.sweeps import Additions, changes_of, read_sweep
from rank_runtime.record.versions import BEHAVIOURS


def _element_folder(element: int) -> str:
    return "reducer" if element == REDUCER else f"element-{element:06}"


@dataclass(frozen=True)
class AttemptFolder:
    """The paths of one attempt: its logs, and the scratch files that its ranks and their slots share."""

    logs: Path
    scratch: Path

    @property
    def config(self) -> Path:
        return self.scratch / "config.yaml"

    @property
    def rendezvous(self) -> Path:
        return self.scratch / "rendezvous"

    @property
    def signalled(self) -> Path:
        """Exists once a stop signal has arrived. Ranks need it if the user's code has replaced their handlers."""
        return self.scratch / "signalled"

    @property
    def has_resumed(self) -> Path:
        """Exists once a script has read a file that an earlier attempt wrote."""
        return self.scratch / "has-resumed"

    @property
    def rewind_plan(self) -> Path:
        return self.scratch / "rewind.json"

    @property
    def return_value(self) -> Path:
        """What the function of a Hydra job has returned."""
        return self.scratch / "return-value.json"

    def log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank:06}.log"

    def stack(self, rank: int) -> Path:
        return self.logs / f"rank-{rank:06}.stack"

    def collectives(self, rank: int) -> Path:
        """Where the rank stood in its collectives when the attempt stalled."""
        return self.logs / f"rank-{rank:06}.collectives.json"

    def heartbeat(self, rank: int) -> Path:
        return self.scratch / f"rank-{rank:06}.pulse"

    def rank_exit(self, rank: int) -> Path:
        return self.scratch / f"rank-{rank:06}.json"


class RunFolderGone(RepriseError):
    """The run folder was moved or deleted while the run was active."""

    def __init__(self, root: Path) -> None:
        super().__init__(
            f"The run folder {root} has been moved or deleted, so its jobs stop. "
            "If it was moved, `reprise resume NEW_PLACE` goes on with it."
        )


class RunFolder:
    """The paths of one run, with cached access to its facts and its config."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.facts_file = root / "run.json"
        self.config_file = root / "canonical_config.yaml"
        self.sweep_file = root / "sweep.yaml"
        self.added = root / "added"
        self.all_evaluations = root / "evaluations"
        self.all_evaluated = root / "evaluated"
        self.all_weights = root / "weights"
        self.job_env_file = root / "job_env.yaml"
        self.launch_info_file = root / "launch_info.yaml"
        self.git_diff_file = root / "git_diff.txt"
        self.base_config_file = root / "base_config.yaml"
        self.dump = root / "dump"
        self.code = root / "code"
        self.git = root / "git"
        self.code_archive = root / "code.tar.gz"
        self.ready_made = {
            "codebase.zip": root / "codebase.zip",
            "code.tar.gz": root / "ready_made_code.tar.gz",
        }
        self.verdict_file = root / "verdict.json"
        self.regression_file = root / "regression.json"
        self.accepted_file = root / "accepted.json"
        self.packages_file = root / "packages.json"
        self.outside_file = root / "outside.json"
        self.outside = root / "outside"
        self.earlier_file = root / "earlier.json"
        self.removals = root / "removals"
        self.owners = root / "owners"
        self.all_kept = root / "kept"
        self.all_writes = root / "writes"
        self.original = root / "original"
        self.replaced = root / "replaced"
        self.replays = root / "replays"
        self.ledger = root / "ledger"
        self.logs = root / "logs"
        self.flow_log = self.logs / "flow.log"
        self.all_checkpoints = root / "checkpoints"
        self.results = root / "results"
        self.compile_cache = root / "compile_cache"
        self.receipts = root / "receipts"
        self.pid_folder = root / "presence"
        self.private = root / "private"
        self.verdict_draft = self.private / "verdict.json"
        self.reserve = self.private / "reserve"
        self.variables_file = self.private / "variables.json"
        self.dask_connection_file = self.private / "dask.json"
        self._configs: dict[int, Configs] = {}

    def __repr__(self) -> str:
        return f"RunFolder({str(self.root)!r})"

    def restrict_to(self, mode: int) -> None:
        """Take from the folder, and from the files that hold its code, each right that `mode` does not give."""
        for path in filter(
            Path.exists, [self.root, self.code_archive, self.git_diff_file, self.job_env_file]
        ):
            with suppress(PermissionError):  # Some file systems have no modes.
                path.chmod(path.stat().st_mode & (mode | 0o7700))

    def is_in_layout(self, name: str) -> bool:
        """Whether a path relative to the root is one of ours, or lies in an element's working folder."""
        top, *below = name.split("/")
        if top == "work":
            return len(below) > 1 and (below[1] == "project" or below[1].startswith("before-attempt-"))
        return top in self._top_names or top.startswith(DRAFT_PREFIX)

    @cached_property
    def _top_names(self) -> set[str]:
        of_elements = (
            self.attempt(0, 0).scratch,
            self.metrics(0, 0),
            self.fingerprints(0, 0),
            self.telemetry(0),
        )
        more = self.wandb(0), self.cluster_env(0, 0), self.own_copies, *self.ready_made.values()
        paths = (each for each in (*vars(self).values(), *of_elements, *more) if isinstance(each, Path))
        return {path.relative_to(self.root).parts[0] for path in paths if path != self.root}

    def make(self) -> None:
        self.root.mkdir(parents=True)
        for folder in (
            self.code,
            self.added,
            self.ledger,
            self.logs,
            self.all_checkpoints,
            self.results,
            self.pid_folder,
        ):
            folder.mkdir()
        self.private.mkdir(mode=0o700)
        (self.root / ".gitignore").write_text("*\n")

    @property
    def is_gone(self) -> bool:
        """True if the folder was moved or deleted. An error from the file server does not count.

        It does not test the root, which a rank's write may have created again.
        """
        try:
            return not self.facts_file.exists() and not self.private.exists()
        except OSError:
            return False

    def seal(self, facts: RunFacts) -> None:
        """Write `run.json`. Call it last, since that file marks the folder as complete."""
        write_json(self.facts_file, with_version(asdict(facts)))

    @cached_property
    def facts(self) -> RunFacts:
        try:
            return RunFacts.from_json(check_version(read_json(self.facts_file), self.facts_file))
        except (ValueError, TypeError, KeyError, AttributeError):
            raise BadInput(f"{self.facts_file} is damaged: it cannot be read.") from None

    @property
    def job_label(self) -> str:
        """The run's unique name in Slurm. A dry run has no facts, and gets the folder's name."""
        has_facts = "facts" in vars(self) or self.facts_file.exists()
        return (self.facts.job_label or self.facts.run_id) if has_facts else self.root.name

    @cached_property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = read_yaml(self.config_file)
        config["job"].setdefault("fill_uninitialized_memory", BEHAVIOURS[1].always_fills_memory)
        return config

    @cached_property
    def additions(self) -> Additions:
        """They are as of the last `refresh`, which a whole `Ledger` calls with its own."""
        return Additions(self.added).refreshed()

    def refresh(self) -> None:
        if len(found := self.additions.refreshed()) > len(self.additions):
            self.additions = found

    @property
    def configs(self) -> Configs:
        additions = self.additions
        if (configs := self._configs.get(len(additions))) is None:
            changes = read_sweep(self.sweep_file) if self.sweep_file.exists() else None
            if additions:
                changes = (changes or {each: [] for each in self.facts.elements}) | additions.read("elements")
            self._configs = {len(additions): (configs := Configs(self.config, changes))}
        return configs

    def config_of(self, element: int) -> dict[str, Any]:
        """Return one element's config, without reading the whole sweep."""
        if element >= max(self.facts.num_elements, self.additions.end):
            self.refresh()
        if element in self.additions.elements:
            return with_changes(self.config, self.additions.changes_of(element))
        if element == REDUCER or not self.sweep_file.exists():
            return self.config
        return with_changes(self.config, changes_of(self.sweep_file, element))

    @property
    def elements(self) -> Sequence[int]:
        first, added = self.facts.elements, self.additions.elements
        if not added:
            return first
        return range(added.stop) if isinstance(first, range) else [*first, *added]

    @property
    def is_sweep(self) -> bool:
        """Whether an element may have others beside it, now or after `reprise add`."""
        may_grow = self.facts.evaluates or (not self.facts.is_fenced and self.sweep_file.exists())
        return bool(len(self.elements) > 1 or may_grow)

    @cached_property
    def evaluations(self) -> "RunFolder | None":
        """The run within this one that has an element for each evaluation, if the config has an evaluator."""
        inner = RunFolder(self.all_evaluations)
        return inner if inner.facts_file.exists() else None

    def evaluated(self, element: int) -> Path:
        """The folder with the metrics of each of the element's evaluations."""
        return self.all_evaluated / _element_folder(element)

    def weights(self, element: int, step: int) -> Path:
        """Among the evaluations, the folder that keeps a checkpoint until it has been evaluated."""
        return self.all_weights / f"{_element_folder(element)}-step-{step:09}"

    @property
    def elements_and_reducer(self) -> list[int]:
        return [*self.elements, *([REDUCER] if self.facts.has_reducer else [])]

    def chosen_replay(self, generation: int, number: int) -> Path:
        """The file that names the folder of one of `--locate`'s two replays."""
        return self.private / f"replay-{generation}-{number}"

    def python_command_file(self, stage: Stage) -> Path:
        """How the stage's slots are started, if that is in another Python than the supervisor's."""
        return self.private / f"python-{stage}.json"

    def supervisor_pid_file(self, allocation: int) -> Path:
        return self.pid_folder / f"allocation-{allocation:04}.json"

    def claims_file(self, allocation: int) -> Path:
        """The file with a line per claim of the allocation, so that its Dask worker need not read the whole ledger."""
        return self.pid_folder / f"allocation-{allocation:04}.taken"

    @property
    def lacks_verdict(self) -> bool:
        """True for a rerun that is not over yet, even if its training is."""
        return self.facts.gets_verdict and not self.verdict_file.exists()

    def flow_pid_file(self, name: str) -> Path:
        return self.pid_folder / f"flow-{name}.json"

    def starting_flow_pid_file(self, pid: int) -> Path:
        return self.flow_pid_file(f"{socket.gethostname()}-{pid}")

    def flow_pid_files(self) -> list[Path]:
        return list(self.pid_folder.glob("flow-*.json"))

    def batch_script(self, allocation: int) -> Path:
        return self.logs / f"allocation-{allocation:04}.sbatch"

    def allocation_log(self, submission: int, array_index: int | str | None = None) -> Path:
        return self.logs / f"allocation-{submission:04}{'' if array_index is None else f'_{array_index}'}.log"

    def log_of(self, allocation: Allocation) -> Path:
        return self.allocation_log(allocation.submission, allocation.array_index)

    def element_logs(self, element: int) -> Path:
        return self.logs / _element_folder(element)

    def attempt(self, element: int, attempt: int) -> AttemptFolder:
        name = f"attempt-{attempt:03}"
        return AttemptFolder(
            logs=self.element_logs(element) / name,
            scratch=self.root / "attempts" / _element_folder(element) / name,
        )

    def checkpoints(self, element: int) -> CheckpointFolder:
        return CheckpointFolder(self.all_checkpoints / _element_folder(element))

    def work(self, element: int) -> Path:
        """The element's copy of the snapshot. The extra level leaves room for inputs such as `../data`."""
        return self.root / "work" / _element_folder(element) / "project"

    def spare_work(self, name: str) -> Path:
        """A copy of the snapshot that a supervisor keeps between two elements."""
        return self.root / "work" / f"spare-{name}"

    def code_of(self, element: int) -> Path:
        return Path(self.facts.live_root) if self.facts.is_live else self.work(element)

    @property
    def own_copies(self) -> Path:
        """Where a fenced run has what it wrote outside its folder, each file below its absolute path."""
        # Format 2 has filled `outside` with links to the originals, which cannot stand for those.
        return self.root / "outside-2" if self.facts.own_places else self.outside

    def writes(self, element: int) -> Path:
        """The folder of the element's journals, of which each host has one."""
        return self.all_writes / _element_folder(element)

    def outputs_file(self, element: int) -> Path:
        """How the element has left its files outside the run folder. It exists once the element has succeeded."""
        return self.writes(element) / "outputs.json"

    def kept(self, element: int) -> Path:
        """The element's own versions of the files that other elements have written too."""
        return self.all_kept / _element_folder(element)

    def telemetry(self, element: int) -> Path:
        return self.root / "telemetry" / ("" if element == 0 else _element_folder(element))

    def wandb(self, element: int) -> Path:
        return self.root / "wandb" / _element_folder(element)

    def wandb_url(self, element: int) -> Path:
        return self.wandb(element) / "url"

    def metrics(self, element: int, rank: int) -> Path:
        return self.root / "metrics" / _element_folder(element) / f"rank-{rank:06}.jsonl"

    def fingerprints(self, element: int, rank: int) -> Path:
        return self.root / "fingerprints" / _element_folder(element) / f"rank-{rank:06}.jsonl"

    def finished_marker(self, element: int) -> Path:
        """The marker of a finished element. It exists only on S3, and is written after the element's files."""
        return self.root / "finished" / f"{_element_folder(element)}.json"

    def cluster_env(self, element: int, rank: int) -> Path:
        subfolder = "" if element == 0 else _element_folder(element)
        return self.root / "cluster_env" / subfolder / f"RANK_{rank:06}.yaml"
