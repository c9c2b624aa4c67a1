"""Turning the schema's verdict on `job` into messages."""

from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from prefect_reprise.tasks.config.layers import check_splits
from prefect_reprise.tasks.config.suggestions import nearest_key
from rank_runtime.config.per_rank import for_rank
from rank_runtime.config.schema import GitSource, Job, Script, Section, Wandb
from rank_runtime.config.trees import dotted
from rank_runtime.errors import BadInput


def job_defaults(run_name: str) -> dict[str, Any]:
    return Job(run_name=run_name).model_dump()


def validate_job(fields: Any) -> Job:
    try:
        job = Job.model_validate(fields)
    except ValidationError as error:
        raise BadInput("\n".join(_describe(each, "job") for each in error.errors())) from None
    try:
        job.scheduler.for_reducer()
    except ValidationError as error:
        raise BadInput(
            "\n".join(_describe(each, "job.scheduler.reducer") for each in error.errors())
        ) from None
    world_size, size = job.scheduler.world_size, job.graph_parallel_group_size
    if size and world_size % size:
        raise BadInput(
            f"job.graph_parallel_group_size={size} does not divide the {world_size} ranks of an element."
        )
    return job


def check_sections(config: dict[str, Any]) -> None:
    check_splits(config)
    nodes = {name: config.get(name) for name in ("runner", "reducer")}
    nodes |= {f"job.{name}": config["job"][name] for name in ("logger", "on_process_group")}
    for name, node in for_rank(nodes, 0).items():
        if node is not None and not (isinstance(node, dict) and isinstance(node.get("_target_"), str)):
            raise BadInput(f"{name} has no _target_. Name its class, as in `_target_: my_module.Trainer`.")
    if "script" in config:
        try:
            Script.model_validate(for_rank(config["script"], 0))
        except ValidationError as error:
            raise BadInput("\n".join(_describe(each, "script") for each in error.errors())) from None


def _describe(error: ErrorDetails, prefix: str) -> str:
    key = ".".join([prefix, *(str(part) for part in error["loc"] if part != "[key]")])
    if error["type"] == "extra_forbidden":
        optional: dict[str, type[Section]] = {"script": Script, "job.code.git": GitSource, "job.wandb": Wandb}
        known = [name for name, _ in dotted(job_defaults("any"), "job.")]
        known += (f"{section}.{name}" for section, model in optional.items() for name in model.model_fields)
        return f"{key} is not a known key.{nearest_key(key, known)}"
    if error["type"] == "missing":
        return f"{key} is missing."
    if error["input"] is None:
        return f"{key} is empty. Give it a value, or leave the key out."
    rule = "It must be a mapping of keys" if error["type"] == "model_type" else error["msg"]
    return f"{key}={error['input']!r}: {rule.removeprefix('Value error, ')}."
