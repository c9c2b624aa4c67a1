"""The plot of docs/reference/performance.md."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.rows import Row, rounded


def draw(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(8, 1 + 0.55 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for label, offset, color, values in (
        ("Reprise", -0.2, "#2563eb", [row.ours for row in rows]),
        ("peer", 0.2, "#a1a1aa", [row.peer or [] for row in rows]),
    ):
        middles = list(map(median, values))
        whiskers = [[abs(extreme(each) - median(each)) for each in values] for extreme in (min, max)]
        places = [number + offset for number in range(len(rows))]
        bars = axes.barh(places, middles, 0.38, xerr=whiskers, color=color, label=label)
        axes.bar_label(bars, list(map(rounded, middles)), padding=4, fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{row.work}\n(peer: {row.peer_name})" for row in rows], fontsize=9)
    axes.set(xscale="log", xlabel="seconds: median, least and most (shorter is better)")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.legend(loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
