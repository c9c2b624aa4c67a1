"""From two records to a verdict."""

import math
import re
from collections.abc import Sequence

from prefect_reprise.tasks.outputs.outputs import OutputScan, is_shared, outputs_of
from prefect_reprise.tasks.reruns.records import Record
from prefect_reprise.tasks.verify.account import Account
from prefect_reprise.tasks.verify.causes import likely_cause, rows_of
from prefect_reprise.tasks.verify.changes import find_changes
from prefect_reprise.tasks.verify.files import compare_own_files
from prefect_reprise.tasks.verify.rules import Rules
from prefect_reprise.tasks.verify.shared_files import compare_shared_files, paired_places
from prefect_reprise.tasks.verify.steps import Window, compare_steps
from prefect_reprise.tasks.verify.translation import Translation
from prefect_reprise.tasks.verify.verdict import Answer, Divergence, Verdict
from rank_runtime.config.ignore_patterns import is_about_the_machine
from rank_runtime.config.paths import remap_paths
from rank_runtime.config.schema import job_of
from rank_runtime.record.folder import REDUCER, RunFolder

_MAX_LISTED = 10


def compare(
    first: Record, second: Record, tolerance: float | None = None, ignore: Sequence[str] = ()
) -> Verdict:
    before, after = first.folder, second.folder
    jobs = [job_of(run.config) for run in (before, after)]
    patterns = [*(pattern for job in jobs for pattern in job.verify.ignore), *ignore]
    account = Account(patterns, Rules(tolerance), Translation(before, after))
    window = _window(first, second)
    shared_paths = list(dict.fromkeys(place for job in jobs for place in job.verify.shared_paths))
    outsides = _outside(first, shared_paths), _outside(second, shared_paths)
    for old, new in paired_places(*outsides):
        account.translation.add(old.path, new.path)
        account.translation.add(_as_the_code_saw(old.place, before), _as_the_code_saw(new.place, after))
    in_both = set(before.elements_and_reducer)
    elements = [element for element in after.elements_and_reducer if element in in_both]
    steps: set[float] = set()
    for element in elements:
        num_ranks = min(job.shape(for_reducer=element == REDUCER).world_size for job in jobs)
        steps |= compare_steps(before, after, element, num_ranks, window, account)
        if window.is_whole:
            compare_own_files(before, after, element, account)
    if window.is_whole:
        compare_shared_files(before, after, outsides, account)
    for place in shared_paths:
        account.ignored["job.verify.shared_paths"].add(place)

    elements = [element for element in elements if element != REDUCER]
    differences = sorted(account.differences, key=_is_mere_timing)
    changes = find_changes(before, after)
    trained_state = _trained_state(account)
    if differences:
        answer, reason = Answer.DIVERGED, differences[0].describe()
    elif doubt := _reason_for_doubt(first, second, elements, window, account):
        answer, reason = Answer.UNVERIFIABLE, doubt
    elif tolerance is None:
        answer, reason = Answer.IDENTICAL, None
    else:
        answer, reason = Answer.CLOSE, f"within a relative tolerance of {tolerance:g}"
    return Verdict(
        answer,
        reason,
        first_divergence=next(iter(differences), None),
        changes=changes,
        covered=_describe_coverage(account, steps, window, len(elements)),
        trained_state=trained_state,
        differences=_a_few(differences),
        num_differences=len(differences),
        likely_cause=likely_cause(first, second, differences[0], changes) if differences else None,
        compared=dict(+account.compared),
        ignored={why: _first_few(sorted(names)) for why, names in account.ignored.items()},
        unseen=_first_few(list(account.unseen)),
        suggested_ignore=_suggested_ignore(account) if trained_state != Answer.DIVERGED else None,
    )


def _outside(record: Record, shared_paths: list[str]) -> OutputScan:
    found = outputs_of(record.folder, record.end, {})
    return OutputScan(
        [each for each in found.outputs if not is_shared(each.place, shared_paths)], found.too_large
    )


def _as_the_code_saw(place: str, run: RunFolder) -> str:
    return remap_paths(place, run.facts.rerun.own_places) if run.facts.rerun else place


def _is_mere_timing(found: Divergence) -> bool:
    return not found.is_trained_state and is_about_the_machine(
        found.name.rpartition("/")[2] if found.kind == "file" else found.name
    )


def _trained_state(account: Account) -> str:
    if any(each.is_trained_state for each in account.differences):
        return str(Answer.DIVERGED)
    if not account.with_trained_state or account.lacks_trained_state:
        return str(Answer.UNVERIFIABLE)
    return str(Answer.IDENTICAL if account.rules.tolerance is None else Answer.CLOSE)


