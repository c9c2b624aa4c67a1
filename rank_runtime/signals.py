"""The signals that supervisors, slots and ranks agree on."""

import signal

TERMINATING = frozenset({signal.SIGTERM, signal.SIGINT})
"""These signals mean that the process is about to be killed."""

STOP_SIGNALS = TERMINATING | {signal.SIGUSR1, signal.SIGUSR2}
"""The stop signals. On any of them, the ranks save at the next safe point and exit."""

DUMP_STACKS = signal.SIGRTMIN + 4
"""Makes a rank write the Python stacks of its threads to a file."""


def name_of(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
