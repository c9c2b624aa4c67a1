"""Checking that each `_target_` can be found, without importing any of the user's code."""

import pkgutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.config.suggestions import did_you_mean
from rank_runtime.config.per_rank import for_rank
from rank_runtime.config.schema import EXPERIMENT_RUNNER
from rank_runtime.config.trees import dotted
from rank_runtime.errors import BadInput


def check_target_modules(config: dict[str, Any], roots: Sequence[Path]) -> None:
    extra = config["job"]["env"].get("PYTHONPATH", "").split(":")
    folders = [*roots, *(roots[0] / entry for entry in extra if entry)]
    for module in config["job"]["scheduler"]["preload"]:
        if _holds(roots, module.partition(".")[0]):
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
    is_experiment = config.get("runner", {}).get("_target_") == EXPERIMENT_RUNNER

    def names_code(key: str) -> bool:
        return key == "runner.entry" if is_experiment else key.endswith("._target_")

    for key, target in dotted(config):
        is_target = names_code(key) and isinstance(target, str) and "${" not in target
        if is_target and (missing := _missing_module(target, folders)):
            name, places = missing
            parent = name.rpartition(".")[0]
            near = (f"{parent}.{each.name}".lstrip(".") for each in pkgutil.iter_modules(map(str, places)))
            raise BadInput(
                f"{key}={target}: there is no module {name}.{did_you_mean(name, near)} "
                f"Modules are looked for in {roots[0]} and in this Python's packages."
            )


def _missing_module(target: str, folders: Sequence[Path]) -> tuple[str, Sequence[Path]] | None:
    top, *rest = target.split(".")
    if not _holds(folders, top):
        is_installed = top.isidentifier() and (top in sys.modules or find_spec(top))
        return None if is_installed else (top, folders)
    name = top
    for part in rest[:-1]:
        last = name.rpartition(".")[2]
        packages = [folder / last for folder in folders if (folder / last).is_dir()]
        # What a module, or a package with code of its own, defines is known only by importing it.
        if not packages or any(folder.joinpath(f"{last}.py").exists() for folder in folders):
            return None
        if not _holds(packages, part):
            inits = [init for package in packages if (init := package / "__init__.py").exists()]
            return None if any(init.read_bytes().strip() for init in inits) else (f"{name}.{part}", packages)
        name, folders = f"{name}.{part}", packages
    return None


def _holds(folders: Sequence[Path], name: str) -> bool:
    return name.isidentifier() and any(
        (folder / name).is_dir() or (folder / f"{name}.py").exists() or any(folder.glob(f"{name}.*so"))
        for folder in folders
    )
