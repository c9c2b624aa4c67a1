"""The nodes that a user's runs avoid: a file for each under `$REPRISE_HOME/bad_nodes`, which counts for a day."""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from prefect_reprise.tasks.find import reprise_home
from rank_runtime.record.entries import BadNode, Outcome
from rank_runtime.record.files import check_version, names_in, read_json, with_version, write_json
from rank_runtime.record.ledger import Ledger
from rank_runtime.supervisor.bad_nodes import blamed_nodes

HOURS_REMEMBERED = 24
_MAX_AVOIDED = 16


@dataclass(frozen=True)
class AvoidedNode:
    """A bad node, and when which run met it."""

    name: str
    reason: str
    time: float
    run_id: str


def folder() -> Path:
    return reprise_home() / "bad_nodes"


def _blaming_outcomes(ledger: Ledger) -> list[Outcome]:
    return [outcome for outcome in ledger.all(Outcome) if outcome.bad_node]


def blamed_in(ledger: Ledger) -> list[BadNode]:
    """Return the nodes that the run's elements blame, and have not cleared since."""
    elements = sorted({outcome.element for outcome in _blaming_outcomes(ledger)})
    return list(
        {node.name: node for each in elements for node in blamed_nodes(ledger.outcomes(each))}.values()
    )


def _recent_in(ledger: Ledger) -> dict[str, AvoidedNode]:
    """Every node that the run has blamed lately, cleared or not."""
    nodes = (
        AvoidedNode(each.bad_node.name, each.bad_node.reason, each.time, ledger.run.facts.run_id)
        for each in _blaming_outcomes(ledger)
        if each.bad_node
    )
    return {node.name: node for node in nodes if _is_recent(node)}


def _is_recent(node: AvoidedNode) -> bool:
    return time.time() - node.time < HOURS_REMEMBERED * 3600


def remembered() -> dict[str, AvoidedNode]:
    """Return the nodes that this user's runs have lately found to be bad, by name."""
    nodes = []
    for name in (name for name in names_in(folder()) if name.endswith(".json")):
        with suppress(OSError, ValueError, TypeError):
            nodes.append(AvoidedNode(**check_version(read_json(folder() / name), name)))
    return {node.name: node for node in nodes if _is_recent(node)}


def remember(ledger: Ledger, since: float) -> None:
    """Record for the user's other runs what this one has learnt from the outcomes after `since`.

    Older ones are left alone, or a file that the user has deleted would come back.
    """
    if not (recent := _recent_in(ledger)):
        return
    standing, known = {node.name: node for node in blamed_in(ledger)}, remembered()
    with suppress(OSError):  # A compute node may have no home folder to write to.
        for name, node in recent.items():
            path = folder() / f"{name}.json"
            if name not in standing:
                if name in known and known[name].run_id == node.run_id:
                    path.unlink()
            elif standing[name].is_certain and known.get(name) != node and _has_news(ledger, name, since):
                write_json(path, with_version(asdict(node)))


def _has_news(ledger: Ledger, name: str, since: float) -> bool:
    elements = (
        each.element for each in _blaming_outcomes(ledger) if each.bad_node and each.bad_node.name == name
    )
    return any(ledger.outcomes(element)[-1].time >= since for element in elements)


def to_avoid(ledger: Ledger) -> list[AvoidedNode]:
    """Return the nodes that the run's next job should leave out, the most recent first."""
    standing = {node.name for node in blamed_in(ledger)}
    nodes = remembered() | {name: node for name, node in _recent_in(ledger).items() if name in standing}
    return sorted(nodes.values(), key=lambda node: -node.time)[:_MAX_AVOIDED]
