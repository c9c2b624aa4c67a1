"""Telling the user of the writes that the fence has stopped."""

import os
import re
from collections.abc import Iterator

from rank_runtime.fence.places import Places, caches, shared_places
from rank_runtime.outputs.journal import OUTSIDE, Journal, Kind, names_of, place_of, read_events
from rank_runtime.record.folder import RunFolder

# The kernel tells only the process that it refuses, so what that process prints is all there is to go by.
_COMPLAINT = re.compile(rb"Permission denied|No such file or directory|Directory nonexistent")
_PATH = re.compile(r"""['"‘]([^'"’\n]+)['"’]|(?<![\w.])(/[^\s:'",)]+)|(\S*/[^\s:'",)]+)""")  # noqa: RUF001


def explain(place: str) -> str:
    """Return the message for a write to `place` that was stopped."""
    return (
        f"A write to {place} was stopped, since a run that is made from another changes nothing outside its own "
        "folder, and this write could not be led to its own copy. Write below the working folder or "
        f"${{job.metadata.results_dir}}. If runs may share that place, add job.verify.shared_paths=[{place}]"
    )


def find_refusals(run: RunFolder, element: int, attempt: int, shared_paths: list[str]) -> list[str]:
    """Add the kernel's refusals in an attempt's logs to the journal, and return all that the element has met."""
    places = Places(run, [*shared_places(run, shared_paths), *caches(run)])
    journal = Journal(run, element)
    for log in run.attempt(element, attempt).logs.glob("rank-*.log"):
        with log.open("rb") as lines:
            for line in filter(_COMPLAINT.search, lines):
                for place in list(_refused_in(os.fsdecode(line), run, element, places))[-1:]:
                    journal.add(Kind.REFUSED, OUTSIDE + place)
    journal.close()
    return [place_of(name) or name for name in names_of(Kind.REFUSED, read_events(run, element))]


def _refused_in(line: str, run: RunFolder, element: int, places: Places) -> Iterator[str]:
    """Yield the places in the line at which only the fence can have made a write fail."""
    start = run.work(element) / run.facts.start_folder
    for path in ("".join(groups) for groups in _PATH.findall(line.replace("\0", ""))):
        folder = os.path.dirname(place := os.path.realpath(start / path))
        if not (places.name_of(place) or "").startswith(OUTSIDE):
            continue
        if "Permission denied" in line:
            is_refused = os.access(place if os.path.exists(place) else folder, os.W_OK)
        else:  # Only the run's own copy has that folder.
            is_refused = not os.path.exists(folder) and os.path.isdir(f"{run.own_copies}{folder}")
        if is_refused:
            yield place
