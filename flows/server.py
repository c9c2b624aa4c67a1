"""Small helpers for calls to the Prefect server, which may be down, and then takes a minute to say so."""

import contextvars
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import httpx
from prefect.exceptions import PrefectException

T = TypeVar("T")
SERVER_ERRORS = (httpx.HTTPError, PrefectException)


def read_all(read: Callable[..., list[T]], **filters: Any) -> list[T]:
    """Call one of the client's `read_*` methods for every page. The server gives at most 200 at a time."""
    found: list[T] = []
    while page := read(**filters, offset=len(found)):
        found += page
    return found


def in_thread(function: Callable[[], None]) -> threading.Thread:
    """Start `function` in a daemon thread that sees this flow run."""
    thread = threading.Thread(target=contextvars.copy_context().run, args=(function,), daemon=True)
    thread.start()
    return thread
