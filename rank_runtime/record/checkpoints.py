"""Where an element's checkpoints lie."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rank_runtime.record.files import files_under, read_json


@dataclass(frozen=True)
class CheckpointFolder:
    """The paths of one element's checkpoints."""

    root: Path
    MANIFEST = "complete.json"
    PREEMPTION_POINTER = "preemption.json"

    def at(self, step: int) -> Path:
        return self.root / f"step-{step:09}"

    def unfinished(self, step: int, attempt: int) -> Path:
        return self.root / f"unfinished-{step:09}-{attempt:03}"

    def all_unfinished(self) -> list[Path]:
        return list(self.root.glob("unfinished-*"))

    def sequel(self, step: int) -> Path:
        """What came after a checkpoint: the fingerprints of the next steps, and the files that were written over."""
        return self.root / f"after-{step:09}"

    @property
    def trail(self) -> Path:
        """The folder of the lists of what the ranks have written."""
        return self.root / "trail"

    @property
    def undone(self) -> Path:
        """What a resume has cut from files or taken away, since the steps that wrote it are done again."""
        return self.root / "undone"

    @property
    def cut(self) -> Path:
        """The same for the ends of files outside the run folder. It is never deleted."""
        return self.root / "cut"

    def steps_with_sequels(self) -> list[int]:
        return sorted(int(path.name.removeprefix("after-")) for path in self.root.glob("after-*"))

    def next_steps(self, step: int, rank: int) -> Path:
        return self.sequel(step) / f"rank-{rank:06}.json"

    def damaged(self, step: int, attempt: int) -> Path:
        return self.root / f"damaged-{step:09}-{attempt:03}"

    @property
    def of_parent(self) -> Path:
        """The checkpoint from which a fork starts. It is never deleted, since a rerun starts from it too."""
        return self.root / "parent"

    def holder_of(self, key: str) -> Path:
        """The file that names an element which has saved these unchanged tensors."""
        return self.root.with_name("unchanged") / key

    def steps(self) -> list[int]:
        """Return the steps of the complete checkpoints, oldest first."""
        names = (path.parent.name for path in self.root.glob(f"step-*/{self.MANIFEST}"))
        return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-(\d+)", name)))

    @property
    def runner(self) -> Path:
        """The folder for checkpoints that the runner writes by itself."""
        return self.root / "runner"

    def preemption(self, attempt: int) -> Path:
        return self.root / f"preemption-{attempt:03}"

    @property
    def preemption_pointer(self) -> Path:
        return self.root / self.PREEMPTION_POINTER

    def saved_preemption(self) -> Path | None:
        """Return the path of the runner's last successful `save_state`, if there was one."""
        if not self.preemption_pointer.exists():
            return None
        return self.preemption(read_json(self.preemption_pointer)["attempt"])

    def resume_point(self) -> str:
        """Return a string that identifies what the next attempt would resume from. It is empty if there is nothing."""
        places = [*map(self.at, self.steps()[-1:]), self.saved_preemption()]
        names = [place.name for place in places if place]
        with suppress(FileNotFoundError, ValueError):
            names.append(f"runner-{max(path.lstat().st_mtime_ns for path in files_under(self.runner))}")
        return " ".join(names)
