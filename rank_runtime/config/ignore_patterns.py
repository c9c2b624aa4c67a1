"""What the name of a logged value, a tensor or a file says about it."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

_OF_THE_CLOCK = re.compile(
    r"(^|[\W_])(\w{0,4}times?|timings?|timestamp|clock|wall|date|elapsed|duration|latency|wait|eta|dt|secs?|seconds?"
    r"|ms|minutes?|per_min|hours?|throughput|speed|[fitsw]ps|mfu|t?flops|mem|memory|v?ram|rss|[gm]i?b|allocated"
    r"|reserved|gpu|cpu|util|utilization|host|hostname|pid|attempt)($|[\W_\d])|[_/]s$",
)
_WILDCARD = re.compile(r"[*?[]")


def is_about_the_machine(name: str) -> bool:
    """Such as `step_time`, `tokens/s` or `peak_mem`, which no two runs share. It is a guess, and hides nothing."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return "loss" not in words and bool(_OF_THE_CLOCK.search(words))


def matching_pattern(patterns: Iterable[str], name: str, *, is_weight: bool = False) -> str | None:
    """A pattern may match the whole name, or any run of its parts.

    `*time*` is meant for timings, and must not hide the layer `time_embed`. So a pattern hides a weight only if it
    spells out a part of the name, as `ema/*` does, or a suffix, as `*.running_mean` does.
    """
    for pattern in patterns:
        if fnmatchcase(f"/{name}/", f"*/{pattern.strip('/')}/*") and (
            not is_weight or _is_deliberate(pattern)
        ):
            return pattern
    return None


def _is_deliberate(pattern: str) -> bool:
    parts = pattern.strip("/").split("/")
    return any(not _WILDCARD.search(part) for part in parts) or bool(re.search(r"\.\w+$", parts[-1]))
