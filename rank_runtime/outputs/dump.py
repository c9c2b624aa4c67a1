"""The dump folder, where a script written for stool reads its config and writes all its output.

The user's dump folder is outside the run folder, which links to it. A rerun's is inside.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from rank_runtime.record.files import files_under
from rank_runtime.record.folder import RunFolder

RUNS = "runs"


def _links(run: RunFolder) -> dict[str, Path]:
    return {
        "base_config.yaml": run.base_config_file,
        "submit.slurm": run.batch_script(0),
        "code": Path(run.facts.live_root) if run.facts.is_live else run.code,
        "logs": run.logs,
    }


def set_aside(path: Path) -> Path:
    """Rename `path` to `NAME.before-TIME`, and return the new path."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = (f"{path.name}.before-{stamp}{'+' * tries}" for tries in range(100))
    return path.rename(next(new for name in names if not os.path.lexists(new := path.with_name(name))))


def link_to_run(run: RunFolder) -> None:
    """Point the links in the dump folder at this run. It does nothing if the run has no dump folder."""
    if not run.facts.dump_dir:
        return
    folder = run.dump.resolve()
    folder.mkdir(exist_ok=True)
    for name, target in _links(run).items():
        link, draft = folder / name, folder / f".{name}.{os.getpid()}"
        if link.exists() and not link.is_symlink():
            set_aside(link)
        draft.symlink_to(os.path.relpath(target, folder) if target.is_relative_to(run.root) else target)
        draft.replace(link)


def files(run: RunFolder) -> Iterator[Path]:
    """Yield the files that the script has written to the dump folder."""
    for entry in sorted(run.dump.iterdir()) if run.dump.is_dir() else ():
        name, is_set_aside, _ = entry.name.partition(".before-")
        if entry.name != RUNS and not entry.is_symlink() and not (is_set_aside and name in _links(run)):
            yield from files_under(entry) if entry.is_dir() else [entry]
