"""The private server's address. The door passes each connection on, and lets the server sleep in between.

Even with nothing to do, the server takes several percent of a core. So it is awake only while a request is open, or
somebody has lately come in by the public port. Flows and the worker have a port of their own, and between their
requests it is frozen. Once no flow is left and nobody has come for a while, it ends, until a connection or a schedule.
"""

import asyncio
import base64
import http.client
import json
import math
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial

import psutil

from prefect_reprise.services.daemons import Daemon, services_folder
from prefect_reprise.services.sleeper import Rest, Sleeper
from prefect_reprise.tasks.find import process_files
from rank_runtime.record.pid_files import is_alive, local_process
from rank_runtime.slurm.cluster import LOOPBACK

SLEEP_AFTER_VARIABLE = "REPRISE_SLEEP_AFTER_S"
_AWAKE_FOR_A_VISITOR_S = 60
_TICK_S = 0.25
_BUSY_SHARE = 0.15
_LONGEST_FREEZE_S = 15
"""The worker must look for runs, the server's services must have their turn, and a ping is given up after 20 s."""
_PING, _MAX_PING_BYTES = b"\x89", 10
_WAKE_AHEAD_S = 60
_START_TIMEOUT_S = 180


def free_port(preferred: int = 0) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, preferred))
        except OSError:
            probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


