"""Building a recorded environment again with uv, from what is installed here and else from where it came from."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from prefect_reprise.tasks import git
from prefect_reprise.tasks.environments.description import REPRISE, Environment, Package, Source
from prefect_reprise.tasks.environments.indexes import index_settings, run_uv, uv_variables
from prefect_reprise.tasks.environments.installed import Installation, inspect_environment, local_path
from prefect_reprise.tasks.environments.reuse import can_reuse, reuse_package
from prefect_reprise.tasks.find import reprise_home
from rank_runtime.errors import BadInput, Unverifiable
from rank_runtime.record.files import DRAFT_PREFIX, digest_of, digest_of_file

_MAX_CACHED_SOURCES = 8
_MAX_NAMED = 8
_SHADOWED = "Its source gives another build now, or PYTHONPATH or conda's own folder comes in between."
_LIVE = (Source.EDITABLE, Source.PROJECT)


@dataclass(frozen=True)
class Rebuilt:
    """Where the ranks find the environment, and in what it falls short of the record."""

    folder: str | None
    """None stands for this process's own."""
    account: str
    shortfalls: list[str]


@dataclass(frozen=True)
class Project:
    """The user's code, for a package that is an editable install of it."""

    live_root: Path
    archive: Path
    unpack: Callable[[Path], None]


def rebuild(wanted: Environment, project: Project, usual_folder: str | None) -> Rebuilt:
    """Return an environment like `wanted`, or raise Unverifiable. `usual_folder` is `job.scheduler.environment`."""
    if usual_folder and not os.access(Path(usual_folder, "bin/python"), os.X_OK):
        usual_folder = None
    own = inspect_environment(None, project.live_root)
    today = inspect_environment(usual_folder, project.live_root) if usual_folder else own
    if wanted.python == today.environment.python and not wanted.packages_that_differ(today.environment):
        account = "The packages are those of the record, so nothing is built."
        return Rebuilt(usual_folder, account, list(_shortfalls(wanted, today.environment)))
    builder = _Builder(wanted, project, today, own)
    folder = reprise_home() / "environments" / builder.key()
    account = f"The recorded environment is in {folder}"
    try:
        account += ", from an earlier build." if folder.exists() else f". {builder.build(folder)}"
    except OSError as error:
        raise Unverifiable(f"The environment cannot be built in {folder.parent}: {error}") from None
    built = inspect_environment(str(folder), project.live_root).environment
    return Rebuilt(str(folder), account, list(_shortfalls(wanted, built, builder.added)))


def _shortfalls(
    wanted: Environment, built: Environment, added: frozenset[str] = frozenset()
) -> Iterator[str]:
    """Yield a line for each thing that the ranks will not have as it was. It looks at the result, not the plan."""
    if built.python != wanted.python:
        yield f"Python {wanted.python} is not to be had, so it is {built.python}."
    for name in sorted(set(wanted.packages_that_differ(built)) - added):
        old = wanted.packages.get(name)
        if old and old.source == Source.PROJECT and name in built.packages:
            continue  # It has been built from the snapshot.
        reason = _why_lost(old) if old else None
        yield f"package {name}: {old or 'none'} -> {built.packages.get(name, 'none')}. {reason or _SHADOWED}"
    for name, package in wanted.packages.items():
        if package.source == Source.EDITABLE and not package.commit and name in built.packages:
            yield f"package {name}: it is an editable install from outside git, so it is used as it is today."
    if changes := list(wanted.conda_changes_in(built)):
        yield f"uv cannot build conda's packages: {_listed(changes)}. job_env.yaml has them all."
    if wanted.unseen:
        yield f"The ranks had these from a setup line, a container or the project: {_listed(wanted.unseen)}."


def _why_lost(package: Package) -> str | None:
    """Return why the package cannot be installed again, or None if it can."""
    if package.source == Source.CONDA:
        return "conda had installed it."
    if package.source == Source.FOLDER:
        return f"It was built from the folder {package.url}, whose content is not recorded."
    if package.source == Source.EDITABLE and (package.digest or not package.commit):
        return f"It was an editable install of {package.url}, with code that is in no commit."
    return None


