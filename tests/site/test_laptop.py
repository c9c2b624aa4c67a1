"""Commands from a laptop, through a real sshd on loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from rank_runtime.record.files import read_yaml, write_atomically
from tests.conftest import require
from tests.support.repositories import commit, git
from tests.support.user import Run, Shell
from tests.support.waiting import free_ports, wait_for
from tests.support.without_prefect import write_files

SCRIPT = """
import os, sys, time
while len(sys.argv) > 2 and os.path.exists(sys.argv[2]):
    time.sleep(0.1)
print("got", sys.argv[1], sorted(name for name in os.listdir() if name != ".git"))
open("model.txt", "w").write(open("lib/value.txt").read())
"""


@pytest.fixture
def laptop(shell, tmp_path):
    """The cluster's end is the tests' own user and server. Only the laptop's project and home differ."""
    require(None if shutil.which("sshd") else "sshd is not installed")
    (folder := tmp_path / "ssh").mkdir()
    (port,), key, log = free_ports(1), folder / "key", folder / "log"
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key], check=True)
    login = folder / "login"
    variables = os.environ | shell.env | {"PATH": f"{shell.bin_folder}:{os.environ['PATH']}"}
    home = Path(os.environ["REPRISE_HOME"]).parent
    (home / ".bash_profile").write_text(f"echo Welcome; PATH={variables['PATH']}")
    start = [*shell.prefix, "env", f"HOME={home}", "sh", "-c"]
    code = f"os.execvpe({start[0]!r}, [*{start!r}, os.environ['SSH_ORIGINAL_COMMAND']], {dict(variables)!r})"
    write_atomically(login, f"#!{sys.executable}\nimport os\n{code}\n", 0o700)
    settings = {
        "ListenAddress": f"127.0.0.1:{port}",
        "HostKey": key,
        "AuthorizedKeysFile": f"{key}.pub",
        "ForceCommand": login,
        **dict.fromkeys(["StrictModes", "UsePAM", "UseDNS", "PasswordAuthentication"], "no"),
        "PidFile": "none",
    }
    own = f"HostName 127.0.0.1\nPort {port}\nIdentityFile {key}\nUserKnownHostsFile {folder}/known\n"
    write_files(folder, {"sshd": "".join(f"{name} {value}\n" for name, value in settings.items())})
    write_files(folder, {"config": f"Host cluster\n{own}StrictHostKeyChecking no\nLogLevel ERROR\n"})
    write_atomically(
        folder / "bin/ssh", f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/config "$@"\n', 0o755
    )
    Path("/run/sshd").mkdir(exist_ok=True) if os.geteuid() == 0 else None
    daemon = subprocess.Popen([shutil.which("sshd"), "-D", "-f", folder / "sshd", "-E", log])
    wait_for(lambda: log.exists() and "listening" in log.read_text(), "sshd")
    (project := tmp_path / "my laptop/thesis").mkdir(parents=True)
    laptop = Shell(
        project,
        {"PATH": f"{folder}/bin:{os.environ['PATH']}", "REPRISE_HOME": str(project.with_name("home"))},
    )
    laptop.logins = lambda: log.read_text().count("Accepted publickey")
    sockets = f"ControlPath=/tmp/reprise-ssh-{os.getuid()}/%C"
    laptop.close_lid = lambda: subprocess.run([folder / "bin/ssh", "-qo", sockets, "-O", "exit", "cluster"])
    yield laptop
    laptop.close_lid()
    daemon.terminate()
    daemon.wait()


def test_a_run_is_sent_outlasts_the_connection_and_is_found_by_its_id(slurm, laptop, tmp_path):
    project = laptop.cwd
    files = {"train.py": SCRIPT, "lib/value.txt": "1", "old.txt": "", ".gitignore": "data\n", "data/big": ""}
    head = commit(project, "Begin", files)
    write_files(project, {"lib/value.txt": "2", ".env": "KEY=1"})
    (hold := tmp_path / "hold").touch()
    odd = "$(id) 'a\" b"
    command = laptop.start("reprise", "--host", "cluster", "run", "train.py", "--", odd, hold)
    run = Run(next(line for line in command.stdout if " is in " in line).partition(" is in ")[2].strip())
    next(line for line in command.stdout if "running" in line)
    assert laptop.json("status", run.root.name)["state"] == "running"
    assert laptop.logins() == 1
    laptop.close_lid()
    assert (
        "Sent 4 changed" in (said := command.communicate()[1])
        and "not sent: .env" in said
        and "stops no run" in said
    )
    hold.unlink()
    wait_for(lambda: run.ledger.run_state() == "succeeded" and not run.flows(), "the end")

    assert f"got {odd} ['.gitignore', 'lib', 'old.txt', 'train.py']" in laptop.reprise("logs", "last").stdout
    assert (run.folder.facts.commit, run.folder.facts.job_path) == (head, "thesis/default/train")
    assert "+2" in read_yaml(run.folder.job_env_file)["git_diff"]
    laptop.reprise("outputs", run.root.name, "--to", tmp_path / "here")
    assert (tmp_path / "here/model.txt").read_text() == "2"
    assert "There is no run" in laptop.reprise("status", "20200101-000000-abcdef", code=2).stderr

    git(project, "rm", "-q", "old.txt")
    head = commit(project, "Go on", {"lib/value.txt": "3", ".gitignore": "data\n.env\n"})
    done = laptop.reprise("--host=cluster", "run", project / "train.py", "--dry-run")
    mirror = Path(run.folder.facts.live_root)
    assert "Sent 2 changed" in done.stderr
    assert (git(mirror, "rev-parse", "HEAD"), git(mirror, "status", "--short"), run.root.exists()) == (
        head,
        "",
        True,
    )


@pytest.mark.long
def test_up_gives_the_ui_through_a_tunnel(laptop, deployed):
    first, second = (laptop.json("--host", "cluster", "up")["ui_url"] for _ in range(2))
    answer = httpx.post(
        f"{first}/api/flows/filter", auth=tuple(deployed.password.split(":")), trust_env=False
    )
    assert (first, answer.status_code, laptop.logins()) == (second, 200, 1) and first not in deployed.url


def test_a_host_is_no_option_of_ssh(ask):
    assert "name a host" in ask("--host", "-oProxyCommand=x", "status", code=2)["error"]