class Door:
    """Serves the two ports, and decides how much the server and the worker rest."""

    def __init__(self, argv: Sequence[str], after_end: Callable[[], object]) -> None:
        self.server, self.rest = Sleeper(), Rest.ENDED
        self._argv, self._after_end = argv, after_end
        self._sleep_after_s = float(os.environ.get(SLEEP_AFTER_VARIABLE, 600))
        self._port = 0
        self._last_visit = self._last_bytes = time.monotonic()
        self._due = math.inf
        self._watched: list[psutil.Process] = []
        self._unanswered: set[object] = set()
        self._has_traffic, self._changing = asyncio.Event(), asyncio.Lock()

    async def serve(self) -> None:
        """Never returns."""
        for name, is_public in (("port", True), ("inner-port", False)):
            port = int((services_folder() / name).read_text())
            await asyncio.start_server(partial(self._pass_on, is_public), LOOPBACK, port, backlog=1024)
        await self._wake(is_visit=True)
        while True:
            if self.rest is Rest.AWAKE:
                await self._rest_once_quiet()
                continue
            self._has_traffic.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_traffic.wait(), min(_LONGEST_FREEZE_S, self._sleep_after_s))
            is_due = time.time() > self._due - _WAKE_AHEAD_S
            if is_due or self.rest is Rest.FROZEN:
                self._due = math.inf
                await self._wake(is_visit=is_due)

    async def hold_awake(self, work: Callable[[], object]) -> None:
        """Do something in a thread that a frozen server would block, by its locks."""
        self._unanswered.add(work)
        self._note_traffic(is_visit=False)
        try:
            await asyncio.to_thread(work)
        finally:
            self._unanswered.discard(work)

    def _set(self, rest: Rest) -> None:
        self.rest, serves = rest, services_folder() / "worker-api"
        with suppress(OSError, psutil.Error):
            inner = f"http://{LOOPBACK}:{(services_folder() / 'inner-port').read_text()}/"
            if serves.read_text().startswith(inner) and (keeper := local_process(Daemon("worker").pid_file)):
                keeper.send_signal(rest.value)

    def _note_traffic(self, *, is_visit: bool) -> None:
        self._last_bytes = time.monotonic()
        if is_visit:  # A worker may have been started meanwhile.
            self._last_visit, self._watched = self._last_bytes, []
        if self.rest is Rest.FROZEN:
            self.server.thaw()
            self._set(Rest.AWAKE)
            self._has_traffic.set()

    async def _wake(self, *, is_visit: bool) -> None:
        async with self._changing:
            if not self.server.is_alive:
                self._port = free_port()
                self.server.start([*self._argv, "--host", LOOPBACK, "--port", str(self._port)])
                self._set(Rest.AWAKE)
                self._has_traffic.set()
            self._note_traffic(is_visit=is_visit)

    async def _rest_once_quiet(self) -> None:
        is_visited = time.monotonic() - self._last_visit < min(_AWAKE_FOR_A_VISITOR_S, self._sleep_after_s)
        used_s = 0 if is_visited else self._cpu_s()
        await asyncio.sleep(1 if is_visited else _TICK_S)
        has_traffic = time.monotonic() - self._last_bytes < _TICK_S
        is_busy = is_visited or has_traffic or self._cpu_s() - used_s > _BUSY_SHARE * _TICK_S
        if not self.server.is_alive:
            await self._wake(is_visit=True)
            await asyncio.sleep(1)
        elif not (is_busy or self._unanswered or await self._end_if_unneeded()):
            self.server.freeze()
            self._set(Rest.FROZEN)

    def _cpu_s(self) -> float:
        """Of the server and the worker, either of which may be in the middle of something."""
        if not (self._watched and all(each.is_running() for each in self._watched)):
            with suppress(psutil.Error):  # This reads all of /proc, which on a login node is long.
                self._watched = [*psutil.Process().children(), *_workers()]
        with suppress(psutil.Error):
            return sum(sum(each.cpu_times()[:2]) for each in self._watched)
        return 0

    async def _end_if_unneeded(self) -> bool:
        """Returns True too if something has happened meanwhile."""
        if time.monotonic() - (visit := self._last_visit) < self._sleep_after_s or _has_flows():
            return False
        try:
            due = await asyncio.to_thread(self._next_scheduled_time)
        except (OSError, ValueError, LookupError, http.client.HTTPException):
            return True
        if visit != self._last_visit or self._unanswered or due < time.time() + 2 * _WAKE_AHEAD_S:
            return visit != self._last_visit or bool(self._unanswered)
        self._set(Rest.ENDED)
        for _ in range(150):  # The worker takes its leave of the server.
            if not _workers() or visit != self._last_visit:
                break
            await asyncio.sleep(0.1)
        if visit != self._last_visit:
            self._set(Rest.AWAKE)
            return True
        async with self._changing:
            await self.server.end()
            await asyncio.to_thread(self._after_end)
            self._due = due
        return True

    def _next_scheduled_time(self) -> float:
        """A run that is overdue has no worker, and the server need not be awake for it."""
        soon = {"after_": datetime.fromtimestamp(time.time() - _WAKE_AHEAD_S).astimezone().isoformat()}
        wanted = {"state": {"type": {"any_": ["SCHEDULED"]}}, "next_scheduled_start_time": soon}
        body = json.dumps({"flow_runs": wanted, "sort": "NEXT_SCHEDULED_START_TIME_ASC", "limit": 1})
        login = base64.b64encode(os.environ["PREFECT_SERVER_API_AUTH_STRING"].encode()).decode()
        connection = http.client.HTTPConnection(LOOPBACK, self._port, timeout=30)
        headers = {"Authorization": f"Basic {login}", "Content-Type": "application/json"}
        connection.request("POST", "/api/flow_runs/filter", body, headers)
        with connection.getresponse() as answer:
            runs = json.load(answer)
        return datetime.fromisoformat(runs[0]["next_scheduled_start_time"]).timestamp() if runs else math.inf

    async def _connect(self, *, is_visit: bool) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        await self._wake(is_visit=is_visit)
        server, deadline = self.server.process, time.monotonic() + _START_TIMEOUT_S
        while True:
            try:
                return await asyncio.open_connection(LOOPBACK, self._port)
            except ConnectionError:
                if not server or server.poll() is not None or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.1)

    async def _pass_on(
        self, is_public: bool, requests: asyncio.StreamReader, client: asyncio.StreamWriter
    ) -> None:
        is_websocket = False

        async def copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
            nonlocal is_websocket
            with suppress(OSError):
                while data := await source.read(1 << 16):
                    # Over a websocket, not all that is sent gets an answer.
                    is_websocket |= target is client and data.startswith(b"HTTP/1.1 101")
                    (self._unanswered.discard if target is client or is_websocket else self._unanswered.add)(
                        client
                    )
                    if not (is_websocket and data.startswith(_PING) and len(data) <= _MAX_PING_BYTES):
                        self._note_traffic(is_visit=is_public)
                    target.write(data)
                    await target.drain()
            target.close()

        self._unanswered.add(client)
        with suppress(OSError, asyncio.CancelledError):
            answers, server = await self._connect(is_visit=is_public)
            self._unanswered.discard(client)
            await asyncio.gather(copy(requests, server), copy(answers, client))
        self._unanswered.discard(client)
        client.close()


def _workers() -> list[psutil.Process]:
    with suppress(psutil.Error):
        keeper = local_process(Daemon("worker").pid_file)
        return [each for each in keeper.children() if each.status() != psutil.STATUS_ZOMBIE] if keeper else []
    return []


def _has_flows() -> bool:
    """The worker may also run flows that are not Reprise's."""
    with suppress(psutil.Error):
        return any(map(is_alive, process_files().glob("[!.]*"))) or any(
            each.children() for each in _workers()
        )
    return True
