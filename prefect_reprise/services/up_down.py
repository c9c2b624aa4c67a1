"""`reprise up` and `reprise down`."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from prefect import get_client
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings

from prefect_reprise.flows.server import SERVER_ERRORS
from prefect_reprise.services import profile
from prefect_reprise.services.connection import connected, has_user_configured_server
from prefect_reprise.services.daemons import Daemon, services_folder
from prefect_reprise.services.deployments import PREFECT, deploy, deployments_on
from prefect_reprise.services.reconnect import reconnect, reconnecting_later
from prefect_reprise.services.server import PrivateServer
from rank_runtime.errors import RepriseError
from rank_runtime.record.files import write_atomically
from rank_runtime.secrets import redact


def up(project: Path, pool: str) -> dict[str, Any]:
    """Start the server and the worker where needed, deploy, and pick up flow runs that have lost their flow."""
    with connected() as connection:
        if connection.private:
            profile.activate(connection.private)
        env = {**os.environ, **get_current_settings().to_environment_variables(exclude_unset=True)}
        _ensure_worker(connection.api_url, pool, env)
        notices = deploy(project, env) if (project / "prefect.yaml").exists() else []
        reconnected, hints = reconnect(env)
        return {
            "api_url": redact(connection.api_url),
            "ui_url": connection.private and connection.private.ui_url,
            "password_file": connection.private and str(connection.private.password_file),
            "work_pool": pool,
            "deployments": deployments_on(pool),
            "notices": [*notices, *hints],
            "reconnected": reconnected,
        }


def down() -> tuple[list[str], list[str]]:
    """Stop the worker and the private server. Returns what was stopped, and the ids of the runs that train on."""
    worker, server = Daemon("worker"), PrivateServer().daemon
    running: list[str] = []
    with ExitStack() as stack:
        # Without this test, `connected` would start a private server that is down.
        if server.is_running or (worker.is_running and has_user_configured_server()):
            with suppress(RepriseError, *SERVER_ERRORS):
                stack.enter_context(connected())
                running = stack.enter_context(reconnecting_later())
        stopped = ["worker"] if worker.stop() else []
    stopped += ["server"] if server.stop() else []
    profile.deactivate()
    return stopped, running


def _ensure_worker(api_url: str, pool: str, env: dict[str, str]) -> None:
    worker, serves = Daemon("worker"), services_folder() / "worker-api"
    wanted = f"{redact(api_url)} {pool}"
    with worker.locked():
        if serves.exists() and serves.read_text() != wanted:
            worker.stop()
        if not worker.is_running:
            write_atomically(serves, wanted)
            argv = [
                *PREFECT,
                "worker",
                "start",
                "--pool",
                pool,
                "--type",
                "process",
                "--install-policy",
                "never",
            ]
            worker.start(argv, {"PREFECT_WORKER_QUERY_SECONDS": "2", **env})
        worker.wait_until(lambda: _pool_exists(pool))


def _pool_exists(pool: str) -> bool:
    with get_client(sync_client=True) as client:
        try:
            return bool(client.read_work_pool(pool).base_job_template)
        except ObjectNotFound:
            return False
