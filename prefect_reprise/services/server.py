"""The private Prefect server: on loopback, behind a generated password. A user has one, on any login node."""

import os
import secrets
import socket
import ssl
import sys
from contextlib import suppress
from pathlib import Path

import httpx

from prefect_reprise.services import database
from prefect_reprise.services.daemons import Daemon, services_folder
from prefect_reprise.services.door import free_port
from rank_runtime.record.files import is_listed, write_atomically, write_once
from rank_runtime.slurm.cluster import LOOPBACK
from rank_runtime.slurm.environment import without_job_variables

# By default each runs every few seconds, and so whenever the server wakes.
_UNHURRIED_SERVICES = (
    "CANCELLATION_CLEANUP",
    "CLEANUP_RECONCILER",
    "FOREMAN",
    "LATE_RUNS",
    "PAUSE_EXPIRATIONS",
    "REPOSSESSOR",
)
_WAKE_TIMEOUT = httpx.Timeout(90, connect=5)


class PrivateServer:
    """The Prefect server that Reprise runs for a user who has configured none."""

    def __init__(self) -> None:
        self.daemon = Daemon("server")
        self.other_host: str | None = None
        """The login node on which it runs, if that is not this one. `ensure_running` finds out."""

    def _file(self, name: str) -> Path:
        return services_folder(self.other_host) / name

    @property
    def password_file(self) -> Path:
        return self._file("password")

    @property
    def password(self) -> str:
        """The login in Prefect's form, user:password. It is generated on first use."""
        if not is_listed(self.password_file):
            write_once(self.password_file, f"reprise:{secrets.token_urlsafe(24)}\n", mode=0o600)
        return self.password_file.read_text().strip()

    def _port(self, name: str) -> int:
        return int(self._file(name).read_text()) if is_listed(self._file(name)) else 0

    @property
    def loopback_url(self) -> str:
        return f"http://{LOOPBACK}:{self._port('port')}"

    @property
    def inner_url(self) -> str:
        """The API's address for flows and the worker on the server's own host, whose calls let it sleep in between."""
        return f"http://{LOOPBACK}:{self._port('inner-port') or self._port('port')}/api"

    @property
    def _route(self) -> str | None:
        """The address for other hosts. One without TLS is from a server that began before an upgrade."""
        route = self._file("route").read_text() if is_listed(self._file("route")) else ""
        return route if route.startswith("https://") else None

    @property
    def ui_url(self) -> str:
        return (self.other_host and self._route) or self.loopback_url

    @property
    def api_url(self) -> str:
        """Once there is a route for other hosts, all use it, since they also share Prefect's profile."""
        return f"{self._route or self.loopback_url}/api"

    @property
    def certificate_file(self) -> str | None:
        """What a client must trust, if `api_url` is the route."""
        return self._route and str(self._file("route.pem"))

    def ensure_running(self) -> bool:
        """Start the server unless it runs, here or on a login node within reach. Returns whether it was started."""
        with self.daemon.locked():
            if self._is_reachable_elsewhere():
                return False
            was_down = not self.daemon.is_running or self.daemon.other_host is not None
            if was_down:
                self.daemon.stop()
                self._start()
            self.daemon.wait_until(self._is_healthy)
        return was_down

    def stop(self) -> bool:
        """End the server, on whichever host it runs. Returns whether it was running."""
        was_running = self.daemon.stop()
        # There is a file left only if the keeper was killed.
        if self.daemon.owner()["host"] == socket.gethostname():
            database.save()
            database.discard()
        return was_running

    def _is_reachable_elsewhere(self) -> bool:
        host = self.other_host = self.daemon.other_host
        if host and (self._has_a_route() or (self.daemon.answers(host) and self._has_a_route())):
            return True
        self.other_host = None
        return False

    def _has_a_route(self) -> bool:
        return bool(self._route) and self._is_healthy()

    def _start(self) -> None:
        self._file("route").unlink(missing_ok=True)
        for name in ("port", "inner-port"):  # Flows that have outlived the last server know these.
            write_atomically(self._file(name), str(free_port(preferred=self._port(name))))
        file = database.check_out(last_host=self.daemon.owner()["host"])
        self.daemon.start(
            [sys.executable, "-P", "-m", "prefect", "server", "start"],
            {"PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{file}", **self._env()},
        )

    def _env(self) -> dict[str, str]:
        tuning = {name: value for name, value in os.environ.items() if name.startswith("PREFECT_SERVER_")}
        home = services_folder() / "prefect"
        return {
            **without_job_variables(),
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            # By default each of a task's three events is a transaction, and a sweep then keeps a core busy.
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
            **{f"PREFECT_SERVER_SERVICES_{name}_LOOP_SECONDS": "120" for name in _UNHURRIED_SERVICES},
            "PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "30",
            "PREFECT_SERVER_EVENTS_PROACTIVE_GRANULARITY": "PT120S",
            "MALLOC_ARENA_MAX": "1",
            **tuning,
            "PREFECT_HOME": str(home),
            "PREFECT_API_URL": self.api_url,
            "PREFECT_SERVER_UI_API_URL": "/api",  # Relative, so that the UI works through an SSH tunnel.
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
            "PREFECT_SERVER_API_AUTH_STRING": self.password,
            "PREFECT_API_AUTH_STRING": self.password,
        }

    def _is_healthy(self) -> bool:
        with suppress(httpx.HTTPError, OSError):
            trusted = ssl.create_default_context(cafile=self.certificate_file) if self._route else False
            return httpx.get(
                f"{self.api_url}/health", timeout=_WAKE_TIMEOUT, trust_env=False, verify=trusted
            ).is_success
        return False
