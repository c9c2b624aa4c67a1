"""Merging config layers. A layer is a partial config from a file, a sweep entry or the command line."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.config.yaml_files import parse_yaml, read_text
from rank_runtime.config.trees import OPTIONS, REPEAT, is_split
from rank_runtime.errors import BadInput

_SECTIONS = (
    *("job", "runner", "script", "job.scheduler", "job.scheduler.slurm"),
    *("job.env", "job.recovery", "job.code", "job.store", "job.verify"),
)


def merge_layer(lower: Any, upper: Any, path: str = "") -> Any:
    """Return `upper` merged into `lower`. Every file, sweep entry and override is merged by this function.

    Mappings are merged key by key. A list is replaced whole, unless `upper` names items by their index. `upper` must
    have its dotted keys expanded. `path` is the key of both values, for error messages.
    """
    if not isinstance(upper, dict):
        return upper
    if upper.keys() & {OPTIONS, REPEAT}:
        # The two keys of a split may come from different layers. Otherwise a split replaces what was there.
        has_only_split_keys = isinstance(lower, dict) and lower.keys() <= {OPTIONS, REPEAT}
        return lower | upper if has_only_split_keys and not (is_split(lower) and is_split(upper)) else upper
    if is_split(lower):
        if not all(isinstance(option, dict) for option in lower[OPTIONS]):
            return upper
        return lower | {OPTIONS: [merge_layer(option, upper, path) for option in lower[OPTIONS]]}
    if isinstance(lower, str) and lower.startswith("${") and "_target_" not in upper:
        raise BadInput(f"{path} is {lower}, so its keys cannot be set one by one. Set them where it points.")
    if isinstance(lower, list) and upper and all(str(key).isdecimal() for key in upper):
        if (last := max(map(int, upper))) >= len(lower):
            raise BadInput(
                f"{path}.{last}: the list has {len(lower)} items. To add one, give the whole list."
            )
        return list(merge_layer(dict(enumerate(lower)), upper, path).values())
    if not isinstance(lower, dict):
        return upper
    changes = _match_keys(lower, upper).items()
    return lower | {
        key: merge_layer(lower.get(key), value, f"{path}.{key}".lstrip(".")) for key, value in changes
    }


def _match_keys(lower: dict[Any, Any], upper: dict[Any, Any]) -> dict[Any, Any]:
    """Return `upper` with its keys spelt as in `lower`.

    Expanding dotted keys turns the key 0 into the string `0`, and the key `enc.w` into two levels. This undoes
    both where `lower` has such a key.
    """
    upper = copy.deepcopy(upper)
    for key in lower:
        if key not in upper and (found := _pop_nested(upper, str(key).split("."))):
            upper[key] = found[0]
    return upper


def _pop_nested(node: Any, keys: list[str]) -> list[Any]:
    """Remove the value at `keys`, and any mappings that this empties. Return `[value]`, or `[]` if there is none."""
    first, *rest = keys
    if not isinstance(node, dict) or first not in node:
        return []
    found = _pop_nested(node[first], rest) if rest else [node[first]]
    if found and not (rest and node[first]):
        del node[first]
    return found


def as_layer(content: dict[str, Any]) -> dict[str, Any]:
    """Return what a user wrote in the form that `merge_layer` takes.

    A section whose lines are all commented out reads as null. It is dropped, so that it erases nothing.
    """
    layer: dict[str, Any] = expand_dotted_keys(content)
    for section in _SECTIONS:
        *parents, name = section.split(".")
        node: Any = layer
        for each in parents:
            node = node.get(each) if isinstance(node, dict) else None
        if isinstance(node, dict) and node.get(name, True) is None:
            del node[name]
    return layer


def expand_dotted_keys(layer: Any) -> Any:
    """Return `layer` with `{a.b: 1}` turned into `{a: {b: 1}}`, at every level."""
    if not isinstance(layer, dict):
        return layer
    result: dict[Any, Any] = {}
    for key, value in layer.items():
        *sections, last = key.split(".") if isinstance(key, str) else [key]
        node = result
        for section in sections:
            if not isinstance(node.setdefault(section, {}), dict):
                raise BadInput(
                    f"{key} is given beside {section}: {node[section]!r}, which has no keys. Keep one."
                )
            node = node[section]
        value = expand_dotted_keys(value)
        are_sections = isinstance(node.get(last), dict) and isinstance(value, dict)
        node[last] = merge_layer(node[last], value) if are_sections else value
    return result


def read_layer(path: Path) -> dict[str, Any]:
    """Read a YAML file as a layer."""
    content = parse_yaml(read_text(path), path)
    if not isinstance(content, dict | None):
        raise BadInput(f"{path} holds no keys. A config has lines such as `runner.lr: 0.1`.")
    return as_layer(content or {})


def added_keys(lower: dict[str, Any], upper: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted keys that `upper` has and `lower` lacks, which may be misspelt.

    Keys of `job` are skipped, since the schema checks those, and so are flags, which the script checks.
    """
    for key, value in _match_keys(lower, upper).items():
        if f"{prefix}{key}" in ("job", "script.flags") or is_split(lower) or is_split(upper):
            continue
        if key not in lower:
            yield f"{prefix}{key}"
        elif isinstance(value, dict) and isinstance(lower[key], dict):
            yield from added_keys(lower[key], value, f"{prefix}{key}.")
