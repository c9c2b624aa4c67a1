"""What to do next about a run that has not succeeded."""

import re

from rank_runtime.record.entries import Ending, Outcome
from rank_runtime.record.files import read_yaml
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.supervisor.policy import REPEATED

_FULL_DISK = re.compile(r"No space left|Disk quota exceeded")
_MISSING_INPUT = re.compile(r"to job\.inputs")
_MAY_BE_TRANSIENT = re.compile(
    r"\[Errno|killed by|exited with code|CUDA|NCCL|MemoryError|Timeout|Connection|StoreError|could not start"
    r"|ModuleNotFoundError|ImportError"
)


def hint_for(ledger: Ledger, reason: str | None) -> str:
    """A sentence with a command that works: `resume` where that can help, and otherwise a new run."""
    run = ledger.run
    resume = f"`reprise resume {run.facts.run_id}`"
    failed = (element for element in run.elements_and_reducer if ledger.state(element) is State.FAILED)
    first = min(
        (ledger.outcomes(element)[-1] for element in failed), key=lambda each: each.time, default=None
    )
    if (
        set(ledger.tally()) <= {State.SUCCEEDED, State.CANCELLED}
        and ledger.skipped
        and not ledger.is_cancelled
    ):
        numbers = ",".join(map(str, sorted(ledger.skipped)))
        reduce = f" `reprise reduce {run.facts.run_id}` reduces the others." if run.facts.has_reducer else ""
        return f"`reprise resume {run.facts.run_id} --element {numbers}` goes on with what was cancelled.{reduce}"
    if reason and _FULL_DISK.search(reason):
        return f"Make room on that disk. Then {resume} goes on from where it stands."
    if (
        first is None
        and ledger.halt
        and (key := re.search(r"job\.scheduler\.slurm\.\w+", ledger.halt.reason))
    ):
        return f"`reprise resume {run.facts.run_id} {key[0]}=...` goes on with another value."
    if first is None or first.ending not in (Ending.CRASHED, Ending.REFUSED, Ending.NOT_FINITE):
        return f"{resume} goes on from where it stands."
    if run.facts.is_live:
        return f"Once that is mended, {resume} goes on from where it stands."
    command = read_yaml(run.launch_info_file)["cmd"]
    if run.facts.rerun and _is_deterministic(first):
        return f"To resume would fail in the same way. Mend the cause, and start again: {command}"
    if _is_deterministic(first):
        return f"A run keeps the code and config of its launch. Mend them, and start a new run: {command}"
    return (
        f"If the cause has passed, {resume} goes on from where it stands. "
        f"A change to the code or the config takes a new run: {command}"
    )


def _is_deterministic(outcome: Outcome) -> bool:
    """Whether the same code and config are sure to fail again."""
    message = outcome.failure.message if outcome.failure else ""
    is_repeatable = outcome.ending is not Ending.CRASHED or message.endswith(REPEATED)
    return bool(_MISSING_INPUT.search(message)) or (is_repeatable and not _MAY_BE_TRANSIENT.search(message))
