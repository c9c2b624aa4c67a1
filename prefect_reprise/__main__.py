"""`python -m prefect_reprise` is the `reprise` command. It also starts jobs whose modules have moved since."""

import runpy
import sys

from prefect_reprise import main

# A batch script names its module, and may wait in the queue or be requeued long after an upgrade.
_MOVED_MODULES = {
    "tasks.launchers.array_job": "prefect_reprise.tasks.batch_job",
    "tasks.launchers.dask_worker": "prefect_reprise.tasks.launch.dask_worker",
}

if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in _MOVED_MODULES:
        runpy.run_module(_MOVED_MODULES[sys.argv.pop(1)], run_name="__main__")
    else:
        main()
