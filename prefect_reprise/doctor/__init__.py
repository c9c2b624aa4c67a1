"""Finding, before the wait in the queue, what would fail after it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The result of one check, with a fix if it needs one."""

    name: str
    state: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str | None = None
