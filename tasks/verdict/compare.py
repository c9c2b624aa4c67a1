"""From two records to a verdict."""

import math

from rank_runtime.record.binding import job_of
from rank_runtime.record.folder import REDUCER
from tasks.reruns.records import Record
from tasks.verdict.changes import find_changes
from tasks.verdict.files import compare_files
from tasks.verdict.rules import Rules
from tasks.verdict.steps import Window, compare_steps
from tasks.verdict.verdict import Answer, Divergence, Verdict


def compare(first: Record, second: Record, tolerance: float | None = None) -> Verdict:
    before, after = first.folder, second.folder
    jobs = [job_of(run.config) for run in (before, after)]
    rules = Rules([pattern for job in jobs for pattern in job.verify.ignore], tolerance)
    unfinished = [each.summary for each in (first, second) if each.summary["state"] != "succeeded"]
    window = _window(first, second, have_finished=not unfinished)
    in_both = set(before.elements_and_reducer)
    elements = [element for element in after.elements_and_reducer if element in in_both]

    divergence: Divergence | None = None
    steps: set[float] = set()
    silent = []
    for element in elements:
        known = rules.evidence.total()
        num_ranks = min(job.shape(for_reducer=element == REDUCER).world_size for job in jobs)
        divergence, shared = compare_steps(before, after, element, num_ranks, window, rules)
        if not divergence and window.is_whole:
            divergence = compare_files(before, after, element, rules)
        if divergence:
            break
        steps |= shared
        if element != REDUCER and rules.evidence.total() == known:
            silent.append(element)
    if not divergence and window.is_whole:
        known = rules.evidence.total()
        divergence = compare_files(before, after, None, rules)
        if rules.evidence.total() > known:  # Which element wrote which result is not known.
            silent.clear()

    changes = find_changes(before, after)
    if divergence:
        return Verdict(Answer.DIVERGED, divergence.describe(), divergence, changes)
    covered = _describe_coverage(rules, steps, window, len(set(elements) - {REDUCER}))
    if unfinished:
        run = unfinished[-1]
        reason = f"run {run['run_id']} has not succeeded ({run['reason'] or run['state']})"
    elif before.facts.is_live or after.facts.is_live:
        reason = "a run used the live tree, so its code is not known"
    elif rules.incomparable:
        reason = (
            f"one run hashed {min(rules.incomparable)} on a GPU and the other on the host, so only their norms "
            "could be compared, and those agree. Use `reprise rerun`, which hashes as its original did, or --tolerance"
        )
    elif silent or not rules.evidence.total():
        where = f" in element {silent[0]}" if rules.evidence.total() else ""
        reason = f"there is nothing to compare{where}. Use rt.log or rt.track, or write results"
    elif (before.facts.num_elements, before.facts.subset) != (after.facts.num_elements, after.facts.subset):
        reason = "the runs agree where both have elements, but one has more"
    elif tolerance is None and len({job.scheduler.world_size for job in jobs}) > 1:
        reason = "the runs agree where both have ranks, but one has more"
    elif window.is_whole and before.facts.has_reducer != after.facts.has_reducer:
        reason = "the elements agree, but only one run has a reducer"
    elif tolerance is None:
        return Verdict(Answer.IDENTICAL, changes=changes, covered=covered)
    else:
        return Verdict(Answer.CLOSE, f"within a relative tolerance of {tolerance:g}", None, changes, covered)
    return Verdict(Answer.UNVERIFIABLE, reason, None, changes, covered)


def _window(*records: Record, have_finished: bool) -> Window:
    reruns = [rerun for record in records if (rerun := record.folder.facts.rerun) and rerun.is_partial]
    return Window(
        first=max((rerun.first_step for rerun in reruns), default=0),
        end=min((rerun.end_step for rerun in reruns if rerun.end_step is not None), default=math.inf),
        is_whole=have_finished and not reruns,
        has_every_step=have_finished,
    )


def _describe_coverage(rules: Rules, steps: set[float], window: Window, num_elements: int) -> str | None:
    if not rules.evidence.total():
        return None
    counts = ", ".join(f"{count} {kind}" for kind, count in rules.evidence.items() if count)
    span = f"steps {min(steps)} to {max(steps)} of " if steps else ""
    extent = "the whole run" if window.is_whole else "only a part of the run, and no files"
    return f"{extent}: {span}{num_elements} element(s); {counts}"
