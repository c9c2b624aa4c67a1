"""A way from the compute nodes to a Prefect server that listens on loopback, for as long as a run lasts."""

import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from prefect.settings.models.api import APISettings

from rank_runtime.slurm import commands
from rank_runtime.slurm.commands import SlurmError
from rank_runtime.slurm.network import LOOPBACK, address_facing, is_loopback

_NUM_NODES_TO_TRY = 8


def address_facing_nodes() -> str:
    with suppress(SlurmError):
        return address_facing(list(dict.fromkeys(commands.node_addresses().values()))[:_NUM_NODES_TO_TRY])
    return LOOPBACK


@contextmanager
def url_for_nodes(api: APISettings, host: str) -> Iterator[str]:
    """`host` is this machine's address as the nodes see it. A server without a password is never exposed."""
    url = urlsplit(api.url or "")
    if host == LOOPBACK or url.scheme != "http" or not is_loopback(url.hostname or "") or not api.auth_string:
        yield url.geturl()
        return

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with suppress(OSError), socket.create_connection((url.hostname, url.port or 80)) as server:
                threading.Thread(target=_copy, args=(self.request, server), daemon=True).start()
                _copy(server, self.request)

    with socketserver.ThreadingTCPServer((host, 0), Handler) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, args=(0.1,), name="relay", daemon=True).start()
        try:
            yield url._replace(netloc=f"{host}:{relay.server_address[1]}").geturl()
        finally:
            relay.shutdown()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
