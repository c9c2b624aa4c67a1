"""The choices and checks that depend on the machine or cluster from which a run is launched."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.config.interpreters import Interpreter, has_own_python, interpreter_of
from prefect_reprise.tasks.config.slurm_site import SlurmSite
from rank_runtime.config.paths import absolute
from rank_runtime.config.schema import Job, Shape, Slurm
from rank_runtime.config.trees import merged
from rank_runtime.environment import numerics_variables
from rank_runtime.errors import BadInput
from rank_runtime.slurm import commands
from rank_runtime.slurm.commands import SlurmError, SlurmNoAnswer
from rank_runtime.wording import did_you_mean


class Site:
    """The machine or cluster that a run is launched from. An instance asks Slurm each question only once."""

    def __init__(self) -> None:
        self.slurm = SlurmSite()
        self.warnings: set[str] = set()
        """What the user should know about the choices of `complete_job`."""
        self._interpreters: dict[str, Interpreter] = {}

    @cached_property
    def _num_gpus(self) -> int:
        return num_local_gpus()

    @cached_property
    def _numerics(self) -> dict[str, str]:
        return numerics_variables()

    def complete_job(self, job: Job, project_dir: Path) -> Job:
        """Return `job` with each `auto` decided and its paths made absolute.

        Environment variables that change numerical results are copied into `job.env`, so that a resume or a
        rerun from another shell gets the same.
        """
        mode = job.scheduler.mode
        if mode == "auto":
            mode = "slurm" if self.slurm.is_configured else "local"
        places = {"mode": mode, **_with_absolute_paths(job.scheduler.model_dump(), project_dir)}
        places |= {
            name: _with_absolute_paths(getattr(job.scheduler, name), project_dir)
            for name in ("reducer", "evaluator")
        }
        threads = {"OMP_NUM_THREADS": str(job.scheduler.slurm.cpus_per_task or 1)}
        credentials = job.store.credentials and str(absolute(job.store.credentials, project_dir))
        choices: dict[str, Any] = {
            "run_dir": str(absolute(job.run_dir, project_dir)),
            "runner_state_path": job.runner_state_path and str(absolute(job.runner_state_path, project_dir)),
            "device_type": self._device_type(
                job, Shape.model_validate(merged(job.scheduler.model_dump(), places))
            ),
            "env": threads | self._numerics | job.env,
            "scheduler": places,
            "telemetry": _telemetry_from({**os.environ, **job.env}),
            "store": {"credentials": credentials},
        }
        return Job.model_validate(merged(job.model_dump(), choices))

    def _interpreter(self, shape: Shape) -> Interpreter:
        if (key := repr([shape.environment, shape.container])) not in self._interpreters:
            self._interpreters[key] = interpreter_of(shape)
        return self._interpreters[key]

    def _has_gpu_build(self, shape: Shape) -> bool:
        """An environment that cannot be asked here is refused later, unless this is a dry run."""
        if shape.container and shape.container.runtime == "pyxis":
            return True
        with suppress(BadInput):
            return bool(self._interpreter(shape).gpu_kind) if has_own_python(shape) else torch_has_cuda()
        return torch_has_cuda()

    def _device_type(self, job: Job, shape: Shape) -> str:
        if job.device_type != "auto":
            return job.device_type
        slurm, mode = shape.slurm, shape.mode
        if not self._has_gpu_build(shape):
            obstacle = "the ranks' torch is built without CUDA"
        elif mode == "local":
            obstacle = "" if self._num_gpus else "this machine has none"
        else:
            is_interactive = job.scheduler.launcher == "bash"
            where = Slurm(partition=os.environ.get("SLURM_JOB_PARTITION")) if is_interactive else slurm
            # If the request is for GPUs that are not there, Slurm refuses it and says so.
            has_gpus = slurm.asks_for_gpus or (slurm.gpus_per_node != 0 and self.slurm.may_have_gpus(where))
            return "cuda" if has_gpus else "cpu"
        if obstacle and slurm.asks_for_gpus:
            self.warnings.add(
                f"The config asks for GPUs, but {obstacle}, so it trains on the CPU. "
                "Set job.device_type to cuda to make that an error, or to cpu to accept it."
            )
        return "cpu" if obstacle else "cuda"

    def check(self, job: Job, *, has_reducer: bool) -> None:
        """Raise BadInput if the job, or its reducer, cannot run here."""
        for shape in [job.scheduler, *([job.scheduler.for_reducer()] if has_reducer else [])]:
            if has_own_python(shape):
                self._interpreter(shape)
            if job.scheduler.launcher_in_effect == "bash":
                check_interactive_job(shape)
            elif job.scheduler.mode == "slurm":
                self._check_slurm(shape.slurm)
            else:
                _check_workstation(job, shape)

    def _check_slurm(self, slurm: Slurm) -> None:
        if error := self.slurm.error:
            raise BadInput(
                f"job.scheduler.mode is slurm, but Slurm does not answer: {error}. "
                "Launch from a login node, or set job.scheduler.mode=local."
            )
        partitions = self.slurm.partitions
        for name in slurm.partition.split(",") if slurm.partition and partitions else ():
            if name not in partitions:
                raise BadInput(
                    f"job.scheduler.slurm.partition={name}: there is no such partition."
                    f"{did_you_mean(name, partitions)} Slurm has {', '.join(partitions)}."
                )
        partition = self.slurm.partition(slurm)
        limit = partition.max_minutes if partition else 0
        minutes = limit if slurm.minutes is None else slurm.minutes
        # A QOS can lift the partition's limit. Without one, Slurm would keep the job pending for ever.
        if (
            partition
            and limit
            and not 0 < minutes <= limit
            and not slurm.qos
            and "," not in (slurm.partition or "")
        ):
            raise BadInput(
                f"job.scheduler.slurm.time={minutes or 'UNLIMITED'}: partition {partition.name} allows {limit} "
                "minutes. Ask for less; a run that needs longer is requeued and goes on."
            )
        if 0 < minutes * 60 <= slurm.signal_lead_s:
            raise BadInput(
                f"job.scheduler.slurm.time is {minutes * 60} s, and signal_lead_s={slurm.signal_lead_s} would "
                "interrupt the job as it starts. Raise the time, or lower job.scheduler.slurm.signal_lead_s."
            )


def _with_absolute_paths(shape: dict[str, Any], project_dir: Path) -> dict[str, Any]:
    """Return those of a shape's keys that are paths."""
    found: dict[str, Any] = {}
    if environment := shape.get("environment"):
        found["environment"] = str(absolute(environment, project_dir))
    if image := (shape.get("container") or {}).get("image"):
        found["container"] = {"image": str(absolute(image, project_dir))}
    return found


