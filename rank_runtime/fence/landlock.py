"""The kernel's fence. Landlock lets any process give up, for itself and its children, the right to write."""

import ctypes
import os
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress

# The numbers are those of <linux/landlock.h>, and are the same on all architectures that run torch.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_MAKE_AND_REMOVE = sum(1 << bit for bit in range(4, 13))
_PR_SET_NO_NEW_PRIVS = 38

_libc = ctypes.CDLL(None, use_errno=True)


def _call(number: int, *arguments: int | bytes | None) -> int:
    values = (ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments))
    if (result := int(_libc.syscall(*values))) < 0:
        raise OSError(error := ctypes.get_errno(), os.strerror(error))
    return result


def restrict_writes(writable: Iterable[str]) -> bool:
    """Refuse all later writes of this thread but those below `writable`. Returns False if the kernel cannot.

    Threads that already run are not bound, so call it before any starts.
    """
    try:
        # Version 1, of Linux 5.13 to 5.18, forbids every move from one folder to another.
        if (version := _call(_CREATE_RULESET, None, 0, _ASK_FOR_VERSION)) < 2:
            return False
        of_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
        of_folders = of_files | _MAKE_AND_REMOVE | _REFER
        ruleset = _call(_CREATE_RULESET, struct.pack("=Q", of_folders), 8, 0)
    except OSError:
        return False
    try:
        for place in writable:
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                descriptor = os.open(place, os.O_PATH)
                rights = of_folders if stat.S_ISDIR(os.fstat(descriptor).st_mode) else of_files
                _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
                os.close(descriptor)
        _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        _call(_RESTRICT_SELF, ruleset, 0)
    except OSError:
        return False
    finally:
        os.close(ruleset)
    return True
