"""Files of one JSON row per line, each with a `step`: metrics and fingerprints.

A row from inside the loop has `loop_step` too, if the code gave it another step. A row from outside has the
step None or, if the code gave it one, the `attempt` that wrote it.
"""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from rank_runtime.errors import BadInput

Row = dict[str, Any]
DEVICE_DIGEST_PREFIX = "gpu:"
"""Marks a tensor's digest that was computed on a GPU. It cannot be compared with one from the host."""


def read_rows(path: Path) -> Iterator[Row]:
    """A last line that was cut off by a crash is no row."""
    try:
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))
    except FileNotFoundError:
        return
    except ValueError:
        raise BadInput(f"{path} is damaged: a line of it is not JSON.") from None


def storable_number(value: Any) -> Any:
    """JSON has no spelling for NaN and the infinities, so they become text, which float() reads back."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def encode_row(row: Row) -> bytes:
    try:
        return to_json(row) + b"\n"  # A fifth of the time that `json` takes, and every step writes two rows.
    except PydanticSerializationError:  # A file name that is not UTF-8, say.
        return json.dumps(row, separators=(",", ":")).encode() + b"\n"


def position(row: Row) -> int | None:
    step: int | None = row.get("loop_step", row["step"])
    return step


def has_own_step(row: Row) -> bool:
    return "attempt" in row


def without_superseded(rows: Iterable[Row]) -> list[Row]:
    """Where code that counts its own steps has logged a value again after a restart, the later one stands."""
    rows = list(rows)
    newest = {
        (row["step"], name): row["attempt"] for row in filter(has_own_step, rows) for name in row["values"]
    }

    def is_current(row: Row) -> bool:
        return not has_own_step(row) or all(
            newest[row["step"], name] == row["attempt"] for name in row["values"]
        )

    return list(filter(is_current, rows))