def _telemetry_from(env: Mapping[str, str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if switch := env.get("ENABLE_TELEMETRY"):
        settings["enabled"] = switch.strip().lower() in ("true", "1", "yes", "on")
    if names := env.get("TELEMETRY_BACKENDS"):
        settings["backends"] = names.lower().replace(",", " ").split()
    return settings


def check_interactive_job(shape: Shape) -> None:
    """Raise BadInput unless this shell is in a running Slurm job with enough nodes, as the `bash` launcher needs."""
    job_id, fix = os.environ.get("SLURM_JOB_ID"), f"Run it inside `salloc --nodes={shape.num_nodes}`."
    if not job_id or "SLURM_JOB_NODELIST" not in os.environ:
        raise BadInput(
            f"The bash launcher starts ranks in a job of your own, and this shell is in none. {fix}"
        )
    if (num_nodes := int(os.environ.get("SLURM_JOB_NUM_NODES", 1))) < shape.num_nodes:
        raise BadInput(f"job.scheduler.num_nodes={shape.num_nodes}, but job {job_id} has {num_nodes}. {fix}")
    try:
        state = commands.job_status(job_id).state
    except SlurmError as error:
        state = "RUNNING" if isinstance(error, SlurmNoAnswer) else "over"
    if state != "RUNNING":
        raise BadInput(f"Your Slurm job {job_id} is {state}, so the bash launcher has no nodes. {fix}")


def _check_workstation(job: Job, shape: Shape) -> None:
    if (
        shape.rank_prefix
        and not shape.container
        and "/" not in shape.rank_prefix[0]
        and not shutil.which(shape.rank_prefix[0])
    ):
        raise BadInput(f"job.scheduler.rank_prefix: {shape.rank_prefix[0]} is not on the PATH.")
    if job.device_type == "cuda" and (num_gpus := num_local_gpus()) < shape.world_size:
        raise BadInput(
            f"job.device_type=cuda needs a GPU for each of {shape.world_size} ranks, and this machine has "
            f"{num_gpus or 'none'}. Use job.device_type=cpu, fewer ranks, or job.scheduler.mode=slurm."
        )


@cache
def torch_has_cuda() -> bool:
    """True if this environment's torch is built for CUDA or ROCm."""
    spec = find_spec("torch")
    text = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    return bool(re.search(r"^(cuda|hip)\b[^=]*= *['\"]", text, re.MULTILINE))


def num_local_gpus() -> int:
    """Return how many GPUs of this machine are visible to this process."""
    listed = ""
    with suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
    num_present = len(re.findall(r"^GPU \d", listed, re.MULTILINE))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not num_present:
        return num_present
    return len([device for device in visible.split(",") if device.strip() not in ("", "-1")])
