"""The patterns of `job.verify.ignore`, which name what may differ between two runs."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

_WILDCARD = re.compile(r"[*?[]")


def matching_pattern(patterns: Iterable[str], name: str, *, is_weight: bool = False) -> str | None:
    """Return the first pattern that matches `name` or consecutive `/`-separated parts of it, else None.

    `*time*` is meant for timings, and must not hide the layer `time_embed`. So a pattern matches a weight only
    if it spells out a part of the name, as `ema/*` does, or a suffix, as `*.running_mean` does.
    """
    for pattern in patterns:
        if fnmatchcase(f"/{name}/", f"*/{pattern.strip('/')}/*") and (
            not is_weight or _has_literal_part(pattern)
        ):
            return pattern
    return None


def _has_literal_part(pattern: str) -> bool:
    parts = pattern.strip("/").split("/")
    return any(not _WILDCARD.search(part) for part in parts) or bool(re.search(r"\.\w+$", parts[-1]))