def _a_few(differences: list[Divergence]) -> list[Divergence]:
    """The first, then those of the trained state, and then the rest. A model's many tensors leave room for those."""
    state, rest = (
        [each for each in differences[1:] if each.is_trained_state is wanted] for wanted in (True, False)
    )
    num_of_state = max(_MAX_LISTED // 2, _MAX_LISTED - 1 - len(rest))
    return [*differences[:1], *state[:num_of_state], *rest][:_MAX_LISTED]


def _first_few(names: list[str]) -> list[str]:
    rest = len(names) - _MAX_LISTED
    return [*names[:_MAX_LISTED], *([f"and {rest} more"] if rest > 0 else [])]


def _suggested_ignore(account: Account) -> list[str] | None:
    """The value of `job.verify.ignore` that would leave out all that differs."""

    def pattern(found: Divergence) -> str:
        name = re.sub(r"[*?[]", r"[\g<0>]", found.name)
        if found.kind != "file":
            return f"generators/{name}" if found.kind == "generator" else name
        if ".tfevents." in name:
            return "*.tfevents.*"
        # An index in a list, a time or a process id may be another in the next run.
        return (
            name.rpartition("/")[2]
            if _is_mere_timing(found)
            else re.sub(r"(?<=/)\d+(?=/)|\d{4,}", "[0-9]*", name)
        )

    new = list(dict.fromkeys(map(pattern, account.differences)))
    is_possible = 0 < len(new) <= 3 * _MAX_LISTED and all(each.kind != "step" for each in account.differences)
    return [*account.patterns, *new] if is_possible else None


def _reason_for_doubt(
    first: Record, second: Record, elements: list[int], window: Window, account: Account
) -> str | None:
    """Why runs that differ in nothing are still not the same."""
    before, after = first.folder.facts, second.folder.facts
    for run in (record.summary for record in (second, first) if record.summary["state"] != "succeeded"):
        return f"run {run['run_id']} has not succeeded ({run['reason'] or run['state']})"
    if before.is_live or after.is_live:
        return "a run used the live tree, so its code is not known"
    if account.doubt:
        return f"all that could be compared agrees, but this could not be: {account.doubt}"
    if (silent := [element for element in elements if element not in account.with_evidence]) or not elements:
        others = f" and {len(silent) - 1} more" if len(silent) > 1 else ""
        where = f" in element {silent[0]}{others}" if silent and account.compared.total() else ""
        return f"there is nothing to compare{where}. Use rt.log or rt.track, or write results that name their element"
    if None not in account.with_trained_state and account.with_lone_weights - account.with_trained_state:
        return "the runs have no checkpoint of the same name, and no other evidence of their trained state"
    if (before.num_elements, before.subset) != (after.num_elements, after.subset):
        return "the runs agree where both have elements, but one has more"
    world_sizes = {job_of(record.folder.config).scheduler.world_size for record in (first, second)}
    if account.rules.tolerance is None and len(world_sizes) > 1:
        return "the runs agree where both have ranks, but one has more"
    if window.is_whole and before.has_reducer != after.has_reducer:
        return "the elements agree, but only one run has a reducer"
    if after.rerun and after.rerun.interrupt_at is not None and not after.rerun.replay:
        return _doubt_about_resuming(second, after.rerun.interrupt_at)
    return None


def _doubt_about_resuming(rerun: Record, step: int) -> str | None:
    restarts = [restart for row in rows_of(rerun).values() for restart in row.get("restarts", ())]
    if not restarts:
        return f"the runs agree, but the rerun was never interrupted: rank 0 did not log step {step} or a later one"
    if all(restart["step"] == 0 for restart in restarts):
        return "the runs agree, but the rerun started over and did not resume, since it tracks nothing"
    return None


def _window(*records: Record) -> Window:
    have_finished = all(record.summary["state"] == "succeeded" for record in records)
    reruns = [rerun for record in records if (rerun := record.folder.facts.rerun) and rerun.is_partial]
    return Window(
        first=max((rerun.first_step for rerun in reruns), default=0),
        end=min((rerun.end_step for rerun in reruns if rerun.end_step is not None), default=math.inf),
        is_whole=have_finished and not reruns,
        has_every_step=have_finished,
    )


def _describe_coverage(account: Account, steps: set[float], window: Window, num_elements: int) -> str | None:
    if not account.compared.total():
        return None
    kinds = [kind for kind in ("logged values", "tensor digests", "files") if account.compared[kind]]
    counts = ", ".join(f"{account.compared[kind]} {kind}" for kind in kinds or +account.compared)
    span = f"steps {min(steps)} to {max(steps)} of " if steps else ""
    extent = "the whole run" if window.is_whole else "only a part of the run, and no files"
    return f"{extent}: {span}{num_elements} element(s); {counts}"
