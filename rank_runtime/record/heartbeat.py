"""A rank's heartbeat file: one small file that it overwrites in place at every step."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_SIZE = 512
_HEAD_SIZE = 112
TIME_TO_EXIT_S = 10
"""So long after its program has ended, or rank 0 has, a rank is watched for a stall."""
_HEAD_FIELDS = ("step", "step_began_at", "num_beats", "is_watched")


@dataclass
class Heartbeat:
    """A rank's progress. Its slot reads it to detect a stall, and `reprise status` to show the step and timings."""

    pid: int = 0
    num_beats: int = 0
    is_watched: bool = False
    """True if missing heartbeats count as a stall, as they do in the loop and after `rt.heartbeat`."""
    step: int | None = None
    num_steps: int | None = None
    num_collectives: int = 0
    signal: int | None = None
    """The last stop signal that the rank has received."""
    first_step: int = 0
    work_began_at: float | None = None
    loop_began_at: float | None = None
    step_began_at: float | None = None
    checkpoint_s: float = 0
    """How long the loop has stalled for checkpoints."""
    num_looks: int = 0
    """How often the ranks have compared their numbers of collectives."""
    num_looks_behind: int = 0
    """In how many of those comparisons another rank had entered a collective that this one had not."""

    @property
    def steps_per_s(self) -> float | None:
        """The attempt's mean speed so far, or None before its first step has ended."""
        if not (self.step and self.step_began_at and self.loop_began_at) or self.step <= self.first_step:
            return None
        return float(
            f"{(self.step - self.first_step) / max(1e-6, self.step_began_at - self.loop_began_at):.3g}"
        )

    @classmethod
    def decode(cls, content: bytes) -> Self | None:
        try:
            return cls(**json.loads(content))
        except (ValueError, TypeError):  # Not written yet, or caught in the middle of a write.
            return None

    def encode(self) -> bytes:
        rest = dict(vars(self))
        head = json.dumps({name: rest.pop(name) for name in _HEAD_FIELDS})
        return f"{head[:-1]:{_HEAD_SIZE}},{json.dumps(rest)[1:]}".encode().ljust(_SIZE)

    def encode_head(self) -> bytes:
        """Return the start of `encode`, with the fields that change at every step. It takes a tenth as long."""
        text = b'{"step":%d,"step_began_at":%.6f,"num_beats":%d,"is_watched":true'
        return (text % (self.step, self.step_began_at, self.num_beats)).ljust(_HEAD_SIZE)


def read_heartbeat(path: Path) -> Heartbeat | None:
    try:
        return Heartbeat.decode(path.read_bytes())
    except OSError:
        return None
