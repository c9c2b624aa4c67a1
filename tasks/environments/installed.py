"""Describing an environment that exists on this machine, from its packages' metadata."""

import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from prefect_reprise.tasks import git
from prefect_reprise.tasks.environments.description import REPRISE, Environment, Package, Source
from prefect_reprise.tasks.environments.indexes import index_settings, without_credentials
from rank_runtime.environment import distributions
from rank_runtime.errors import BadInput
from rank_runtime.record.files import digest_of, names_in
from rank_runtime.secrets import is_secret_file, redact, without_url_login

_PROBE = (
    "import json, platform, sys; print(json.dumps([platform.python_version(), sys.base_prefix, sys.path]))"
)


@dataclass(frozen=True)
class Installation:
    """An environment, and where its parts are."""

    environment: Environment
    python: Path
    metadata: dict[str, Path]
    """The `.dist-info` or `.egg-info` of each package."""


def inspect_environment(folder: str | None, project: Path) -> Installation:
    """Describe a venv or conda folder, or else this process's environment. `project` is what the snapshot holds."""
    python = Path(folder, "bin/python") if folder else Path(sys.executable)
    version, base_prefix, search_path = platform.python_version(), sys.base_prefix, sys.path
    if folder:
        done = subprocess.run([python, "-P", "-c", _PROBE], capture_output=True, text=True)
        if done.returncode != 0:
            raise BadInput(f"{python} does not start: {done.stderr.strip()}")
        version, base_prefix, search_path = json.loads(done.stdout.splitlines()[-1])
    conda = [
        "=".join(name.removesuffix(".json").rsplit("-", 2))
        for name in sorted(names_in(Path(base_prefix, "conda-meta")))
        if name.endswith(".json")
    ]
    found = distributions(search_path)
    packages = {
        name: _describe(name, number, path.absolute(), project, has_conda=bool(conda))
        for name, (number, path) in found.items()
    }
    indexes = {
        key: list(map(without_credentials, urls))
        for key, urls in index_settings(python.parents[1], project).items()
    }
    metadata = {name: path.absolute() for name, (_, path) in found.items()}
    return Installation(Environment(version, packages, conda, indexes), python, metadata)


def local_path(url: str) -> Path | None:
    """Return the path of a `file://` address."""
    parts = urlsplit(url)
    return Path(unquote(parts.path)) if parts.scheme == "file" else None


def _describe(name: str, version: str, metadata: Path, project: Path, *, has_conda: bool) -> Package:
    """Installers note any source other than an index in `direct_url.json`, as PEP 610 has it."""
    distribution = PathDistribution(metadata)
    if has_conda and (distribution.read_text("INSTALLER") or "conda").strip() == "conda":
        return Package(version, Source.CONDA)
    origin: dict[str, Any] = json.loads(distribution.read_text("direct_url.json") or "{}")
    if metadata.suffix == ".egg-info" and metadata.parent.name not in ("site-packages", "dist-packages"):
        origin = {"url": metadata.parent.as_uri(), "dir_info": {"editable": True}}  # From `setup.py develop`.
    if not origin:
        return Package(version)
    url, subdirectory = redact(without_url_login(origin["url"])), origin.get("subdirectory")
    if vcs := origin.get("vcs_info"):
        return Package(version, Source.GIT, f"{vcs['vcs']}+{url}", subdirectory, vcs["commit_id"])
    if "archive_info" in origin:
        return Package(version, Source.ARCHIVE, url, subdirectory, digest=_digest_of_files(distribution))
    folder = local_path(origin["url"])
    if not (folder and origin.get("dir_info", {}).get("editable") and os.path.isdir(folder)):
        return Package(version, Source.FOLDER, url, subdirectory, digest=_digest_of_files(distribution))
    folder = (folder / (subdirectory or "")).resolve()
    if name == REPRISE or folder.is_relative_to(project):
        inside = os.path.relpath(folder, project) if name != REPRISE else None
        return Package(version, Source.PROJECT, folder.as_uri(), inside)
    if not (top := git.work_tree(folder)):
        return Package(version, Source.EDITABLE, folder.as_uri())
    facts, remote = git.read_facts(folder, is_secret_file), git.origin_url(top)
    return Package(
        version,
        Source.EDITABLE,
        top.as_uri(),
        subdirectory=None if folder == top else str(folder.relative_to(top)),
        commit=facts.commit,
        remote=remote and redact(without_url_login(remote)),
        digest=digest_of(facts.diff.encode()) if facts.diff else None,
    )


def _digest_of_files(distribution: PathDistribution) -> str:
    """A digest of the package's files, from the hashes in its RECORD. What an installer adds is left out."""
    lines = (distribution.read_text("RECORD") or "").splitlines()
    own = (
        line
        for line in lines
        if not line.startswith("..") and ".dist-info/" not in line and ".pyc," not in line
    )
    return digest_of("\n".join(sorted(own)).encode())
