"""The system's `ssh`, with one connection that all commands share. So a second factor is asked for once."""

import os
import re
import subprocess
import tempfile
from functools import cached_property
from pathlib import Path

from prefect_reprise.remote import SERVE_OPTION
from rank_runtime.errors import BadInput, RepriseError

# A login shell has the site's modules and Slurm. The quotes mean the same to every shell, csh too.
_SERVE = f"""bash -lc 'PATH="$PATH:$HOME/.local/bin"; exec reprise {SERVE_OPTION}'"""


class Ssh:
    """One host, as the user's ssh config names it."""

    def __init__(self, host: str, *, may_prompt: bool = True) -> None:
        if not re.fullmatch(r"[\w][\w.@:%-]*", host):
            raise BadInput(f"--host {host}: name a host as you would for ssh, as in me@login.cluster.edu.")
        self.host, self._may_prompt = host, may_prompt

    @cached_property
    def _start(self) -> list[str]:
        try:
            listed = subprocess.run(["ssh", "-G", self.host], capture_output=True, text=True).stdout
        except FileNotFoundError:
            raise BadInput("--host needs `ssh`, which is not on the PATH.") from None
        own = dict(line.partition(" ")[::2] for line in listed.splitlines())
        options = ["RemoteCommand=none", *["BatchMode=yes"] * (not self._may_prompt)]
        if "controlpath" not in own:
            options += ["ControlMaster=auto", f"ControlPath={_sockets()}/%C", "ControlPersist=12h"]
        if (
            own.get("serveraliveinterval") == "0"
        ):  # Or a connection from before the lid was closed would hang.
            options.append("ServerAliveInterval=15")
        return ["ssh", *(word for each in options for word in ("-o", each))]

    def serve(self) -> subprocess.Popen[bytes]:
        """Start Reprise on the host. Its errors, and ssh's prompts, go straight to the terminal."""
        argv = [*self._start, "-T", self.host, _SERVE]
        return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def forward(self, local_port: int, address: str) -> None:
        """Have the shared connection lead from a port on this machine's loopback to an address of the host's."""
        argv = [*self._start, "-O", "forward", "-L", f"127.0.0.1:{local_port}:{address}", self.host]
        if (done := subprocess.run(argv, capture_output=True, text=True)).returncode != 0:
            raise RepriseError(
                f"ssh opens no tunnel: {done.stderr.strip()}. If your ssh config has a ControlPath for {self.host}, "
                "it needs ControlMaster and ControlPersist too."
            )


def _sockets() -> Path:
    """A socket's path must be short, and whoever can reach it is logged in."""
    base = tempfile.gettempdir()
    (folder := Path(base if len(base) < 20 else "/tmp", f"reprise-ssh-{os.getuid()}")).mkdir(
        0o700, exist_ok=True
    )
    if (found := folder.lstat()).st_uid != os.getuid() or found.st_mode & 0o077:
        raise RepriseError(
            f"{folder} is not yours alone. Remove it, or set a ControlPath in your ssh config."
        )
    return folder
