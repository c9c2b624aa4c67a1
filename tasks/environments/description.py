"""What is recorded of a Python environment: enough to build it again."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

from rank_runtime.config.schema import job_of
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder

REPRISE = "prefect-reprise"
"""Our own package. It is never taken back, since ranks must speak the protocol of today's supervisor."""


class Source(StrEnum):
    """Where a package was installed from."""

    INDEX = "index"
    ARCHIVE = "archive"
    GIT = "git"
    FOLDER = "folder"
    EDITABLE = "editable"
    PROJECT = "project"
    """An editable install of code that is in the snapshot."""
    CONDA = "conda"
    UNKNOWN = "unknown"
    """The record is older than the recording of sources."""


@dataclass(frozen=True)
class Package:
    """One installed package. The field names are stored."""

    version: str
    source: str = Source.INDEX.value
    url: str | None = None
    subdirectory: str | None = None
    commit: str | None = None
    remote: str | None = None
    """For an editable install: where else its commit may be had."""
    digest: str | None = None
    """Of an archive, of the files that came from a folder, or of an editable install's uncommitted edits."""

    def __str__(self) -> str:
        marks = [mark[:10] for mark in (self.commit, self.digest) if mark]
        return self.version + (f" ({self.source} {'+'.join(marks)})" if marks else "")

    def is_same_as(self, other: Self) -> bool:
        """True unless the version or the build is known to differ."""
        is_known = Source.UNKNOWN not in (self.source, other.source)
        is_same_build = (self.commit, self.digest) == (other.commit, other.digest)
        return self.version == other.version and (is_same_build or not is_known)


@dataclass(frozen=True)
class Environment:
    """An interpreter and its packages."""

    python: str
    packages: dict[str, Package]
    conda: list[str] = field(default_factory=list)
    """All of conda's packages, native ones too, as `name=version=build`."""
    indexes: dict[str, list[str]] = field(default_factory=dict)
    """The settings `index-url`, `extra-index-url` and `find-links`, without their logins."""
    unseen: list[str] = field(default_factory=list)
    """The packages that the ranks had from a setup line or a container. It is not stored."""

    def as_record(self) -> dict[str, Any]:
        """A package from an index is stored as its version alone."""
        packages = {
            name: package.version
            if package.source == Source.INDEX
            else {key: str(value) for key, value in asdict(package).items() if value}
            for name, package in self.packages.items()
        }
        return {"python": self.python, "packages": packages, "conda": self.conda, "indexes": self.indexes}

    @classmethod
    def of_run(cls, run: RunFolder) -> Self:
        """Return the environment at the run's launch, corrected by what its first element has found."""
        path, job_env = run.cluster_env(run.elements[0], 0), read_yaml(run.job_env_file)
        rank = read_yaml(path) if path.exists() else {}
        seen: dict[str, str] = rank.get("packages", {})
        scheduler = job_of(run.config).scheduler
        if stored := job_env.get("environment"):
            packages = stored["packages"].items()
            parsed = {
                name: Package(**each) if isinstance(each, dict) else Package(each) for name, each in packages
            }
            at_launch = cls(**stored | {"packages": parsed})
        else:
            versions = seen if scheduler.environment and seen else job_env["packages"]
            at_launch = cls(
                rank["versions"]["python"] if rank else job_env["python"]["version"],
                {name: Package(version, Source.UNKNOWN) for name, version in versions.items()},
            )
        known = at_launch.packages
        other = {name: seen[name] for name in seen if name not in known or known[name].version != seen[name]}
        # Without a setup line or a container, another version means an upgrade while the run was queued.
        is_plain = not (scheduler.rank_prefix or (scheduler.slurm.setup and scheduler.mode == "slurm"))
        upgraded = {
            name: replace(known[name], version=other[name])
            for name in other
            if is_plain and name in known and known[name].source in (Source.INDEX, Source.UNKNOWN)
        }
        unseen = [f"{name} {version}" for name, version in other.items() if name not in upgraded]
        return replace(at_launch, packages=known | upgraded, unseen=unseen)

    def packages_that_differ(self, other: Self) -> list[str]:
        """Return the names of the packages that only one has, or that are not the same in both."""
        ours, theirs = self.packages, other.packages
        return sorted(
            name
            for name in (ours | theirs).keys() - {REPRISE}
            if name not in ours or name not in theirs or not ours[name].is_same_as(theirs[name])
        )

    def conda_changes_in(self, other: Self) -> Iterator[str]:
        """Yield a line for each of conda's packages that differs."""
        old, new = (dict(each.split("=", 1) for each in side.conda) for side in (self, other))
        for name in sorted(old | new) if old else ():
            if old.get(name) != new.get(name):
                yield f"conda package {name}: {old.get(name, 'none')} -> {new.get(name, 'none')}"

    def other_builds_in(self, other: Self) -> Iterator[str]:
        """Yield a line for each change that the packages' versions do not show."""
        for name in self.packages_that_differ(other):
            old, new = self.packages.get(name), other.packages.get(name)
            if old and new and old.version == new.version and old.source != Source.PROJECT:
                yield f"package {name}: {old} -> {new}"
        yield from self.conda_changes_in(other)
