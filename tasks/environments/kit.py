"""A kit: `rank_runtime` and the packages that it needs, for a Python environment that has only torch.

A kit has only what the environment lacks, and comes last on `sys.path`. Where the user has a version that Reprise
cannot work with, ours gets another name, and the kit's imports are rewritten to that. So each side keeps its own.
"""

import re
import shutil
import sys
import tempfile
from collections.abc import Collection
from contextlib import suppress
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from prefect_reprise.tasks.config.interpreters import Interpreter
from prefect_reprise.tasks.environments.indexes import index_settings, run_uv, uv_variables
from prefect_reprise.tasks.environments.reuse import reuse_package
from prefect_reprise.tasks.find import reprise_home
from rank_runtime.environment import BROUGHT, KIT_START, distributions
from rank_runtime.errors import BadInput
from rank_runtime.record.files import DRAFT_PREFIX, digest_of, version_of

_NEEDED = (
    "hydra-core>=1.3,<1.4",
    "omegaconf>=2.3,<2.4",
    "psutil>=5.6",
    "pydantic>=2.7,<3",
    "pyyaml>=5.4",
    "wrapt>=2",
    "xxhash>=3",
)
_RENAMED = "_reprise_"
_OWN = KIT_START.with_name("rank_runtime")
_ADD_TO_PATH = f"""

import os, sys

sys.path.append(os.path.normpath(os.path.join(__file__, "../../../{BROUGHT}")))
"""
_START = """import os, runpy, sys

sys.path.insert(0, os.path.dirname(__file__))
sys.argv.pop(0)
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


def kit_for(interpreter: Interpreter, shared: Collection[str]) -> Path:
    """Return the script that starts a module of the kit. It is built on first use, on this machine.

    Of the `shared` packages, whose objects pass between the user's code and ours, the user's own are always taken.
    """
    own = distributions(sys.path)
    brought, renamed = dict[str, Path](), set[str]()

    def need(wanted: Requirement, *, may_rename: bool) -> None:
        name = canonicalize_name(wanted.name)
        present = interpreter.packages.get(name)
        fits = present and (not may_rename or wanted.specifier.contains(present, prereleases=True))
        if fits or name in brought or name not in own:
            return
        brought[name] = own[name][1]
        renamed.update([name] if present else [])
        target = {
            "extra": "",
            "python_version": interpreter.minor,
            "python_full_version": interpreter.version,
        }
        for each in map(Requirement, PathDistribution(brought[name]).requires or ()):
            if not each.marker or each.marker.evaluate(target):
                need(each, may_rename=may_rename)

    for text in (*_NEEDED, *shared):
        need(Requirement(text), may_rename=text in _NEEDED)
    code = [(path, version_of(path.stat())) for path in sorted(_OWN.rglob("*.py"))]
    key = repr([interpreter.minor, sorted(brought.values()), sorted(renamed), code, _START, _ADD_TO_PATH])
    if not (folder := reprise_home() / "kits" / digest_of(key.encode())[:16]).exists():
        _build(folder, interpreter, {name: own[name] for name in brought}, renamed)
    return folder / "site-packages" / KIT_START.name


def _build(
    folder: Path, interpreter: Interpreter, packages: dict[str, tuple[str, Path]], renamed: set[str]
) -> None:
    """Build beside `folder` and rename, so that a folder of that name is whole."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=folder.parent) as scratch:
        (target := (draft := Path(scratch, "kit")) / BROUGHT).mkdir(parents=True)
        here = {name for name, (_, metadata) in packages.items() if _suits(metadata, interpreter.minor)}
        if others := [f"{name}=={packages[name][0]}" for name in packages.keys() - here]:
            _fetch(others, interpreter.minor, target)
        for name in here:
            reuse_package(packages[name][1], target, None)
        shutil.copytree(
            _OWN, runtime := draft / "site-packages" / _OWN.name, ignore=shutil.ignore_patterns("__pycache__")
        )
        with (runtime / "__init__.py").open("a") as file:
            file.write(_ADD_TO_PATH)
        runtime.with_name(KIT_START.name).write_text(_START)
        _rename(draft, [distributions([str(target)])[name][1] for name in renamed])
        with suppress(OSError):  # Another process may have built the same meanwhile.
            draft.rename(folder)


def _suits(metadata: Path, minor: str) -> bool:
    """Whether the files that are installed here also work with that Python."""
    is_same = minor == "{}.{}".format(*sys.version_info)
    tags = PathDistribution(metadata).read_text("WHEEL") or ""
    return (metadata / "RECORD").is_file() and (
        is_same or "-none-" in tags or bool(re.search(r"cp3(\d|1[01])-abi3", tags))
    )


def _fetch(requirements: list[str], minor: str, target: Path) -> None:
    options = ["--no-deps", "--only-binary=:all:", f"--python={sys.executable}", f"--python-version={minor}"]
    settings = uv_variables(index_settings(Path(sys.prefix), Path.cwd()))
    done = run_uv("pip", "install", *options, f"--target={target}", *sorted(requirements), **settings)
    if done.returncode != 0:
        raise BadInput(
            f"The ranks' Python {minor} needs {', '.join(sorted(requirements))}, which cannot be fetched here. Name an "
            f"index in UV_INDEX or a folder of wheels in UV_FIND_LINKS. uv says:\n{done.stderr.strip()[-1500:]}"
        )


def _rename(kit: Path, packages: list[Path]) -> None:
    """Give these packages' modules other names. A file is replaced, since it may be a link to an installed one."""
    tops = {file.parts[0] for each in packages for file in PathDistribution(each).files or ()}
    paths = [
        path for top in tops if (path := kit / BROUGHT / top).exists() and top not in ("..", "__pycache__")
    ]
    modules = [path for path in paths if path.name.removesuffix(".py").isidentifier() and path.name != "bin"]
    for path in modules:
        path.rename(path.with_name(_RENAMED + path.name))
    for metadata in packages:
        shutil.rmtree(metadata)
    names = "|".join(path.name.removesuffix(".py") for path in modules)
    statement = re.compile(rf"^( *)(?:from ({names})\b|import ({names})\b([\w.]*)( as \w+)?)", re.MULTILINE)

    def rewritten(match: re.Match[str]) -> str:
        indent, source, name, below, alias = match.groups()
        if source:
            return f"{indent}from {_RENAMED}{source}"
        return f"{indent}import {_RENAMED}{name}{below}{alias or f', {_RENAMED}{name} as {name}'}"

    for path in kit.rglob("*.py") if modules else ():
        if (new := statement.sub(rewritten, old := path.read_bytes().decode("latin-1"))) != old:
            path.unlink()
            path.write_bytes(new.encode("latin-1"))
