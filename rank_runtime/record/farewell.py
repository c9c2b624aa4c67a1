"""A rank's own account of how it ended. Without one, no exit code counts as success."""

from dataclasses import asdict, dataclass
from pathlib import Path

from rank_runtime.record.entries import Ending
from rank_runtime.record.files import read_json, write_json


@dataclass(frozen=True)
class Farewell:
    ending: Ending
    time: float
    message: str = ""
    traceback: str = ""
    lost_a_peer: bool = False
    handles_signals: bool = False
    """Code that does, and returns after one, has saved rather than finished."""

    def write(self, path: Path) -> None:
        write_json(path, asdict(self))


def read_farewell(path: Path) -> Farewell | None:
    try:
        fields = read_json(path)
    except FileNotFoundError:
        return None
    return Farewell(**fields | {"ending": Ending(fields["ending"])})
