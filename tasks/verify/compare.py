"""Comparing the records of two runs, and deciding the verdict."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from prefect_reprise.tasks.models.verdict import Answer, Divergence, Verdict
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.status.values import meanings_of
from prefect_reprise.tasks.verify.causes import likely_cause, restarts_in
from prefect_reprise.tasks.verify.changes import find_changes
from prefect_reprise.tasks.verify.comparison import Comparison, ValueComparer
from prefect_reprise.tasks.verify.contents import trackers
from prefect_reprise.tasks.verify.files import compare_own_files
from prefect_reprise.tasks.verify.normalize import CHANCE, TIME, Normalizer
from prefect_reprise.tasks.verify.shared_files import add_changed_paths, compare_shared_files
from prefect_reprise.tasks.verify.step_rows import StepRange
from prefect_reprise.tasks.verify.steps import compare_evaluations, compare_steps
from rank_runtime.config.elements import REDUCER, Stage
from rank_runtime.config.schema import job_of
from rank_runtime.outputs.written import all_outputs
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder
from rank_runtime.wording import first_few

_MAX_LISTED = 10
_SETTINGS_OF = {"Lightning": "hparams.yaml", "transformers": "training_args.bin"}
"""The file in which each framework repeats its settings, with the addresses of objects and the process's own."""


def compare(
    first: Record,
    second: Record,
    tolerance: float | None = None,
    ignore: Sequence[str] = (),
    *,
    only_training: bool = False,
) -> Verdict:
    """Compare the runs' steps and files, and return the verdict.

    Any difference makes it "diverged". With none, it is "unverifiable" if evidence is missing, and otherwise
    "identical", or "close" under a tolerance. `ignore` adds to the patterns of `job.verify.ignore`.

    `only_training` is for runs of different code. It leaves out files, and metrics that only one run logs.
    """
    before, after = first.folder, second.folder
    jobs = [job_of(run.config) for run in (before, after)]
    patterns = [*(pattern for job in jobs for pattern in job.verify.ignore), *ignore]
    comparison = Comparison(
        [*patterns, *_files_of_settings(before, after)],
        ValueComparer(tolerance),
        Normalizer(before, after),
        meanings_of(before, after),
        only_training=only_training,
    )
    step_range = _step_range(first, second)
    shared_paths = list(dict.fromkeys(place for job in jobs for place in job.verify.shared_paths))
    add_changed_paths(before, after, comparison.normalizer)
    in_both = set(before.elements_and_reducer)
    elements = [element for element in after.elements_and_reducer if element in in_both]
    steps: set[float] = set()
    has_files = step_range.is_whole and not only_training
    for run in (before, after) if has_files else ():
        comparison.normalizer.add_chance(trackers.wandb_ids([each.name for each in all_outputs(run)]))
    for element in elements:
        num_ranks = min(job.shape(Stage.of(element)).world_size for job in jobs)
        # A fork has no rows of the steps that its parent took.
        first_step = max(step_range.first, *(run.facts.first_step_of(element) for run in (before, after)))
        steps |= compare_steps(
            before, after, element, num_ranks, replace(step_range, first=first_step), comparison
        )
        if step_range.is_whole:
            compare_evaluations(before, after, element, comparison)
        if has_files:
            compare_own_files(before, after, element, comparison)
    if has_files:
        compare_shared_files(first, second, shared_paths, comparison)
    for place in shared_paths:
        comparison.ignored["job.verify.shared_paths"].add(place)

    elements = [element for element in elements if element != REDUCER]
    differences = _causes_first(comparison)
    changes = [*find_changes(before, after), *(restarts_in(first, second) if differences else ())]
    trained_state = _trained_state(comparison)
    if differences:
        answer, reason = Answer.DIVERGED, differences[0].text
    elif blocker := _why_unverifiable(first, second, elements, step_range, comparison):
        answer, reason = Answer.UNVERIFIABLE, blocker
    elif tolerance is None:
        answer, reason = Answer.IDENTICAL, None
    else:
        answer, reason = Answer.CLOSE, f"within a relative tolerance of {tolerance:g}"
    return Verdict(
        answer=answer,
        reason=reason,
        first_divergence=next(iter(differences), None),
        changes=changes,
        covered=_describe_coverage(comparison, steps, step_range, len(elements)),
        trained_state=trained_state,
        differences=_differences_to_list(differences),
        num_differences=len(differences),
        likely_cause=likely_cause(first, second, differences[0], changes) if differences else None,
        compared=dict(+comparison.compared),
        ignored={why: first_few(sorted(names), _MAX_LISTED) for why, names in comparison.ignored.items()},
        unseen=first_few(list(comparison.unseen), _MAX_LISTED),
        not_rebuilt=after.facts.rerun.not_rebuilt if after.facts.rerun else [],
        suggested_ignore=_suggested_ignore(comparison, patterns)
        if trained_state != Answer.DIVERGED
        else None,
        suggested_timings=_suggested_timings(comparison) if trained_state is Answer.IDENTICAL else [],
    )


