"""The attempt that a rank belongs to, and how the rank tells its supervisor why it has ended."""

import json
import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rank_runtime.config.elements import REDUCER, element_label
from rank_runtime.record.entries import Claim, Ending, Seen
from rank_runtime.record.facts import Part
from rank_runtime.record.files import read_json, write_scratch
from rank_runtime.record.folder import AttemptFolder, RunFolder
from rank_runtime.record.ledger import is_superseded, read_entry
from rank_runtime.record.notes import add_note, add_sighting, was_seen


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


@dataclass(frozen=True)
class Attempt:
    """One start of an element's ranks. A rank under plain `python` or `torchrun` has none."""

    run: RunFolder
    element: int
    number: int

    @property
    def folder(self) -> AttemptFolder:
        return self.run.attempt(self.element, self.number)

    @property
    def part(self) -> Part:
        return self.run.facts.part

    @property
    def elements(self) -> Sequence[int]:
        """The run's elements. Those that were added after a reducer began are not yet its to read."""
        claim = read_entry(self.run, Claim, REDUCER, self.number) if self.element == REDUCER else None
        if claim and (later := self.run.additions.firsts[claim.num_additions :]):
            return [each for each in self.run.elements if each < later[0]]
        return self.run.elements

    @property
    def is_forked(self) -> bool:
        """True if the element must go on from a checkpoint, since the run has taken one from its parent."""
        return self.run.facts.fork is not None and self.element != REDUCER

    def write_exit(self, rank: int, ending: Ending, message: str) -> None:
        """Tell the supervisor why `rank` is about to exit."""
        RankExit(ending, time.time(), message).write(self.folder.rank_exit(rank))

    def exit_if_superseded(self) -> None:
        """Exit the process if the ledger has closed this attempt. Call it before each write to the run folder.

        A rank that was frozen may wake before its supervisor does, while a newer attempt is running.
        """
        if is_superseded(self.run, self.element, self.number):
            os._exit(1)

    def kill_rank_0_once(self, rank: int, flush_rows: Callable[[], None]) -> None:
        """Simulate a crash for `rerun --interrupt-at`. It returns on other ranks, and in later attempts."""
        if rank == 0 and not was_seen(self.run, Seen.SIMULATED_CRASH, self.element):
            add_sighting(self.run, Seen.SIMULATED_CRASH, self.element)
            flush_rows()
            text = f"killed once step {self.part.interrupt_at} was saved, as --interrupt-at asks"
            add_note(
                self.run,
                f"killed-{self.element}",
                f"{element_label(self.element)} is {text}.",
                is_warning=False,
            )
            self.write_exit(rank, Ending.CRASHED, text)
            os.kill(os.getpid(), signal.SIGKILL)
