"""File paths in a config: making them absolute, and pointing them elsewhere for a rerun."""

import os
import re
from pathlib import Path
from typing import Any

from rank_runtime.config.trees import map_strings, merged


def absolute(path: str, base: Path) -> Path:
    """Return `path` with `~` expanded, starting at `base` if it is relative. Links are not followed."""
    return Path(os.path.normpath(base / os.path.expanduser(path)))


def remap_paths(text: str, moves: dict[str, str]) -> str:
    """Return `text` with each old path of `moves` replaced by its new one.

    An old path also matches inside an argument and as a parent folder, as `/data/x` does in `--out=/data/x/a.pt`.
    """
    olds = "|".join(map(re.escape, sorted((old for old in moves if old in text), key=len, reverse=True)))
    pattern = rf"(?:(?<![\w./~-])|(?<=file://)|(?<=sqlite:///))({olds})(?![\w.-])"
    return re.sub(pattern, lambda match: moves[match[1]], text) if olds else text


def remap_config_paths(config: dict[str, Any], moves: dict[str, str]) -> dict[str, Any]:
    """Apply `remap_paths` to the values that the user's code reads. Reprise's own settings keep their paths."""
    if not moves:
        return config
    job = {key: config["job"][key] for key in ("env", "runner_state_path")}
    changed = map_strings(lambda text: remap_paths(text, moves), config | {"job": job})
    return merged(config, changed)


def nearest_folder(path: Path) -> Path:
    """Return `path` if it is a folder, and else the closest one above it that exists."""
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.is_dir())
