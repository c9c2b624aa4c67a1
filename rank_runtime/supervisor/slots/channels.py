"""The supervisor's connection to its slots. `slot.py` is the other end, and describes the protocol."""

import json
import os
import selectors
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, Self

from rank_runtime.config.elements import Stage
from rank_runtime.config.schema import Shape
from rank_runtime.record.files import read_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.supervisor.slots.fork_server import FORKED_SLOTS


@dataclass(frozen=True)
class PythonCommand:
    """What comes before a module's name to run it where the ranks do."""

    words: list[str]
    srun_options: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, run: RunFolder, stage: Stage, shape: Shape) -> Self:
        if (path := run.python_command_file(stage)).exists():
            return cls(**read_json(path))
        # Before format 3, an environment had Reprise installed.
        return cls(
            [f"{shape.environment}/bin/python" if shape.environment else sys.executable, "-P", "-u", "-m"]
        )

    @property
    def of_slot(self) -> list[str]:
        return [*self.words, "rank_runtime.supervisor.slots.slot"]


@dataclass(frozen=True)
class Channel:
    """A pair of streams to one slot, or to an `srun` that carries those of all slots."""

    commands: IO[bytes]
    events: IO[bytes]
    finish: Callable[[], None]
    """Waits for the other end to go away. It is called after `commands` has been closed."""

    @classmethod
    def spawn(cls, argv: Sequence[str], variables: dict[str, str], pass_fds: Sequence[int] = ()) -> Self:
        """Start `argv`, and return the channel to its standard input and output."""
        # In its own session, srun misses signals to the supervisor's group, on which it would kill the slots.
        process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables,
            start_new_session=True,
            pass_fds=pass_fds,
        )
        assert process.stdin and process.stdout

        def finish() -> None:
            try:
                process.wait(timeout=5)
            except subprocess.TimeoutExpired:
                process.terminate()

        return cls(process.stdin, process.stdout, finish)

    @classmethod
    def spawn_forked(cls, argv: Sequence[str], variables: dict[str, str], num_slots: int) -> list[Self]:
        """Start the first slot, which forks the others once it is warm, and return a channel to each."""
        others, slot_ends = [], []
        for _ in range(1, num_slots):
            (slot_commands, commands), (events, slot_events) = os.pipe(), os.pipe()
            others.append(cls(os.fdopen(commands, "wb"), os.fdopen(events, "rb"), finish=lambda: None))
            slot_ends.append([slot_commands, slot_events])
        descriptors = [descriptor for ends in slot_ends for descriptor in ends]
        try:
            return [cls.spawn(argv, variables | {FORKED_SLOTS: json.dumps(slot_ends)}, descriptors), *others]
        finally:
            for descriptor in descriptors:
                os.close(descriptor)


class Slots:
    """All the slots of an allocation. `are_lost` becomes True when any of them can no longer be reached."""

    def __init__(self, channels: Sequence[Channel], num_slots: int) -> None:
        self.num_slots = num_slots
        self.are_lost = False
        self._channels = channels
        self._selector = selectors.DefaultSelector()
        for channel in channels:
            self._selector.register(channel.events, selectors.EVENT_READ, bytearray())

    def send(self, action: str, **details: Any) -> None:
        """Send a command to every slot."""
        text = json.dumps({"do": action, **details}).encode() + b"\n"
        for channel in self._channels:
            try:
                channel.commands.write(text)
                channel.commands.flush()
            except ConnectionError:
                self.are_lost = True

    def events(self, timeout_s: float) -> list[dict[str, Any]]:
        """Return the events that have arrived, waiting up to `timeout_s` for the first."""
        events = []
        for key, _ in self._selector.select(timeout_s):
            if not (data := _read(key.fd)):
                self._selector.unregister(key.fileobj)
                self.are_lost = True
            *lines, key.data[:] = (key.data + data).split(b"\n")
            for line in filter(None, lines):
                try:
                    event = json.loads(line)
                except ValueError:
                    event = None
                if isinstance(event, dict) and "event" in event:
                    events.append(event)
                else:  # Other output, such as that of the cluster's task prolog.
                    print(line.decode(errors="replace"), flush=True)
        return events

    def close(self) -> None:
        for channel in self._channels:
            with suppress(ConnectionError):
                channel.commands.close()
        for channel in self._channels:
            channel.finish()
            channel.events.close()
        self._selector.close()


def _read(descriptor: int) -> bytes:
    with suppress(ConnectionError):
        return os.read(descriptor, 1 << 16)
    return b""
