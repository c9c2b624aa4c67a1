"""A cluster is a shared machine. Here each host has a network of its own, so loopback cannot stand in for a guard."""

import json
import re
import subprocess
import sys

from tests.support.faulty import Trial
from tests.support.user import Shell
from tests.support.waiting import wait_for

# What a stranger gets from a listener: in the clear, and over TLS with no certificate and no password.
PROBE = """
import json, socket, ssl, sys
anonymous = ssl.create_default_context()
anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
request = b"POST /api/flow_runs/filter HTTP/1.1\\r\\nHost: x\\r\\nContent-Length: 0\\r\\n\\r\\n"

def ask(address, wrap):
    connection = socket.create_connection(address.split(":"), 60)
    try:
        connection = wrap(connection)
        connection.sendall(request)
        answer = connection.recv(12)
    except (ssl.SSLError, ConnectionError):
        return ""
    return "" if answer.startswith(b"\\x15") else answer.decode("latin-1")  # That is TLS's own refusal.

print(json.dumps([[ask(each, wrap) for wrap in (lambda it: it, anonymous.wrap_socket)] for each in sys.argv[1:]]))
"""
READ_LOGS = """
import httpx
from prefect_reprise.services.server import PrivateServer
server = PrivateServer()
print(httpx.post(f"{server.api_url}/logs/filter", auth=tuple(server.password.split(":"))).text)
"""


def listeners(cluster, host, processes=None):
    """The addresses on which other hosts can reach these processes, or all of the user's."""
    lines = subprocess.check_output([*cluster.on(host), "ss", "-Htlnp"], text=True).splitlines()
    pids = {str(each.pid) for each in processes} if processes else None
    ours = (
        line
        for line in lines
        if (pids & set(re.findall(r"pid=(\d+)", line)) if pids else "slurm" not in line)
    )
    return [address for line in ours if not (address := line.split()[3]).startswith("127.")]


def test_a_task_reports_from_its_node_and_no_listener_lets_a_stranger_in(distant_cluster, project, tmp_path):
    cluster, login = distant_cluster
    homes = {"REPRISE_HOME": str(tmp_path / "home"), "PREFECT_HOME": str(tmp_path / "prefect")}
    trial = Trial(Shell(project, cluster.env | homes, host=login))
    trial.hold_at(5)
    try:
        run = trial.start(
            "job.scheduler.num_nodes=1", "job.scheduler.ranks_per_node=1", "+runner.num_epochs=1"
        )
        run.wait_for_step(5)
        in_job = cluster.processes(*run.job_ids())
        workers = [each for each in in_job if "dask_worker" in " ".join(each.cmdline()[:4])]
        on_node = wait_for(lambda: listeners(cluster, "n1", workers), "the worker")
        addresses = [*listeners(cluster, "login"), *on_node]
        answers = subprocess.check_output([*cluster.on("n4"), sys.executable, "-c", PROBE, *addresses])

        # Prefect's relay asks for the password. Dask's scheduler and worker want a certificate.
        assert sorted(json.loads(answers)) == [["", ""], ["", ""], ["", "HTTP/1.1 401"]]
        assert run.folder.private.stat().st_mode & 0o077 == 0

        def logs():
            return trial.shell.call("python", "-c", READ_LOGS).stdout

        wait_for(
            lambda: f"This task runs in Slurm job {run.job_ids()[0]}, on n1." in logs(),
            "the task's first line",
        )
        trial.finish()
    finally:
        trial.shell.reprise("down")
    assert not list(run.folder.private.glob("keys-*"))
