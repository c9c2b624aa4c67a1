"""Resolving a composed config once, into the canonical one."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from prefect_reprise.tasks.compat.fairchem import in_our_keys
from prefect_reprise.tasks.config import references
from prefect_reprise.tasks.config.compose import first_line
from prefect_reprise.tasks.config.suggestions import did_you_mean
from prefect_reprise.tasks.config.typed_secrets import TypedSecrets
from prefect_reprise.tasks.config.validation import check_sections, job_defaults, validate_job
from rank_runtime.config.schema import GitSource, Job
from rank_runtime.config.trees import dotted, map_strings, merged
from rank_runtime.errors import BadInput
from rank_runtime.secrets import has_url_login, names_a_secret, secret_values, without_url_login

SECTIONS = ("job", "runner", "script", "reducer")
_MAY_HOLD_REFERENCES = ("job.env.", "job.logger.", "job.on_process_group.")


class Resolver:
    """One for all the elements of a run, so that `${now:}` is the same in each."""

    def __init__(self, default_name: str, settle: Callable[[Job], Job]) -> None:
        """`settle` makes the choices that depend on the site, before other sections read `${job...}`."""
        self.git_source: GitSource | None = None
        """`job.code.git` with its login, which the config must not hold."""
        self.typed_secrets = TypedSecrets()
        self._defaults = job_defaults(default_name)
        self._settle = settle
        self._secrets = secret_values()
        self._resolvers_cache: dict[str, Any] = {}

    def resolve(self, composed: dict[str, Any], more_tags: Sequence[str] = ()) -> dict[str, Any]:
        _check_composed(composed)
        held = {"metadata": references.held_metadata()}
        fields = merged(self._defaults, in_our_keys(composed.get("job") or {}))
        run_id = {"timestamp_id": fields["timestamp_id"] or held["metadata"]["run_id"]}
        held["graph_parallel"] = {"group_size": fields["graph_parallel_group_size"]}
        content = {**_variables_from_environment(composed), **composed, "job": fields | held | run_id}
        try:
            found = self._resolved(content, ["job"])["job"]
            job = self._settled(
                {key: found[key] for key in fields}
                | ({} if fields["timestamp_id"] else {"timestamp_id": None}),
                more_tags,
            )
            content["job"] = map_strings(references.escaped, job) | held | run_id
            others = self._resolved(content, [name for name in SECTIONS[1:] if composed.get(name)])
        except MissingMandatoryValue as error:
            raise BadInput(
                f"{error.full_key} is ???, so it needs a value. Add {error.full_key}=..."
            ) from None
        except OmegaConfBaseException as error:
            raise BadInput(f"{error.full_key}: {first_line(error)}.") from None
        self._move_typed_secrets(others)
        canonical = {"job": job, **self._with_secrets_held(others)}
        _check_for_written_secrets(canonical)
        check_sections(canonical)
        return dict(map_strings(references.released, canonical))

    def _settled(self, fields: dict[str, Any], more_tags: Sequence[str]) -> dict[str, Any]:
        fields.pop("metadata", None)
        valid = validate_job(fields)
        self.git_source = valid.code.git
        job = _without_git_login(self._settle(valid).model_dump())
        job["tags"] = [*valid.tags, *more_tags]
        self.typed_secrets.move_from_setup(job["scheduler"])
        self._move_typed_secrets({"job": {key: job[key] for key in ("env", "logger", "on_process_group")}})
        job |= {
            key: self._with_secrets_held(job[key])
            for key in ("env", "tags", "scheduler", "logger", "on_process_group")
        }
        _check_references_in_job(job)
        return job

    def _resolved(self, content: dict[str, Any], sections: list[str]) -> dict[str, Any]:
        plain = {name: content[name] for name in sections}
        if "${" not in repr(plain):  # OmegaConf takes milliseconds, and a sweep has thousands of elements.
            return plain
        with references.secrets_held():
            config = OmegaConf.create(content)
            OmegaConf.set_cache(config, self._resolvers_cache or OmegaConf.get_cache(config))
            nodes = {name: config[name] for name in sections}
            resolved = {
                name: OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
                if OmegaConf.is_config(node)
                else node
                for name, node in nodes.items()
            }
            self._resolvers_cache = OmegaConf.get_cache(config)
        return resolved

    def _move_typed_secrets(self, sections: dict[str, Any]) -> None:
        if self.typed_secrets.move_from_values(sections):
            self._secrets = secret_values()

    def _with_secrets_held(self, tree: Any) -> Any:
        return map_strings(lambda text: references.hold_secret_values(text, self._secrets), tree)


def _referenced_names(composed: dict[str, Any]) -> set[str]:
    texts = (value for _, value in dotted(composed) if isinstance(value, str))
    pattern = r"\$\{\s*(?:oc\.(?:select|dict\.keys|dict\.values):\s*)?\.*([\w-]+)(?=[\s.\[},])"
    return {name for text in texts for name in re.findall(pattern, text)}


def _check_composed(composed: dict[str, Any]) -> None:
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
    if not composed.get("runner") and not composed.get("script"):
        raise BadInput(
            "The config has no runner and no script. Add `runner: {_target_: my_module.Trainer}` "
            "or `script: {file: train.py}`."
        )
    if composed.get("runner") and composed.get("script"):
        raise BadInput("The config has both a runner and a script. Keep one.")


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
        if (
            isinstance(value, str)
            and references.holds_reference(value)
            and not key.startswith(_MAY_HOLD_REFERENCES)
        ):
            raise BadInput(
                f"{key}={references.released(value)}: secrets and job.metadata are known only inside a rank, "
                "so in `job` only job.env can use them, or a logger or hook. "
                "A setup line can read a variable as $NAME."
            )


def _check_for_written_secrets(canonical: dict[str, Any]) -> None:
    for key, value in dotted(canonical):
        if not isinstance(value, str) or references.holds_reference(value):
            continue
        name = key.removeprefix("job.env.")
        if has_url_login(value) or (
            name != key and value and names_a_secret(name) and not _is_harmless(value)
        ):
            raise BadInput(
                f"{key} holds a secret, and the config is stored. "
                "Put the value in your environment, and write ${oc.env:NAME} here."
            )


def _is_harmless(value: str) -> bool:
    return value.lower() in ("true", "false", "0", "1") or os.path.exists(value)
