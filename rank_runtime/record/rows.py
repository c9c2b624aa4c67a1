"""Files of one JSON row per line, each with a `step`: metrics and fingerprints."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def read_rows(path: Path) -> Iterator[Row]:
    """A last line that was cut off by a crash is no row."""
    try:
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))
    except FileNotFoundError:
        return


def encode_row(row: Row) -> bytes:
    return json.dumps(row, allow_nan=False, separators=(",", ":")).encode() + b"\n"
