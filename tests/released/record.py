"""`python -m tests.released.record FOLDER` stores what this checkout writes, for later releases to read.

Run it once for each released format, in a checkout of that release. FOLDER must not exist. Its name, the
host's, and the place of this Python are in every run, so choose plain ones. It leaves two files there:
`format-N.tar.gz`, with the run folders, the bucket and what the commands answered, and `interface-N.json`.
"""

import os
import shutil
import sys
import tarfile
from contextlib import ExitStack
from pathlib import Path

from rank_runtime.record.files import FORMAT_VERSION, write_json
from tests.conftest import LOOPBACK_ONLY
from tests.released.interface import describe_interface
from tests.support.s3 import BUCKET, S3
from tests.support.slurm import Slurm
from tests.support.user import Run, Shell, finish
from tests.support.waiting import wait_for

STORE = f"s3://{BUCKET}/released"
SCRIPTS = {
    "lightning": ["with_lightning.py"],
    "transformers": ["with_transformers.py"],
    "loop": ["with_loop.py"],
    "sharded": ["with_loop.py", "job.scheduler.ranks_per_node=2"],
}


def cancel_halfway(shell, name, *arguments):
    slow = shell.with_(STEP_S="2").start("reprise", "run", *arguments, f"job.timestamp_id={name}")
    run = Run(shell.cwd / "runs" / name)
    wait_for(run.folder.facts_file.exists, "the run folder")
    run.wait_for_step(5)
    answer = shell.json("cancel", run.root)
    finish(slow, 1)
    return answer


def launch_scripts(shell):
    local = ["job.scheduler.mode=local", f"job.store.url={STORE}"]
    for name, arguments in SCRIPTS.items():
        shell.json("run", *arguments, *local, f"job.timestamp_id=finished-{name}")
        cancel_halfway(shell, f"cancelled-{name}", *arguments, *local)
    shell = shell.with_(SCRATCH=str(shell.cwd.with_name("scratch")))
    out = shell.cwd.with_name("out")
    finish(shell.start("reprise", "run", "outside.py", *local, "job.timestamp_id=outside-run", "--", out), 0)
    shell.json("rerun", "outside-run")


def launch_runs(shell, slurm):
    """Returns what each command printed."""
    answers = {"run": shell.json("run", "train.yaml", "job.timestamp_id=finished-run")}
    answers["cancel"] = cancel_halfway(shell, "cancelled-run", "train.yaml")
    launch_scripts(shell)

    sweep = ["job.scheduler.mode=slurm", "+reducer._target_=trainer.Reducer", "--array", "sweep.yaml"]
    shell.with_(**slurm.env).json("run", "train.yaml", "job.timestamp_id=sweep-run", *sweep)
    shell.json("run", "script.yaml", "job.timestamp_id=script-run")
    answers["rerun"] = shell.json("rerun", "script-run")
    return answers | {
        "compare": shell.json("compare", "script-run", answers["rerun"]["run_id"]),
        "compare, diverged": shell.json("compare", "finished-run", "script-run", code=3),
        "dry run": shell.json("run", "train.yaml", "--dry-run"),
        "history": shell.json("history"),
        "history on S3": shell.json("history", f"{STORE}/demo/default/train"),
        "sync": shell.json("sync", "finished-run"),
        "refusal": shell.json("status", "nothing", code=2),
        "init": shell.with_(cwd=shell.cwd.with_name("empty")).json("init"),
        "doctor": shell.json("doctor", "script.yaml"),
        "status": {path.name: shell.json("status", path) for path in sorted(shell.cwd.glob("runs/*"))},
    }


def pack(folder, s3):
    for name in s3.listing(STORE):
        (path := folder / "bucket" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(s3.read(f"{STORE}/{name}"))

    def without_keys(member):
        return None if "/private/" in member.name else member

    with tarfile.open(folder / f"format-{FORMAT_VERSION}.tar.gz", "w:gz") as archive:
        archive.add(folder / "project/runs", "runs", filter=without_keys)
        for name in ("bucket", "answers.json", "out", "scratch"):
            archive.add(folder / name, name)


def main(folder):
    shutil.copytree(Path(__file__).with_name("project"), folder / "project")
    for name in ("slurm", "s3", "empty"):
        (folder / name).mkdir()
    homes = {"REPRISE_HOME": str(folder / "reprise"), "PREFECT_HOME": str(folder / "prefect")}
    os.environ.update(LOOPBACK_ONLY | homes)
    slurm, s3 = Slurm(folder / "slurm"), S3(folder / "s3")
    shell = Shell(folder / "project", s3.variables())
    with ExitStack() as stack:
        for server in (slurm, s3):
            stack.callback(server.stop)
            server.start()
        stack.callback(shell.reprise, "down")
        write_json(folder / "answers.json", launch_runs(shell, slurm))
        pack(folder, s3)
    write_json(folder / f"interface-{FORMAT_VERSION}.json", describe_interface())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
