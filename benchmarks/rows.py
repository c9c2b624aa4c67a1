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


def rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _spread(values: list[float], unit: str) -> str:
    extremes = f" ({rounded(min(values))} to {rounded(max(values))}, n={len(values)})"
    return f"{rounded(median(values))} {unit}{extremes if len(values) > 1 else ''}"


def line(row: Row) -> str:
    if not row.peer:
        return f"| {row.work} | {_spread(row.ours, row.unit)} | | |"
    ratio = median(row.peer) / median(row.ours)
    peer = f"{row.peer_name}: {_spread(row.peer, row.unit)}"
    return f"| {row.work} | {_spread(row.ours, row.unit)} | {peer} | {ratio:.2f} |"
