"""From the canonical config to the one that an attempt sees."""

import os
import re
from collections.abc import Callable
from typing import Any

from omegaconf import OmegaConf

from rank_runtime.config.per_rank import for_rank
from rank_runtime.config.schema import Job, Script, merged
from rank_runtime.record.entries import Resume
from rank_runtime.record.folder import REDUCER, RunFolder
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
    "slurm_env": dict.fromkeys(_SLURM_ENV),
}


EXPERIMENT_RUNNER = "rank_runtime.training.experiment.ExperimentRunner"
JOB_LOG_VARIABLE = "REPRISE_JOB_LOG"
RESUMES_VARIABLE = "REPRISE_SCRIPT_RESUMES"


def current_config(ledger: Ledger, element: int = REDUCER) -> dict[str, Any]:
    """The canonical config with the overrides of every resume so far."""
    config = ledger.run.config_of(element)
    for resume in sorted(ledger.all(Resume), key=lambda resume: resume.generation):
        config = merged(config, resume.overrides)
    return config


def job_of(config: dict[str, Any]) -> Job:
    """References stay as they are in `env`."""
    fields = {key: value for key, value in config["job"].items() if key != "metadata"}
    return Job.model_validate(map_strings(_unescaped, fields) | {"env": fields["env"]})


def map_strings(change: Callable[[str], str], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_strings(change, value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_strings(change, value) for value in tree]
    return change(tree) if isinstance(tree, str) else tree


def _unescaped(text: str) -> str:
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)


def current_job(ledger: Ledger, element: int = REDUCER) -> Job:
    return job_of(current_config(ledger, element))


def script_of(section: Any) -> Script:
    return Script.model_validate(section)


def element_script(ledger: Ledger, element: int) -> Script | None:
    """For the supervisor, which needs no arguments: those may hold secrets, and differ between ranks."""
    if element == REDUCER or "script" not in ledger.run.config:
        return None
    config = attempt_config(ledger, element, max(0, ledger.num_attempts(element) - 1))
    section = for_rank(config["script"], 0) | {"args": [], "resume_args": []}
    return script_of(
        OmegaConf.to_container(
            OmegaConf.create({"job": config["job"], "script": section}).script, resolve=True
        )
    )


def metadata(run: RunFolder, element: int, attempt: int) -> dict[str, Any]:
    checkpoints = run.checkpoints(element)
    paths = {
        "config_path": run.attempt(element, attempt).config,
        "log_dir": run.element_logs(element),
        "results_dir": run.results,
        "dump_dir": run.dump.resolve(),
        "checkpoint_dir": checkpoints.runner,
        "preemption_checkpoint_dir": checkpoints.preemption(attempt),
    }
    return {
        "run_id": run.facts.run_id,
        "commit": run.facts.commit,
        "cluster_name": os.environ.get("SLURM_CLUSTER_NAME", ""),
        "array_job_num": 0 if element == REDUCER else element,
        **{key: str(path) for key, path in paths.items()},
        "slurm_env": {key: os.environ.get(variable) for key, variable in _SLURM_ENV.items()},
    }


def attempt_config(ledger: Ledger, element: int, attempt: int) -> dict[str, Any]:
    """Still safe to store: secrets stay references until a rank resolves them."""
    bound = {"metadata": metadata(ledger.run, element, attempt), "timestamp_id": ledger.run.facts.run_id}
    rerun, config = ledger.run.facts.rerun, current_config(ledger, element)
    return merged(with_paths_moved(config, rerun.own_places if rerun else {}), {"job": bound})


def moved(text: str, moves: dict[str, str]) -> str:
    """Wherever `text` names one of the old places or something below it, as in `--out=/data/x/model.pt`."""
    olds = "|".join(map(re.escape, sorted((old for old in moves if old in text), key=len, reverse=True)))
    place = rf"(?:(?<![\w./~-])|(?<=file://)|(?<=sqlite:///))({olds})(?![\w.-])"
    return re.sub(place, lambda match: moves[match[1]], text) if olds else text


def with_paths_moved(config: dict[str, Any], moves: dict[str, str]) -> dict[str, Any]:
    """In all that the user's code reads."""
    if not moves:
        return config
    job = {key: config["job"][key] for key in ("env", "runner_state_path")}
    changed = map_strings(lambda text: moved(text, moves), config | {"job": job})
    return merged(config, changed)
