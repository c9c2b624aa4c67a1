"""`reprise up` and `reprise down`."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from prefect import get_client
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings

from prefect_reprise.services import profile
from prefect_reprise.services.connection import connected
from prefect_reprise.services.daemons import Daemon, services_folder
from prefect_reprise.services.server import PrivateServer
from rank_runtime.errors import BadInput
from rank_runtime.record.files import write_atomically
from rank_runtime.secrets import redact

_PREFECT = [sys.executable, "-P", "-m", "prefect"]


def up(project: Path, pool: str) -> dict[str, Any]:
    with connected() as connection:
        if connection.private:
            profile.activate(connection.private)
        env = {**os.environ, **get_current_settings().to_environment_variables(exclude_unset=True)}
        _ensure_worker(connection.api_url, pool, env)
        if (project / "prefect.yaml").exists():
            _deploy(project, env)
        return {
            "api_url": redact(connection.api_url),
            "ui_url": connection.private and connection.private.ui_url,
            "password_file": connection.private and str(connection.private.password_file),
            "work_pool": pool,
            "deployments": _deployments_on(pool),
        }


def down() -> list[str]:
    """Returns what was stopped. Training goes on."""
    stopped = [daemon.name for daemon in (Daemon("worker"), PrivateServer().daemon) if daemon.stop()]
    profile.deactivate()
    return stopped


def _ensure_worker(api_url: str, pool: str, env: dict[str, str]) -> None:
    worker, serves = Daemon("worker"), services_folder() / "worker-api"
    wanted = f"{redact(api_url)} {pool}"
    with worker.locked():
        if serves.exists() and serves.read_text() != wanted:
            worker.stop()
        if not worker.is_running:
            write_atomically(serves, wanted)
            argv = [
                *_PREFECT,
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


def _deploy(project: Path, env: dict[str, str]) -> None:
    argv = [*_PREFECT, "--no-prompt", "deploy", "--all"]
    done = subprocess.run(
        argv, cwd=project, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode != 0 or "Deployment '" not in done.stdout:
        ending = "\n".join((done.stdout + done.stderr).strip().splitlines()[-8:])
        raise BadInput(f"Prefect could not deploy {project / 'prefect.yaml'}:\n{ending}")


def _deployments_on(pool: str) -> list[str]:
    with get_client(sync_client=True) as client:
        ours = (each for each in client.read_deployments() if each.work_pool_name == pool)
        return sorted(f"{client.read_flow(each.flow_id).name}/{each.name}" for each in ours)
