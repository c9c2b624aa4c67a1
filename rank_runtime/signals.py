"""The signals that supervisors, slots and ranks agree on."""

import signal

ENDING = frozenset({signal.SIGTERM, signal.SIGINT})
"""The process is about to be killed."""

INTERRUPTING = ENDING | {signal.SIGUSR1, signal.SIGUSR2}
"""Save at the next safe point, and leave."""

DUMP_STACKS = signal.SIGRTMIN + 4


def name_of(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
