"""Recording an attempt's outcome, which closes its claim."""

import re
from contextlib import suppress
from dataclasses import replace

from rank_runtime.config.elements import REDUCER
from rank_runtime.fence.refusals import explain, find_refusals
from rank_runtime.outputs.journal import place_of
from rank_runtime.outputs.written import seal_outputs
from rank_runtime.record import space
from rank_runtime.record.binding import current_job_config, element_script
from rank_runtime.record.entries import Action, BadNode, Cause, Claim, Ending, Failure, Outcome, Started
from rank_runtime.record.files import files_under
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger
from rank_runtime.record.logs import tail
from rank_runtime.record.notes import add_note, read_note
from rank_runtime.rewind.plan import forget
from rank_runtime.slurm import cluster
from rank_runtime.supervisor import scripts
from rank_runtime.supervisor.policy import decide


def account_for_writes(
    ledger: Ledger, claim: Claim, ending: Ending, failure: Failure | None
) -> tuple[Ending, Failure | None]:
    """Seal the outputs of a success. Returns the ending and the failure, corrected if the fence has caused it."""
    run = ledger.run
    with suppress(OSError):  # On a full disk the journal still says what was written.
        shared_paths = run.config["job"]["verify"].get("shared_paths", [])
        refused = (
            find_refusals(run, claim.element, claim.attempt, shared_paths) if run.facts.is_fenced else []
        )
        if refused and failure and ending is Ending.CRASHED:
            return Ending.REFUSED, replace(failure, message=explain(refused[-1]))
        if refused:
            add_note(run, "refused-write", f"{explain(refused[0])}.")
        # After `reprise add` the reducer runs again, and must find its files as they were before it.
        if ending is Ending.SUCCEEDED and claim.element != REDUCER:
            forget(run, claim.element)
        if ending is Ending.SUCCEEDED and seal_outputs(run, claim.element) and run.is_sweep:
            _note_kept_files(run)
    return ending, failure


def _note_kept_files(run: RunFolder) -> None:
    if not read_note(run, "kept") and (path := next(files_under(run.all_kept), None)):
        name = path.relative_to(run.all_kept).as_posix().partition("/")[2]
        add_note(
            run,
            "kept",
            f"Several elements write {place_of(name) or name}, which can hold only one's. The others' are kept: "
            f"`reprise outputs {run.facts.run_id}` lists them. They also see each other's files there, "
            "so a rerun may differ. A path with ${job.metadata.array_job_num} gives each its own.",
        )


def close_claim(
    ledger: Ledger, claim: Claim, ending: Ending, cause: Cause, failure: Failure | None
) -> Outcome:
    """Gather the facts for `policy.decide`, and add the resulting outcome to the ledger.

    The claim's supervisor calls it, or whoever finds that supervisor gone. If the claim already has an
    outcome, that one is kept and returned.
    """
    if ending is not Ending.SUCCEEDED:
        ledger.refresh()
    if claim.element in ledger.skipped or ledger.was_cancelled_since(
        ledger.allocation(claim.allocation).generation
    ):
        cause = Cause.CANCEL
    max_restarts = current_job_config(ledger, claim.element).recovery.max_restarts
    max_restarts += ledger.run.facts.part.interrupt_at is not None
    # On a full disk a rank cannot record why it failed, and a restart would fail in the same way.
    if failure and not ledger.run.is_gone and (no_space := space.renew_reserve(ledger.run)):
        ledger.halt_for_space(no_space)
        failure, max_restarts = replace(failure, message=f"{no_space}, and it ended: {failure.message}"), 0
    earlier = ledger.outcomes(claim.element)
    resume_point = ledger.run.checkpoints(claim.element).resume_point()
    if script := element_script(ledger, claim.element):
        resume_point += scripts.resume_point(ledger.run, claim, script)
    made_progress = resume_point != (earlier[-1].resume_point if earlier else "")
    decision = decide(
        ending,
        cause,
        failure,
        made_progress=made_progress,
        earlier=[outcome for outcome in earlier if outcome.generation == ledger.generation],
        max_restarts=max_restarts,
        can_move=ledger.run.facts.submits_slurm_jobs,
    )
    was_cut_off = decision.action is Action.REQUEUE and ledger.run.facts.submits_slurm_jobs
    outcome = Outcome(
        element=claim.element,
        attempt=claim.attempt,
        generation=ledger.generation,
        ending=ending,
        cause=cause,
        action=decision.action,
        resume_point=resume_point,
        made_progress=made_progress,
        failure=decision.failure,
        bad_node=_lost_node(ledger, claim, cause) if was_cut_off else decision.bad_node,
    )
    if ledger.add(outcome) and (node := outcome.bad_node):
        verb = "is bad" if node.is_certain else "may be bad"
        add_note(
            ledger.run,
            f"node-{node.name}",
            f"Node {node.name} {verb}: {node.reason}. The run goes on without it.",
        )
    return ledger.get(Outcome, *outcome.key) or outcome


def _lost_node(ledger: Ledger, claim: Claim, cause: Cause) -> BadNode | None:
    """Return the node whose loss has cut the attempt off, if there is one and Slurm names it."""
    started = ledger.get(Started, claim.allocation, claim.restart)
    if not started or cause in (Cause.PREEMPTION, Cause.TIME_LIMIT):
        return None
    # Where Slurm hides its nodes, only `srun` tells.
    said = tail(ledger.run.log_of(ledger.allocation(claim.allocation)), 50, start=claim.log_offset)
    names = re.findall(r"Node failure on ([\w.-]+)$", said, re.MULTILINE) or cluster.nodes_that_are_down(
        started.nodes
    )
    return BadNode(names[0], "Slurm lost contact with it") if names else None
