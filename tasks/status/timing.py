"""Where a run's time went. The figures are sums over its elements, from the ledger and the ranks' heartbeats."""

from collections import Counter
from collections.abc import Collection

from prefect_reprise.tasks.models.summary import SlowestRank, TimeSpent
from rank_runtime.config.elements import Stage
from rank_runtime.record.entries import Action, Claim, Ending, Outcome, Started
from rank_runtime.record.heartbeat import Heartbeat, read_heartbeat
from rank_runtime.record.ledger import Ledger

_MAX_HEARTBEATS = 4096
_MIN_LOOKS = 8


def time_summary(ledger: Ledger, now: float, gone: Collection[int] = ()) -> TimeSpent:
    """Seconds for each phase, and the goodput. `gone` are allocations that have ended without the ledger knowing."""
    spent: Counter[str] = Counter()
    knows_losses = True
    for element in ledger.run.elements:
        claims = list(
            filter(None, (ledger.get(Claim, element, n) for n in range(ledger.num_attempts(element))))
        )
        heartbeats = [_heartbeat(ledger, claim, 0) for claim in claims]
        for number, claim in enumerate(claims):
            outcome = ledger.get(Outcome, *claim.key)
            # A claim whose job has died may be closed days later, or never.
            is_lost = outcome.ending is Ending.LOST if outcome else claim.allocation in gone
            heartbeat = heartbeats[number]
            last_sign = heartbeat.step_began_at or heartbeat.work_began_at or claim.time
            end = last_sign if is_lost else outcome.time if outcome else now
            # Code that owns its loop does not show how much it has done since its last save.
            if outcome and outcome.action is not Action.FINISH and outcome.made_progress:
                knows_losses &= bool(heartbeat.loop_began_at or not heartbeat.work_began_at)
            later_starts = (each.first_step for each in heartbeats[number + 1 :] if each.loop_began_at)
            spent.update(_attempt(outcome, claim, heartbeat, next(later_starts, None), end))
    allocated_s = spent.total()
    return TimeSpent(
        queue_s=round(_queue_s(ledger, now, gone), 3),
        start_up_s=round(spent["start_up_s"], 3),
        training_s=round(spent["training_s"], 3),
        checkpoints_s=round(spent["checkpoints_s"], 3),
        lost_s=round(spent["lost_s"], 3) if knows_losses else None,
        goodput=round(spent["training_s"] / allocated_s, 4) if allocated_s and knows_losses else None,
        slowest_rank=_slowest_rank(ledger),
    )


def _heartbeat(ledger: Ledger, claim: Claim, rank: int) -> Heartbeat:
    return read_heartbeat(ledger.run.attempt(claim.element, claim.attempt).heartbeat(rank)) or Heartbeat()


def _attempt(
    outcome: Outcome | None, claim: Claim, heartbeat: Heartbeat, resumed_at: int | None, end: float
) -> dict[str, float]:
    """Split one attempt's time into phases. `resumed_at` is the step at which the next attempt began."""
    if claim.allocation < 0:  # It ran in the parent of this run.
        return {}
    began = min(max(heartbeat.loop_began_at or heartbeat.work_began_at or end, claim.time), end)
    working_s = max(0.0, end - began - heartbeat.checkpoint_s)
    lost_s = 0.0
    if outcome and outcome.action is not Action.FINISH:
        if heartbeat.step is not None and heartbeat.step_began_at and heartbeat.loop_began_at:
            until_noticed_s = 0 if outcome.ending is Ending.INTERRUPTED else end - heartbeat.step_began_at
            stepping_s = min(working_s, max(0.0, working_s - until_noticed_s))
            num_repeated = (
                0 if resumed_at is None else max(0, heartbeat.step - max(resumed_at, heartbeat.first_step))
            )
            lost_s = (
                working_s
                - stepping_s
                + stepping_s * num_repeated / max(1, heartbeat.step - heartbeat.first_step)
            )
        elif not outcome.made_progress:
            lost_s = working_s
    return {
        "start_up_s": began - claim.time,
        "training_s": working_s - lost_s,
        "checkpoints_s": heartbeat.checkpoint_s,
        "lost_s": lost_s,
    }


def _queue_s(ledger: Ledger, now: float, gone: Collection[int]) -> float:
    total = 0.0
    for started in ledger.all(Started):
        allocation = ledger.allocation(started.allocation)
        before = [claim for claim in ledger.claims_of(allocation.number) if claim.restart < started.restart]
        outcome = ledger.get(Outcome, *before[-1].key) if before else None
        if allocation.stage is Stage.ARRAY:
            total += max(0.0, started.time - (outcome or allocation).time)
    for each in ledger.working_allocations():
        last = [ledger.get(Outcome, *claim.key) for claim in ledger.claims_of(each.number)[-1:]]
        requeued = [
            outcome for outcome in last if outcome and outcome.action in (Action.REQUEUE, Action.MOVE)
        ]
        since = requeued if ledger.get(Started, each.number, 0) else [each]
        if each.stage is Stage.ARRAY and each.number not in gone:
            total += sum(max(0.0, now - entry.time) for entry in since)
    return total


def _slowest_rank(ledger: Ledger) -> SlowestRank | None:
    shape = ledger.run.config["job"]["scheduler"]
    world_size = shape["num_nodes"] * shape["ranks_per_node"]
    claims = filter(
        None, map(ledger.last_claim, ledger.run.elements[: max(1, _MAX_HEARTBEATS // world_size)])
    )
    shares = [
        (heartbeat.num_looks_behind / heartbeat.num_looks, claim.element, rank)
        for claim in (claims if world_size > 1 else ())
        for rank in range(world_size)
        if (heartbeat := _heartbeat(ledger, claim, rank)).num_looks >= _MIN_LOOKS
        and heartbeat.num_looks_behind
    ]
    if not shares:
        return None
    share, element, rank = max(shares)
    return SlowestRank(element=element, rank=rank, behind=round(share, 3))