def _files_of_settings(*runs: RunFolder) -> list[str]:
    paths = (run.cluster_env(run.elements[0], 0) for run in runs)
    names = {read_yaml(path).get("framework") for path in paths if path.exists()}
    return [file for name, file in _SETTINGS_OF.items() if name in names]


def _causes_first(comparison: Comparison) -> list[Divergence]:
    """Where the weights differ, put last what cannot have led to that: a value after which they were still equal."""
    of_weights = [each for each in comparison.differences if each.is_trained_state]
    equal_until: dict[int | None, float] = {}
    for each in (each for each in of_weights if each.kind == "tensor"):
        step = -1 if each.last_equal_step is None else each.last_equal_step
        equal_until[each.element] = min(step, equal_until.get(each.element, math.inf))

    def is_aside(found: Divergence) -> bool:
        if (
            not of_weights
            or found.kind not in ("metric", "state")
            or comparison.meanings.direction(found.name)
        ):
            return False
        return (found.step or 0) <= equal_until.get(found.element, math.inf)

    return sorted(comparison.differences, key=is_aside)


def _suggested_timings(comparison: Comparison) -> list[str]:
    """Return the numbers that differ though the weights do not, unless they are known to measure the model."""
    names = (each.name for each in comparison.differences if each.kind == "metric" and each.size is not None)
    return [name for name in dict.fromkeys(names) if not comparison.meanings.direction(name)]


def _trained_state(comparison: Comparison) -> Answer:
    """Return the answer for the weights alone."""
    if any(each.is_trained_state for each in comparison.differences):
        return Answer.DIVERGED
    if not comparison.elements_with_weights or comparison.lacks_trained_state:
        return Answer.UNVERIFIABLE
    return Answer.IDENTICAL if comparison.comparer.tolerance is None else Answer.CLOSE


