"""A rank's own account of how it ended. Without one, no exit code counts as success."""

from dataclasses import asdict, dataclass
from pathlib import Path

from rank_runtime.record.entries import Ending
from rank_runtime.record.files import read_json, write_json


@dataclass(frozen=True)
class RankExit:
    ending: Ending
    time: float
    message: str = ""
    traceback: str = ""
    lost_a_peer: bool = False
    handles_signals: bool = False
    """Code that does, and returns after one, has saved rather than finished."""

    def write(self, path: Path) -> None:
        write_json(path, asdict(self))


def read_rank_exit(path: Path) -> RankExit | None:
    try:
        fields = read_json(path)
    except FileNotFoundError:
        return None
    return RankExit(**fields | {"ending": Ending(fields["ending"])})
