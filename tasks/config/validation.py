"""The checks of a config before, during and after resolving. Each raises BadInput that names the key."""

import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from prefect_reprise.tasks.config import references
from rank_runtime.config.schema import Container, GitSource, Job, Section, Wandb
from rank_runtime.config.script import Evaluator, Script, script_of
from rank_runtime.config.trees import OPTIONS, REPEAT, dotted, for_rank
from rank_runtime.errors import BadInput
from rank_runtime.secrets import has_url_login, names_a_secret
from rank_runtime.wording import did_you_mean, nearest_key

T = TypeVar("T")
SECTIONS = ("job", "runner", "script", "reducer", "evaluator")
_MAY_HOLD_REFERENCES = ("job.env.", "job.logger.", "job.on_process_group.")


def job_defaults(run_name: str) -> dict[str, Any]:
    """Return a `job` section in which every key has its default."""
    return Job(run_name=run_name).model_dump()


def referenced_names(composed: dict[str, Any]) -> set[str]:
    """Return the first key of each interpolation in the config, such as `data` for `${data.root}`."""
    strings = (value for _, value in dotted(composed) if isinstance(value, str))
    pattern = r"\$\{\s*(?:oc\.(?:select|dict\.keys|dict\.values):\s*)?\.*([\w-]+)(?=[\s.\[},])"
    return {name for text in strings for name in re.findall(pattern, text)}


def check_composed(composed: dict[str, Any]) -> None:
    """Check a config before it is resolved: it has known sections, no `???`, and a runner or a script."""
    for name in composed.keys() - {*SECTIONS, *referenced_names(composed)}:
        raise BadInput(
            f"{name} is not a known key.{did_you_mean(str(name), SECTIONS)} Beside {', '.join(SECTIONS)}, "
            f"a top-level key is a variable and must be used somewhere as ${{{name}}}."
        )
    for key, value in dotted(composed):
        if value == "???":
            raise BadInput(f"{key} is ???, so it needs a value. Add {key}=...")
    if not isinstance(composed.get("job") or {}, dict):
        raise BadInput(f"job={composed['job']!r}: it must be a mapping of keys.")
    if not composed.get("runner") and not composed.get("script"):
        raise BadInput(
            "The config has no runner and no script. Add `runner: {_target_: my_module.Trainer}` "
            "or `script: {file: train.py}`."
        )
    if composed.get("runner") and composed.get("script"):
        raise BadInput("The config has both a runner and a script. Keep one.")


def validate_job(fields: Any) -> Job:
    """Parse a `job` section whose interpolations are resolved, and report all of the schema's errors at once."""
    job = _parsed(lambda: Job.model_validate(fields), "job")
    for name, shape in (("reducer", job.scheduler.for_reducer), ("evaluator", job.scheduler.for_evaluator)):
        _parsed(shape, f"job.scheduler.{name}")
    world_size, size = job.scheduler.world_size, job.graph_parallel_group_size
    if size and world_size % size:
        raise BadInput(
            f"job.graph_parallel_group_size={size} does not divide the {world_size} ranks of an element."
        )
    return job


def check_references_in_job(job: dict[str, Any]) -> None:
    """Refuse secrets and `job.metadata` in the keys of `job` that are read outside a rank."""
    for key, value in dotted(job, "job."):
        if (
            isinstance(value, str)
            and references.has_placeholder(value)
            and not key.startswith(_MAY_HOLD_REFERENCES)
        ):
            raise BadInput(
                f"{key}={references.to_stored_text(value)}: secrets and job.metadata are known only inside a rank, "
                "so in `job` only job.env can use them, or a logger or hook. "
                "A setup line can read a variable as $NAME."
            )


