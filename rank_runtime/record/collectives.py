"""Where each rank stood in its collectives when an attempt stalled, and which ranks the others waited for."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rank_runtime.record.files import read_json


@dataclass(frozen=True)
class GroupPosition:
    """One rank's position in one process group. A group numbers its collectives from 1, alike on all its ranks."""

    ranks: list[int]
    last_entered: int
    first_unfinished: int | None = None
    operation: str = ""
    """That collective's name and shapes, as in `all_reduce [[1024]]`."""


@dataclass(frozen=True)
class StuckCollective:
    """A collective in which some ranks wait. If none is missing, the fault lies between them, as in the network."""

    number: int
    operation: str
    missing: list[int]


def read_positions(path: Path) -> dict[str, GroupPosition] | None:
    """Return a rank's position by group name, or None if it could not report."""
    with suppress(FileNotFoundError):
        return {name: GroupPosition(**fields) for name, fields in read_json(path).items()}
    return None


def find_stuck_collective(reports: Mapping[int, Mapping[str, GroupPosition]]) -> StuckCollective | None:
    """`reports` has the positions of the ranks that have answered. The others count as missing if none of these is."""
    found = []
    for name in {name for report in reports.values() for name in report}:
        positions = {rank: report[name] for rank, report in reports.items() if name in report}
        if waiting := [
            (each.first_unfinished, each.operation) for each in positions.values() if each.first_unfinished
        ]:
            number, operation = min(waiting)
            members = max((each.ranks for each in positions.values()), key=len)
            behind = [rank for rank, each in sorted(positions.items()) if each.last_entered < number]
            missing = behind or [rank for rank in members if rank not in positions]
            found.append(StuckCollective(number, operation, missing))

    def root_cause_first(stuck: StuckCollective) -> tuple[bool, int, int]:
        # A rank that waits in one group is missing from the next collective of its others, through no fault of its own.
        is_waiting = (
            any(each.first_unfinished for each in reports.get(rank, {}).values()) for rank in stuck.missing
        )
        return all(is_waiting), len(stuck.missing), stuck.number

    return min(found, key=root_cause_first, default=None)
