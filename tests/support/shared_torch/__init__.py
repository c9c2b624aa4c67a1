"""One import of torch for all the local runs of a test process.

Each run's slot imports torch, which takes three seconds where most of these runs take a tenth of one. So a server
imports it once, and forks each slot. The supervisor, the slot and the ranks run the product's code unchanged; only
the `exec` of the slot is replaced. Runs through the command line or on Slurm always start their own slots.

`supervisor.py` starts `client.py` in place of a slot, and that hands its pipes and variables to `server.py`.
"""

import os
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path
from unittest import mock

from prefect_reprise.tasks.schedulers import batch_script
from prefect_reprise.tasks.schedulers.local import LocalScheduler

HERE = Path(__file__).parent
_PATCHING = threading.Lock()
# What the ranks of most runs get. A slot that needs other values starts in the usual way.
START_UP_VARIABLES = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


@cache
def _server(*preload):
    """It ends when this process does, and with that its standard input. Returns it and its socket's path."""
    env = os.environ | START_UP_VARIABLES
    argv = [sys.executable, "-P", "-u", HERE / "server.py", *preload]
    server = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, text=True)
    return server, next(line for line in server.stdout if line.endswith("/socket\n")).strip()


class SharedTorchScheduler(LocalScheduler):
    def submit(self, allocation, job, avoided=()):
        if job.device_type != "cpu" or job.scheduler.environment or not job.scheduler.warm:
            return super().submit(allocation, job)
        argv = [
            sys.executable,
            "-P",
            HERE / "supervisor.py",
            _server(*job.scheduler.preload)[1],
            self.run.root,
            str(allocation.number),
        ]
        with _PATCHING, mock.patch.object(batch_script, "python_command", return_value=argv):
            return super().submit(allocation, job)
