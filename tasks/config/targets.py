"""Checking that the code which a config names exists, without importing any of it."""

import pkgutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rank_runtime.config.trees import dotted, for_rank
from rank_runtime.errors import BadInput
from rank_runtime.wording import did_you_mean


def hydra_targets(config: dict[str, Any]) -> dict[str, Any]:
    """Return the value of each `_target_` in the config, by its dotted key."""
    return {
        key: value
        for key, value in dotted(config)
        if key.endswith("._target_") and not key.startswith("script.")
    }


def check_target_modules(config: dict[str, Any], targets: dict[str, Any], roots: Sequence[Path]) -> None:
    """Raise BadInput if the script, or the module of one of `targets`, is neither in `roots` nor installed.

    It also refuses to preload a module of the project.
    """
    extra = config["job"]["env"].get("PYTHONPATH", "").split(":")
    folders = [*roots, *(roots[0] / entry for entry in extra if entry)]
    for module in config["job"]["scheduler"]["preload"]:
        if _has_module(roots, module.partition(".")[0]):
            raise BadInput(
                f"job.scheduler.preload names {module}, which is in your project and must come from each "
                "element's own copy. Preload only installed libraries."
            )
    script = for_rank(config.get("script", {}), 0)
    if (file := script.get("file")) and "${" not in file and not (roots[0] / file).is_file():
        near = (str(path.relative_to(roots[0])) for path in roots[0].glob("*.py"))
        raise BadInput(f"script.file={file}: there is no such file in {roots[0]}.{did_you_mean(file, near)}")
    if (module := script.get("module")) and _missing_module(f"{module}.main", folders):
        raise BadInput(
            f"script.module={module}: there is no such module in {roots[0]} or this Python's packages."
        )
    for key, target in targets.items():
        if isinstance(target, str) and "${" not in target and (missing := _missing_module(target, folders)):
            name, searched = missing
            parent = name.rpartition(".")[0]
            near = (f"{parent}.{each.name}".lstrip(".") for each in pkgutil.iter_modules(map(str, searched)))
            raise BadInput(
                f"{key}={target}: there is no module {name}.{did_you_mean(name, near)} "
                f"Modules are looked for in {roots[0]} and in this Python's packages."
            )


def _missing_module(target: str, folders: Sequence[Path]) -> tuple[str, Sequence[Path]] | None:
    """Return the first module of a dotted name that is certainly missing, and the folders searched; else None."""
    top, *rest = target.split(".")
    if not _has_module(folders, top):
        is_installed = top.isidentifier() and (top in sys.modules or find_spec(top))
        return None if is_installed else (top, folders)
    name = top
    for part in rest[:-1]:
        last = name.rpartition(".")[2]
        packages = [folder / last for folder in folders if (folder / last).is_dir()]
        # Only an import could tell which names a module or an `__init__.py` defines, so those are trusted.
        if not packages or any(folder.joinpath(f"{last}.py").exists() for folder in folders):
            return None
        if not _has_module(packages, part):
            inits = [init for package in packages if (init := package / "__init__.py").exists()]
            return None if any(init.read_bytes().strip() for init in inits) else (f"{name}.{part}", packages)
        name, folders = f"{name}.{part}", packages
    return None


def _has_module(folders: Sequence[Path], name: str) -> bool:
    return name.isidentifier() and any(
        (folder / name).is_dir() or (folder / f"{name}.py").exists() or any(folder.glob(f"{name}.*so"))
        for folder in folders
    )
