"""Using the processes that torchrun, srun or mpirun has started as slots.

Rank 0 listens, and writes its address and a token to a file that only its owner can read. Every process, rank
0 included, connects and is told either to start a slot on that connection or to exit.
"""

import hmac
import json
import os
import secrets
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from rank_runtime import signals
from rank_runtime.backoff import Backoff
from rank_runtime.config.schema import Shape
from rank_runtime.errors import RepriseError
from rank_runtime.record.files import is_listed, read_json, write_json
from rank_runtime.slurm import cluster
from rank_runtime.slurm.cluster import LOOPBACK, address_facing
from rank_runtime.supervisor.backends import Backend
from rank_runtime.supervisor.slots.channels import Channel, PythonCommand
from rank_runtime.supervisor.world import World

_JOIN_TIMEOUT_S = 300
_SHORT_TIMEOUT_S = 10
# Prefect's settings hold its API keys. TORCHELASTIC_USE_AGENT_STORE would make the user's own
# init_process_group wait for torchrun's store.
_NOT_FOR_RANKS = ("PREFECT_", "TORCHELASTIC_USE_AGENT_STORE")


def _send(connection: socket.socket, **message: Any) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket) -> Any:
    """Read one message, unbuffered, since the bytes after it belong to the slot."""
    with connection.makefile("rb", buffering=0) as file:
        return json.loads(file.readline(1 << 20))


def _address_for(world: World) -> str:
    if world.local_size == world.size:
        return LOOPBACK
    if nodes := os.environ.get("SLURM_JOB_NODELIST"):
        return address_facing(cluster.peer_addresses(nodes))
    facing = address_facing(filter(None, [os.environ.get("MASTER_ADDR")]))
    return socket.getfqdn() if facing == LOOPBACK else facing


class ExternalRanks(Backend):
    """The backend of the supervisor in rank 0. Its channels are the connections that the processes make to it."""

    def __init__(self, world: World, address_file: Path) -> None:
        self._world, self._address_file = world, address_file
        self._address, self._token = _address_for(world), secrets.token_hex(16)
        # Many hosts resolve their own name to loopback, so listen on all interfaces if there are other nodes.
        self._listener = socket.create_server(
            (LOOPBACK if world.local_size == world.size else "", 0), backlog=4096
        )
        self._connections: dict[int, socket.socket] = {}
        self._changed = threading.Condition()
        threading.Thread(target=self._accept_forever, name="accept-ranks", daemon=True).start()
        port = self._listener.getsockname()[1]
        write_json(address_file, {"address": self._address, "port": port, "token": self._token}, mode=0o600)

    def _accept_forever(self) -> None:
        while True:
            threading.Thread(target=self._authenticate, args=self._listener.accept()[:1], daemon=True).start()

    def _authenticate(self, connection: socket.socket) -> None:
        with suppress(OSError, ValueError, TypeError, KeyError):
            connection.settimeout(_SHORT_TIMEOUT_S)
            hello = _receive(connection)
            if hmac.compare_digest(hello["token"], self._token):
                connection.settimeout(None)
                _send(connection, is_admitted=True)
                with self._changed:
                    self._connections[hello["rank"]] = connection
                    self._changed.notify_all()
                return
        connection.close()

    def _wait_for_ranks(self, timeout_s: float, num_ranks: int) -> list[int]:
        """Wait for the first `num_ranks` ranks to connect, and return those that have not."""
        with self._changed:
            self._changed.wait_for(lambda: self._connections.keys() >= set(range(num_ranks)), timeout_s)
            return sorted(set(range(num_ranks)) - self._connections.keys())

    def open_channels(self, shape: Shape, python: PythonCommand, variables: dict[str, str]) -> list[Channel]:
        if missing := self._wait_for_ranks(_JOIN_TIMEOUT_S, shape.world_size):
            raise RepriseError(
                f"Rank {missing[0]} of {self._world.size} has not joined. Every rank must run the same command, "
                f"and see {self._address_file.parent}; REPRISE_HOME moves that."
            )
        return [
            self._open_channel(self._connections.pop(rank), python, variables)
            for rank in range(shape.world_size)
        ]

    @staticmethod
    def _open_channel(connection: socket.socket, python: PythonCommand, variables: dict[str, str]) -> Channel:
        def finish() -> None:
            with suppress(OSError), connection:
                connection.shutdown(socket.SHUT_WR)

        with suppress(OSError):
            _send(connection, command=python.of_slot, variables=variables)
        return Channel(connection.makefile("wb"), connection.makefile("rb"), finish)

    def has_all_ranks_here(self, shape: Shape) -> bool:
        return self._world.local_size == self._world.size

    def rendezvous(self) -> dict[str, Any]:
        return {"address": self._address}

    @cached_property
    def signals_ranks(self) -> bool:
        return "SLURM_STEP_ID" in os.environ and cluster.signals_children_of_tasks()

    def requeue(self, *, timeout_s: float) -> bool:
        return True

    def send_exit_code(self, exit_code: int) -> None:
        """Tell every process to exit with `exit_code`. Call it once, when the run is over."""
        self._wait_for_ranks(_SHORT_TIMEOUT_S, self._world.size)
        for connection in list(self._connections.values()):
            with suppress(OSError), connection:
                _send(connection, exit_code=exit_code)
        self._address_file.unlink(missing_ok=True)


def _join(world: World, address_file: Path, timeout_s: float) -> socket.socket:
    deadline, backoff = time.monotonic() + timeout_s, Backoff(0.1, 5)
    while True:
        with suppress(
            OSError, ValueError, KeyError
        ):  # The file may not exist yet, or be from an earlier launch.
            listener = read_json(address_file) if is_listed(address_file) else {}
            connection = socket.create_connection((listener["address"], listener["port"]), _SHORT_TIMEOUT_S)
            _send(connection, token=listener["token"], rank=world.rank)
            _receive(connection)
            connection.settimeout(None)
            return connection
        if time.monotonic() > deadline:
            raise RepriseError(
                f"Rank {world.rank} cannot reach rank 0, whose address should be in {address_file}."
            )
        backoff.sleep()


def serve_as_slot(world: World, address_file: Path) -> int:
    """Run slots for rank 0 until it says to exit, and return its exit code. Every process calls this."""
    if threading.current_thread() is threading.main_thread():
        for number in signals.STOP_SIGNALS:  # Launchers signal the whole group, so the slot gets it too.
            signal.signal(number, lambda *_: None)
    env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_FOR_RANKS)}
    timeout_s = _JOIN_TIMEOUT_S
    while True:
        with _join(world, address_file, timeout_s) as connection:
            try:
                message = _receive(connection)
            except (OSError, ValueError):
                raise RepriseError(f"Rank {world.rank} has lost rank 0.") from None
            if "exit_code" in message:
                return int(message["exit_code"])
            argv = [*message["command"], str(world.rank), str(world.local_rank)]
            descriptor = connection.fileno()
            # MPI may need a descriptor that the launcher has opened.
            subprocess.run(
                argv, stdin=descriptor, stdout=descriptor, env=env | message["variables"], close_fds=False
            )
        timeout_s = _SHORT_TIMEOUT_S
