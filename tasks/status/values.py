"""The config values that set an element apart, and the metrics that it has logged."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from operator import or_
from typing import Any

from rank_runtime.config.elements import REDUCER, Config, element_label, with_changes
from rank_runtime.config.meanings import LOSS, Meanings, is_loss
from rank_runtime.config.schema import ELEMENT_NUMBER_PATH, job_of
from rank_runtime.config.trees import node_at
from rank_runtime.record.evaluations import all_rows, beside, evaluated_rows
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.logs import tail
from rank_runtime.record.rows import as_number, position, read_rows
from rank_runtime.wording import shortened

Curve = list[tuple[float, float]]
"""Steps and values. A value may be NaN or infinite."""
_MAX_LABEL = 80
_MAX_POINTS = 300
_ARGUMENTS = (("script", "args"), ("script", "flags"))
_FLAG = re.compile(r"--?[^\W\d][\w.-]*")


def meanings_of(*runs: RunFolder) -> Meanings:
    """What the runs' configs declare, and their frameworks have said. A later run wins."""
    reports = (run.cluster_env(run.elements[0], 0) for run in runs)
    return reduce(
        or_,
        (
            Meanings.of(job_of(run.config), read_yaml(path) if path.exists() else {})
            for run, path in zip(runs, reports, strict=True)
        ),
    )


def named_arguments(arguments: Sequence[Any]) -> dict[str, Any]:
    """Return a script's arguments by name: `lr` for `--lr 0.1`, `--lr=0.1` and `lr=0.1`, and else `args.N`."""
    named: dict[str, Any] = {}
    flag = None
    for index, word in enumerate(map(str, arguments)):
        name, has_value, value = word.partition("=")
        if not has_value and _FLAG.fullmatch(word):
            named[flag := word.lstrip("-")] = True
        elif has_value and re.fullmatch(r"[-+~]*[^\W\d][\w./@-]*", name):
            named[name.lstrip("-+~")], flag = _as_written(value), None
        elif flag:
            named[flag] = _as_written(word) if named[flag] is True else f"{named[flag]} {word}"
        else:
            named[f"args.{index}"] = _as_written(word)
    return named


def _as_written(text: str) -> Any:
    """A number becomes one, so that it sorts as one."""
    is_number = re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][+-]?\d{1,2})?", text)
    return json.loads(text) if is_number else text


@lru_cache(maxsize=4)
def _varying(run: RunFolder, _num_elements: int) -> tuple[list[tuple[Any, ...]], list[str]]:
    """Return the paths in the config, and the names of the script's arguments, in which the elements differ."""
    configs, first = run.configs, arguments_in(run.config)
    paths = [
        path for path in configs.varying_paths() if path != ELEMENT_NUMBER_PATH and path[:2] not in _ARGUMENTS
    ]
    if "hydra" in run.config.get("script", {}):  # All else follows from the app's overrides.
        paths = []
    others = (
        arguments_in(with_changes({"script": run.config["script"]}, own))
        for changes in (configs.changes or {}).values()
        if (own := [each for each in changes if tuple(each["path"][:2]) in _ARGUMENTS])
    )
    names = {name: None for own in others for name in first | own if first.get(name) != own.get(name)}
    return [path for path in paths if path != ("job", "tags")] or ([] if names else paths), list(names)


def arguments_in(config: Config) -> dict[str, Any]:
    """Return the arguments and the flags of a config's script, by name."""
    arguments, flags = (config.get("script", {}).get(key) for _, key in _ARGUMENTS)
    named = named_arguments(arguments) if isinstance(arguments, list) else {}
    return named | _flat(flags or {})


def _flat(flags: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in flags.items():
        name = f"{prefix}{key}".lstrip("-")
        flat |= _flat(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def label_of(run: RunFolder, element: int) -> str:
    """The values that set the element apart, as in `lr=0.1, width=64`. Empty if the elements are alike."""
    paths, names = _varying(run, len(run.elements))
    if element == REDUCER or not (paths or names):
        return ""
    config, uses = run.configs.of(element), Counter([*(path[-1] for path in paths), *names])
    values = {
        path[-1] if uses[path[-1]] == 1 else ".".join(map(str, path)): node_at(config, path, "-")
        for path in paths
    }
    values |= {name: arguments_in(config).get(name, "-") for name in names}
    return shortened(", ".join(f"{name}={value}" for name, value in values.items()), _MAX_LABEL)


def legend_of(run: RunFolder, element: int) -> str:
    """The name of an element's curve, as in `element 0 (lr=0.1)`.

    Where the configs are alike, the values are those that the element logged unchanged from first to last.
    """
    first = next(read_rows(run.metrics(element, 0)), dict[str, Any]()).get("values", {})
    last = latest_metrics(run, element)
    constants = (f"{name}={value}" for name, value in first.items() if last.get(name) == value)
    label = label_of(run, element) or shortened(", ".join(constants) * (first != last), _MAX_LABEL)
    return element_label(element) + (f" ({label})" if label else "")


def latest_metrics(run: RunFolder, element: int) -> dict[str, Any]:
    """The last value of each metric that rank 0 has logged lately, and of the newest evaluation."""
    values: dict[str, Any] = {}
    for line in tail(run.metrics(element, 0), 200).splitlines():
        with suppress(ValueError, TypeError, KeyError):  # The first and the last may be cut off.
            values |= json.loads(line)["values"]
    newest = [row for row in evaluated_rows(run, element) if row["values"]][-1:]
    return values | (beside(values, newest[0])["values"] if newest else {})


def describe_metrics(values: dict[str, Any], most: int = 3) -> str:
    names = sorted(values, key=lambda name: name != LOSS)[:most]
    words = (
        f"{name} {values[name]:.4g}" if isinstance(values[name], float) else f"{name} {values[name]}"
        for name in names
    )
    return ", ".join(shortened(word, 40) for word in words)


def metrics_to_plot(run: RunFolder, logged: Collection[str]) -> list[str]:
    """The loss, and each metric that is declared or evaluated. Where that leaves room, the first few others."""
    meanings, declared = meanings_of(run), job_of(run.config).metrics
    evaluated = {name for row in evaluated_rows(run, run.elements[0]) for name in row["values"]}
    known = [name for name in logged if meanings.direction(name) or name in {*declared, *evaluated}]
    others = [name for name in logged if name not in known and not meanings.is_timing(name)]
    return [*sorted(known, key=lambda name: not is_loss(name)), *others[: max(0, 3 - len(known))]]


def curves_of(run: RunFolder, element: int, rank: int = 0) -> dict[str, Curve]:
    """The curve of each number that a rank has logged, thinned to a few hundred points."""
    curves: dict[str, _Thinned] = {}
    for row in all_rows(run, element, rank):
        for name, stored in row["values"].items() if (step := position(row)) is not None else ():
            if type(value := as_number(stored)) in (int, float):
                (curves.get(name) or curves.setdefault(name, _Thinned())).add(step or 0, value)
    return {name: sorted({*each.points, *each.marked, each.last}) for name, each in curves.items()}


class _Thinned:
    """Every so many points, the last, and the first that is not finite."""

    def __init__(self) -> None:
        self.points: Curve = []
        self.marked: Curve = []
        self._count, self._stride = 0, 1

    def add(self, step: float, value: float) -> None:
        self.last = step, value
        if not self.marked and not math.isfinite(value):
            self.marked.append(self.last)
        if self._count % self._stride == 0:
            self.points.append(self.last)
        self._count += 1
        if len(self.points) > _MAX_POINTS:
            self.points, self._stride = self.points[::2], 2 * self._stride