def check_resolved(config: dict[str, Any]) -> None:
    """Check a resolved config: it holds no secret, and its splits, `_target_` nodes and script are well formed."""
    _refuse_literal_secrets(config)
    _check_splits(config)
    nodes = {name: config.get(name) for name in ("runner", "reducer")}
    nodes |= {f"job.{name}": config["job"][name] for name in ("logger", "on_process_group")}
    for name, node in for_rank(nodes, 0).items():
        if node is not None and not (isinstance(node, dict) and isinstance(node.get("_target_"), str)):
            raise BadInput(f"{name} has no _target_. Name its class, as in `_target_: my_module.Trainer`.")
    if "evaluator" in config:
        program = _parsed(
            lambda: Evaluator.model_validate(for_rank(config["evaluator"], 0)), "evaluator"
        ).program
        if "script" in program:
            _parsed(lambda: script_of(program["script"]), "evaluator.script")
    for key, value in dotted({name: config[name] for name in config if name != "evaluator"}):
        is_in_whole_job = re.search(r"\.metadata\.checkpoint_(path|step)$", key)  # As `${job}` copies it.
        if (
            not is_in_whole_job
            and isinstance(value, str)
            and re.search(r"\$\{job.metadata.checkpoint_(path|step)", references.to_stored_text(value))
        ):
            raise BadInput(f"{key} uses the checkpoint's path or step, which only the evaluator has.")
    if "script" in config:
        script = _parsed(lambda: script_of(for_rank(config["script"], 0)), "script")
        shape = config["job"]["scheduler"]
        if script.plain and (world_size := shape["num_nodes"] * shape["ranks_per_node"]) > 1:
            raise BadInput(
                f"script.plain=true hides torchrun's variables, so it is for one rank, not {world_size}."
            )


def _refuse_literal_secrets(config: dict[str, Any]) -> None:
    for key, value in dotted(config):
        if not isinstance(value, str) or references.has_placeholder(value):
            continue
        name = key.removeprefix("job.env.")
        if has_url_login(value) or (
            name != key and value and names_a_secret(name) and not _is_flag_or_path(value)
        ):
            raise BadInput(
                f"{key} holds a secret, and the config is stored. "
                "Put the value in your environment, and write ${oc.env:NAME} here."
            )


def _is_flag_or_path(value: str) -> bool:
    return value.lower() in ("true", "false", "0", "1") or os.path.exists(value)


def _check_splits(config: dict[str, Any]) -> None:
    for key, value in dotted(config):
        if isinstance(value, dict) and value.keys() & {OPTIONS, REPEAT}:
            options, repeat = value.get(OPTIONS), value.get(REPEAT, 1)
            has_options = isinstance(options, list) and options
            if not has_options or type(repeat) is not int or repeat < 1 or value.keys() - {OPTIONS, REPEAT}:
                raise BadInput(
                    f"{key}={value}: write {{{OPTIONS}: [a, b]}}, with {REPEAT}: 1 or more if needed."
                )
        elif isinstance(value, str) and f"{{'{OPTIONS}':" in value:
            raise BadInput(
                f"{key} puts a value with {OPTIONS} into a text. Give the text an {OPTIONS} of its own."
            )


def _parsed(parse: Callable[[], T], prefix: str) -> T:
    """Report all of a schema's errors at once."""
    try:
        return parse()
    except ValidationError as error:
        raise BadInput("\n".join(_describe(each, prefix) for each in error.errors())) from None


def _describe(error: ErrorDetails, prefix: str) -> str:
    """Return one of pydantic's errors as a sentence for the user."""
    key = ".".join([prefix, *(str(part) for part in error["loc"] if part != "[key]")])
    if error["type"] == "extra_forbidden":
        optional: dict[str, type[Section]] = {
            "script": Script,
            "job.code.git": GitSource,
            "job.wandb": Wandb,
            "job.scheduler.container": Container,
        }
        known = [name for name, _ in dotted(job_defaults("any"), "job.")]
        known += (f"{section}.{name}" for section, model in optional.items() for name in model.model_fields)
        return f"{key} is not a known key.{nearest_key(key, known)}"
    if error["type"] == "missing":
        return f"{key} is missing."
    if error["input"] is None:
        return f"{key} is empty. Give it a value, or leave the key out."
    rule = "It must be a mapping of keys" if error["type"] == "model_type" else error["msg"]
    if error["type"] == "value_error" and isinstance(error["input"], dict):
        return f"{key}: {rule.removeprefix('Value error, ')}."
    return f"{key}={error['input']!r}: {rule.removeprefix('Value error, ')}."
