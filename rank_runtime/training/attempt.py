"""The attempt that a rank belongs to, and the ways in which the rank can end it."""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from rank_runtime.record.entries import Ending
from rank_runtime.record.facts import Rerun
from rank_runtime.record.folder import REDUCER, AttemptFolder, RunFolder, element_label
from rank_runtime.record.ledger import add_note, is_superseded, read_note
from rank_runtime.record.rank_exit import RankExit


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
    def rerun(self) -> Rerun | None:
        return self.run.facts.rerun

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
        assert self.rerun is not None
        if rank == 0 and not read_note(self.run, topic := f"interrupted-{self.element}"):
            flush_rows()
            text = f"killed after step {self.rerun.interrupt_at}, as --interrupt-at asks"
            add_note(self.run, topic, f"{element_label(self.element)} is {text}.", is_warning=False)
            self.write_exit(rank, Ending.CRASHED, text)
            os.kill(os.getpid(), signal.SIGKILL)
