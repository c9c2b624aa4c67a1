"""The command that starts a slot in another environment or in a container. It is kept in the run folder."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from prefect_reprise.tasks import git
from prefect_reprise.tasks.config.interpreters import folders_of, has_own_python, interpreter_of, python_of
from prefect_reprise.tasks.containers import Entry, enter
from prefect_reprise.tasks.environments.kit import kit_for
from rank_runtime.config.elements import Stage
from rank_runtime.config.schema import Job, job_of
from rank_runtime.record.files import read_yaml, write_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.slurm import cluster
from rank_runtime.supervisor.slots.channels import PythonCommand

_GPU_OPTIONS = {"cuda": "--nv", "hip": "--rocm"}


def python_command(job: Job, stage: Stage, folders: Iterable[str | Path]) -> PythonCommand:
    """`folders` are those that a container must see."""
    if not has_own_python(shape := job.shape(stage)):
        return PythonCommand([sys.executable, "-P", "-u", "-m"])
    interpreter = interpreter_of(shape)
    start = kit_for(interpreter, ["numpy", *["boto3"] * bool(job.store.url), *["wandb"] * bool(job.wandb)])
    entry = Entry([], [])
    if shape.container:
        has_gpus = interpreter.gpu_kind and job.device_for(stage) == "cuda"
        options = [_GPU_OPTIONS[str(interpreter.gpu_kind)]] if has_gpus else []
        if shape.mode == "slurm" and not cluster.signals_only_tasks():
            options.append(
                "--unsquash"
            )  # A preemption's signal would end the process that keeps the image mounted.
        entry = enter(shape.container, [*folders, *folders_of(shape), start.parents[1]], options)
    return PythonCommand([*entry.prefix, python_of(shape), "-P", "-u", str(start)], entry.srun_options)


def prepare_slots(run: RunFolder) -> None:
    """Call it at a launch and at each resume, since Reprise may have been upgraded in between."""
    job = job_of(run.config)
    for stage in (Stage.ARRAY, *[Stage.REDUCER] * run.facts.has_reducer):
        if has_own_python(job.shape(stage)):
            write_json(
                run.python_command_file(stage), vars(python_command(job, stage, _folders_used(run, job)))
            )
    if run.evaluations:
        prepare_slots(run.evaluations)


def _folders_used(run: RunFolder, job: Job) -> list[str | Path]:
    facts = run.facts
    places = [
        run.root.parent if facts.evaluates else run.root,
        *(each["path"] for each in read_yaml(run.job_env_file)["inputs"].values()),
        *facts.private_links.values(),
        *job.verify.shared_paths,
        facts.made_from,
        facts.is_live and facts.live_root,
        facts.dump_dir,
        job.store.credentials,
        job.runner_state_path,
        git.objects_folder(Path(facts.live_root)),
    ]
    return [each for each in places if each and os.path.isabs(each)]
