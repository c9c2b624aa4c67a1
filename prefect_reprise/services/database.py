"""The private server's SQLite database, which is unsafe on NFS, where homes usually are.

So the server works on a file in this host's /tmp. The home folder has only a copy, which nothing ever
writes in place, and from which a server on any host starts.
"""

import os
import shutil
import socket
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from prefect_reprise.services.daemons import services_folder
from rank_runtime.record.files import is_listed, write_atomically

_NAME = "prefect.db"
_LOCAL_FOLDER = "/tmp"  # Not $TMPDIR, which users point at shared scratch, and which may end with a job.


def _saved_copy() -> Path:
    return services_folder().parent / _NAME


def _pointer() -> Path:
    return services_folder() / "database"


def working_file() -> Path | None:
    """The file that this host's server works on, or has left behind."""
    path = Path(_pointer().read_text()) if _pointer().exists() else None
    # After a reboot, somebody else could have made a folder of that name.
    return path if path and path.parent.is_dir() and path.parent.stat().st_uid == os.getuid() else None


def check_out(last_host: str) -> Path:
    """Return the file for a server that starts here.

    One that this host has left behind is newer than the copy, unless another host came in between.
    """
    if last_host == socket.gethostname() and (left := working_file()) and left.exists():
        return left
    discard()
    path = Path(tempfile.mkdtemp(prefix="reprise-server-", dir=_LOCAL_FOLDER), _NAME)
    # The first release kept a database for each host. The one that was used last is taken, and all stay as they are.
    earlier = max(_saved_copy().parent.glob(f"*/prefect/{_NAME}"), key=os.path.getmtime, default=None)
    if is_listed(_saved_copy()):
        shutil.copyfile(_saved_copy(), path)
    elif earlier:
        for part in earlier.parent.glob(f"{_NAME}*"):  # Its log may hold the last transactions.
            shutil.copyfile(part, path.with_name(part.name))
    write_atomically(_pointer(), str(path))
    return path


def save() -> None:
    """Replace the copy in the home folder. The server may be writing meanwhile."""
    if not (path := working_file()) or not path.exists():
        return
    snapshot, draft = path.with_name("snapshot.db"), services_folder() / f"{_NAME}.draft"
    snapshot.unlink(missing_ok=True)
    with closing(sqlite3.connect(path, timeout=60)) as source, closing(sqlite3.connect(snapshot)) as target:
        source.backup(target)
    with snapshot.open("rb") as local, draft.open("wb") as shared:
        draft.chmod(0o600)
        shutil.copyfileobj(local, shared)
        shared.flush()
        os.fsync(shared.fileno())
    draft.replace(_saved_copy())
    snapshot.unlink()


def discard() -> None:
    if path := working_file():
        shutil.rmtree(path.parent)
