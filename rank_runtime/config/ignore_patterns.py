"""Which metrics, tensors and files may differ between two runs, judged by their names."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

_SYSTEM_METRIC = re.compile(
    r"(^|[\W_])(\w{0,4}times?|timings?|timestamp|clock|wall|date|elapsed|duration|latency|wait|eta|dt|secs?|seconds?"
    r"|ms|minutes?|per_min|hours?|throughput|speed|[fitsw]ps|mfu|t?flops|mem|memory|v?ram|rss|[gm]i?b|allocated"
    r"|reserved|gpu|cpu|util|utilization|host|hostname|pid|attempt)($|[\W_\d])|[_/]s$",
)
_QUALITY_METRIC = re.compile(
    r"loss|(^|[\W_])(r?mse|mae|ssim|psnr|acc|accuracy|recall|precision|f1|auc|error|score)($|[\W_])"
)
FRAMEWORK_PATTERNS = {
    "Lightning": ("time_elapsed", "*.tfevents.*", "metrics.csv", "hparams.yaml"),
    "transformers": (
        "*_runtime",
        "*_per_second",
        "*_preparation_time",
        "*_mem_*",
        "*.tfevents.*",
        "training_args.bin",
    ),
}
"""What each framework writes that two honest runs differ in: timings, and the logs and settings that hold them."""
_WILDCARD = re.compile(r"[*?[]")


def is_system_metric(name: str) -> bool:
    """Guess whether a metric measures the machine, as `step_time`, `tokens/s` and `peak_mem` do.

    No two runs agree on such a metric. Since this is a guess, a verdict still reports the difference.
    """
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return not _QUALITY_METRIC.search(snake_case) and bool(_SYSTEM_METRIC.search(snake_case))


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
