"""The configs of a fork or a reduction: the parent's, with overrides and with what today's code needs.

A stored config has its interpolations resolved, so an override of it would not reach the keys that refer to it.
The parent's config files are therefore read again, with and without the change, and the difference is applied.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from prefect_reprise.tasks.config.overrides import parse_override
from prefect_reprise.tasks.config.request import is_placement_key, read_configs, request_of
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.config.validation import SECTIONS
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs.launch import locate_in_copy, make_resolver
from prefect_reprise.tasks.runs.origin import Origin, origins_of
from rank_runtime.config.elements import Change, Config, Configs, changes_from, with_changes
from rank_runtime.config.schema import job_of
from rank_runtime.config.trees import dotted, node_at
from rank_runtime.errors import BadInput


@dataclass(frozen=True)
class DerivedConfigs:
    """The new run's configs, and what the user should know of them."""

    configs: Configs
    warnings: list[str]


def is_job_override(text: str) -> bool:
    return text.lstrip("+~").startswith("job.")


def derive_configs(
    origin: Origin, record: Record, stored: Configs, elements: Sequence[int], today: Path | None
) -> DerivedConfigs:
    """Return the configs of `elements`. `stored` has the overrides of `job` already.

    With a project folder as `today`, the keys that its config has gained or lost, each `_target_` and the whole
    reducer follow that config, since its code expects them.
    """
    overrides = [text for text in origin.overrides if not is_job_override(text)]
    configs, warnings = {index: stored.of(index) for index in elements}, list[str]()
    if hydra_job := stored.first.get("script", {}).get("hydra"):
        groups = hydra_job["settings"]["runtime"]["choices"]
        overrides = [_in_hydra_config(text, groups) for text in overrides]
    elif origin.overrides or today:
        with tempfile.TemporaryDirectory(prefix="reprise-parent-") as scratch:
            reader = partial(ConfigReader(record, Path(scratch)).read, elements)
            if _follow_files(configs, reader, origin.overrides, today, warnings):
                # A rerun's own overrides are in no file, so these keys may differ though the files show no change.
                keys = {key for key, _ in dotted(configs[elements[0]])}
                overrides = [
                    text for text in overrides if text.partition("=")[0] in keys and "${" not in text
                ]
    if (
        job_of(configs[elements[0]]).scheduler.num_array_jobs
        != job_of(record.folder.config).scheduler.num_array_jobs
    ):
        raise BadInput("job.scheduler.num_array_jobs cannot change, since the elements are the parent's.")
    is_whole = stored.changes is None and len(elements) == len(list(stored.indices))
    chosen = Configs(configs[elements[0]]) if is_whole else Configs.from_elements(configs.items())
    return DerivedConfigs(replace(origin, overrides=overrides).resolve_configs(chosen, {}), warnings)


def _follow_files(
    configs: dict[int, Config],
    read: Callable[[Path | None, Sequence[str]], Configs | None],
    overrides: Sequence[str],
    today: Path | None,
    warnings: list[str],
) -> bool:
    """Change `configs` as the config files would have it. Return whether the overrides have been applied so."""
    try:
        old = read(None, ())
    except BadInput as error:
        if today:
            raise BadInput(
                f"Today's config cannot be compared with the parent's, which gives: {error}"
            ) from None
        warnings.append(
            f"An override changes only its own key, since the parent's config cannot be read again: {error}"
        )
        return False
    if old and today and (new := read(today, ())):
        left = apply_difference(configs, old, new, _is_needed_by_new_code) - {
            parse_override(each).key for each in overrides
        }
        if keys := ", ".join(sorted(key for key in left if not is_placement_key(key))[:5]):
            warnings.append(
                f"Today's config has another {keys}. The run keeps its parent's, unless you override it."
            )
        old = new
    if old and overrides and (new := read(today, overrides)):
        apply_difference(configs, old, new, lambda *_: True)
    return old is not None


def _in_hydra_config(text: str, groups: Collection[str]) -> str:
    """A Hydra app's user writes `lr=1`, and the record has that key below `script.hydra.config`."""
    override = parse_override(text)
    if override.key in groups and isinstance(override.value, str) and override.prefix != "~":
        raise BadInput(
            f"{text}: the parent's config is already composed, so it cannot take another option of the group "
            f"{override.key}. Override single values in it instead."
        )
    if override.key.partition(".")[0] in SECTIONS:
        return text
    return f"{override.prefix}script.hydra.config.{text.removeprefix(override.prefix)}"


class ConfigReader:
    """Resolves a run's command line again, in its snapshot or in today's project."""

    def __init__(self, record: Record, scratch: Path) -> None:
        self._run, self._snapshot = record.folder, record.folder.code
        self._origins = origins_of(self._run)
        self._resolver = cache(partial(make_resolver, site=Site()))  # So that `${now:}` stays the same.
        if not self._snapshot.is_dir():
            record.unpack_code(scratch)
            self._snapshot = scratch

    def origin_of(self, element: int) -> tuple[int, list[str]]:
        return self._origins.get(element, (element, []))

    def read(self, elements: Sequence[int], today: Path | None, overrides: Sequence[str]) -> Configs | None:
        """Return None if another command than `reprise run` has made the run."""
        facts = self._run.facts
        project = Path(facts.live_root, facts.start_folder)
        if not (request := request_of(self._run, today or project)):
            return None
        in_snapshot = locate_in_copy(self._snapshot, Path(facts.live_root), project)

        def locate(name: str) -> Path:
            # The sweep file is always the parent's, or an index would stand for another element.
            return today / name if today and name != request.array else in_snapshot(name)

        groups: dict[tuple[str, ...], dict[int, int]] = defaultdict(dict)
        for element in elements:
            launched, added = self.origin_of(element)
            groups[tuple(added)][element] = launched
        found: dict[int, Config] = {}
        for own, members in groups.items():
            subset = list(members.values()) if request.elements_differ else ()
            asked = replace(request, overrides=[*request.overrides, *own, *overrides], subset=subset)
            resolver = self._resolver(request.default_name, project_dir=request.project)
            configs = read_configs(asked, locate, resolver)[0]
            found |= {element: configs.of(launched) for element, launched in members.items()}
        return Configs.from_elements(found.items())


def _is_needed_by_new_code(change: Change, old: Config) -> bool:
    *sections, key = change["path"]
    if sections[:1] == ["job"] and sections[:2] != ["job", "env"]:
        return False
    is_new = key not in node_at(old, sections)
    return is_new or "value" not in change or key == "_target_" or change["path"][0] == "reducer"


def apply_difference(
    configs: dict[int, Config], old: Configs, new: Configs, is_wanted: Callable[[Change, Config], bool]
) -> set[str]:
    """Make the wanted changes from `old` to `new` and return the keys of the unwanted ones."""
    left = set()
    for index, config in configs.items():
        before, after = old.of(index), new.of(index)
        for change in changes_from(before, after, by_key=True):
            *sections, key = change["path"]
            if not is_wanted(change, before):
                left.add(".".join(map(str, change["path"])))
            elif isinstance(node := node_at(config, sections), dict) and ("value" in change or key in node):
                configs[index] = config = with_changes(config, [change])
    return left
