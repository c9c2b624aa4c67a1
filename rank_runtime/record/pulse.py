"""A rank's live state: one small file that it overwrites in place at every step."""

import json
from dataclasses import dataclass
from pathlib import Path

_SIZE = 256


@dataclass
class Pulse:
    pid: int = 0
    num_beats: int = 0
    is_watched: bool = False
    """Whether silence means a stall: true in the loop and after `rt.heartbeat`."""
    step: int | None = None
    num_steps: int | None = None
    num_collectives: int = 0
    signal: int | None = None

    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode().ljust(_SIZE)


def read_pulse(path: Path) -> Pulse | None:
    try:
        return Pulse(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):  # Not written yet, or caught in the middle of a write.
        return None
