"""Finding what can be deleted from run folders without loss, and deleting it."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from prefect_reprise.tasks.bisection.folder import BisectionFolder
from prefect_reprise.tasks.config.inline_secrets import forget_inline_secrets
from prefect_reprise.tasks.find import (
    find_run_exactly,
    is_of_this_project,
    known_runs,
    look_up_run,
    remove_from_index,
    user_name,
)
from prefect_reprise.tasks.models.verdict import Answer, verdict_of
from prefect_reprise.tasks.publish import store_of
from prefect_reprise.tasks.records import Record, StoredRecord, is_address
from prefect_reprise.tasks.runs.history import baseline_of
from prefect_reprise.tasks.status.summary import status
from rank_runtime.config.schema import job_of
from rank_runtime.config.trees import dotted
from rank_runtime.errors import BadInput, RepriseError, Unverifiable
from rank_runtime.outputs import contents, digests
from rank_runtime.outputs.written import all_outputs
from rank_runtime.record.checkpoints import CheckpointFolder
from rank_runtime.record.files import files_under, read_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.s3 import receipts


@dataclass(frozen=True)
class Item:
    """Folders of one kind in one run."""

    run_id: str
    what: str
    paths: list[Path]
    size: int
    is_whole_run: bool = False


def whole_runs(names: Sequence[str]) -> list[Item]:
    """Return the folders of the named runs, or raise BadInput if one is still going."""
    runs = {run.root: run for run in map(find_run_exactly, names)}.values()
    for run in filter(_is_live, runs):
        raise BadInput(f"Run {run.facts.run_id} may still be running. Stop it first, with `reprise cancel`.")
    baselines, in_use = _Baselines(), _paths_in_use()
    for run in runs:
        if user := _user_of(run.root, run, in_use):
            raise BadInput(
                f"Run {user} is still going, and reads from {run.facts.run_id}. Wait for it to end."
            )
    return [
        replace(
            _item(run.facts.run_id, f"the whole run, {_what_is_lost(run, baselines)}", [run.root]),
            is_whole_run=True,
        )
        for run in runs
    ]


def _what_is_lost(run: RunFolder, baselines: "_Baselines") -> str:
    try:
        copy = "which is on S3 too" if _is_on_s3(run) else "of which there is no other whole copy"
    except RepriseError:
        copy = "whose copy on S3 could not be checked"
    if outside := {
        each.path for each in all_outputs(run) if each.path and not each.path.is_relative_to(run.root)
    }:
        copy += f" (the {len(outside)} file(s) that it wrote outside its folder stay)"
    return f"{copy}, and which is its job's baseline" if baselines.may_include(run) else copy


def _is_on_s3(run: RunFolder) -> bool:
    """Ask S3 for the manifest, and for the size and the stored digest of each file that the folder has."""
    if not run.facts.record or receipts.unsynced(run):
        return False
    store, files = store_of(Ledger(run)), contents.all_files(run)
    own = (path for folder in (run.own_copies, run.replaced) for path in files_under(folder))
    if any(not path.is_symlink() for path in set(own).difference(files)):
        return False

    def is_stored(path: Path) -> bool:
        url = f"{run.facts.record}/{digests.object_name(contents.name_in_record(run, path))}"
        return store.has(url, receipts.synced_digest(run, path) or "", path.stat().st_size)

    with ThreadPoolExecutor(8) as pool:
        return bool(store.digest(f"{run.facts.record}/{receipts.MANIFEST}")) and all(
            pool.map(is_stored, files)
        )


def _paths_in_use() -> dict[Path, RunFolder]:
    """Return what the live runs read, each path with one that does."""
    in_use: dict[Path, RunFolder] = {}
    for run in known_runs(Path("runs")):
        awaits_verdict = run.facts.gets_verdict and not run.verdict_file.exists()
        if (awaits_verdict or not Ledger(run).run_state().is_final) and _is_live(run):
            others = [run.facts.rerun.original] if run.facts.rerun else []
            others += [str(run.facts.parent)] if run.facts.is_reduction else []
            if run.facts.is_replay and (bisection := BisectionFolder(run.root.parents[1])).plan_file.exists():
                others += [bisection.plan[side]["name"] for side in ("good", "bad")]
            values = (str(value) for _, value in dotted([run.config, run.configs.changes or {}]))
            paths = [each["path"] for each in Record(run).inputs.values()]
            paths += [
                path
                for value in values
                if (path := value.rpartition("=")[2]).startswith("/") and path.isprintable()
            ]
            paths += [other.root for name in others if (other := look_up_run(name))]
            in_use |= {Path(os.path.realpath(path)): run for path in paths}
    return in_use


def _user_of(path: Path, owner: RunFolder, in_use: dict[Path, RunFolder]) -> str | None:
    """Return the id of a live run that reads `path`, something in it, or a folder of its `owner` that holds it."""
    for used, run in in_use.items():
        if used.is_relative_to(path) or (path.is_relative_to(used) and used.is_relative_to(owner.root)):
            return run.facts.run_id
    return None


def leftovers(*, all_projects: bool) -> list[Item]:
    """Return what the user's runs no longer need. A run that is live, or is a baseline, is left whole."""
    runs = [run for run in known_runs(Path("runs")) if all_projects or is_of_this_project(run)]
    own, baselines = [run for run in runs if run.facts.user == user_name()], _Baselines()
    items, in_use = [], _paths_in_use()
    for run in (run for run in own if not run.facts.is_replay):
        unused = (
            (what, [p for p in paths if not _user_of(p, run, in_use)]) for what, paths in _leftovers_of(run)
        )
        found = [_item(run.facts.run_id, what, paths) for what, paths in unused if paths]
        items += found if found and not _is_live(run) and not baselines.may_include(run) else []
    for root in sorted({run.root.parents[1] for run in own if run.facts.is_replay}):
        if (folder := BisectionFolder(root)).result_file.exists() and read_json(folder.result_file)["cause"]:
            items.append(
                _item(
                    root.name,
                    "a finished bisection's trials",
                    [folder.trials, *map(folder.fetched, ("good", "bad"))],
                )
            )
    return items


