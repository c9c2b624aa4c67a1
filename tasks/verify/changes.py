"""Listing what changed between two runs: their code, config, inputs and environment."""

import filecmp
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prefect_reprise.tasks import git
from prefect_reprise.tasks.environments.description import Environment
from rank_runtime.config.schema import job_of
from rank_runtime.config.trees import dotted
from rank_runtime.environment import changes_between, differences
from rank_runtime.outputs.variables import variables_read
from rank_runtime.record.files import digest_of, read_yaml
from rank_runtime.record.folder import RunFolder

_IRRELEVANT_KEYS = (
    "job.run_dir",
    "job.store.",
    "job.tags",
    "job.inputs",
    "job.timestamp_id",
    "job.telemetry.",
    "job.wandb",
    "job.regression.",
    "job.metrics.",
    "script.hydra.cache",
    "script.hydra.settings",
    "job.verify.ignore",
    "job.verify.shared_paths",
)
_MAX_PER_KIND = 30
_MAX_COMMITS = 10


def find_changes(before: RunFolder, after: RunFolder) -> list[str]:
    """Return one line per change, with a limited number of each kind."""
    kinds = (
        code_changes(before, after),
        _config(before, after),
        input_changes(before, after),
        _variables(before, after),
        environment_changes(before, after),
    )
    changes = []
    for kind in kinds:
        lines = list(dict.fromkeys(kind))
        rest = len(lines) - _MAX_PER_KIND
        changes += [*lines[:_MAX_PER_KIND], *([f"and {rest} more of that kind"] if rest > 0 else [])]
    return changes


def commits_between(before: RunFolder, after: RunFolder) -> list[str]:
    """Return a line for each of the newest commits that only `after` has, if its repository is on this machine."""
    old, new = before.facts.commit, after.facts.commit
    commits = git.commits_after(Path(after.facts.live_root), old, new) if old and new else {}
    lines = [f"commit {commit[:10]}: {subject}" for commit, subject in commits.items()]
    rest = len(lines) - _MAX_COMMITS
    return [*([f"{rest} earlier commits"] if rest > 0 else []), *lines[-_MAX_COMMITS:]]


def environment_changes(before: RunFolder, after: RunFolder) -> list[str]:
    """Compare the ranks' own reports, since setup lines and containers give them other packages than the login node."""
    images = (
        {"digest": each["digest"]} if (each := read_yaml(run.job_env_file).get("container")) else {}
        for run in (before, after)
    )
    found = list(differences("container image's", *images))
    for element in after.elements_and_reducer:
        for path in sorted(after.cluster_env(element, 0).parent.glob("RANK_*.yaml")):
            if (earlier := before.cluster_env(element, 0).with_name(path.name)).exists():
                found += changes_between(read_yaml(earlier), read_yaml(path))
    found += Environment.of_run(before).other_builds_in(Environment.of_run(after))
    # Packages may be many, so they come last.
    return sorted(found, key=lambda change: change.startswith("package "))


def _config(before: RunFolder, after: RunFolder) -> Iterator[str]:
    def values(config: dict[str, Any]) -> dict[str, Any]:
        config = config | {"job": job_of(config).model_dump()}  # This adds keys that older releases lack.
        leaves = ((key, value) for key, value in dotted(config) if not isinstance(value, dict | list))
        return {key: value for key, value in leaves if not key.startswith(_IRRELEVANT_KEYS)}

    is_sweep = before.configs.changes or after.configs.changes
    for element in sorted({*before.elements} & {*after.elements}) if is_sweep else [0]:
        yield from differences("config", *(values(run.configs.of(element)) for run in (before, after)))


def _variables(before: RunFolder, after: RunFolder) -> Iterator[str]:
    """Compare those that the code has read in both runs, unless the config sets them, where they show already."""
    old, new = variables_read(before), variables_read(after)
    names = old.keys() & new.keys() - {name for run in (before, after) for name in run.config["job"]["env"]}
    values = ({name: read[name] for name in sorted(names) if read[name] is not None} for read in (old, new))
    return differences("variable", *values)


def code_changes(before: RunFolder, after: RunFolder) -> Iterator[str]:
    """Yield the change of commit, and each file of the snapshot that differs."""

    def digests(run: RunFolder) -> dict[str, str]:
        with tarfile.open(run.code_archive) as archive:
            files = ((member.name, archive.extractfile(member)) for member in archive if member.isfile())
            return {name: digest_of(file.read()) for name, file in files if file}

    if filecmp.cmp(before.code_archive, after.code_archive, shallow=False):
        return
    if before.facts.commit != after.facts.commit:
        yield f"code commit: {before.facts.commit} -> {after.facts.commit}"
    old, new = digests(before), digests(after)
    for name in sorted(old | new):
        if old.get(name) != new.get(name):
            yield f"code {name}: {'added' if name not in old else 'removed' if name not in new else 'edited'}"


def input_changes(before: RunFolder, after: RunFolder) -> Iterator[str]:
    """Yield a line for each of `job.inputs` that was not the same at both launches."""
    old, new = (read_yaml(run.job_env_file)["inputs"] for run in (before, after))
    for name in old | new:
        was, now = old.get(name), new.get(name)
        if not was or not now:
            yield f"input {name}: {'removed' if was else 'added'}"
        elif was["size"] != now["size"]:
            yield f"input {name}: {was['size']} -> {now['size']} bytes"
        elif was.get("digest") != now.get("digest"):
            yield f"input {name}: other content of the same size"
        elif was.get("modified") != now.get("modified"):
            yield f"input {name}: modified since (it is too large to have a digest)"