def _listed(items: list[str]) -> str:
    rest = len(items) - _MAX_NAMED
    return ", ".join(items[:_MAX_NAMED]) + (f" and {rest} more" if rest > 0 else "")


class _Builder:
    """Decides where each package comes from, and then builds the venv."""

    def __init__(self, wanted: Environment, project: Project, today: Installation, own: Installation) -> None:
        self._wanted, self._project, self._today, self._own = wanted, project, today, own
        self._python, version = self._find_python()
        self._minor = _minor_of(version)
        needs_conda = any(package.source == Source.CONDA for package in wanted.packages.values())
        self._sees_conda = (
            needs_conda and bool(today.environment.conda) and self._python == today.python.resolve()
        )
        self._packages: dict[str, Package] = {}
        for name, package in wanted.packages.items():
            present = today.environment.packages.get(name)
            if package.source == Source.CONDA and self._sees_conda:
                continue
            # An old record does not say whether a name is the index's, and the index may have a stranger's of it.
            may_be_private = package.source == Source.UNKNOWN and present and present.source != Source.INDEX
            if not (_why_lost(package) or may_be_private):
                self._packages[name] = package
            elif present and self._fits(today):
                self._packages[name] = present
        self.added = frozenset(self._add_reprise(REPRISE))

    def _find_python(self) -> tuple[Path, str]:
        """Another patch release is better than no rerun. Another minor one would need other packages."""
        version, today = self._wanted.python, self._today.environment.python
        if version != today:
            if run_uv("python", "find", "--system", version).returncode != 0:
                run_uv("python", "install", "--no-bin", version)
            if (found := run_uv("python", "find", "--system", version)).returncode == 0:
                return Path(found.stdout.strip()).resolve(), version
            if _minor_of(version) != _minor_of(today):
                raise Unverifiable(
                    f"The record needs Python {version}, which uv can neither find nor fetch. Put it on the PATH."
                )
        return self._today.python.resolve(), today

    def _add_reprise(self, name: str) -> Iterator[str]:
        """Add today's Reprise, and what it needs that the record lacks. Yield the names."""
        if name not in self._own.metadata:
            return
        self._packages[name] = self._own.environment.packages[name]
        yield name
        for needed in map(Requirement, PathDistribution(self._own.metadata[name]).requires or ()):
            is_known = canonicalize_name(needed.name) in self._packages.keys() | self._wanted.packages.keys()
            if not is_known and (not needed.marker or needed.marker.evaluate({"extra": ""})):
                yield from self._add_reprise(canonicalize_name(needed.name))

    def _fits(self, source: Installation) -> bool:
        return _minor_of(source.environment.python) == self._minor

    def _found_in(self, source: Installation, name: str) -> Path | None:
        present = source.environment.packages.get(name)
        is_same = present and present.is_same_as(self._packages[name]) and can_reuse(source.metadata[name])
        return source.metadata[name] if is_same and (self._fits(source) or name == REPRISE) else None

    def _editable_here(self, name: str) -> Path | None:
        """The metadata of an editable install that is as it was. It is reused, since its build may take hours."""
        for source in (self._own,) if name == REPRISE else (self._today, self._own):
            present = source.environment.packages.get(name)
            if present and present.source in _LIVE:
                return self._found_in(source, name)
        return None

    def key(self) -> str:
        """A digest of all that decides the content. A reused editable install can change, so it is part of that."""
        parts: list[object] = [self._python, self._sees_conda]
        for name, package in sorted(self._packages.items()):
            editable = self._editable_here(name)
            is_from_snapshot = package.source == Source.PROJECT and not editable
            code = digest_of_file(self._project.archive) if is_from_snapshot else editable and package.url
            parts.append((name, package.version, package.commit, package.digest, code))
        return digest_of(repr(parts).encode())[:16]

    def build(self, folder: Path) -> str:
        """Build beside `folder` and rename, so that a folder of that name is whole. Return what was done."""
        folder.parent.mkdir(parents=True, exist_ok=True)
        sources = [*self._cached_beside(folder), self._today, self._own]
        with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=folder.parent) as scratch:
            draft = Path(scratch, "venv")
            options = ["--relocatable", "--no-project", *(["--system-site-packages"] * self._sees_conda)]
            _require(run_uv("venv", *options, f"--python={self._python}", str(draft)))
            reused = {name: found for name in self._packages if (found := self._reusable(name, sources))}
            missing = sorted(self._packages.keys() - reused.keys())
            if missing:
                self._install(missing, draft)
            for metadata in reused.values():
                reuse_package(
                    metadata, draft / f"lib/python{self._minor}/site-packages", folder / "bin/python"
                )
            with suppress(OSError):  # Another process may have built the same meanwhile.
                draft.rename(folder)
        installed = _listed([f"{name} {self._packages[name]}" for name in missing]) or "none"
        return f"{len(reused)} packages were here already, and uv has installed {installed}."

    def _reusable(self, name: str, sources: list[Installation]) -> Path | None:
        if (editable := self._editable_here(name)) or self._packages[name].source == Source.PROJECT:
            return editable
        fixed = (
            each
            for each in sources
            if getattr(each.environment.packages.get(name), "source", "") not in _LIVE
        )
        return next(filter(None, (self._found_in(source, name) for source in fixed)), None)

    def _cached_beside(self, folder: Path) -> Iterator[Installation]:
        """Earlier builds come first as sources, since the user owns their files and so may link to them."""
        cached = sorted(folder.parent.glob("[0-9a-f]*"), key=os.path.getmtime, reverse=True)
        for each in cached[:_MAX_CACHED_SOURCES]:
            with suppress(BadInput, OSError):  # Its interpreter has been removed.
                yield inspect_environment(str(each), self._project.live_root)

    def _install(self, names: list[str], draft: Path) -> None:
        requirements = draft.with_name("requirements.txt")
        requirements.write_text(
            "".join(f"{self._requirement(name, draft.with_name('code'))}\n" for name in names)
        )
        settings = self._wanted.indexes | index_settings(
            self._today.python.parents[1], self._project.live_root
        )
        command = ["pip", "install", "--no-deps", "--compile-bytecode"]
        command += [f"--python={draft}", f"--requirements={requirements}"]
        done = run_uv(*command, **uv_variables(settings))
        # A build of torch such as 2.9.0+cu126 is only in PyTorch's own index, which pip is told of in an argument.
        builds = (re.search(r"\+(cpu|xpu|cu\d+|rocm[\d.]+)$", self._packages[name].version) for name in names)
        if done.returncode != 0 and (build := next(filter(None, builds), None)):
            done = run_uv(*command, f"--torch-backend={build[1]}", **uv_variables(settings))
        _require(done, " If a package lies elsewhere now, name the place in UV_INDEX or UV_FIND_LINKS.")

    def _requirement(self, name: str, code: Path) -> str:
        package = self._packages[name]
        if package.source == Source.PROJECT:
            if not code.exists():
                self._project.unpack(code)
            return f"{name} @ {(code / (package.subdirectory or '')).as_uri()}"
        url, path = package.url, local_path(package.url or "")
        if package.source == Source.EDITABLE and package.commit:
            is_here = path and git.has_commit(path, package.commit)
            url = f"git+{url if is_here or not package.remote else _as_url(package.remote)}"
        elif path and not path.exists():
            url = None
        fragment = f"#subdirectory={package.subdirectory}" if package.subdirectory else ""
        commit = f"@{package.commit}" if package.commit else ""
        return f"{name} @ {url}{commit}{fragment}" if url else f"{name}=={package.version}"


def _as_url(remote: str) -> str:
    """git also takes a path, and `host:path`."""
    if "://" in remote:
        return remote
    return Path(remote).as_uri() if remote.startswith("/") else f"ssh://{remote.replace(':', '/', 1)}"


def _minor_of(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _require(done: subprocess.CompletedProcess[str], advice: str = "") -> None:
    if done.returncode != 0:
        raise Unverifiable(
            f"The environment cannot be rebuilt.{advice} uv says:\n{done.stderr.strip()[-3000:]}"
        )
