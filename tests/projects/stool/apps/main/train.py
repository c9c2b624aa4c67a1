"""Written as stool's scripts are: it saves on USR2, requeues its own job and exits with 0."""

import json
import os
import signal
import sys
import time
from pathlib import Path

arguments = dict(word.split("=", 1) for word in sys.argv[1:])
dump, rank = Path(arguments["dump_dir"]), int(os.environ["RANK"])
is_preempted = False


def note_signal(*_):
    global is_preempted
    is_preempted = True


signal.signal(signal.SIGUSR2, note_signal)
names = ["WORLD_SIZE", "LOCAL_RANK", "SLURM_PROCID", "OMP_NUM_THREADS", "LAUNCH_WITH", "DUMP_DIR"]
seen = {
    "arguments": arguments,
    "config": Path(arguments["config"]).read_text(),
    "asset": Path("apps/main/vocabulary.txt").read_text(),
    **{name: os.environ[name] for name in names},
}
print(f"rank {rank} is here")
if os.environ.get("WAIT_FOR_SIGNAL") and not (dump / f"saved-{rank}").exists():
    (dump / f"waiting-{rank}").touch()
    while not is_preempted:
        time.sleep(0.1)
    (dump / f"saved-{rank}").touch()
    if rank == 0:
        os.system(f"scontrol requeue {os.environ['SLURM_JOB_ID']}")
    sys.exit(0)
(dump / f"seen-{rank}.json").write_text(json.dumps(seen))
