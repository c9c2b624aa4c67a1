"""Comparing the objects that a restore has filled with what was saved."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rank_runtime.capture.state import leaves, slots
from rank_runtime.capture.state.reachable import Change, SavedNode, describe, shown
from rank_runtime.capture.state.restore import Restore
from rank_runtime.capture.state.slots import FIXED
from rank_runtime.capture.state.walk import NOTHING, PARTIAL, REFERENCE, Kind


@dataclass
class Findings:
    """What a restore could not bring back, each as a phrase."""

    differences: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """What may or may not be as it was."""


def findings_of(restore: Restore) -> Findings:
    """Compare the objects with what was saved."""
    found = Findings()
    for name, slot in restore.unfilled:
        node = restore.saved.nodes[name]
        text = node.texts[slot]
        target = restore.saved.nodes[text[1:]] if text.startswith(REFERENCE) else None
        if node.change(slot) < Change.IN_TRAINING or (
            name in restore.built and slot[1:] in slots.attributes(restore.objects[name])
        ):
            continue
        if target and target.kind is Kind.LEFT and restore.is_plain:
            if restore.holds_none(name, slot):
                found.differences.append(f"{describe(text[1:], target)} could not be opened again")
        elif target and target.texts.get(PARTIAL) == "library":
            found.doubts.append(f"{describe(text[1:], target)} could not be made again")
        elif (
            target.kind is not Kind.LEFT and target.texts.get(PARTIAL) != "loader"
            if target
            else name in restore.built or text != NOTHING
        ):
            found.differences.append(f"{shown(name, slot)} could not be made again")
    for name, node in restore.saved.nodes.items():
        if name in restore.objects:
            _check(restore, name, node, restore.objects[name], found)
        elif node.is_trained and not node.is_born and node.kind is not Kind.LEFT:
            found.doubts.append(f"this attempt has no {describe(name, node)}")
    return found


def _check(restore: Restore, name: str, node: SavedNode, found: Any, findings: Findings) -> None:
    values = None if name in restore.saved.elsewhere else restore.saved.data.get(name)
    if node.kind is Kind.OPAQUE and (node.is_trained or "may_change" in node.texts):
        # What a dataset has changed is often a cache, and the next batches show whether it matters.
        sign = None if isinstance(found, list | dict | np.ndarray | torch.Tensor) else node.texts.get("sign")
        is_other = node.is_trained and sign and sign != leaves.sign_of(found)
        (findings.differences if is_other else findings.doubts).append(f"{describe(name, node)} is not saved")
    elif "new_hooks" in node.texts:
        live = restore.texts_before(found)
        if any(key.startswith(FIXED) and key not in live for key in node.texts):
            findings.differences.append(f"a hook that training has given {shown(name)} is missing")
    elif node.kind is Kind.GENERATOR and leaves.state_of_generator(found) != node.texts["state"]:
        findings.differences.append(f"{describe(name, node)} differs from what was saved")
    elif values is not None and not leaves.have_same_bits(
        found if node.kind is Kind.TENSOR else np.asarray(found), values
    ):
        findings.differences.append(f"{shown(name)} differs from what was saved")
