"""Each test process starts its own Slurm, S3 server and Prefect server, when a test first asks for them."""

import json
import os
import shutil
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

from tests.support import s3 as s3_server
from tests.support import shared_torch
from tests.support import slurm as slurm_cluster
from tests.support.hosts import CACHES_AS_NFS, Host
from tests.support.network import Network

_FROM_OUTSIDE = (
    "PIP_",
    "UV_",
    "PREFECT_",
    "SLURM_",
    "SBATCH_",
    "AWS_",
    "REPRISE_",
    "WANDB_",
    "OMP_",
    "PYTHONDONTWRITE",
)
LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_CONFIG_FILE": os.devnull,
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "DO_NOT_TRACK": "1",
    "PIP_CONFIG_FILE": os.devnull,
    "UV_OFFLINE": "1",
    "UV_NO_CACHE": "1",
    "UV_NO_CONFIG": "1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "SLURM_PMIX_DIRECT_CONN": "false",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}
# No test needs these services of Prefect's, and each wakes every few seconds in every server.
_QUIET_PREFECT = {
    f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false"
    for name in (
        "LATE_RUNS",
        "PAUSE_EXPIRATIONS",
        "CLEANUP_RECONCILER",
        "FOREMAN",
        "REPOSSESSOR",
        "SCHEDULER",
    )
}
_SERVERS = {"cluster", "distant_cluster", "s3", "services"}
_SERVERS_FOLDER = "TEST_SERVERS_FOLDER"


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # The test processes inherit it. Its servers end when it is gone.
        folder = os.environ[_SERVERS_FOLDER] = tempfile.mkdtemp(prefix="torch-")
        os.chmod(folder, 0o1777)
        config.add_cleanup(lambda: shutil.rmtree(folder))


def pytest_collection_modifyitems(items):
    for item in items:
        if _SERVERS & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def require(problem):
    if problem:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{problem}; `make test` installs what it can")


@pytest.fixture(scope="session", autouse=True)
def isolation(tmp_path_factory):
    shared_torch.install_hook()
    home = tmp_path_factory.mktemp("home")
    (home / "slurm.conf").touch()  # With no file at all, Slurm's commands would look for a controller in DNS.
    servers_folder = os.environ[_SERVERS_FOLDER]
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(_FROM_OUTSIDE)]:
            patch.delenv(name)
        own = {
            "REPRISE_HOME": home / "reprise",
            "PREFECT_HOME": home / "prefect",
            "SLURM_CONF": home / "slurm.conf",
            # A project belongs to the ordinary user, and the test that looks at its repository is root.
            "GIT_CONFIG_COUNT": 1,
            "GIT_CONFIG_KEY_0": "safe.directory",
            "GIT_CONFIG_VALUE_0": "*",
            # With caching clients, each host has its own view of the files.
            shared_torch.VARIABLE: "" if CACHES_AS_NFS else servers_folder,
        }
        for name, value in (LOOPBACK_ONLY | _QUIET_PREFECT | own).items():
            patch.setenv(name, str(value))
        yield


@contextmanager
def _running_slurm(shared, **options):
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:  # Short, since it holds Unix sockets.
        cluster = slurm_cluster.Slurm(Path(folder), shared, **options)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """The folder of all test processes, which is the site's shared file system."""
    base = tmp_path_factory.getbasetemp()
    base.chmod(0o755)
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def cluster(shared):
    require(slurm_cluster.why_unavailable())
    with _running_slurm(shared) as cluster:
        yield cluster


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.cancel_all()
    home = Path(os.environ["REPRISE_HOME"])
    shutil.rmtree(home / "bad_nodes", ignore_errors=True)
    (home / "site.yaml").unlink(missing_ok=True)


@pytest.fixture
def distant_cluster(shared, own_torch):
    """Loopback on a node does not lead to the login host."""
    require(slurm_cluster.why_unavailable() or (None if shutil.which("ip") else "iproute2 is not installed"))
    with (
        Network(["login", *slurm_cluster.NODES]) as network,
        _running_slurm(shared, network=network) as cluster,
        Host(shared, network=network.enter("login")) as login,
    ):
        yield cluster, login


@pytest.fixture
def own_torch(monkeypatch):
    """Each slot and supervisor is then the very process that was started for it."""
    monkeypatch.setenv(shared_torch.VARIABLE, "")


@pytest.fixture
def chromium():
    require(None if shutil.which("chromium") else "chromium is not installed")


@pytest.fixture
def page(deployed, chromium):
    from tests.support.browser import logged_in

    with logged_in(deployed) as page:
        yield page


@pytest.fixture
def team_server(tmp_path):
    from tests.support.team_server import find_postgres, team_server

    require(None if find_postgres() else "PostgreSQL is not installed")
    with team_server(tmp_path) as api:
        yield api


@pytest.fixture(scope="session")
def mpirun():
    require(None if shutil.which("mpirun") else "mpirun is not installed")
    return [shutil.which("mpirun"), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    require(None if s3_server.find_minio() else "minio is not installed")
    server = s3_server.S3(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def services(tmp_path_factory, shared):
    """An ordinary user's shell, if root runs the tests. The first command that needs the Prefect server starts it."""
    from tests.support.user import Shell

    with Host(shared) if os.geteuid() == 0 else nullcontext() as login:
        shell = Shell(tmp_path_factory.mktemp("services"), {}, host=login)
        yield shell
        shell.reprise("down")


@pytest.fixture
def project(tmp_path):
    path = tmp_path / "project"
    path.mkdir()
    return path


@pytest.fixture
def shell(services, project, request):
    """In `project`. It sees Slurm if the test does."""
    from tests.support.user import Run

    env = request.getfixturevalue("slurm").env if "slurm" in request.fixturenames else {}
    shell = services.with_(cwd=project, **env)
    if shell.host:  # A deployment may use the project before any command of the shell has.
        shell.host.hand_over(project.parent)
    yield shell
    for facts in project.parent.glob("**/runs/*/run.json"):
        if facts.parent.joinpath("ledger").is_dir() and Run(facts.parent).ledger.unended_allocations():
            shell.reprise("cancel", facts.parent)


@pytest.fixture(scope="session")
def deployed(services, cluster, tmp_path_factory):
    """The repository's prefect.yaml, served by a worker that sees Slurm."""
    from tests.support.prefect_api import PrefectApi
    from tests.support.user import REPOSITORY

    folder = tmp_path_factory.mktemp("deployed")
    shutil.copy(REPOSITORY / "prefect.yaml", folder)
    shutil.copytree(REPOSITORY / "examples", folder / "examples")
    api = PrefectApi(services.with_(cwd=folder, **cluster.env).json("up"))
    api.folder = folder
    for each in api.request("POST", "/deployments/filter"):
        api.request("POST", f"/deployments/{each['id']}/pause_deployment")  # Or a night's run could join in.
    return api


@pytest.fixture
def ask(capsys):
    """Runs a command in this process, and returns its JSON."""
    from prefect_reprise.cli.app import main

    def ask(*arguments, code=0):
        assert main([*map(str, arguments), "--json"]) == code
        return json.loads(capsys.readouterr().out)

    return ask
