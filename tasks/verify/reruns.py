"""The steps that give a rerun its verdict: compare it with its original and, if asked, locate the difference."""

import shutil
from collections.abc import Iterator
from itertools import zip_longest

from prefect_reprise.tasks.models.verdict import Answer, Located, RerunVerdict, Verdict, verdict_of
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.rerun import original_of, plan_replay
from prefect_reprise.tasks.verify.apart import compare_apart
from rank_runtime.config.elements import REDUCER
from rank_runtime.config.schema import job_of
from rank_runtime.errors import BadInput
from rank_runtime.record.files import is_listed, write_once
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger
from rank_runtime.record.notes import add_note
from rank_runtime.record.rows import read_rows


def compare_rerun(run: RunFolder) -> None:
    """Store the verdict or, if replays are to follow, its draft. Only an "unverifiable" is ever looked at again."""
    assert run.facts.rerun is not None
    ledger = Ledger(run)
    if is_compared(run) or not ledger.run_state().is_final:
        return
    try:
        verdict = compare_apart(original_of(run), Record(run), run.facts.rerun.tolerance)
    except BadInput as error:  # The original has gone or changed while the rerun trained.
        verdict = Verdict.unverifiable(error)
    if (
        Ledger(run).generation != ledger.generation
    ):  # It has been resumed meanwhile, and will be compared again.
        return
    stored = RerunVerdict(
        **dict(verdict), original=run.facts.rerun.original, run_id=run.facts.run_id, run_dir=str(run.root)
    )
    is_draft = run.facts.rerun.locate and verdict.first_divergence
    stored.store(run.verdict_draft if is_draft else run.verdict_file)
    if is_draft:
        run.verdict_file.unlink(missing_ok=True)


def is_compared(run: RunFolder) -> bool:
    verdict = verdict_of(run)
    return run.verdict_draft.exists() or bool(verdict and verdict.answer is not Answer.UNVERIFIABLE)


def replays_of(run: RunFolder) -> Iterator[RunFolder]:
    """Yield the two replays of the first difference, each made when it is first asked for."""
    draft = RerunVerdict.stored_at(run.verdict_draft)
    found = draft.first_divergence if draft else None
    if not found or found.step is None or found.element is None or found.element == REDUCER:
        return
    text = f"Replaying element {found.element} twice, up to step {found.step}, with hooks."
    add_note(run, "locate", text, is_warning=False)
    for number in (1, 2):
        if (ledger := Ledger(run)).is_cancelled:
            return
        # Two jobs may get here at once. Each then makes a replay, and the first to name its own has won.
        if not is_listed(chosen := run.chosen_replay(ledger.generation, number)):
            made = create_run(plan_replay(run, number, found.element, found.step))
            if not write_once(chosen, made.root.name):
                shutil.rmtree(made.root)
        yield RunFolder(run.replays / chosen.read_text())


def locate_difference(run: RunFolder) -> None:
    """Turn the draft into the verdict, with what the replays show."""
    if verdict := RerunVerdict.stored_at(run.verdict_draft):
        why_not = "the first difference is not in a step of an element, so there is nothing to replay"
        verdict.located = (
            locate(*replays) if len(replays := list(replays_of(run))) == 2 else Located(text=why_not)
        )
        verdict.store(run.verdict_file)
        run.verdict_draft.unlink(missing_ok=True)


def locate(first: RunFolder, second: RunFolder) -> Located:
    """Return the module, step and rank at which two replays first differ, as the verdict's `located`."""
    verdict = compare_apart(Record(first), Record(second))
    if found := min(_first_difference_of_each_rank(first, second), default=None):
        step, _, rank, module, what = found
        text = f"the {what} of {module} is the first to differ between two replays, at step {step} on rank {rank}"
        if what == "input":
            text += ", so the cause lies before it: in the data, or in code outside any module"
        return Located(module=module, what=what, step=step, rank=rank, text=text)
    if verdict.answer is Answer.IDENTICAL:
        return Located(text="today's machine agrees with itself, so the cause is among the changes")
    if verdict.answer is Answer.DIVERGED:
        return Located(text=f"two replays differ, but in no module's output or gradient: {verdict.reason}")
    return Located(text=f"the replays could not be compared: {verdict.reason}")


def _first_difference_of_each_rank(
    first: RunFolder, second: RunFolder
) -> Iterator[tuple[int, int, int, str, str]]:
    (element,) = first.elements
    for rank in range(job_of(first.config).scheduler.world_size):
        old, new = (
            {
                row["step"]: row["trace"]
                for row in read_rows(run.fingerprints(element, rank), b'"trace"')
                if "trace" in row
            }
            for run in (first, second)
        )
        differences = (
            (step, position, rank, (one or other)[0], (one or other)[1])
            for step in sorted(old.keys() & new.keys())
            for position, (one, other) in enumerate(zip_longest(old[step], new[step]))
            if one != other
        )
        if difference := next(differences, None):
            yield difference
