"""The file in which a rank records how it ended. Without that file, even exit code 0 is not a success."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rank_runtime.record.entries import Ending
from rank_runtime.record.files import read_json, write_scratch


@dataclass(frozen=True)
class RankExit:
    """How a rank ended. The rank writes it just before it exits, and its slot and the supervisor read it."""

    ending: Ending
    time: float
    message: str = ""
    traceback: str = ""
    lost_a_peer: bool = False
    """True if the error only says that another rank has gone."""
    handles_signals: bool = False
    """True if the user's code may have handled a stop signal itself.

    Its clean exit after such a signal then means saved, not finished.
    """
    ignored_signals: list[int] = field(default_factory=list)
    """The stop signals that the user's code has certainly not handled, whatever it does with others."""

    def write(self, path: Path) -> None:
        write_scratch(path, json.dumps(asdict(self)))


def read_rank_exit(path: Path) -> RankExit | None:
    try:
        fields = read_json(path)
    except FileNotFoundError:
        return None
    return RankExit(**fields | {"ending": Ending(fields["ending"])})
