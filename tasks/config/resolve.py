"""Resolving a composed config once, into the canonical one."""

import os
import re
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from rank_runtime.errors import BadInput
from rank_runtime.record.binding import map_texts
from rank_runtime.record.schema import Job, merged
from rank_runtime.record.secrets import has_url_login, is_secret, secret_values, without_url_login
from tasks.config import references
from tasks.config.compose import first_line
from tasks.config.suggestions import did_you_mean, dotted
from tasks.config.validation import job_defaults, validate_job

SECTIONS = ("job", "runner", "reducer")


def resolve(composed: dict[str, Any], default_name: str, settle: Callable[[Job], Job]) -> dict[str, Any]:
    """`settle` makes the choices that depend on the site, before other sections read `${job...}`."""
    _check_sections(composed)
    job_fields = merged(job_defaults(default_name), composed.get("job") or {})
    content = {**_variables_from_environment(composed), **composed, "job": job_fields}
    content["job"]["metadata"] = references.held_metadata()
    secrets = secret_values()

    def hold_secrets(tree: Any) -> Any:
        return map_texts(lambda text: references.hold_secret_values(text, secrets), tree)

    try:
        with references.secrets_held():
            config = OmegaConf.create(content)
            job = settle(validate_job(_resolved_job(config))).model_dump()
            job = _without_git_login(job) | {key: hold_secrets(job[key]) for key in ("env", "scheduler")}
            _check_references_in_job(job)
            config.job = map_texts(references.escaped, job) | {"metadata": references.held_metadata()}
            others = {
                name: hold_secrets(_resolved(config, name)) for name in SECTIONS[1:] if composed.get(name)
            }
    except MissingMandatoryValue as error:
        raise BadInput(f"{error.full_key} is ???, so it needs a value. Add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise BadInput(f"{error.full_key}: {first_line(error)}.") from None
    canonical = {"job": job, **others}
    _check_for_written_secrets(canonical)
    return dict(map_texts(references.released, canonical))


def _resolved(config: DictConfig, section: str) -> Any:
    node = config[section]
    return (
        OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
        if OmegaConf.is_config(node)
        else node
    )


def _resolved_job(config: DictConfig) -> dict[str, Any]:
    return {key: value for key, value in _resolved(config, "job").items() if key != "metadata"}


def _referenced_names(composed: dict[str, Any]) -> set[str]:
    texts = (value for _, value in dotted(composed) if isinstance(value, str))
    pattern = r"\$\{\s*(?:oc\.(?:select|dict\.keys|dict\.values):\s*)?\.*([\w-]+)(?=[\s.\[},])"
    return {name for text in texts for name in re.findall(pattern, text)}


def _check_sections(composed: dict[str, Any]) -> None:
    for name in composed.keys() - {*SECTIONS, *_referenced_names(composed)}:
        raise BadInput(
            f"{name} is not a known key.{did_you_mean(str(name), SECTIONS)} Beside {', '.join(SECTIONS)}, "
            f"a top-level key is a variable and must be used somewhere as ${{{name}}}."
        )
    for key, value in dotted(composed):
        if value == "???":
            raise BadInput(f"{key} is ???, so it needs a value. Add {key}=...")
    if not isinstance(composed.get("job") or {}, dict):
        raise BadInput(f"job={composed['job']!r}: it must be a mapping of keys.")
    if not composed.get("runner"):
        raise BadInput("The config has no runner. Add one, as in `runner: {_target_: my_module.Trainer}`.")


def _variables_from_environment(composed: dict[str, Any]) -> dict[str, str]:
    names = (name for name in _referenced_names(composed) if name.isupper() and name in os.environ)
    return {name: f"${{oc.env:{name}}}" for name in names}


def _without_git_login(job: dict[str, Any]) -> dict[str, Any]:
    if not (git := job["code"]["git"]):
        return job
    return merged(
        job, {"code": {"git": {"url": without_url_login(references.with_secret_values(git["url"]))}}}
    )


def _check_references_in_job(job: dict[str, Any]) -> None:
    for key, value in dotted(job, "job."):
        if isinstance(value, str) and references.holds_reference(value) and not key.startswith("job.env."):
            raise BadInput(
                f"{key}={references.released(value)}: secrets and job.metadata are known only inside a rank, "
                "so in `job` only job.env can use them. A setup line can read a variable as $NAME."
            )


def _check_for_written_secrets(canonical: dict[str, Any]) -> None:
    for key, value in dotted(canonical):
        if not isinstance(value, str) or references.holds_reference(value):
            continue
        name = key.removeprefix("job.env.")
        if has_url_login(value) or (
            name != key and value and is_secret(name, value) and not _is_harmless(value)
        ):
            raise BadInput(
                f"{key} holds a secret, and the config is stored. "
                "Put the value in your environment, and write ${oc.env:NAME} here."
            )


def _is_harmless(value: str) -> bool:
    return value.lower() in ("true", "false", "0", "1") or os.path.exists(value)
