"""A tiny job that finds out what a compute node can see and reach."""

import shlex
import shutil
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from prefect_reprise.doctor import Finding
from prefect_reprise.tasks.config.slurm_site import SlurmSite, asked
from prefect_reprise.tasks.environments.slots import python_command
from prefect_reprise.tasks.schedulers import batch_script
from rank_runtime.backoff import Backoff
from rank_runtime.config.elements import Stage
from rank_runtime.config.schema import Job
from rank_runtime.config.trees import merged
from rank_runtime.errors import BadInput
from rank_runtime.record.files import read_json, write_json
from rank_runtime.record.logs import tail
from rank_runtime.secrets import redact
from rank_runtime.slurm import commands
from rank_runtime.slurm.commands import SlurmError, SlurmNoAnswer
from rank_runtime.slurm.reasons import explain_pending, fix_for_pending

_MINUTES = 5
_DASK_IS_OPTIONAL = "Training works without it, and the flow reads its output from the run folder. "


def probe(job: Job, site: SlurmSite, host: str, timeout_s: float) -> Iterator[Finding]:
    """Submit the probe job, and yield what it finds. `host` is this machine as the nodes see it."""
    folder = Path(job.run_dir, f".probe-{uuid.uuid4().hex[:8]}")
    try:
        with socket.create_server((host, 0)) as in_place_of_dask:
            folder.mkdir(parents=True)
            command = python_command(job, Stage.ARRAY, [folder])
            step = ["srun", *command.srun_options] if command.srun_options else []
            python = [*step, *([] if job.scheduler.container else job.scheduler.rank_prefix), *command.words]
            port = in_place_of_dask.getsockname()[1]
            question = {
                "python": python,
                "device": job.device_type,
                "needs_dask": job.scheduler.launcher == "dask",
                "host": host,
                "port": port,
            }
            write_json(folder / "asked.json", question)
            unfinished = _run(job, site, folder, timeout_s)
        yield from [unfinished] if unfinished else _read_answers(folder, host)
    except OSError as error:
        yield Finding(
            "shared folder", "failed", str(error), "Set job.run_dir to a folder that you can write to."
        )
    except BadInput as error:
        yield Finding("interpreter", "failed", str(error))
    except SlurmError as error:
        yield Finding("probe job", "failed", " ".join(str(error).split()), "Mend the request first.")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _run(job: Job, site: SlurmSite, folder: Path, timeout_s: float) -> Finding | None:
    slurm = job.scheduler.slurm
    extra = repr(list(slurm.options))
    tiny = {
        # Only a real job finds out whether a hidden partition allows the config's time.
        "time": _MINUTES if site.partitions or slurm.minutes is None else slurm.minutes,
        "cpus_per_task": None if "cpus-per-" in extra else 1,
        "mem_gb": None if "mem-per-" in extra else 4,
        "gpus_per_node": None,
    }
    job = Job.model_validate(
        merged(job.model_dump(), {"scheduler": {"num_nodes": 1, "ranks_per_node": 1, "slurm": tiny}})
    )
    own = {"job-name": "reprise-doctor", "chdir": "/", "output": "/dev/null"}
    lines = [
        f"cd {shlex.quote(str(folder))} && exec > probe.log 2>&1 || exit 1",
        "set -e",
        *job.scheduler.slurm.setup,
    ]
    command = [sys.executable, "-P", "-m", "prefect_reprise.doctor.on_node", str(folder)]
    options = batch_script.request(job, site.usable_partition(slurm), Stage.ARRAY) | own
    script = batch_script.assemble(options, lines, command)
    (folder / "probe.sbatch").write_text(script)
    job_id = commands.submit(folder / "probe.sbatch", batch_script.submit_environment(script))
    deadline, reason, has_started = time.monotonic() + timeout_s, "Slurm does not answer", False
    backoff = Backoff(1, 30, share=0.2)
    try:
        while True:
            with suppress(SlurmNoAnswer):
                status = commands.job_status(job_id)
                if status.is_final:
                    return None
                if status.state == "RUNNING" and not has_started:
                    has_started, deadline = True, time.monotonic() + 60 * (_MINUTES + 1)
                if status.state == "PENDING" and (
                    fix := fix_for_pending(status.reason, asked(slurm, "partition"))
                ):
                    # The probe is smaller than the run's jobs, which a QOS for large ones may well take.
                    state: Literal["skipped", "failed"] = (
                        "skipped" if status.reason.startswith("QOSMin") else "failed"
                    )
                    return Finding("probe job", state, f"it would wait for ever ({status.reason})", fix)
                reason = explain_pending(status.reason)
            if time.monotonic() > deadline:
                detail = f"it did not start within {timeout_s:g} s ({reason})"
                return Finding("probe job", "skipped", detail, "Try again with a longer --wait.")
            backoff.sleep()
    finally:
        with suppress(SlurmError):
            commands.cancel([job_id])


def _read_answers(folder: Path, host: str) -> Iterator[Finding]:
    names = {path.name for path in folder.iterdir()}  # A listing also makes NFS look again.
    if "probe.log" not in names:
        fix = "Set job.run_dir to a file system that the compute nodes share."
        yield Finding("shared folder", "failed", f"a node cannot write to {folder.parent}", fix)
        return
    yield Finding("shared folder", "ok", str(folder.parent))
    if "answers.json" not in names:
        fix = f"Mend job.scheduler.slurm.setup, or put {sys.prefix} on a file system that the nodes share."
        yield Finding(
            "interpreter", "failed", redact(tail(folder / "probe.log", 1)) or "the probe said nothing", fix
        )
        return
    checks = {
        "interpreter": (
            "interpreter",
            "Install a torch that fits the device where the ranks run.",
        ),
        "dask": (
            "way to Dask",
            _DASK_IS_OPTIONAL + f"Open the way to {host}, or set job.scheduler.launcher=sbatch.",
        ),
    }
    for key, (is_fine, detail) in read_json(folder / "answers.json").items():
        name, fix = checks[key]
        if is_fine:
            yield Finding(name, "ok", detail)
        else:
            yield Finding(name, "failed" if key == "interpreter" else "warning", redact(detail), fix)
