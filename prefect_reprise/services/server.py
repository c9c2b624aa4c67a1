"""The private Prefect server: on loopback, behind a generated password."""

import os
import secrets
import socket
import sys
from contextlib import suppress

import httpx

from prefect_reprise.services.daemons import Daemon, services_folder
from rank_runtime.record.files import write_atomically, write_once
from rank_runtime.slurm.environment import without_job_variables
from rank_runtime.slurm.network import LOOPBACK


class PrivateServer:
    """The Prefect server that Reprise runs for a user who has configured none."""

    def __init__(self) -> None:
        self.daemon = Daemon("server")
        self.password_file = services_folder() / "password"
        self._port_file = services_folder() / "port"

    @property
    def password(self) -> str:
        """The login in Prefect's form, user:password. It is generated on first use."""
        if not self.password_file.exists():
            write_once(self.password_file, f"reprise:{secrets.token_urlsafe(24)}\n", mode=0o600)
        return self.password_file.read_text().strip()

    @property
    def port(self) -> int:
        return int(self._port_file.read_text()) if self._port_file.exists() else 0

    @property
    def ui_url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    @property
    def api_url(self) -> str:
        return f"{self.ui_url}/api"

    def ensure_running(self) -> bool:
        """Start the server unless it runs, and wait until it answers. Returns whether it had to be started."""
        with self.daemon.locked():
            was_down = not self.daemon.is_running
            if was_down:
                write_atomically(self._port_file, str(_free_port(preferred=self.port)))
                address = ["--host", LOOPBACK, "--port", str(self.port)]
                self.daemon.start(
                    [sys.executable, "-P", "-m", "prefect", "server", "start", *address], self._env()
                )
            self.daemon.wait_until(self._is_healthy)
        return was_down

    def _env(self) -> dict[str, str]:
        tuning = {name: value for name, value in os.environ.items() if name.startswith("PREFECT_SERVER_")}
        home = services_folder() / "prefect"
        return {
            **without_job_variables(),
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            # By default each of a task's three events is a transaction, and a sweep then keeps a core busy.
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
            **tuning,
            "PREFECT_HOME": str(home),
            "PREFECT_API_URL": self.api_url,
            "PREFECT_SERVER_UI_API_URL": "/api",  # Relative, so that the UI works through an SSH tunnel.
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
            "PREFECT_SERVER_API_AUTH_STRING": self.password,
            "PREFECT_API_AUTH_STRING": self.password,
        }

    def _is_healthy(self) -> bool:
        with suppress(httpx.HTTPError):
            return httpx.get(f"{self.api_url}/health", timeout=5, trust_env=False).is_success
        return False


def _free_port(preferred: int) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, preferred))
        except OSError:
            probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])