def _differences_to_list(differences: list[Divergence]) -> list[Divergence]:
    """Pick the differences to show: the first, some of the trained state, and then the rest.

    The trained state's share is limited, so that a model's many tensors do not crowd out everything else.
    """
    state, rest = (
        [each for each in differences[1:] if each.is_trained_state is wanted] for wanted in (True, False)
    )
    num_of_state = max(_MAX_LISTED // 2, _MAX_LISTED - 1 - len(rest))
    return [*differences[:1], *state[:num_of_state], *rest][:_MAX_LISTED]


def _suggested_ignore(comparison: Comparison, patterns: list[str]) -> list[str] | None:
    """Return the value of `job.verify.ignore` that would hide every difference, if there is a short one."""

    def pattern(found: Divergence) -> str:
        name = (
            comparison.normalizer.pattern_of(found.name, is_first=True)[0]
            if found.kind == "file"
            else found.name
        )
        name = re.sub(r"[*?[]", r"[\g<0>]", name)
        if found.kind != "file":
            return f"generators/{name}" if found.kind == "generator" else name
        # An index in a list, a time or a process id may differ in the next run.
        return re.sub(r"(?<=/)\d+(?=/)|\d{4,}", "[0-9]*", name).replace(TIME, "*").replace(CHANCE, "*")

    new = list(dict.fromkeys(map(pattern, comparison.differences)))
    is_possible = 0 < len(new) <= 3 * _MAX_LISTED and all(
        each.kind != "step" for each in comparison.differences
    )
    return [*dict.fromkeys(patterns), *new] if is_possible else None


def _why_unverifiable(
    first: Record, second: Record, elements: list[int], step_range: StepRange, comparison: Comparison
) -> str | None:
    """Return why runs with no difference still cannot be called the same, or None if they can."""
    before, after = first.folder.facts, second.folder.facts
    for run in (record.summary for record in (second, first) if record.summary.state != "succeeded"):
        return f"run {run.run_id} has not succeeded ({run.reason or run.state})"
    if before.is_live or after.is_live:
        return "a run used the live tree, so its code is not known"
    if comparison.blocker:
        return f"all that could be compared agrees, but this could not be: {comparison.blocker}"
    if (
        without_evidence := [
            element for element in elements if element not in comparison.elements_with_evidence
        ]
    ) or not elements:
        others = f" and {len(without_evidence) - 1} more" if len(without_evidence) > 1 else ""
        where = (
            f" in element {without_evidence[0]}{others}"
            if without_evidence and comparison.compared.total()
            else ""
        )
        return f"there is nothing to compare{where}. Use rt.log or rt.track, or write a file"
    if (
        None not in comparison.elements_with_weights
        and comparison.elements_with_unpaired_weights - comparison.elements_with_weights
    ):
        return "the runs have no checkpoint of the same name, and no other evidence of their trained state"
    if list(first.folder.configs.indices) != list(second.folder.configs.indices):
        return "the runs agree where both have elements, but one has more"
    world_sizes = {job_of(record.folder.config).scheduler.world_size for record in (first, second)}
    if comparison.comparer.tolerance is None and len(world_sizes) > 1:
        return "the runs agree where both have ranks, but one has more"
    if step_range.is_whole and before.has_reducer != after.has_reducer:
        return "the elements agree, but only one run has a reducer"
    if after.part.interrupt_at is not None and after.gets_verdict:
        return _why_resume_is_unproven(second, after.part.interrupt_at)
    return None


def _why_resume_is_unproven(rerun: Record, step: int) -> str | None:
    restarts = [restart for row in rerun.summary.rows for restart in row.restarts]
    if not restarts:
        return f"the runs agree, but the rerun was never interrupted: rank 0 did not log step {step} or a later one"
    if all(restart.step == 0 for restart in restarts):
        return "the runs agree, but the rerun started over and did not resume, since it tracks nothing"
    return None


def _step_range(*records: Record) -> StepRange:
    have_finished = all(record.summary.state == "succeeded" for record in records)
    parts = [record.folder.facts.part for record in records]
    return StepRange(
        first=max(part.first_step for part in parts),
        end=min((part.end_step for part in parts if part.end_step is not None), default=math.inf),
        is_whole=have_finished and not any(part.leaves_out_steps for part in parts),
        has_every_step=have_finished,
    )


def _describe_coverage(
    comparison: Comparison, steps: set[float], step_range: StepRange, num_elements: int
) -> str | None:
    if not comparison.compared.total():
        return None
    kinds = [kind for kind in ("logged values", "tensor digests", "files") if comparison.compared[kind]]
    counts = ", ".join(f"{comparison.compared[kind]} {kind}" for kind in kinds or +comparison.compared)
    span = f"steps {min(steps)} to {max(steps)} of " if steps else ""
    extent = "the whole run" if step_range.is_whole else "only a part of the run, and no files"
    return f"{extent}: {span}{num_elements} element(s); {counts}"
