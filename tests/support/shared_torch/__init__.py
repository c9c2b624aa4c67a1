"""A few imports of torch for most of the tests' runs.

Each slot imports torch, which takes three seconds where most of these runs take a tenth of one. So a server imports it
once for each set of start-up variables, and forks each slot; others do the same for local supervisors. These and the
ranks run the product's code unchanged. The process that was started stays, passes on its signals, and ends with
the fork.

A `.pth` file runs `client.py` in each Python in which `VARIABLE` names a folder. The tests of faults in ranks and in
Slurm, of the README's example, of other hosts and of other environments go without it.
"""

import sys
import sysconfig
from pathlib import Path

from rank_runtime.record.files import write_atomically

VARIABLE = "REPRISE_TEST_SERVERS"
_CLIENT = str(Path(__file__).with_name("client.py"))
_IS_WANTED = f"os.environ.get({VARIABLE!r}) and sys.prefix == {sys.prefix!r}"
_HOOK = f"import os, sys; {_IS_WANTED} and exec(open({_CLIENT!r}).read(), dict(__file__={_CLIENT!r}))\n"


def install_hook():
    write_atomically(Path(sysconfig.get_path("purelib"), "reprise-tests.pth"), _HOOK)
