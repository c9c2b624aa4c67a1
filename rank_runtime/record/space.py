"""Handling a full disk. Each run keeps a small reserve file, and deletes it to make room for recording the failure."""

import errno
import os
import shutil
from contextlib import suppress

from rank_runtime.errors import RepriseError
from rank_runtime.record.files import write_atomically
from rank_runtime.record.folder import RunFolder

_RESERVE_BYTES = 256 << 10


def is_out_of_space(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def describe_no_space(run: RunFolder, number: int | None = errno.ENOSPC) -> str:
    """Return the message that says that the run's disk is full, or its quota used up."""
    return f"{os.strerror(number or errno.ENOSPC)} at {run.root}"


def renew_reserve(run: RunFolder) -> str | None:
    """Write the reserve file anew. Returns a message if there is no space for it, and otherwise None.

    Unlike a count of free blocks, a write also notices a quota.
    """
    try:
        write_atomically(run.reserve, os.urandom(_RESERVE_BYTES))  # Some file systems compress.
    except OSError as error:
        return describe_no_space(run, error.errno) if is_out_of_space(error) else None
    return None


def require_space(run: RunFolder) -> None:
    """Create the reserve, or raise RepriseError if there is no space for it."""
    if reason := renew_reserve(run):
        raise RepriseError(f"{reason}. Make room there first.")


def release_reserve(run: RunFolder) -> None:
    """Delete the reserve file, so that a few small writes can succeed."""
    with suppress(OSError):
        run.reserve.unlink()


def looks_full(run: RunFolder) -> bool:
    """True if the disk has almost no free space. It writes nothing, so it suits commands that only read."""
    usage = shutil.disk_usage(run.root)
    return usage.total > 0 and usage.free <= _RESERVE_BYTES
