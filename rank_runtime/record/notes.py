"""The entries that ranks and commands add without reading the ledger: notes, sightings and the checks of resumes."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from rank_runtime.record.entries import Check, Note, Proof, Seen, Sighting
from rank_runtime.record.files import write_once
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import name_of, read_entry


def read_note(run: RunFolder, topic: str) -> str | None:
    note = read_entry(run, Note, topic)
    return note.text if note else None


_unsaved_notes: dict[Path, tuple[RunFolder, Note]] = {}


def add_note(run: RunFolder, topic: str, text: str, *, is_warning: bool = True) -> None:
    """Leave a message for the user, once per topic. It never raises, since the message may be that the disk is full."""
    note = Note(topic=topic, text=text, is_warning=is_warning).redacted()
    if (path := run.ledger / name_of(Note, note.key)) not in _unsaved_notes:
        _unsaved_notes[path] = run, note
    save_notes()
    if path in _unsaved_notes:
        with suppress(OSError):
            print(note.text, flush=True)


def save_notes() -> None:
    """Write the notes for which there was no room. A rank calls it now and then, and as it ends."""
    for path, (run, note) in list(_unsaved_notes.items()):
        with suppress(OSError):
            if not run.is_gone:
                write_once(path, json.dumps(asdict(note)))
            _unsaved_notes.pop(path, None)


def add_sighting(run: RunFolder, what: Seen, *where: int) -> None:
    sighting = Sighting(what=what, where=where)
    write_once(run.ledger / name_of(Sighting, sighting.key), json.dumps(asdict(sighting)))


def add_check(run: RunFolder, check: Check) -> None:
    with suppress(OSError):  # Without it the resume reads as unproven.
        write_once(run.ledger / name_of(Check, check.key), json.dumps(asdict(check.redacted())))


def read_check(run: RunFolder, element: int, attempt: int) -> Check | None:
    """Return the finding that holds for an attempt's resume."""
    found = (read_entry(run, Check, element, attempt, proof) for proof in reversed(Proof))
    return next(filter(None, found), None)


def was_seen(run: RunFolder, what: Seen, *where: int) -> bool:
    topic = Sighting(what=what, where=where).topic
    return bool(read_entry(run, Sighting, topic) or read_entry(run, Note, topic))
