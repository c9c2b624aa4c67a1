"""Comparing the results and outputs of two runs by their content."""

import filecmp
from pathlib import Path
from typing import Any

from rank_runtime.record import contents
from rank_runtime.record.folder import RunFolder
from tasks.verdict.file_contents import parts_of
from tasks.verdict.rules import Gap, Rules, anonymous, only_in
from tasks.verdict.verdict import Divergence


def _by_name(run: RunFolder, element: int | None) -> dict[str, Path]:
    base, paths = (
        (run.root, contents.results(run))
        if element is None
        else (run.work(element), contents.outputs(run, element))
    )
    return {anonymous(str(path.relative_to(base)), run): path for path in paths}


def compare_files(
    before: RunFolder, after: RunFolder, element: int | None, rules: Rules
) -> Divergence | None:
    """An element's outputs or, for None, the results that all share."""
    old, new = _by_name(before, element), _by_name(after, element)
    for name in sorted(name for name in old | new if not rules.ignores(name)):
        if name in old and name in new:
            difference = _compare_file(name, (before, old[name]), (after, new[name]), rules)
        else:
            difference = name, only_in(is_first=name in old)
        if difference:
            return Divergence(difference[0], "file", difference[1].detail, difference[1].size, element)
    return None


def _compare_file(
    name: str, before: tuple[RunFolder, Path], after: tuple[RunFolder, Path], rules: Rules
) -> tuple[str, Gap] | None:
    if filecmp.cmp(before[1], after[1], shallow=False):
        rules.evidence["files"] += before[1].stat().st_size > 0
        return None
    old, new = (_comparable_parts(name, run, path, rules) for run, path in (before, after))
    rules.evidence["files"] += bool(old)
    for part in old | new:
        gap = (
            rules.gap(old[part], new[part]) if part in old and part in new else only_in(is_first=part in old)
        )
        if gap:
            return part, gap
    return None


def _comparable_parts(name: str, run: RunFolder, path: Path, rules: Rules) -> dict[str, Any]:
    parts = parts_of(name, path.read_bytes()).items()
    return {anonymous(key, run): anonymous(part, run) for key, part in parts if not rules.ignores(key)}
