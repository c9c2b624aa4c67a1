"""Looking at a disk, and at what its kernel can do."""

import ctypes
import json
import os
import stat
import sys
from pathlib import Path

import pytest

needs_landlock = pytest.mark.skipif(
    ctypes.CDLL(None).syscall(444, None, 0, 1) < 2, reason="this kernel has no Landlock"
)
WITHOUT_LANDLOCK = "job.scheduler.rank_prefix=" + json.dumps(
    [sys.executable, str(Path(__file__).with_name("without_landlock.py"))]
)
"""The override with which the ranks meet a kernel that has no Landlock."""


def state_of(folder, left_out=()):
    """All that a program could change below `folder`."""
    state = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if Path(parent, name) not in left_out]
        for path in (Path(parent, name) for name in (*folders, *files)):
            found = path.lstat()
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            is_folder = stat.S_ISDIR(found.st_mode)
            state[path] = found.st_mode, content, is_folder or (found.st_mtime_ns, found.st_nlink)
    return state
