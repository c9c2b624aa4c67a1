"""Resolving a composed config into the canonical one, which is stored in the run folder."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from prefect_reprise.tasks.config import references
from prefect_reprise.tasks.config.compose import first_line
from prefect_reprise.tasks.config.inline_secrets import InlineSecrets
from prefect_reprise.tasks.config.site_file import read_site_layer
from prefect_reprise.tasks.config.validation import (
    SECTIONS,
    check_composed,
    check_references_in_job,
    check_resolved,
    job_defaults,
    referenced_names,
    validate_job,
)
from rank_runtime.config.elements import Config
from rank_runtime.config.schema import GitSource, Job, unescape_interpolations
from rank_runtime.config.trees import dotted, has_interpolation, map_strings, merged
from rank_runtime.errors import BadInput
from rank_runtime.secrets import secret_values, without_url_login

_INTERPOLATION = re.compile(r"(?<!\\)(\\\\)*\$\{")


class Resolver:
    """Resolves the configs of one run. Use the same one for all elements, so that `${now:}` is the same in each."""

    def __init__(
        self,
        default_name: str,
        *,
        complete_job: Callable[[Job], Job],
        translate_job: Callable[[Config], Config],
        job_aliases: Callable[[Config], Config],
    ) -> None:
        """`plan.make_resolver` supplies the three functions.

        `translate_job` rewrites the user's `job` section into the schema's keys. `job_aliases` returns further keys
        that `${job...}` can read, but that are not stored. `complete_job` makes the choices that depend on the site.
        """
        self.git_source: GitSource | None = None
        """The last config's `job.code.git`, with the login that is removed from the config itself."""
        self.inline_secrets = InlineSecrets()
        self._defaults = merged(job_defaults(default_name), read_site_layer())
        self._complete_job = complete_job
        self._translate_job = translate_job
        self._job_aliases = job_aliases
        self._secrets = secret_values()
        self._omegaconf_cache: dict[str, Any] = {}

    def resolve(self, composed: Config, more_tags: Sequence[str] = ()) -> Config:
        """Return the config to store, with defaults filled in and interpolations resolved, or raise BadInput."""
        check_composed(composed)
        fields = merged(self._defaults, self._translate_job(composed.get("job") or {}))
        metadata = references.metadata_placeholders()
        # Interpolations can read these keys of `job`, but they are not stored with these values.
        readable = {
            "metadata": metadata,
            **self._job_aliases(fields),
            "timestamp_id": fields["timestamp_id"] or metadata["run_id"],
        }
        content = {**_variables_from_environment(composed), **composed, "job": fields | readable}
        try:
            # `job` comes first, so that the other sections read its final values.
            resolved = self._interpolate(content, ["job"])["job"]
            if not fields["timestamp_id"]:
                resolved = resolved | {"timestamp_id": None}
            job = self._finish_job({key: resolved[key] for key in fields}, more_tags)
            content["job"] = map_strings(references.escape_interpolations, job) | readable
            others = self._interpolate(content, [name for name in SECTIONS[1:] if composed.get(name)])
        except MissingMandatoryValue as error:
            raise BadInput(
                f"{error.full_key} is ???, so it needs a value. Add {error.full_key}=..."
            ) from None
        except OmegaConfBaseException as error:
            if name := re.search(r"Unsupported interpolation type (\S+)", str(error)):
                raise BadInput(
                    f"{error.full_key} uses the resolver {name[1]}, which only your code registers, and the config is "
                    "resolved before any of that runs. Write the value out, or run your Hydra app with "
                    "`python app.py -m hydra/launcher=reprise`, which keeps its resolvers."
                ) from None
            raise BadInput(f"{error.full_key}: {first_line(error)}.") from None
        self._move_typed_secrets(others)
        canonical = {"job": job, **self._hide_secrets(others)}
        check_resolved(canonical)
        return dict(map_strings(references.to_stored_text, canonical))

    def _finish_job(self, fields: dict[str, Any], more_tags: Sequence[str]) -> dict[str, Any]:
        """Validate an interpolated `job` section, make the site's choices, and take its secrets out."""
        fields.pop("metadata", None)
        valid = validate_job(fields)
        self.git_source = valid.code.git
        job = _without_git_login(self._complete_job(valid).model_dump())
        job["tags"] = [*valid.tags, *more_tags]
        self.inline_secrets.move_from_setup(job["scheduler"])
        self._move_typed_secrets({"job": {key: job[key] for key in ("env", "logger", "on_process_group")}})
        job |= {
            key: self._hide_secrets(job[key])
            for key in ("env", "tags", "scheduler", "logger", "on_process_group")
        }
        check_references_in_job(job)
        return job

    def _interpolate(self, content: dict[str, Any], sections: list[str]) -> dict[str, Any]:
        """Return the named sections of `content`, with their interpolations resolved."""
        plain = {name: content[name] for name in sections}
        # OmegaConf takes milliseconds, and a sweep has thousands of elements.
        if not has_interpolation(plain):
            return plain
        if not any(isinstance(value, str) and _INTERPOLATION.search(value) for _, value in dotted(plain)):
            return dict(map_strings(unescape_interpolations, plain))
        with references.secrets_as_placeholders():
            config = OmegaConf.create(content)
            OmegaConf.set_cache(config, self._omegaconf_cache or OmegaConf.get_cache(config))
            nodes = {name: config[name] for name in sections}
            resolved = {
                name: OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
                if OmegaConf.is_config(node)
                else node
                for name, node in nodes.items()
            }
            self._omegaconf_cache = OmegaConf.get_cache(config)
        return resolved

    def _move_typed_secrets(self, sections: dict[str, Any]) -> None:
        if self.inline_secrets.move_from_values(sections):
            self._secrets = secret_values()

    def _hide_secrets(self, tree: Any) -> Any:
        return map_strings(lambda text: references.hide_secret_values(text, self._secrets), tree)


def _variables_from_environment(composed: dict[str, Any]) -> dict[str, str]:
    """Return the top-level keys that make an upper-case `${NAME}` read the environment variable."""
    names = (name for name in referenced_names(composed) if name.isupper() and name in os.environ)
    return {name: f"${{oc.env:{name}}}" for name in names}


def _without_git_login(job: dict[str, Any]) -> dict[str, Any]:
    if not (git := job["code"]["git"]):
        return job
    return merged(
        job, {"code": {"git": {"url": without_url_login(references.reveal_secret_values(git["url"]))}}}
    )
