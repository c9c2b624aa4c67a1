"""`python submit.py ELEMENTS NODES` runs the short element through submitit, two at a time."""

import sys
import time

import submitit


def element(number: int) -> None:
    import short  # Here, so that the submitting side does not pay for torch.

    short.for_submitit(number)


executor = submitit.SlurmExecutor("submitit-logs")
executor.update_parameters(nodes=int(sys.argv[2]), ntasks_per_node=1, array_parallelism=2, time=10)
for job in executor.map_array(element, range(int(sys.argv[1]))):
    while not job.done():  # Its own wait looks only once a second.
        time.sleep(0.1)
    job.results()
