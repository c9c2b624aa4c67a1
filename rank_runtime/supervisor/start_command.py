"""Preparing an attempt, and building the "start" command that tells the slots how to start its ranks."""

import os
import signal
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rank_runtime.config.elements import REDUCER, Stage
from rank_runtime.config.schema import Job, job_of
from rank_runtime.config.trees import has_interpolation
from rank_runtime.outputs import dump
from rank_runtime.outputs.variables import variables_read, with_launch_variables
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.binding import JOB_LOG_VARIABLE, RESUMES_VARIABLE, attempt_config, element_script
from rank_runtime.record.entries import Claim
from rank_runtime.record.files import to_yaml, write_scratch
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger
from rank_runtime.rewind.plan import forget, make_plan, write_plan
from rank_runtime.rewind.put_back import put_back
from rank_runtime.supervisor import scripts
from rank_runtime.supervisor.backends import Backend
from rank_runtime.supervisor.working_folder import WorkingFolders

_MAX_RANKS_IN_A_FULL_MESH = 128
_COMPILE_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def start_command(
    ledger: Ledger, claim: Claim, backend: Backend, folders: WorkingFolders, *, lane: int
) -> dict[str, Any]:
    """Write the attempt's config, prepare its working folder, and return the fields of the "start" command.

    Its `env` still lacks MASTER_ADDR and MASTER_PORT, which only rank 0's slot can know.
    """
    run = ledger.run
    folder = run.attempt(claim.element, claim.attempt)
    folder.logs.mkdir(parents=True, exist_ok=True)
    config = attempt_config(ledger, claim.element, claim.attempt)
    write_scratch(folder.config, to_yaml(config))
    job = job_of(config)
    shape = job.shape(Stage.of(claim.element))
    is_local = run.facts.launcher == "local"
    ranks_per_node = shape.world_size if is_local else shape.ranks_per_node
    dump.link_to_run(run)
    run.outputs_file(claim.element).unlink(missing_ok=True)
    last = ledger.get(Claim, claim.element, claim.attempt - 1)
    if claim.element == REDUCER and last and last.num_additions < claim.num_additions:
        _set_earlier_reduction_aside(run, claim.attempt)
    script = element_script(ledger, claim.element)
    resumes = script is not None and scripts.prepare_restart(run, claim, script)
    if claim.attempt and not resumes:
        _prepare_rewind(Attempt(run, *claim.key), is_script=script is not None)
    cwd = folders.prepare(claim.element)
    env = {
        **(_variables_read_before(run) if run.facts.launcher == "external" else {}),
        **_start_up_variables(job, run),
        **_compile_cache_variables(run),
        **(_gpu_variables(lane, shape.world_size) if is_local and job.device_type == "cuda" else {}),
        **(
            _activation_variables(Path(shape.environment))
            if shape.environment and not shape.container
            else {}
        ),
        **_user_variables(config),
        "PWD": cwd,
        "WORLD_SIZE": shape.world_size,
        "LOCAL_WORLD_SIZE": ranks_per_node,
        "GROUP_WORLD_SIZE": shape.world_size // ranks_per_node,
        "ROLE_WORLD_SIZE": shape.world_size,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": run.facts.run_id,
        "TORCHELASTIC_RESTART_COUNT": claim.attempt,
        "TORCHELASTIC_MAX_RESTARTS": job.recovery.max_restarts,
        RESUMES_VARIABLE: int(resumes),
        JOB_LOG_VARIABLE: run.log_of(ledger.allocation(claim.allocation)),
    }
    return {
        "signal": script and script.signal and signal.Signals[f"SIG{script.signal}"],
        "scheduler_signals_ranks": bool(script and script.signal and backend.signals_ranks),
        "prefix": shape.rank_prefix,
        "echo": job.echo,
        "is_fenced": run.facts.is_fenced,
        "has_stand_ins": run.facts.is_fenced or run.is_sweep,
        "arguments": [str(run.root), str(claim.element), str(claim.attempt)],
        "cwd": str(cwd),
        "env": {name: str(value) for name, value in env.items()},
        "logs": str(folder.logs),
        "scratch": str(folder.scratch),
        "ranks_per_node": ranks_per_node,
    }


