"""The check that restoring a checkpoint does not undo an override, such as a new learning rate."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rank_runtime.errors import BadInput
from rank_runtime.training.checkpoints.tracked import TrackedState
from rank_runtime.training.trees import leaves


@contextmanager
def checking_overrides_survive(changed: dict[str, list[Any]], tracked: TrackedState) -> Iterator[None]:
    """Raise BadInput if the restore inside the block sets an overridden value back.

    `changed` has the old and the new value of each overridden key.
    """
    before = _plain_values(tracked) if changed else {}
    yield
    after = _plain_values(tracked) if changed else {}
    for key, (old, new) in changed.items():
        for path, built in before.items():
            if path in after and _was_undone(old, new, built, after[path]):
                raise BadInput(
                    f"{key}={new} would have no effect: the checkpoint sets {path} from {built} back to "
                    f"{after[path]}. Leave out that override, or start at step 0."
                )


def _plain_values(tracked: TrackedState) -> dict[str, Any]:
    found = leaves(tracked.compared_states() | {"rt.state": tracked.values()})
    return {path: leaf for path, leaf in found.items() if isinstance(leaf, int | float | str)}


def _was_undone(old: Any, new: Any, built: Any, restored: Any) -> bool:
    if (built, restored) == (new, old):
        return True
    # The code may have scaled the value, as by the number of ranks.
    are_numbers = all(isinstance(each, float) and each for each in (old, new, built, restored))
    return are_numbers and math.isclose(built / restored, new / old)
