"""Parsing Slurm's notations for time and memory."""

import math
import re
from typing import Any

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_MEMORY = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(?:I?B)?)?", re.IGNORECASE)
_GIGABYTES_IN = {"K": 2**-20, "M": 2**-10, "G": 1, "T": 2**10}


def parse_seconds(text: str) -> int | None:
    """Return the duration in seconds, or None if `text` is not a duration, such as UNLIMITED."""
    if not (match := _TIME.fullmatch(text)):
        return None
    days, *rest = match.groups()
    numbers = [int(number) for number in rest if number is not None]
    starts_with_hours = days is not None or len(numbers) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    return int(days or 0) * 86400 + sum(number * unit for number, unit in zip(numbers, units, strict=False))


def parse_minutes(value: Any) -> int:
    """Return whole minutes, rounded up as Slurm does. 0 means no limit."""
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return math.ceil(value)
    text = str(value).strip()
    if text.upper() in ("UNLIMITED", "INFINITE"):
        return 0
    if (seconds := parse_seconds(text)) is None:
        raise ValueError("Give minutes (90), hours:minutes:seconds (1:30:00) or days-hours (2-12)")
    return math.ceil(seconds / 60)


def parse_gigabytes(value: Any) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    if not (match := _MEMORY.fullmatch(str(value).strip())):
        raise ValueError("Give gigabytes (80), or a number with a unit (80G, 512M)")
    return float(match[1]) * _GIGABYTES_IN[(match[2] or "G").upper()]
