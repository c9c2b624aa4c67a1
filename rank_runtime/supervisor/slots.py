"""The supervisor's end of the line to its slots."""

import json
import os
import selectors
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

SLOT_COMMAND = [sys.executable, "-P", "-u", "-m", "rank_runtime.supervisor.slot"]


class Slots:
    """`commands` is one `srun` for all the slots, or one command for each."""

    def __init__(self, commands: Sequence[Sequence[str]], num_slots: int, variables: dict[str, str]) -> None:
        self.num_slots = num_slots
        self.are_lost = False
        self._processes = [
            # A session of their own keeps a signal to the supervisor's group from srun, which would kill them.
            subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | variables,
                start_new_session=True,
            )
            for argv in commands
        ]
        self._selector = selectors.DefaultSelector()
        for process in self._processes:
            assert process.stdout is not None
            self._selector.register(process.stdout, selectors.EVENT_READ, bytearray())

    def order(self, do: str, **details: Any) -> None:
        line = json.dumps({"do": do, **details}).encode() + b"\n"
        for process in self._processes:
            assert process.stdin is not None
            try:
                process.stdin.write(line)
                process.stdin.flush()
            except BrokenPipeError:
                self.are_lost = True

    def events(self, timeout_s: float) -> list[dict[str, Any]]:
        events = []
        for key, _ in self._selector.select(timeout_s):
            if not (data := os.read(key.fd, 1 << 16)):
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
                else:  # The site's task prolog, say.
                    print(line.decode(errors="replace"), flush=True)
        return events

    def close(self) -> None:
        for process in self._processes:
            assert process.stdin is not None
            with suppress(BrokenPipeError):
                process.stdin.close()
        for process in self._processes:
            try:
                process.wait(timeout=5)
            except subprocess.TimeoutExpired:
                process.terminate()
