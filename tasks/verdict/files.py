"""Comparing the results and outputs of two runs by their content."""

import filecmp
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rank_runtime.record import contents
from rank_runtime.record.folder import RunFolder
from tasks.verdict.file_contents import parts_of
from tasks.verdict.rules import Gap, Rules
from tasks.verdict.verdict import Divergence


def _by_name(run: RunFolder, element: int | None) -> dict[str, Path]:
    if element is None:
        return {str(path.relative_to(run.root)): path for path in contents.results(run)}
    return {str(path.relative_to(run.work(element))): path for path in contents.outputs(run, element)}


def compare_files(
    before: RunFolder, after: RunFolder, elements: Iterable[int], rules: Rules
) -> Divergence | None:
    for element in [*elements, None]:
        old, new = _by_name(before, element), _by_name(after, element)
        for name in sorted(name for name in old | new if not rules.ignores(name)):
            if name in old and name in new:
                difference = _compare_file(name, (before, old[name]), (after, new[name]), rules)
            else:
                difference = name, _only_in(is_first=name in old)
            if difference:
                return Divergence(difference[0], "file", difference[1].detail, difference[1].size, element)
    return None


def _only_in(*, is_first: bool) -> Gap:
    return Gap(f"only the {'first' if is_first else 'second'} run has it")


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
            rules.gap(old[part], new[part]) if part in old and part in new else _only_in(is_first=part in old)
        )
        if gap:
            return part, gap
    return None


def _comparable_parts(name: str, run: RunFolder, path: Path, rules: Rules) -> dict[str, Any]:
    """A run's own folder and id, which programs like to write down, differ by design."""
    own = [run.facts.root, run.facts.run_id]

    def anonymous(part: Any) -> Any:
        for index, word in enumerate(own):
            if isinstance(part, str):
                part = part.replace(word, f"<run {index}>")
            elif isinstance(part, bytes):
                part = part.replace(word.encode(), f"<run {index}>".encode())
        return part

    return {
        key: anonymous(part)
        for key, part in parts_of(name, path.read_bytes()).items()
        if not rules.ignores(key)
    }
