"""The API that training code calls: `import rank_runtime as rt`.

The names load on first use, so that supervisors and flows can import this package without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rank_runtime.api import (
        batches,
        context,
        data_parallel,
        heartbeat,
        load_checkpoint,
        log,
        span,
        state,
        steps,
        stop,
        track,
    )

__all__ = [
    "batches",
    "context",
    "data_parallel",
    "heartbeat",
    "load_checkpoint",
    "log",
    "span",
    "state",
    "steps",
    "stop",
    "track",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module("rank_runtime.api"), name)
    return globals()[name]
