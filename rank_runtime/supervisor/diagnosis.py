"""Finding the rank that caused a failure or a stall. The first to report an error has often only lost a peer."""

import signal
from collections.abc import Collection
from dataclasses import dataclass

from rank_runtime import signals
from rank_runtime.record.attempt import read_rank_exit
from rank_runtime.record.collectives import StuckCollective, find_stuck_collective, read_positions
from rank_runtime.record.entries import Ending, Failure
from rank_runtime.record.folder import AttemptFolder
from rank_runtime.record.heartbeat import Heartbeat
from rank_runtime.record.logs import tail

_FAILURES = (Ending.CRASHED, Ending.REFUSED, Ending.NOT_FINITE)
_MAX_RANKS_NAMED = 16


@dataclass(frozen=True)
class ExitEvent:
    """A slot's report that its rank has exited. The fields are the keys of the "exit" event."""

    rank: int
    host: str
    code: int
    time: float
    step: int | None = None
    ending: str | None = None
    """The ending in the rank's `RankExit` file, or None if it wrote none."""
    has_only_saved: bool = False
    """True if the rank handled a stop signal itself, so that its clean exit means saved, not finished."""
    was_killed: bool = False
    """True if the supervisor killed the rank after the attempt was over."""
    problem: str | None = None
    """Why the process could not be started."""

    @property
    def has_succeeded(self) -> bool:
        return self.code == 0 and self.ending == Ending.SUCCEEDED


@dataclass(frozen=True)
class Inspection:
    """A slot's report on its rank during a stall. `was_stopped` means that a signal had suspended the rank."""

    rank: int
    host: str
    heartbeat: Heartbeat
    was_stopped: bool


def is_secondary_failure(exit: ExitEvent, folder: AttemptFolder) -> bool:
    """True if the rank failed only because another rank had gone."""
    if exit.ending:
        rank_exit = read_rank_exit(folder.rank_exit(exit.rank))
        return bool(rank_exit and rank_exit.lost_a_peer)
    return exit.code == -signal.SIGABRT  # NCCL's watchdog aborts a rank whose collective timed out.


def first_failure(exits: Collection[ExitEvent], folder: AttemptFolder) -> tuple[Ending, Failure]:
    """Return the ending and the failure of the rank that most likely caused the attempt to fail."""

    def root_cause_first(exit: ExitEvent) -> tuple[bool, bool, bool, float]:
        rank_exit = read_rank_exit(folder.rank_exit(exit.rank)) if exit.ending else None
        only_killed = exit.was_killed and exit.ending not in _FAILURES
        # Peers notice that a rank was killed sooner than its own slot does, so the time only breaks ties.
        return only_killed, is_secondary_failure(exit, folder), bool(rank_exit), (rank_exit or exit).time

    exit = min((exit for exit in exits if not exit.has_succeeded), key=root_cause_first)
    rank_exit = read_rank_exit(folder.rank_exit(exit.rank))
    if rank_exit and rank_exit.ending in _FAILURES:
        return rank_exit.ending, Failure(
            rank_exit.message, exit.rank, exit.host, exit.step, rank_exit.traceback
        )
    if exit.problem:
        return Ending.REFUSED, Failure(f"could not start: {exit.problem}", exit.rank, exit.host)
    return Ending.CRASHED, Failure(
        _describe(exit), exit.rank, exit.host, exit.step, tail(folder.log(exit.rank))
    )


def _describe(exit: ExitEvent) -> str:
    if exit.code >= 0:
        return f"exited with code {exit.code}" + ("" if exit.ending else " before its work was done")
    hint = " (the out-of-memory killer sends this)" if exit.code == -signal.SIGKILL else ""
    return f"killed by {signals.name_of(-exit.code)}{hint}"


def stall_failure(inspections: Collection[Inspection], folder: AttemptFolder, timeout_s: float) -> Failure:
    """Return a failure that names the stalled rank.

    That is one that the flight recorders show as missing from a collective. Otherwise it is the one furthest behind:
    the others wait for it at a later step, or in one more collective.
    """
    reports = {each.rank: read_positions(folder.collectives(each.rank)) for each in inspections}
    stuck = find_stuck_collective({rank: report for rank, report in reports.items() if report is not None})
    missing = set(stuck.missing if stuck else ())

    def root_cause_first(each: Inspection) -> tuple[bool, bool, int, int, int]:
        step = -1 if each.heartbeat.step is None else each.heartbeat.step
        return not each.was_stopped, each.rank not in missing, step, each.heartbeat.num_collectives, each.rank

    stalled = min(inspections, key=root_cause_first)
    how = "was stopped by a signal" if stalled.was_stopped else "stalled"
    message = f"{how}: no heartbeat for {timeout_s:g} s. {_describe_stuck(stuck)}Every rank's stack is in {folder.logs}"
    return Failure(
        message, stalled.rank, stalled.host, stalled.heartbeat.step, tail(folder.stack(stalled.rank), 40)
    )


def _describe_stuck(stuck: StuckCollective | None) -> str:
    if not stuck:
        return ""
    collective = f"collective {stuck.number}, {stuck.operation}"
    if not stuck.missing:
        return f"All ranks have entered {collective}, and it has not ended. "
    more = (
        f" and {len(stuck.missing) - _MAX_RANKS_NAMED} more" if len(stuck.missing) > _MAX_RANKS_NAMED else ""
    )
    return f"Missing from {collective}: rank {', '.join(map(str, stuck.missing[:_MAX_RANKS_NAMED]))}{more}. "
