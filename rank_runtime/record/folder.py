"""The layout of a run folder. Nothing else builds a path inside one."""

import bisect
import mmap
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rank_runtime.config.elements import REDUCER, Change, Configs
from rank_runtime.errors import BadInput, RepriseError
from rank_runtime.record.checkpoints import CheckpointFolder
from rank_runtime.record.entries import Allocation
from rank_runtime.record.facts import RunFacts
from rank_runtime.record.files import (
    DRAFT_PREFIX,
    check_version,
    from_yaml,
    read_json,
    read_yaml,
    to_yaml,
    to_yaml_line,
    with_version,
    write_atomically,
    write_json,
)
from rank_runtime.record.versions import BEHAVIOURS

_INDENT = b"\n  "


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
    def configs(self) -> Configs:
        if not self.sweep_file.exists():
            return Configs(self.config)
        return Configs(self.config, read_sweep(self.sweep_file))

    def config_of(self, element: int) -> dict[str, Any]:
        """Return one element's config, without reading the whole sweep."""
        if element == REDUCER or not self.sweep_file.exists():
            return self.config
        return Configs(self.config, {element: changes_of(self.sweep_file, element)}).of(element)

    @property
    def elements(self) -> Sequence[int]:
        return self.facts.elements

    @property
    def elements_and_reducer(self) -> list[int]:
        return [*self.elements, *([REDUCER] if self.facts.has_reducer else [])]

    def chosen_replay(self, generation: int, number: int) -> Path:
        """The file that names the folder of one of `--locate`'s two replays."""
        return self.private / f"replay-{generation}-{number}"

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


def write_sweep(path: Path, changes: Mapping[int, list[Change]]) -> None:
    lines = (f"  {element}: {to_yaml_line(changes[element])}\n" for element in sorted(changes))
    write_atomically(path, "".join([to_yaml(with_version({})), "elements:\n", *lines]))


def read_sweep(path: Path) -> dict[int, list[Change]]:
    elements: dict[int, list[Change]] = check_version(read_yaml(path), path)["elements"]
    return elements


def changes_of(path: Path, element: int) -> list[Change]:
    """Return one element's changes to the config, found by binary search."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:

        def line_at(offset: int) -> bytes:
            start = text.rfind(b"\n", 0, offset) + 1
            return text[start : text.find(b"\n", start)]

        def element_at(offset: int) -> int:
            return int(line_at(offset).partition(b":")[0])

        first = text.find(_INDENT) + 1
        found = bisect.bisect_left(range(len(text)), element, first, len(text) - 1, key=element_at)
        changes: list[Change] = from_yaml(line_at(found)).get(element, [])
    return changes
