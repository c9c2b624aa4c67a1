"""The command's handle on the background process that runs its flow, `prefect_reprise.background`."""

import atexit
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from rank_runtime.record.folder import RunFolder
from rank_runtime.record.pid_files import write_pid_file

_EXIT_TIMEOUT_S = 15


class FlowProcess:
    """Starts at once, and waits for its run. Make it early, so that it imports Prefect while the run is prepared."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "prefect_reprise.background"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._pid_file: Path | None = None
        atexit.register(self._process.kill)  # In case the input is refused, and no run comes.

    def start(self, run: RunFolder) -> None:
        """Give the process its run. From here on, it outlives the command."""
        self._pid_file = run.starting_flow_pid_file(self._process.pid)
        write_pid_file(self._pid_file, self._process.pid)  # The flow replaces this file once it runs.
        self.start_in(run.root)

    def start_in(self, folder: Path) -> None:
        """Give the process the folder of a run or of a bisection."""
        assert self._process.stdin is not None
        atexit.unregister(self._process.kill)
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(os.fsencode(folder))

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def is_starting(self) -> bool:
        """Whether the flow has yet to reach the Prefect server."""
        return bool(self._pid_file and self._pid_file.exists()) and self.is_running

    def wait(self) -> None:
        """Wait some seconds for the exit. With the server down, a flow that is done takes minutes to give up."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_S)
