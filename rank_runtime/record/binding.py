"""The config that an attempt sees: the stored one, plus what only the run folder and the ledger know."""

import os
from typing import Any

from omegaconf import OmegaConf

from rank_runtime.config.elements import REDUCER
from rank_runtime.config.paths import remap_config_paths
from rank_runtime.config.schema import Job, job_of
from rank_runtime.config.script import Script, script_of
from rank_runtime.config.trees import for_rank, merged
from rank_runtime.record.entries import Resume
from rank_runtime.record.evaluations import WEIGHTS, subject_of
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger

_SLURM_ENV = {
    "job_id": "SLURM_JOB_ID",
    "raw_job_id": "SLURM_JOB_ID",
    "array_job_id": "SLURM_ARRAY_JOB_ID",
    "array_task_id": "SLURM_ARRAY_TASK_ID",
    "restart_count": "SLURM_RESTART_COUNT",
}
METADATA_KEYS: dict[str, Any] = {
    **dict.fromkeys(["run_id", "commit", "cluster_name", "array_job_num", "config_path"]),
    **dict.fromkeys(["log_dir", "results_dir", "checkpoint_dir", "preemption_checkpoint_dir", "dump_dir"]),
    **dict.fromkeys(["checkpoint_path", "checkpoint_step"]),
    "slurm_env": dict.fromkeys(_SLURM_ENV),
}
"""The keys of `job.metadata`, which `_metadata` gives their values. The values here are placeholders."""

JOB_LOG_VARIABLE = "REPRISE_JOB_LOG"
"""The environment variable in which the supervisor tells a rank the path of the allocation's log."""
RESUMES_VARIABLE = "REPRISE_SCRIPT_RESUMES"
"""The environment variable in which the supervisor tells a rank whether the script resumes: 1 or 0."""


def current_config(ledger: Ledger, element: int = REDUCER) -> dict[str, Any]:
    """Return an element's stored config, with the overrides of every resume so far."""
    config = ledger.run.config_of(element)
    for resume in sorted(ledger.all(Resume), key=lambda resume: resume.generation):
        config = merged(config, resume.overrides)
    return config


def current_job_config(ledger: Ledger, element: int = REDUCER) -> Job:
    """Return the `job` section of `current_config`. Leave out `element` for the keys that all elements share."""
    return job_of(current_config(ledger, element))


def element_script(ledger: Ledger, element: int) -> Script | None:
    """Return an element's `script` section for the supervisor, or None if it runs no script.

    The arguments and a Hydra job's config are left out, since they may hold secrets and differ between ranks.
    """
    if element == REDUCER or "script" not in ledger.run.config:
        return None
    config = attempt_config(ledger, element, max(0, ledger.num_attempts(element) - 1))
    section = for_rank(config["script"], 0) | {"args": [], "flags": {}, "resume_args": [], "hydra": None}
    return script_of(
        OmegaConf.to_container(
            OmegaConf.create({"job": config["job"], "script": section}).script, resolve=True
        )
    )


def _metadata(run: RunFolder, element: int, attempt: int) -> dict[str, Any]:
    checkpoints = run.checkpoints(element)
    paths = {
        "config_path": run.attempt(element, attempt).config,
        "log_dir": run.element_logs(element),
        "results_dir": run.results,
        "dump_dir": run.dump.resolve(),
        "checkpoint_dir": checkpoints.runner,
        "preemption_checkpoint_dir": checkpoints.preemption(attempt),
    }
    trained, step = subject_of(run, element) if run.facts.evaluates else (max(element, 0), None)
    return {
        "run_id": run.facts.run_id,
        "commit": run.facts.commit,
        "cluster_name": os.environ.get("SLURM_CLUSTER_NAME", ""),
        "array_job_num": trained,
        "checkpoint_path": None if step is None else str(run.weights(trained, step) / WEIGHTS),
        "checkpoint_step": step,
        **{key: str(path) for key, path in paths.items()},
        "slurm_env": {key: os.environ.get(variable) for key, variable in _SLURM_ENV.items()},
    }


def attempt_config(ledger: Ledger, element: int, attempt: int) -> dict[str, Any]:
    """Return the config of one attempt, with `job.metadata` filled in, and format 2's own paths.

    The result is safe to store, since secrets stay references until a rank resolves them.
    """
    bound = {"metadata": _metadata(ledger.run, element, attempt), "timestamp_id": ledger.run.facts.run_id}
    return merged(
        remap_config_paths(current_config(ledger, element), ledger.run.facts.own_places), {"job": bound}
    )
