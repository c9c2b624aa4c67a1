"""The folder of a bisection. It holds all that is known so far, so that a retry goes on where the last try ended."""

from functools import cached_property
from pathlib import Path
from typing import Any

from rank_runtime.record.files import check_version, read_json, read_yaml, write_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.secrets import redact


class BisectionFolder:
    """The paths of one bisection."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.plan_file = root / "bisection.yaml"
        self.result_file = root / "result.json"
        self.cancel_marker = root / "cancelled"
        self.progress_log = root / "progress.log"
        self.flow_log = root / "flow.log"
        self.trials = root / "trials"
        self.trees = root / "trees"

    def __repr__(self) -> str:
        return f"BisectionFolder({str(self.root)!r})"

    @cached_property
    def plan(self) -> dict[str, Any]:
        return check_version(read_yaml(self.plan_file), self.plan_file)

    def fetched(self, side: str) -> Path:
        """The copy of the `good` or the `bad` record, if that came from S3."""
        return self.root / side

    def number_of(self, name: str) -> int:
        """Number the trials as they first come up. A retry may take another way, and must not mix them up."""
        path = self.root / "names.json"
        name = redact(name)
        if name not in (names := read_json(path) if path.exists() else []):
            write_json(path, names := [*names, name])
        return int(names.index(name)) + 1

    def reopen(self) -> None:
        """Undo a cancel, and give the trials that did not run another chance."""
        self.cancel_marker.unlink(missing_ok=True)
        for path in self._outcome_files():
            if read_json(path)["problem"]:
                path.unlink()

    def trial(self, number: int) -> RunFolder:
        return RunFolder(self.trials / f"{self.root.name}-{number:02}")

    def outcome_file(self, number: int) -> Path:
        return self.root / "outcomes" / f"{number:02}.json"

    def _outcome_files(self) -> list[Path]:
        return sorted(self.outcome_file(0).parent.glob("[0-9]*.json"))

    def outcomes(self) -> list[dict[str, Any]]:
        return [read_json(path) for path in self._outcome_files()]

    def say(self, text: str) -> None:
        """Add a line for the command that follows the bisection."""
        with self.progress_log.open("a", encoding="utf-8", errors="replace") as log:
            log.write(f"{redact(text)}\n")
