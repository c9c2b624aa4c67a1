"""Telemetry spans and events.

With no back end, a span costs one `if`. A back end that fails is dropped, and the training goes on.
"""

import itertools
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

Event = dict[str, Any]
Backend = Callable[[Event], None]
_NO_OP_SPAN = nullcontext()


@dataclass
class _State:
    backends: dict[str, Backend] = field(default_factory=dict)
    warn: Callable[[str, str], None] = print
    counters: dict[str, "itertools.count[int]"] = field(
        default_factory=lambda: defaultdict(lambda: itertools.count(1))
    )


_state = _State()


def turn_on(backends: dict[str, Backend], warn: Callable[[str, str], None]) -> None:
    """Send all further spans to `backends`. If one fails, `warn` gets its name and the error."""
    _state.backends, _state.warn = backends, warn


def is_on() -> bool:
    return bool(_state.backends)


def span(name: str, /, **metrics: Any) -> AbstractContextManager[object]:
    """Return a context manager that times its block."""
    return Span(name, metrics) if _state.backends else _NO_OP_SPAN


def event(name: str, /, **metrics: Any) -> None:
    """Report something that has no duration."""
    if _state.backends:
        Span(name, metrics).emit("event")


class Span:
    """A timed block, which sends a start event and a stop event to every back end."""

    def __init__(self, name: str, metrics: dict[str, Any] | None = None) -> None:
        self._name, self._metrics = str(name), metrics or {}
        self._id, self._count = str(uuid.uuid4()), next(_state.counters[self._name])
        self._began = 0.0

    def __enter__(self) -> Self:
        self.emit("start")  # It is sent at once, so that the log of a killed rank shows where it was.
        self._began = time.perf_counter()
        return self

    def __exit__(
        self, kind: object = None, error: BaseException | None = None, traceback: object = None
    ) -> None:
        elapsed = time.perf_counter() - self._began
        if isinstance(error, Exception):
            self.emit("error", error=f"{type(error).__name__}: {error}")
        self.emit("stop", elapsed=elapsed)

    def emit(self, kind: str, **more: Any) -> None:
        details = {"name": f"{self._name}_{kind}", "timestamp": time.time(), "metrics": self._metrics}
        record = {"type": kind, "id": self._id, "name": self._name, "count": self._count, "pid": os.getpid()}
        for name, backend in list(_state.backends.items()):
            try:
                backend({**record, "event": details, **more})
            except Exception as error:
                _state.backends.pop(name, None)
                _state.warn(name, str(error))
