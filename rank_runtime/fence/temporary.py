"""The folder for the temporary files of a fenced attempt, which may not write to /tmp itself."""

import fcntl
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress

from rank_runtime.fence.walk import make_folders
from rank_runtime.outputs.journal import OUTSIDE, by_name, place_of, read_events
from rank_runtime.record.files import digest_of
from rank_runtime.record.folder import RunFolder

TEMPORARY_VARIABLE = "REPRISE_TEMPORARY_FOLDER"
"""Names the folder, as TMPDIR does until the user's code changes that."""


class TemporaryFolder:
    """It lies on the node, since sockets need a short path and a local disk. The ranks of a node share it."""

    def __init__(self, attempt_folder: str, variables: Mapping[str, str]) -> None:
        base = next(each for each in (variables.get("TMPDIR"), "/tmp") if each and os.access(each, os.W_OK))
        self.path = f"{os.path.realpath(base)}/reprise-{digest_of(os.fsencode(attempt_folder))[:12]}"
        os.makedirs(self.path, 0o700, exist_ok=True)
        self._descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        if os.fstat(self._descriptor).st_uid != os.geteuid():
            raise PermissionError(f"{self.path} belongs to another user")
        with suppress(OSError):  # Not every file system has locks.
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def release(self, run: RunFolder, element: int) -> None:
        """Delete the folder, unless another rank still has it. Files that the code has named itself are kept."""
        with suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._keep_outputs(run, element)
            shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._descriptor)

    def _keep_outputs(self, run: RunFolder, element: int) -> None:
        base = os.path.dirname(self.path)
        for name in by_name(read_events(run, element)):
            place = place_of(name) or ""
            if place.startswith(f"{base}/") and os.path.isfile(path := self.path + place.removeprefix(base)):
                root = str(run.kept(element) / OUTSIDE if run.is_sweep else run.own_copies)
                make_folders(root, os.path.dirname(place))
                shutil.move(path, root + place)
