"""A Prefect server as a team runs it: Prefect's own command, on a real PostgreSQL, with its scheduler."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.prefect_api import PrefectApi
from tests.support.waiting import free_ports, wait_for

_PROGRAMS = ("initdb", "postgres", "pg_isready")


def find_postgres():
    """The folder of its programs, which Debian keeps off the PATH."""
    folders = [*os.get_exec_path(), *sorted(Path("/usr/lib/postgresql").glob("*/bin"))]
    return next(
        (Path(each) for each in folders if all(Path(each, name).exists() for name in _PROGRAMS)), None
    )


@contextmanager
def _running(argv, log, stop_signal, **options):
    with open(log, "ab") as file:
        process = subprocess.Popen(argv, stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        process.send_signal(stop_signal)
        process.wait()


@contextmanager
def team_server(folder):
    programs, (database_port, port) = find_postgres(), free_ports(2)
    url, password_file = f"http://127.0.0.1:{port}/api", folder / "password"
    password_file.write_text(f"team:{secrets.token_hex(8)}")
    with ExitStack() as stack:
        data = stack.enter_context(tempfile.TemporaryDirectory(prefix="postgres-"))
        owner = {"cwd": "/"}
        if os.getuid() == 0:  # PostgreSQL refuses to run as root.
            owner["user"] = 65534
            os.chown(data, owner["user"], -1)
        initdb = [programs / "initdb", "-D", data, "-U", "prefect", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(initdb, check=True, capture_output=True, **owner)
        address = ["-h", "127.0.0.1", "-p", str(database_port)]
        postgres = [programs / "postgres", "-D", data, *address, "-k", "", "-F"]
        stack.enter_context(_running(postgres, folder / "postgres.log", signal.SIGQUIT, **owner))
        wait_for(lambda: subprocess.call([programs / "pg_isready", "-q", *address]) == 0, "PostgreSQL")
        settings = {
            "DATABASE_CONNECTION_URL": f"postgresql+asyncpg://prefect@127.0.0.1:{database_port}/postgres",
            "API_AUTH_STRING": password_file.read_text(),
            "UI_API_URL": "/api",
            "UI_STATIC_DIRECTORY": str(folder / "ui"),
            "SERVICES_SCHEDULER_ENABLED": "true",
            "SERVICES_SCHEDULER_LOOP_SECONDS": "3",
        }
        env = os.environ | {f"PREFECT_SERVER_{name}": value for name, value in settings.items()}
        env |= {"PREFECT_HOME": str(folder / "server"), "PREFECT_API_URL": url}
        start = [
            sys.executable,
            "-m",
            "prefect",
            "server",
            "start",
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
        ]
        server = stack.enter_context(
            _running(start, folder / "server.log", signal.SIGKILL, env=env, cwd=folder)
        )

        def answers():
            assert server.poll() is None, (folder / "server.log").read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/health").is_success

        wait_for(answers, "the Prefect server")
        yield PrefectApi({"api_url": url, "password_file": password_file})
