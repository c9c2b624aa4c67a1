"""One import of torch for most of the runs of a test process.

Each slot imports torch, which takes three seconds where most of these runs take a tenth of one. So a server imports
it once, and forks each slot, and another does the same for local supervisors. They and the ranks run the product's code
unchanged. The process that was started stays, passes on its signals, and ends as the fork does.

A `.pth` file runs `client.py` in each Python that has `VARIABLE`. The tests of faults in ranks and in Slurm, of the
README's example and of other environments go without it.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

from rank_runtime.record.files import write_atomically

HERE = Path(__file__).parent
VARIABLE = "REPRISE_TEST_SERVERS"
# What the ranks of most runs get. A slot that needs other values starts in the usual way.
START_UP_VARIABLES = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
_HOOK = f"import os; {VARIABLE!r} in os.environ and exec(open({str(HERE / 'client.py')!r}).read(), {{}})\n"
_servers = []


def start_servers(prefix=(), preload=()):
    """Returns the value for `VARIABLE`. The servers end when this process does, and with that their standard input."""
    write_atomically(Path(sysconfig.get_path("purelib"), "reprise-tests.pth"), _HOOK)
    folder = Path(tempfile.mkdtemp(prefix="torch-"))
    folder.chmod(0o777)
    for module, env in (
        ("rank_runtime.supervisor.slots.slot", os.environ | START_UP_VARIABLES),
        ("rank_runtime.supervisor.main", os.environ),
    ):
        argv = [*prefix, sys.executable, "-P", "-u", HERE / "server.py", folder / module, *preload]
        _servers.append(subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env))
    for server in _servers[-2:]:
        assert server.stdout.readline() == b"listening\n"
    return str(folder)


@cache
def own_servers(*preload):
    return start_servers(preload=preload)
