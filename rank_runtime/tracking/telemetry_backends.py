"""The telemetry back ends: a text log, a file of JSON events, and NVTX ranges."""

import json
import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

import torch

from rank_runtime.config.trees import map_strings
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.notes import add_note
from rank_runtime.secrets import redact
from rank_runtime.tracking import telemetry
from rank_runtime.tracking.telemetry import Backend, Event

ROTATE_AT_BYTES = 100 << 20


class _RotatingLineFile(RotatingFileHandler):
    """A rotating file of lines. Each rank has its own, since two processes cannot safely rotate one file."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        super().__init__(path, maxBytes=ROTATE_AT_BYTES, backupCount=10, encoding="utf-8", delay=True)

    def write(self, line: str) -> None:
        self.handle(logging.makeLogRecord({"msg": line}))

    def handleError(self, record: logging.LogRecord) -> None:
        raise


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    is_json = (
        value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    )
    return value if is_json else str(value)


def _without_secrets(event: Event) -> Event:
    redacted: Event = map_strings(redact, event)
    return redacted


def _file(folder: Path, rank: int) -> Backend:
    lines = _RotatingLineFile(folder / f"events_rank_{rank}_{datetime.now():%Y%m%d_%H%M%S_%f}.json")
    return lambda event: lines.write(json.dumps(_plain(_without_secrets(event))))


def _logger(folder: Path, rank: int) -> Backend:
    lines = _RotatingLineFile(folder / f"rank_{rank}.log")

    def log(event: Event) -> None:
        if rank == 0 or event["type"] == "error":
            event = _without_secrets(event)
            facts = event["event"]["metrics"] | {
                key: event[key] for key in ("elapsed", "error") if key in event
            }
            words = (f"{key}={value}" for key, value in _plain(facts).items())
            lines.write(" ".join([time.strftime("%F %T"), event["type"], event["name"], *words]))

    return log


def _nvtx(_folder: Path, _rank: int) -> Backend:
    ranges: dict[str, int] = {}

    def mark(event: Event) -> None:
        match event["type"]:
            case "start":
                ranges[event["id"]] = torch.cuda.nvtx.range_start(event["name"])
            case "stop":
                torch.cuda.nvtx.range_end(ranges.pop(event["id"]))
            case _:
                torch.cuda.nvtx.mark(event["event"]["name"])

    return mark


_BACKENDS: dict[str, Callable[[Path, int], Backend]] = {"logger": _logger, "file": _file, "nvtx": _nvtx}


def turn_on(names: list[str], run: RunFolder, element: int, rank: int) -> None:
    """Start the named back ends. One that is unknown or cannot start is skipped with a warning."""

    def warn(name: str, problem: str) -> None:
        topic = name if name in _BACKENDS else "unknown"
        add_note(run, f"telemetry-{topic}", f"The telemetry back end {name} is skipped: {problem}")

    backends = {}
    for name in names:
        if name not in _BACKENDS:
            warn(name, f"there are only {', '.join(_BACKENDS)}.")
            continue
        try:
            backends[name] = _BACKENDS[name](run.telemetry(element), rank)
        except OSError as error:
            warn(name, str(error))
    telemetry.turn_on(backends, warn)


def time_zone() -> str:
    """Return the IANA name of this machine's time zone."""
    named = os.environ.get("TZ", "").removeprefix(":") or os.path.realpath("/etc/localtime")
    with suppress(OSError):
        if named == "/etc/localtime":  # It is a copy and not a link, so its path names no zone.
            named = Path("/etc/timezone").read_text().strip()
    return "UTC" if named == "/etc/localtime" else named.rpartition("zoneinfo/")[2]
