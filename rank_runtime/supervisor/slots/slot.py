"""The slot process, which holds the place of one rank for as long as an allocation lasts.

It starts the rank of each attempt, writes its log, and reports on it to the supervisor. The protocol is JSON
lines:

- Commands arrive on standard input, named under "do": reserve, start, signal, inspect and kill.
- Events leave on standard output, named under "event": reserved, signal, beat, inspected and exit.

`srun` carries both, so there is no port to guard. The end of the input means that the supervisor is gone.
"""

import json
import os
import selectors
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from rank_runtime import signals
from rank_runtime.record.attempt import read_rank_exit
from rank_runtime.record.heartbeat import Heartbeat
from rank_runtime.slurm.cluster import address_facing, is_loopback
from rank_runtime.supervisor.slots import fork_server
from rank_runtime.supervisor.slots.rank_process import CANNOT_START, RANK_MODULE, RankProcess
from rank_runtime.supervisor.slots.share import take_share

_POLL_EVERY_S = 0.25
_HEARTBEAT_EVERY_S = 1.0
_SIGNAL_LAG_S = 0.2  # Slurm may reach a rank before its slot.


class Slot:
    """Carries out the supervisor's commands for one rank, and sends events about it."""

    def __init__(self, rank: int, local_rank: int, server: fork_server.ForkServer | None) -> None:
        self._rank = rank
        self._local_rank = local_rank
        self._child: RankProcess | None = None
        self._fork_server = server
        self._reserved: socket.socket | None = None
        self._selector = selectors.PollSelector()  # An epoll object would be shared with a forked rank.
        self._partial_line = b""
        self._caught_signals: set[int] = set()
        self._last_reported = Heartbeat()
        self._last_reported_at = 0.0

    def serve(self) -> None:
        """Handle commands and signals until the supervisor is gone. In a warm rank, it raises `BecomeRank`."""
        wakeup, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_writer)
        for number in (*signals.STOP_SIGNALS, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        self._selector.register(
            wakeup, selectors.EVENT_READ, lambda: self._report_signals(os.read(wakeup, 64))
        )
        self._selector.register(0, selectors.EVENT_READ, self._read_commands)
        try:
            while True:
                for key, _ in self._selector.select(_POLL_EVERY_S if self._child else None):
                    key.data()
                if self._child:
                    self._poll_rank(self._child)
        except (EOFError, ConnectionError):
            # The element may be claimed again at once, and two attempts must never overlap.
            if self._child:
                self._child.kill()
        finally:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if self._reserved:
                self._reserved.close()
            os.close(wakeup)
            os.close(wakeup_writer)

    def _send_event(self, event: str, **fields: Any) -> None:
        # srun keeps a line whole only up to 1024 bytes. Long texts travel in files.
        line = json.dumps({"event": event, "rank": self._rank, **fields})
        os.write(1, f"\n{line}\n".encode())

    def _read_commands(self) -> None:
        if not (data := os.read(0, 1 << 16)):
            raise EOFError
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        if (
            self._partial_line
        ):  # srun holds the rest back until TCP acknowledges this, which takes 40 ms in silence.
            os.write(1, b"\n")
        for command in map(json.loads, lines):
            match command["do"], self._child:
                case "reserve", None if self._rank == 0:
                    self._reserve_port(command.get("address") or address_facing(command["peers"]))
                case "start", None:
                    self._start(command)
                case "signal", RankProcess() as child:
                    child.interrupt(
                        command["number"], has_reached_the_slot=command["number"] in self._caught_signals
                    )
                case "inspect", RankProcess() as child:
                    heartbeat = vars(child.heartbeat())
                    self._send_event(
                        "inspected", pulse=heartbeat, was_stopped=child.dump_stacks(), host=_host()
                    )
                case "kill", RankProcess() as child:
                    child.kill()

    def _reserve_port(self, address: str) -> None:
        """Bind a port without listening. Rank 0 can still bind it, and nobody else on this host gets it.

        The supervisor cannot do this, since it may be on another host.
        """
        if self._reserved:
            self._reserved.close()
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind((address if is_loopback(address) else "", 0))
        self._send_event("reserved", address=address, port=self._reserved.getsockname()[1])

    def _start(self, command: dict[str, Any]) -> None:
        self._last_reported = Heartbeat()
        is_warm = self._fork_server is not None and self._fork_server.can_fork(command)
        try:
            self._child = RankProcess(command, self._rank, self._local_rank, is_warm=is_warm)
        except OSError as error:
            self._send_event(
                "exit", code=CANNOT_START, host=_host(), time=time.time(), problem=str(error)[:500]
            )
            return
        self._selector.register(self._child.output, selectors.EVENT_READ, self._copy_output)

    def _copy_output(self) -> None:
        if self._child and not self._child.copy_output():
            self._selector.unregister(self._child.output)

    def _report_signals(self, caught: bytes) -> None:
        for number in signals.STOP_SIGNALS.intersection(caught):
            self._caught_signals.add(number)
            if self._child:
                self._child.note_signal(number)
            self._send_event("signal", number=number)

    def _poll_rank(self, child: RankProcess) -> None:
        """Report the rank's exit, its first stop signal and, at most once a second, its heartbeat."""
        code = child.exit_code()
        waited_s = time.monotonic() - self._last_reported_at
        if code is None and waited_s < _POLL_EVERY_S:
            return
        heartbeat = child.heartbeat()
        if heartbeat.signal and not self._last_reported.signal:
            self._send_event("signal", number=heartbeat.signal)
            self._last_reported.signal = heartbeat.signal
        if code is not None:
            self._report_exit(child, code, heartbeat)
        elif heartbeat.num_beats != self._last_reported.num_beats and waited_s >= _HEARTBEAT_EVERY_S:
            self._send_event("beat", is_watched=heartbeat.is_watched)
            self._last_reported, self._last_reported_at = heartbeat, time.monotonic()

    def _report_exit(self, child: RankProcess, code: int, heartbeat: Heartbeat) -> None:
        was_killed, ended_at = child.was_killed, time.time()
        child.kill()  # This kills any processes that the rank left behind.
        with suppress(KeyError):
            self._selector.unregister(child.output)
        child.close()
        self._child = None
        rank_exit = read_rank_exit(child.folder.rank_exit(self._rank))
        self._send_event(
            "exit",
            code=code,
            host=_host(),
            time=ended_at,
            step=heartbeat.step,
            was_killed=was_killed,
            ending=rank_exit.ending if rank_exit else None,
            has_only_saved=bool(
                rank_exit
                and rank_exit.handles_signals
                and child.stop_signals.difference(rank_exit.ignored_signals)
                and child.signalled_at < rank_exit.time + _SIGNAL_LAG_S
            ),
        )


def _host() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def main() -> None:
    """Run a slot. The arguments are [RANK [LOCAL_RANK]]; under `srun` there are none, and Slurm's variables say."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    ranks = sys.argv[1:] or [os.environ["SLURM_PROCID"], os.environ["SLURM_LOCALID"]]
    rank, local_rank = int(ranks[0]), int(ranks[-1])  # The local rank defaults to the rank.
    take_share()
    fork_server.reexec_with_rank_variables(rank, local_rank)
    server = fork_server.warm_up()
    number, forked = fork_server.fork_slots()
    try:
        Slot(rank + number, local_rank + number, server).serve()
        for pid in forked:  # The supervisor waits only for the slot that it started.
            os.waitpid(pid, 0)
        os._exit(0)  # Unloading torch takes a second.
    except fork_server.BecomeRank as fork:
        arguments = fork.arguments
    fork_server.run_rank(RANK_MODULE, arguments)


if __name__ == "__main__":
    main()
