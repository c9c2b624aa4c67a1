"""A cluster is a shared machine."""

import socket
import ssl

import httpx
import psutil
import pytest
from prefect.settings.models.api import APISettings

from prefect_reprise.tasks.launch.relay import url_for_nodes
from rank_runtime.record.files import read_json
from tests.support.faulty import CRAWLING, Trial
from tests.support.waiting import wait_for


def listening(processes):
    connections = (each for process in processes for each in process.net_connections("tcp"))
    return {tuple(each.laddr) for each in connections if each.status == psutil.CONN_LISTEN}


def test_dask_listens_only_on_loopback_and_wants_a_certificate(slurm, shell):
    trial = Trial(shell)
    trial.crawl()
    run = trial.start("job.scheduler.num_nodes=1", "job.scheduler.ranks_per_node=1")
    run.wait_for_step(CRAWLING)
    wait_for(lambda: "Task run 'element 0'" in run.folder.allocation_log(0).read_text(), "the Dask worker")
    workers = [
        each for each in slurm.processes(*run.job_ids()) if "dask_worker" in " ".join(each.cmdline()[:4])
    ]
    addresses = listening([*run.flows(), *workers])

    assert read_json(run.folder.dask_connection_file)["scheduler"].startswith("tls://127.0.0.1:")
    assert [host for host, _ in addresses] == ["127.0.0.1"] * 2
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


def test_nodes_get_a_way_to_a_loopback_server_only_if_it_has_a_password(deployed):
    with url_for_nodes(APISettings(url=deployed.url, auth_string=deployed.password), "127.0.0.2") as url:
        assert url.startswith("http://127.0.0.2:")
        assert httpx.post(f"{url}/flows/count").status_code == 401
        assert httpx.post(f"{url}/flows/count", auth=tuple(deployed.password.split(":"))).json() >= 1
    with url_for_nodes(APISettings(url=deployed.url, auth_string=None), "127.0.0.2") as url:
        assert url == deployed.url
