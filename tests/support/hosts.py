"""The hosts of a test site, as namespaces on this machine, and the ordinary user who works on them."""

import os
import pwd
import shlex
import subprocess
import sys
import uuid
from pathlib import Path

USER = "nobody"
CACHES_AS_NFS = bool(os.environ.get("TEST_CACHING_CLIENTS"))
"""With this, each host is a client of its own of the shared folder, and the nodes have their own names."""
_CACHE_OPTIONS = "attr_timeout=3,entry_timeout=3,negative_timeout=10"
_NAMES = "login2 n1 n2 n3 n4"
_BYTECODE = Path(sys.prefix, "bytecode-of-test-user")


def _mounts_that_show_python():
    """Python may lie below a private folder, as pyenv's does in root's home. The host shows only Python there."""
    needed = sorted(
        {Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), Path(__file__).resolve().parents[2]}
    )
    closed = {path: [each for each in path.parents if not each.stat().st_mode & 0o001] for path in needed}
    hidden = [path for path in needed if closed[path]]
    yield from (f"exec {3 + index}< {shlex.quote(str(path))}" for index, path in enumerate(hidden))
    for top in {closed[path][-1] for path in hidden}:
        yield f"mount -t tmpfs -o mode=755 tmpfs {shlex.quote(str(top))}"
    for index, path in enumerate(map(shlex.quote, map(str, hidden))):
        yield f"mkdir -p {path} && mount --no-canonicalize --bind /proc/self/fd/{3 + index} {path}"


class Host:
    def __init__(self, shared, name=None, network=()):
        """`shared` holds the tests' folders. Without a `name`, the host has this machine's."""
        self.shared = shared
        for folder in (shared, *shared.parents):
            if folder.stat().st_uid == os.getuid() and folder.name.startswith(
                ("pytest-", "popen-", shared.name)
            ):
                folder.chmod(0o755)
        _BYTECODE.mkdir(exist_ok=True)
        os.chown(_BYTECODE, pwd.getpwnam(USER).pw_uid, -1)
        lines = ["set -e", *_mounts_that_show_python()]
        if name or CACHES_AS_NFS:  # Or the hosts' names would be looked up in DNS.
            names = shared / f"hosts-{uuid.uuid4().hex}"
            names.write_text(f"{Path('/etc/hosts').read_text()}\n127.0.0.1 {_NAMES}\n")
            lines += [f"mount --bind {names} /etc/hosts", *([f"hostname {name}"] if name else [])]
        if CACHES_AS_NFS:
            lines += [f"bindfs --multithreaded -o nonempty,{_CACHE_OPTIONS} {shared} {shared} > /dev/null"]
        lines += ["echo ready", "cat", *([f"umount --lazy {shared}"] if CACHES_AS_NFS else [])]
        self._holder = subprocess.Popen(
            ["unshare", "--mount", "--uts", "bash", "-c", "\n".join(lines)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
        )
        assert self._holder.stdout.readline() == b"ready\n"
        self.enter = [*network, "nsenter", f"--target={self._holder.pid}", "--mount", "--uts"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()

    def hand_over(self, *folders):
        """Give the user the files that the test, as root, has made for it."""
        user = pwd.getpwnam(USER)
        owned = [each for each in folders if self.shared in each.parents]
        subprocess.run(["chown", "-Rfh", f"{user.pw_uid}:{user.pw_gid}", *owned])

    def as_user(self, cwd, env):
        """The start of a command line."""
        user, home = pwd.getpwnam(USER), Path(env["REPRISE_HOME"]).parent
        is_top = cwd.parent == self.shared or cwd.parent.name.startswith("popen-")
        self.hand_over(cwd if is_top else cwd.parent, home)
        ids = [f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
        variables = [f"HOME={home}", f"USER={USER}", f"LOGNAME={USER}", f"PYTHONPYCACHEPREFIX={_BYTECODE}"]
        return [*self.enter, "setpriv", *ids, "env", f"--chdir={cwd}", *variables]
