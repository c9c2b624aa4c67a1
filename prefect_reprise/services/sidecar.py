"""`python -m prefect_reprise.services.sidecar NAME` runs beside a daemon, and ends with it.

It shows other hosts that the daemon is alive, and acts on their requests. It has the flow runs marked whose process
was killed and, for the server, saves the database.
"""

import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import cache

import psutil

from prefect_reprise.services import database
from prefect_reprise.services.daemons import MAX_SIDECAR_PAUSE_S, Daemon, services_folder
from prefect_reprise.tasks.find import lost_process_files
from prefect_reprise.tasks.relay import open_relay
from rank_runtime.backoff import Backoff
from rank_runtime.record.files import write_atomically
from rank_runtime.record.pid_files import local_process
from rank_runtime.slurm import cluster

_SAVE_EVERY_S = 120
_LOOK_FOR_LOST_EVERY_S = 30
_SHARE_OF_TIME_FOR_SAVES = 0.02


@cache
def _open_route(until_exit: ExitStack) -> None:
    """Until another host asks, the server can be reached only on loopback."""
    address = cluster.address_facing_nodes()
    own_port = int((services_folder() / "port").read_text())
    port = until_exit.enter_context(open_relay(address, own_port, services_folder() / "route.pem"))
    write_atomically(services_folder() / "route", f"https://{address}:{port}")


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _save() -> bool:
    try:
        database.save()
    except (OSError, sqlite3.Error) as error:
        print(f"The database could not be saved to the home folder: {error}", flush=True)
        return False
    return True


def _mark_lost_flow_runs() -> None:
    """That takes Prefect's client, which this process is too long-lived to hold."""
    if lost_process_files():
        subprocess.Popen(
            [sys.executable, "-P", "-m", "prefect_reprise.services.reconnect"], stdin=subprocess.DEVNULL
        )


def main(daemon: Daemon, until_exit: ExitStack) -> None:
    """Serve until the daemon has ended."""
    is_server, process, answered = daemon.name == "server", local_process(daemon.pid_file), None
    # When the host shuts down, both get TERM, and this one has the database to save afterwards.
    signal.signal(signal.SIGTERM, lambda *_: daemon.stop_here())
    checks, save_at = Backoff(1, MAX_SIDECAR_PAUSE_S), time.monotonic() + _SAVE_EVERY_S
    look_at = time.monotonic() + _LOOK_FOR_LOST_EVERY_S
    while process and _is_running(process):
        time.sleep(0.2)
        if not checks.is_due():
            continue
        with suppress(OSError):  # The home folder may be away for a while.
            os.utime(daemon.pid_file)
            owner = daemon.owner()
            if owner["host"] != socket.gethostname() or owner.get("stop"):
                daemon.stop_here()
            elif owner.get("request", answered) != answered:
                if is_server:
                    _open_route(until_exit)
                daemon.answer(answered := owner["request"])
                checks.reset()
            elif time.monotonic() > look_at:
                look_at = time.monotonic() + _LOOK_FOR_LOST_EVERY_S
                _mark_lost_flow_runs()
            elif is_server and (began := time.monotonic()) > save_at:
                _save()
                save_at = began + max(_SAVE_EVERY_S, (time.monotonic() - began) / _SHARE_OF_TIME_FOR_SAVES)
    # If another host has taken over, the copy is that host's to write.
    if is_server and (daemon.owner()["host"] != socket.gethostname() or _save()):
        database.discard()
    daemon.pid_file.unlink(missing_ok=True)


if __name__ == "__main__":
    with ExitStack() as stack:
        main(Daemon(sys.argv[1]), stack)
