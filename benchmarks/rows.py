"""A measurement, and its line in the table."""

from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    ours: list[float]
    peer_name: str = ""
    peer: list[float] | None = None


def _spread(values: list[float], unit: str) -> str:
    extremes = f" ({min(values):.3g} to {max(values):.3g}, n={len(values)})" if len(values) > 1 else ""
    return f"{median(values):.{4 if median(values) >= 1000 else 3}g} {unit}{extremes}"


def line(row: Row) -> str:
    if not row.peer:
        return f"| {row.work} | {_spread(row.ours, row.unit)} | | |"
    ratio = median(row.peer) / median(row.ours)
    peer = f"{row.peer_name}: {_spread(row.peer, row.unit)}"
    return f"| {row.work} | {_spread(row.ours, row.unit)} | {peer} | {ratio:.2f} |"
