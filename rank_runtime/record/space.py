"""A full disk. The news of it must itself be written down, so each run holds a little space back for that."""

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


def describe_lack(run: RunFolder, number: int | None = errno.ENOSPC) -> str:
    return f"{os.strerror(number or errno.ENOSPC)} at {run.root}"


def renew_reserve(run: RunFolder) -> str | None:
    """Returns what stands in the way. Unlike the count of free blocks, this also notices a quota."""
    try:
        write_atomically(run.reserve, os.urandom(_RESERVE_BYTES))  # Some file systems compress.
    except OSError as error:
        return describe_lack(run, error.errno) if is_out_of_space(error) else None
    return None


def require_space(run: RunFolder) -> None:
    if reason := renew_reserve(run):
        raise RepriseError(f"{reason}. Make room there first.")


def spend_reserve(run: RunFolder) -> None:
    with suppress(OSError):
        run.reserve.unlink()


def looks_full(run: RunFolder) -> bool:
    """For readers, who write nothing."""
    usage = shutil.disk_usage(run.root)
    return usage.total > 0 and usage.free <= _RESERVE_BYTES