def _set_earlier_reduction_aside(run: RunFolder, attempt: int) -> None:
    """The run has more elements now, so the reducer starts over."""
    work, checkpoints = run.work(REDUCER), run.checkpoints(REDUCER)
    (aside := work.with_name(f"before-attempt-{attempt:03}")).mkdir(parents=True, exist_ok=True)
    rows = [run.metrics(REDUCER, 0).parent, run.fingerprints(REDUCER, 0).parent]
    saved = [*map(checkpoints.at, checkpoints.steps()), checkpoints.runner, checkpoints.preemption_pointer]
    for path in filter(Path.exists, [work, *rows, *saved]):
        path.rename(aside / (path.parent.name if path in rows else path.name))


def _variables_read_before(run: RunFolder) -> dict[str, object]:
    """Ranks that torchrun or mpirun starts have that command's variables, and no launcher can give them the run's."""
    at_launch = with_launch_variables(run)
    return {
        name: at_launch[name]
        for name in variables_read(run)
        if at_launch.get(name, os.environ.get(name)) != os.environ.get(name)
    }


def _start_up_variables(job: Job, run: RunFolder) -> dict[str, object]:
    """Return the variables that Python and the libraries read only once, so they must be set from the start."""
    return {
        "PYTHONHASHSEED": 0,
        # Without this, each of our gloo groups would connect every rank to every other.
        **({"TORCH_GLOO_LAZY_INIT": 1} if job.scheduler.world_size > _MAX_RANKS_IN_A_FULL_MESH else {}),
        **({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if job.deterministic else {}),
        # NCCL would choose by the topology, so other nodes could sum in another order. Every collective has a ring.
        **({"NCCL_ALGO": "Ring"} if job.deterministic and run.facts.behaviour.pins_nccl_algorithm else {}),
    }


def _compile_cache_variables(run: RunFolder) -> dict[str, object]:
    """Move Inductor's cache, and Triton's below it, from the node's /tmp into the run, unless the user chose one."""
    inherited = Path(os.environ.get(_COMPILE_CACHE_VARIABLE, "")).name
    # A value may also be inherited: torch exports its default, and a rank exports its run's cache.
    is_set_by_user = inherited and not inherited.startswith(("torchinductor_", run.compile_cache.name))
    return (
        {}
        if is_set_by_user or not run.facts.behaviour.keeps_compile_cache
        else {_COMPILE_CACHE_VARIABLE: run.compile_cache}
    )


def _activation_variables(environment: Path) -> dict[str, object]:
    kind = "CONDA_PREFIX" if (environment / "conda-meta").is_dir() else "VIRTUAL_ENV"
    return {kind: environment, "PATH": f"{environment / 'bin'}:{os.environ.get('PATH', os.defpath)}"}


def _user_variables(config: dict[str, Any]) -> dict[str, object]:
    env = config["job"]["env"]
    if has_interpolation(env):  # OmegaConf takes milliseconds, so it is used only for interpolations.
        env = OmegaConf.create({"job": config["job"]}).job.env
    return {str(name): "" if value is None else value for name, value in env.items()}


def _gpu_variables(lane: int, world_size: int) -> dict[str, object]:
    """Give each of the elements that run side by side on a workstation its own GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = visible.split(",") if visible else [str(index) for index in range((lane + 1) * world_size)]
    return {"CUDA_VISIBLE_DEVICES": ",".join(devices[lane * world_size : (lane + 1) * world_size])}


def _prepare_rewind(attempt: Attempt, *, is_script: bool) -> None:
    """Leave the ranks a plan for their restore. If there is no checkpoint, undo the earlier attempts' writes now."""
    if plan := make_plan(attempt, is_script=is_script):
        if plan.step is None:
            put_back(plan, attempt.run.checkpoints(attempt.element), None)
            forget(attempt.run, attempt.element, keeps_undone=True)
        else:
            write_plan(attempt, plan)
