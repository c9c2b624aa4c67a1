"""A rank's live state: one small file that it overwrites in place at every step."""

import json
from dataclasses import dataclass
from pathlib import Path

_SIZE = 512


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
    first_step: int = 0
    work_began_at: float | None = None
    loop_began_at: float | None = None
    step_began_at: float | None = None
    checkpoint_s: float = 0
    """How long the loop has stalled for checkpoints."""
    num_looks: int = 0
    num_looks_behind: int = 0
    """How often another rank had entered a collective that this one had not."""

    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode().ljust(_SIZE)


def read_pulse(path: Path) -> Pulse | None:
    try:
        return Pulse(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):  # Not written yet, or caught in the middle of a write.
        return None
