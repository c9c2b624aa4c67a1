"""The configs of trials: the bad run's, with some of the values that decide the result taken from elsewhere."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from prefect_reprise.tasks.config.request import is_placement_key, read_configs, request_of
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.runs.launch import locate_in_copy, make_resolver
from rank_runtime.config.elements import Change, Config, changes_from, with_changes
from rank_runtime.config.trees import node_at
from rank_runtime.errors import BadInput
from rank_runtime.record.folder import RunFolder

ElementConfigs = dict[int, Config]
"""The config of each element that a trial trains."""
_SEARCHED_ELSEWHERE = ("job.scheduler.environment", "job.inputs", "job.code")


def _key_of(change: Change) -> str:
    return ".".join(map(str, change["path"]))


def _changes(old: Config, new: Config) -> list[Change]:
    changes = changes_from(old, new)
    return [
        each
        for each in changes
        if not is_placement_key(_key_of(each)) and not _key_of(each).startswith(_SEARCHED_ELSEWHERE)
    ]


def changed_values(old: ElementConfigs, new: ElementConfigs) -> dict[str, str]:
    """Return a line for each key that differs and can change the result, by the dotted key."""

    return {
        (
            key := _key_of(each)
        ): f"{key}: {node_at(old[element], each['path'], 'none')} -> {each.get('value', 'none')}"
        for element in old
        for each in _changes(old[element], new[element])
    }


def moved(
    base: ElementConfigs, old: ElementConfigs, new: ElementConfigs, keys: Collection[str] | None = None
) -> ElementConfigs:
    """Return `base` with the changes from `old` to `new`: all that can change the result, or those of `keys`."""
    return {
        element: with_changes(
            config,
            [each for each in _changes(old[element], new[element]) if keys is None or _key_of(each) in keys],
        )
        for element, config in base.items()
    }


def resolve_in_tree(run: RunFolder, tree: Path, elements: Sequence[int]) -> ElementConfigs | None:
    """Return the configs that the run's command line gives with another copy of the project, if it gives any."""
    project = Path(run.facts.live_root, run.facts.start_folder)
    if not (request := request_of(run, project)):
        return None
    locate = locate_in_copy(tree, Path(run.facts.live_root), project)
    with suppress(BadInput):
        configs, _ = read_configs(request, locate, make_resolver(request.default_name, Site(), project))
        return {element: configs.of(element) for element in elements}
    return None