def _leftovers_of(run: RunFolder) -> Iterator[tuple[str, list[Path]]]:
    abandoned = [f"{run.all_checkpoints.name}/*/{name}-*" for name in ("unfinished", "damaged")]
    abandoned += [f"work/*/{name}-*" for name in ("before-attempt", "draft")] + ["work/spare-*"]
    has_succeeded = Ledger(run).run_state() is State.SUCCEEDED
    # A script that has started over, and then failed, may have its only model in an earlier attempt's folder.
    patterns = abandoned if has_succeeded else abandoned[:1]
    yield "abandoned attempts", [path for pattern in patterns for path in sorted(run.root.glob(pattern))]
    if not has_succeeded:  # A resume falls back on an older checkpoint if the newest is damaged.
        return
    verdict = verdict_of(run)
    folders = list(map(run.checkpoints, run.elements_and_reducer))
    if (
        verdict
        and verdict.answer is Answer.IDENTICAL
        and _has_its_original(run)
        and _original_has_checkpoints(run)
    ):
        yield (
            "checkpoints that repeat the original's",
            [each.at(step) for each in folders for step in each.steps()],
        )
    else:
        yield "old checkpoints", [each.at(step) for each in folders for step in _old_steps(each)]
    if verdict:
        copies = [run.replays, *([run.original] if _has_its_original(run) else [])]
        yield "a rerun's replays, and its copy of the original", list(filter(Path.exists, copies))


def _old_steps(checkpoints: CheckpointFolder) -> list[int]:
    """All but the newest, and the newest without NaN. None at all unless the newest is whole."""
    steps = checkpoints.steps()
    if len(steps) < 2 or not digests.is_whole(checkpoints.at(steps[-1])):
        return []
    readable = (step for step in steps if digests.of_checkpoint(checkpoints.at(step)))
    finite = [
        s for s in readable if read_json(checkpoints.at(s) / checkpoints.MANIFEST).get("is_finite", True)
    ]
    return [step for step in steps[:-1] if [step] != finite[-1:]]


def _has_its_original(rerun: RunFolder) -> bool:
    """False if the rerun may hold the only copy. Its original may itself be a rerun that is being cleaned."""
    assert rerun.facts.rerun is not None
    name = rerun.facts.rerun.original
    if original := look_up_run(name):
        return not original.facts.rerun
    with suppress(RepriseError):
        return is_address(name) and not StoredRecord(name, job_of(rerun.config).store.credentials).facts.rerun
    return False


def _original_has_checkpoints(rerun: RunFolder) -> bool:
    """False if the original's folder is here, and has lost the last checkpoint of an element."""
    assert rerun.facts.rerun is not None
    if rerun.facts.part.leaves_out_steps or not (original := look_up_run(rerun.facts.rerun.original)):
        return True
    last = ((each, steps[-1]) for each in rerun.elements if (steps := rerun.checkpoints(each).steps()))
    return all(digests.is_whole(original.checkpoints(element).at(step)) for element, step in last)


def _is_live(run: RunFolder) -> bool:
    """If Slurm does not answer, a run that has not ended counts as live."""
    summary = status(run)
    is_over = summary.state.is_final or summary.needs_resume
    return bool(summary.has_flow or summary.jobs or not is_over)


class _Baselines:
    """Asks for each job's baseline once."""

    def __init__(self) -> None:
        self._by_history: dict[tuple[str | None, ...], str | None] = {}

    def may_include(self, run: RunFolder) -> bool:
        """True too if the job's history cannot be read."""
        job = job_of(run.config).model_copy(update={"run_dir": str(run.root.parent)})
        if (key := (job.store.url, job.run_dir, job.path)) not in self._by_history:
            try:
                self._by_history[key] = baseline_of(job)
            except RepriseError as error:
                self._by_history[key] = "" if isinstance(error, Unverifiable) else None
        return self._by_history[key] in (None, run.facts.record or str(run.root))


def _item(run_id: str, what: str, paths: list[Path]) -> Item:
    stats = (file.lstat() for path in paths for file in files_under(path))
    counts = Counter((stat.st_ino, stat.st_nlink, stat.st_size) for stat in stats)
    # A file with a name elsewhere, such as a checkpoint that a fork has started from, frees nothing.
    return Item(
        run_id, what, paths, sum(size for (_, names, size), count in counts.items() if count == names)
    )


def delete(items: Iterable[Item]) -> None:
    """Delete the folders. Links in them, such as those to inputs, are not followed."""
    for path, is_run in ((path, item.is_whole_run) for item in items for path in item.paths if path.exists()):
        run = RunFolder(path)
        try:
            if is_run:
                forget_inline_secrets(run)
            # The file that marks it as whole goes first, so that half of it is never taken for the whole.
            for marker in (run.facts_file, path / CheckpointFolder.MANIFEST):
                marker.unlink(missing_ok=True)
            shutil.rmtree(path)
        except OSError as error:
            raise RepriseError(f"{path} could not be deleted whole: {error}") from None
        if is_run:
            remove_from_index(run)
