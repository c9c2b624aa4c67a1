"""Removing what differs between two runs by design: their folders, their ids, and what is chance in a name."""

import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder

_MIN_UNMISTAKABLE_ID, _MIN_WORD = 8, 6
_DAY_S = 86400
_CLOCK = r"[0-2]\d[-:_.]?[0-5]\d(?:[-:_.]?[0-5]\d(?:[.,]\d{3,6})?)?"
_TIMESTAMP = re.compile(
    rf"(?<!\d)(?:(?P<year>20\d\d)[-_.]?(?P<month>[01]\d)[-_.]?(?P<day>[0-3]\d)(?:[T _/-]?{_CLOCK})?"
    rf"|[A-Z][a-z]{{2}}[0-3]\d_{_CLOCK}|(?P<epoch>[12]\d{{9}})(?:\.\d{{3,9}})?)(?!\d)"
    r"|(?<=/)version_\d+"  # Lightning names this folder by the Slurm job, or by counting.
)


_RANDOM_ID = (
    r"(?<=\.tfevents\.)[^/]*"  # The time, the host, the process and a count.
    r"|(?<![0-9a-f])[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}(?![0-9a-f])"  # A UUID.
    r"|(?<![^/])\d{17,18}(?=/)"  # One of MLflow's experiments.
)
TIME, CHANCE = "<time>", "<id>"


class Normalizer:
    """Rewrites one run's ids and paths into the other's, so that their texts can be compared.

    Only the run with the longer id is rewritten. A placeholder for both ids would not do: the id `a` occurs
    in most words.
    """

    def __init__(self, before: RunFolder, after: RunFolder) -> None:
        self._runs = before, after
        self._rewrites_first = len(before.facts.run_id) > len(after.facts.run_id)
        self._replacements: dict[str, str] = {}
        self._of_names: dict[str, str] = {}
        self._pattern: str | None = None
        self._chance: set[str] = set()
        self._has_hosts = False
        self.add(before.facts.root, after.facts.root)
        self.add(before.facts.dump_dir, after.facts.dump_dir)
        longer = max(before.facts.run_id, after.facts.run_id, key=len)
        if len(longer) >= _MIN_UNMISTAKABLE_ID or re.search(r"[^\W\d].", longer):
            self.add(before.facts.run_id, after.facts.run_id)

    def add(self, first: str | None, second: str | None) -> None:
        """Declare that `first` in the first run corresponds to `second` in the second."""
        if first and second and first != second:
            self._replacements.update([(first, second) if self._rewrites_first else (second, first)])
            self._pattern = None

    def pair_names(self, first: str, second: str) -> None:
        """Declare that the times and ids in two files' names correspond.

        In a sweep one run's time may stand for several of the other's, so this replaces what an earlier pair has said.
        """
        words = (self.pattern_of(name, is_first=not side)[1] for side, name in enumerate((first, second)))
        for pair in (pair for pair in zip(*words, strict=False) if min(map(len, pair)) >= _MIN_WORD):
            old, new = pair if self._rewrites_first else pair[::-1]
            if self._of_names.get(old, old) != new:
                self._of_names[old], self._pattern = new, None

    def apply(self, value: Any, *, is_first: bool) -> Any:
        """Return a string or bytes of the first or second run in normalized form. Other values pass unchanged."""
        if is_first != self._rewrites_first or not (self._replacements or self._of_names):
            return value
        pattern = self._pattern = self._pattern or _pattern_for(self._replacements | self._of_names)

        def replacement(word: str) -> str:
            return self._replacements.get(word) or self._of_names[word]

        if isinstance(value, str):
            return re.sub(pattern, lambda match: replacement(match[0]), value)
        if isinstance(value, bytes):
            return re.sub(pattern.encode(), lambda match: replacement(match[0].decode()).encode(), value)
        return value

    def timestamps_in(self, text: str, *, is_first: bool) -> Iterator[re.Match[str]]:
        """Yield the timestamps in `text` from about the run's launch onwards. An earlier date is data."""
        launch = self._runs[not is_first].facts.created - _DAY_S
        for match in _TIMESTAMP.finditer(text):
            if match["year"]:
                is_recent = match["year"] + match["month"] + match["day"] >= time.strftime(
                    "%Y%m%d", time.gmtime(launch)
                )
            else:
                is_recent = not match["epoch"] or launch <= int(match["epoch"]) <= time.time() + _DAY_S
            if is_recent and (not match["year"] or int(match["year"]) <= time.gmtime().tm_year + 1):
                yield match

    def without_timestamps(self, text: str, *, is_first: bool) -> str:
        pieces, end = [], 0
        for match in self.timestamps_in(text, is_first=is_first):
            pieces += [text[end : match.start()], TIME]
            end = match.end()
        return "".join([*pieces, text[end:]])

    def add_chance(self, words: Iterable[str]) -> None:
        """Declare that a run has these words in its files' names only by chance."""
        self._chance.update(words)

    def _add_hosts_and_jobs(self) -> None:
        self._has_hosts = True
        for run in self._runs:
            for report in map(read_yaml, run.root.glob("cluster_env/**/RANK_000000.yaml")):
                job_id = report.get("job", {}).get("SLURM_JOB_ID", "")
                self.add_chance(filter(None, [report["host"], job_id * (len(job_id) > 3)]))

    def pattern_of(self, name: str, *, is_first: bool) -> tuple[str, list[str]]:
        """Return a file's name with a placeholder for each time and id, and the words that those stand for."""
        if not self._has_hosts:
            self._add_hosts_and_jobs()
        if is_first == self._rewrites_first and self._replacements:
            name = re.sub(_pattern_for(self._replacements), lambda match: self._replacements[match[0]], name)
        ids = re.compile("|".join(filter(None, [_RANDOM_ID, _pattern_for(self._chance)])))
        words, name = [match[0] for match in ids.finditer(name)], ids.sub(CHANCE, name)
        words += (match[0] for match in self.timestamps_in(name, is_first=is_first))
        return self.without_timestamps(name, is_first=is_first), words


def _pattern_for(words: Iterable[str]) -> str:
    return "|".join(map(_as_pattern, sorted(words, key=len, reverse=True)))


def _as_pattern(word: str) -> str:
    """Return a regex for `word`. A short id matches only as a whole word, and a folder not within a longer name."""
    start = "" if len(word) >= _MIN_UNMISTAKABLE_ID else "(?<![A-Za-z0-9])"
    end = "(?![A-Za-z0-9])" if start or word.startswith("/") else ""
    return start + re.escape(word) + end
