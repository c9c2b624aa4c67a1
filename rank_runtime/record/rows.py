"""Files of one JSON row per line, each with a `step`: metrics and fingerprints.

A row logged inside the loop also has `loop_step` if the user's code gave it a different step. A row logged
outside the loop has the step None, unless the code gave it one; it then also has the `attempt` that wrote it.
"""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from rank_runtime.errors import BadInput

Row = dict[str, Any]
SAMPLED = "sampled"
"""Marks the fingerprints of a step at which only some tensors were read."""
OBSERVED = "observed"
"""The key that marks fingerprints which were taken after an optimizer's step, in a script that has no loop of ours."""
DEVICE_DIGEST_PREFIX = "gpu:"
"""Marks a tensor's digest that was computed on a GPU. It cannot be compared with one from the host."""


def read_rows(path: Path, containing: bytes = b"") -> Iterator[Row]:
    """Yield the file's rows, or none if it is missing. A last line that a crash has cut off is skipped.

    Lines without the bytes `containing` are not even parsed.
    """
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from (decode_row(line, path) for line in file if line.endswith(b"\n") and containing in line)


def decode_row(line: bytes, path: Path) -> Row:
    try:
        row: Row = json.loads(line)
    except ValueError:
        raise BadInput(f"{path} is damaged: a line of it is not JSON.") from None
    return row


def storable_number(value: Any) -> Any:
    """JSON has no spelling for NaN and the infinities, so they become text, which float() reads back."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_number(value: Any) -> Any:
    """Undo `storable_number`."""
    return float(value) if value in ("nan", "inf", "-inf") else value


def encode_row(row: Row) -> bytes:
    try:
        return to_json(row) + b"\n"  # A fifth of the time that `json` takes, and every step writes two rows.
    except PydanticSerializationError:  # A file name that is not UTF-8, say.
        return json.dumps(row, separators=(",", ":")).encode() + b"\n"


def position(row: Row) -> int | None:
    """Return the step at which the row was logged: the loop's, or outside the loop the row's own."""
    step: int | None = row.get("loop_step", row["step"])
    return step


def has_own_step(row: Row) -> bool:
    """True if the row was logged outside the loop, with a step that the user's code chose."""
    return "attempt" in row


def current_rows(path: Path) -> Iterator[Row]:
    """Yield the rows that no later attempt has logged again. Only code that counts its own steps has others."""
    newest: dict[tuple[int, str], int] = {}
    furthest: dict[int, int] = {}
    for row in filter(has_own_step, read_rows(path, b'"attempt"')):
        step, attempt = int(row["step"]), row["attempt"]
        furthest[attempt] = max(step, furthest.get(attempt, step))
        # Only the steps that were done twice are kept in memory.
        if any(step <= last for each, last in furthest.items() if each != attempt):
            newest |= {(step, name): attempt for name in row["values"]}
    for row in read_rows(path):
        keys = ((row["step"], name) for name in row["values"]) if newest and has_own_step(row) else ()
        if all(newest.get(key, row["attempt"]) == row["attempt"] for key in keys):
            yield row
