"""`reprise up` and `reprise down`."""

import os
import socket
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from prefect import get_client
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings

from prefect_reprise.flows.server import SERVER_ERRORS
from prefect_reprise.services import profile
from prefect_reprise.services.connection import Connection, connected, has_user_configured_server
from prefect_reprise.services.daemons import Daemon, services_folder
from prefect_reprise.services.deployments import PREFECT, deploy, deployments_on, pause_schedules_of
from prefect_reprise.services.profile import export_to_bypass_proxy
from prefect_reprise.services.reconnect import reconnect, reconnecting_later
from prefect_reprise.services.server import PrivateServer
from rank_runtime.errors import RepriseError
from rank_runtime.record.files import write_atomically
from rank_runtime.secrets import redact


def up(project: Path, pool: str, *, kept_by_slurm: Collection[Path]) -> dict[str, Any]:
    """Start the server and the worker where needed, deploy, and pick up flow runs that have lost their flow.

    `kept_by_slurm` are the projects whose schedules Prefect must leave alone.
    """
    with connected() as connection:
        if connection.private:
            profile.activate(connection.private)
        env = {**os.environ, **get_current_settings().to_environment_variables(exclude_unset=True)}
        pause_schedules_of(
            kept_by_slurm
        )  # Before a worker can take the runs that Slurm has launched meanwhile.
        worker_host = _ensure_worker(connection, pool, env)
        notices = (
            deploy(project, env, paused=project in kept_by_slurm)
            if (project / "prefect.yaml").exists()
            else []
        )
        reconnected, hints = reconnect(env)
        return {
            "api_url": redact(connection.api_url),
            "ui_url": connection.private and connection.private.ui_url,
            "password_file": connection.private and str(connection.private.password_file),
            "work_pool": pool,
            "worker_host": worker_host,
            "proxy_fix": connection.private and export_to_bypass_proxy(connection.api_url),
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
        has_server, has_worker = (each.is_running or each.other_host for each in (server, worker))
        if has_server or (has_worker and has_user_configured_server()):
            with suppress(RepriseError, *SERVER_ERRORS):
                stack.enter_context(connected())
                running = stack.enter_context(reconnecting_later())
        stopped = ["worker"] if worker.stop() else []
    stopped += ["server"] if PrivateServer().stop() else []
    profile.deactivate()
    return stopped, running


def _ensure_worker(connection: Connection, pool: str, env: dict[str, str]) -> str:
    """Returns the worker's host. One that serves the same server and pool on another login node is left to it."""
    worker, server = Daemon("worker"), connection.private
    # On the server's own host, the worker stays on loopback even if a route for other hosts opens later.
    api_url = server.inner_url if server and not server.other_host else connection.api_url
    wanted = f"{redact(api_url)} {pool}"
    with worker.locked():
        host = worker.other_host
        serves = services_folder(host) / "worker-api"
        is_with_server = server and host and host == server.other_host
        expected = f"{server.inner_url} {pool}" if server and is_with_server else wanted
        is_as_wanted = serves.exists() and serves.read_text() == expected
        if host and is_as_wanted and worker.answers(host):
            return host
        if host or not is_as_wanted:
            worker.stop()
        if not worker.is_running:
            write_atomically(services_folder() / "worker-api", wanted)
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
            # It takes a run ahead of its time, since it may be frozen just then.
            pace = {"PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_WORKER_PREFETCH_SECONDS": "45"}
            worker.start(argv, {**pace, **env, "PREFECT_API_URL": api_url})
        worker.wait_until(lambda: _pool_exists(pool))
    return socket.gethostname()


def _pool_exists(pool: str) -> bool:
    with get_client(sync_client=True) as client:
        try:
            return bool(client.read_work_pool(pool).base_job_template)
        except ObjectNotFound:
            return False


def revive() -> None:
    """Bring back the server and the worker that the site has killed, and the flows that have gone with them."""
    with connected() as connection:
        env = {**os.environ, **get_current_settings().to_environment_variables(exclude_unset=True)}
        if Daemon("worker").was_killed:
            _ensure_worker(connection, (services_folder() / "worker-api").read_text().partition(" ")[2], env)
        reconnect(env)


if __name__ == "__main__":
    revive()
