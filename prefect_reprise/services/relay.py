"""A way to a port on this host's loopback, for the user's commands on other login nodes."""

import socket
import threading
from contextlib import suppress

from rank_runtime.slurm.network import LOOPBACK


def open_relay(host: str, to_port: int) -> int:
    """Listen on a free port of `host`, and pass each connection on, for as long as this process lives."""
    listener = socket.create_server((host, 0))

    def accept_forever() -> None:
        while True:
            with suppress(OSError):
                threading.Thread(target=_pass_on, args=(listener.accept()[0], to_port), daemon=True).start()

    threading.Thread(target=accept_forever, daemon=True).start()
    return int(listener.getsockname()[1])


def _pass_on(client: socket.socket, port: int) -> None:
    with client, suppress(OSError), socket.create_connection((LOOPBACK, port)) as server:
        requests = threading.Thread(target=_copy, args=(client, server), daemon=True)
        requests.start()
        _copy(server, client)
        requests.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
