"""The config values that set an element apart, and the metrics that it has logged."""

import json
import math
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Any

from rank_runtime.config.elements import REDUCER, element_label
from rank_runtime.config.schema import ELEMENT_NUMBER_PATH
from rank_runtime.config.trees import node_at
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.logs import tail
from rank_runtime.record.rows import current_rows, position, read_rows
from rank_runtime.wording import shortened

Curve = list[tuple[float, float]]
_MAX_LABEL = 80
_MAX_POINTS = 300


@lru_cache(maxsize=4)
def varying_paths(run: RunFolder) -> list[tuple[Any, ...]]:
    return run.configs.varying_paths()


@lru_cache(maxsize=4)
def _shared_arguments(run: RunFolder) -> set[str]:
    changes = (change for each in (run.configs.changes or {}).values() for change in each)
    others = (change["value"] for change in changes if change["path"] == ["script", "args"])
    return set(run.config["script"]["args"]).intersection(*others)


def label_of(run: RunFolder, element: int) -> str:
    """The values that set the element apart, as in `lr=0.1, width=64`. Empty if the elements are alike."""
    paths = [path for path in varying_paths(run) if path != ELEMENT_NUMBER_PATH]
    paths = [path for path in paths if path != ("job", "tags")] or paths
    if element == REDUCER or not paths:
        return ""
    if "hydra" in run.config.get("script", {}):  # A choice in one group may change dozens of values.
        own = (
            word for word in run.configs.of(element)["script"]["args"] if word not in _shared_arguments(run)
        )
        return shortened(", ".join(own), _MAX_LABEL)
    config, uses = run.configs.of(element), Counter(path[-1] for path in paths)
    names = (str(path[-1]) if uses[path[-1]] == 1 else ".".join(map(str, path)) for path in paths)
    label = ", ".join(f"{name}={node_at(config, path, '-')}" for name, path in zip(names, paths, strict=True))
    return shortened(label, _MAX_LABEL)


def legend_of(run: RunFolder, element: int) -> str:
    """The name of an element's curve, as in `element 0 (lr=0.1)`.

    Where the configs are alike, the values are those that the element logged unchanged from first to last.
    """
    first = next(read_rows(run.metrics(element, 0)), dict[str, Any]()).get("values", {})
    last = latest_metrics(run, element)
    constants = (f"{name}={value}" for name, value in first.items() if last.get(name) == value)
    label = label_of(run, element) or shortened(", ".join(constants), _MAX_LABEL)
    return element_label(element) + (f" ({label})" if label else "")


def latest_metrics(run: RunFolder, element: int) -> dict[str, Any]:
    """The last value of each metric that rank 0 has logged lately."""
    values: dict[str, Any] = {}
    for line in tail(run.metrics(element, 0), 200).splitlines():
        with suppress(ValueError, TypeError, KeyError):  # The first and the last may be cut off.
            values |= json.loads(line)["values"]
    return values


def describe_metrics(values: dict[str, Any], most: int = 3) -> str:
    names = sorted(values, key=lambda name: "loss" not in name.lower())[:most]
    words = (
        f"{name} {values[name]:.4g}" if isinstance(values[name], float) else f"{name} {values[name]}"
        for name in names
    )
    return ", ".join(shortened(word, 40) for word in words)


def main_metric(run: RunFolder) -> str | None:
    """The metric to plot: a loss if there is one, or else the first number."""
    logged = next(filter(None, (latest_metrics(run, element) for element in run.elements[:20])), {})
    numbers = [name for name, value in logged.items() if type(value) in (int, float)]
    return min(numbers, key=lambda name: (name != "loss", "loss" not in name.lower()), default=None)


def curve_of(run: RunFolder, element: int, name: str, rank: int = 0) -> Curve:
    """A metric's steps and values, thinned to a few hundred points."""
    points: Curve = []
    last, count, stride = points[:], 0, 1
    for row in current_rows(run.metrics(element, rank)):
        step, value = position(row), row["values"].get(name)
        if step is not None and type(value) in (int, float) and math.isfinite(value):
            points += last if (count - 1) % stride == 0 else ()
            last, count = [(step, value)], count + 1
            if len(points) > _MAX_POINTS:
                points, stride = points[::2], 2 * stride
    return points + last
