"""Whether a failure is the fault of its node. It is pure, like the policy that uses it.

Blame is provisional. If the element then fails in the same way on another node, the fault travels with the code,
and the first node is cleared.
"""

import re
from collections.abc import Sequence
from itertools import takewhile

from rank_runtime.record.entries import Action, BadNode, Failure, Outcome

NO_USABLE_GPU = "Slurm has given this rank a GPU, but CUDA finds none"
_MAX_MOVES_WITHOUT_PROGRESS = 2
# No program can cause these. An illegal address or a launch failure, in contrast, may well be a kernel's bug.
_HARDWARE_ERROR = re.compile(
    r"uncorrectable (ECC|NVLink) error|GPU has fallen off the bus|GPU is lost|GPU requires reset"
    r"|cudaError(ECCUncorrectable|NvlinkUncorrectable)|NET/IB.*async (fatal )?event.*(fatal|catastrophic)"
)
# A broken node gives these too, but so does a wrong driver, or a program that hides its GPU or opens it twice.
_UNUSABLE_DEVICE = re.compile(
    r"CUDA-capable device\S* (is/are|are) busy or unavailable|CUDA driver initialization failed|CUDA unknown error"
    r"|Error 802: system not yet initialized|no CUDA-capable device is detected"
    rf"|ibv_\w+ failed with error (No such device|Input/output)|{NO_USABLE_GPU}"
)
_MAY_BE_THE_NODE = re.compile(
    r"\b(CUDA|NCCL|cuDNN)\b|^stalled|killed by SIG(SEGV|BUS|ABRT|ILL)|Input/output error|Stale file handle"
    r"|Transport endpoint|Read-only file system"
)
_IS_THE_CODE = re.compile(r"out of memory|device-side assert|ALLOC_FAILED")


def blame(failure: Failure, earlier: Sequence[Outcome], *, is_last_try: bool) -> BadNode | None:
    """Return the node to leave, if the evidence points at one.

    A hardware error does at once, and an unusable device does the first time. So do failures that all came from one
    host and could be its fault, but only when the element would otherwise fail: each move costs a wait in the queue.
    """
    if not failure.host:
        return None
    moves = [each for each in earlier if each.action is Action.MOVE]
    # Only the last exception counts, which follows the last frame. A rank that was killed has the end of its log here.
    text = failure.message + "\n" + failure.detail.rpartition('  File "')[2]
    if match := _HARDWARE_ERROR.search(text):
        since_progress = takewhile(lambda outcome: not outcome.made_progress, reversed(earlier))
        is_everywhere = (
            sum(each.action is Action.MOVE for each in since_progress) >= _MAX_MOVES_WITHOUT_PROGRESS
        )
        return None if is_everywhere else BadNode(failure.host, f'it reported "{match[0]}"')
    if any(each.bad_node and not each.bad_node.is_certain for each in moves):
        return None
    if match := _UNUSABLE_DEVICE.search(text):
        return BadNode(failure.host, f'it reported "{match[0]}"', is_certain=False)
    hosts = [each.failure.host for each in earlier if each.action is Action.RESTART and each.failure]
    may_be_the_node = _MAY_BE_THE_NODE.search(failure.message) and not _IS_THE_CODE.search(failure.message)
    if is_last_try and may_be_the_node and set(hosts) == {failure.host}:
        return BadNode(
            failure.host, f"all {len(hosts) + 1} failures of an element were there", is_certain=False
        )
    return None


def blamed_nodes(outcomes: Sequence[Outcome], latest: Failure | None = None) -> list[BadNode]:
    """Return the nodes that an element's outcomes blame, less those that a later failure has cleared.

    `latest` is a failure that has no outcome yet. A node under suspicion becomes certain once the element has finished.
    """
    standing: list[tuple[BadNode, Failure | None]] = []
    for outcome in outcomes:
        if outcome.bad_node:
            standing.append((outcome.bad_node, outcome.failure if outcome.action is Action.MOVE else None))
        else:
            standing = [each for each in standing if not _clears(outcome.failure, each[1])]
    has_finished = bool(outcomes) and outcomes[-1].action is Action.FINISH
    return [
        BadNode(node.name, node.reason, node.is_certain or has_finished)
        for node, failure in standing
        if not _clears(latest, failure)
    ]


def _clears(later: Failure | None, blamed: Failure | None) -> bool:
    return bool(later and blamed and later.host != blamed.host and _kind(later) == _kind(blamed))


def _kind(failure: Failure) -> str:
    """The message's first sentence, without the ranks, addresses and times that differ from one node to the next."""
    return re.sub(r"\d+| \(twice in a row\)", "", failure.message.partition(". ")[0])
