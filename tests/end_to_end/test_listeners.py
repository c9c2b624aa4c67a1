"""A cluster is a shared machine."""

import socket
import ssl

import psutil
import pytest

from rank_runtime.record.files import read_json
from tests.support.faulty import CRAWLING, Trial


def listening(processes):
    connections = (each for process in processes for each in process.net_connections("tcp"))
    return {tuple(each.laddr) for each in connections if each.status == psutil.CONN_LISTEN}


def test_dask_listens_only_on_loopback_and_wants_a_certificate(slurm, shell, deployed):
    trial = Trial(shell)
    trial.crawl()
    run = trial.start("job.scheduler.num_nodes=1", "job.scheduler.ranks_per_node=1")
    run.wait_for_step(CRAWLING)
    deployed.wait_for_the_dask_worker(deployed.flow_run_of(run))
    workers = [
        each for each in slurm.processes(*run.job_ids()) if "dask_worker" in " ".join(each.cmdline()[:4])
    ]
    addresses = listening([*run.flows(), *workers])

    assert read_json(run.folder.dask_connection_file)["scheduler"].startswith("tls://127.0.0.1:")
    assert [host for host, _ in addresses] == ["127.0.0.1"] * 3
    anonymous = ssl.create_default_context()
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    for address in addresses:
        with (
            socket.create_connection(address) as plain,
            pytest.raises((ssl.SSLError, ConnectionError, EOFError)),
        ):
            if not anonymous.wrap_socket(plain).recv(1):
                raise EOFError
    assert run.folder.private.stat().st_mode & 0o077 == 0
    trial.finish()
    assert not list(run.folder.private.glob("keys-*"))
