"""`python -m prefect_reprise.services.keeper NAME COMMAND...` is a daemon: it keeps the server, or the worker.

It starts that again if it is killed, shows other hosts that it is alive, and acts on their requests. It has the flow
runs marked whose process was killed. The server's keeper also has the `door`, and saves the database.
"""

import asyncio
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import cache

from prefect_reprise.services import database
from prefect_reprise.services.daemons import MAX_KEEPER_PAUSE_S, Daemon, services_folder
from prefect_reprise.services.door import Door
from prefect_reprise.services.sleeper import Rest, Sleeper
from prefect_reprise.tasks.find import lost_process_files
from rank_runtime.backoff import Backoff
from rank_runtime.record.files import write_atomically
from rank_runtime.slurm import cluster

_SAVE_EVERY_S = 120
_SHARE_OF_TIME_FOR_SAVES = 0.002
_LOOK_FOR_LOST_EVERY_S = 30


@cache
def _open_route(until_exit: ExitStack) -> None:
    """Until another host asks, the server can be reached only on loopback."""
    from prefect_reprise.tasks.relay import open_relay

    address = cluster.address_facing_nodes()
    own_port = int((services_folder() / "port").read_text())
    port = until_exit.enter_context(open_relay(address, own_port, services_folder() / "route.pem"))
    write_atomically(services_folder() / "route", f"https://{address}:{port}")


def _save() -> bool:
    try:
        database.save()
    except (OSError, sqlite3.Error) as error:
        print(f"The database could not be saved to the home folder: {error}", flush=True)
        return False
    return True


async def _save_now_and_then(door: Door) -> None:
    pause_s: float = _SAVE_EVERY_S
    while True:
        await asyncio.sleep(pause_s)
        if door.rest is not Rest.ENDED:
            began = time.monotonic()
            await door.hold_awake(_save)
            pause_s = max(_SAVE_EVERY_S, (time.monotonic() - began) / _SHARE_OF_TIME_FOR_SAVES)


async def _keep_worker(worker: Sleeper, argv: list[str]) -> None:
    """Follow the server's keeper. With another server, nobody tells it to rest."""
    orders = asyncio.Queue[Rest]()
    for each in Rest:
        asyncio.get_running_loop().add_signal_handler(each.value, orders.put_nowait, each)
    rest = Rest.AWAKE
    while True:
        if rest is Rest.ENDED:
            await worker.end()
        elif not worker.is_alive:
            worker.start(argv)
        else:
            worker.freeze() if rest is Rest.FROZEN else worker.thaw()
        with suppress(TimeoutError):
            rest = await asyncio.wait_for(orders.get(), MAX_KEEPER_PAUSE_S)


async def _answer_other_hosts(daemon: Daemon, until_exit: ExitStack) -> None:
    """Returns once another host has taken over, or has asked for a stop."""
    checks, answered, look_at = (
        Backoff(1, MAX_KEEPER_PAUSE_S),
        None,
        time.monotonic() + _LOOK_FOR_LOST_EVERY_S,
    )
    while True:
        await asyncio.sleep(checks.pause_s)
        with suppress(OSError):  # The home folder may be away for a while.
            os.utime(daemon.pid_file)
            owner = daemon.owner()
            if owner["host"] != socket.gethostname() or owner.get("stop"):
                return
            if owner.get("request", answered) != answered:
                if daemon.name == "server":
                    _open_route(until_exit)
                daemon.answer(answered := owner["request"])
                checks.reset()
            elif time.monotonic() > look_at:
                look_at = time.monotonic() + _LOOK_FOR_LOST_EVERY_S
                if (
                    lost_process_files()
                ):  # That takes Prefect's client, which this process is too long-lived to hold.
                    subprocess.Popen([sys.executable, "-P", "-m", "prefect_reprise.services.reconnect"])


async def main(daemon: Daemon, argv: list[str], until_exit: ExitStack) -> None:
    """Serve until it is told to stop."""
    is_terminated, door = asyncio.Event(), Door(argv, _save) if daemon.name == "server" else None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, is_terminated.set)
    sleeper = door.server if door else Sleeper()
    work = [door.serve(), _save_now_and_then(door)] if door else [_keep_worker(sleeper, argv)]
    dismissal = asyncio.create_task(_answer_other_hosts(daemon, until_exit))
    tasks = [dismissal, *map(asyncio.create_task, [*work, is_terminated.wait()])]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await sleeper.end()
    # If another host has taken over, the copy is that host's to write.
    if door and (daemon.owner()["host"] != socket.gethostname() or _save()):
        database.discard()
    if dismissal in done:
        daemon.pid_file.unlink(missing_ok=True)
    for task in done:
        task.result()


if __name__ == "__main__":
    with ExitStack() as stack:
        asyncio.run(main(Daemon(sys.argv[1]), sys.argv[2:], stack))
