"""`python -m benchmarks [NAME...]` measures, and prints the table of docs/performance.md.

Figures are kept in build/benchmarks.json, so that the rows can be measured one at a time.
"""

import json
import sys
from dataclasses import asdict
from statistics import median

from benchmarks import launches, parts
from benchmarks.lab import Row, open_lab
from benchmarks.plot import draw
from tests.support.user import REPOSITORY

BENCHMARKS = {
    each.__name__: each
    for each in (
        *(launches.sweep, launches.long_sweep, launches.two_nodes, launches.restart, launches.first_step),
        *(parts.steps, parts.signals, parts.checkpoint, parts.large_state, parts.shared_state),
        *(parts.snapshot, parts.upload, parts.commands),
        launches.scaling,
    )
}
FIGURES = REPOSITORY / "build/benchmarks.json"


def spread(values: list[float], unit: str) -> str:
    extremes = f" ({min(values):.3g} to {max(values):.3g}, n={len(values)})" if len(values) > 1 else ""
    return f"{median(values):.{4 if median(values) >= 1000 else 3}g} {unit}{extremes}"


def line(row: Row) -> str:
    if not row.peer:
        return f"| {row.work} | {spread(row.ours, row.unit)} | | |"
    ratio = median(row.peer) / median(row.ours)
    peer = f"{row.peer_name}: {spread(row.peer, row.unit)}"
    return f"| {row.work} | {spread(row.ours, row.unit)} | {peer} | {ratio:.2f} |"


def main(names: list[str]) -> None:
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"There is no benchmark {unknown.pop()}. Choose from {', '.join(BENCHMARKS)}.")
    FIGURES.parent.mkdir(exist_ok=True)
    figures = json.loads(FIGURES.read_text()) if FIGURES.exists() else {}
    with open_lab() as lab:
        for name in names or BENCHMARKS:
            measured = list(BENCHMARKS[name](lab))
            print(*map(line, measured), sep="\n", file=sys.stderr)
            figures[name] = list(map(asdict, measured))
            FIGURES.write_text(json.dumps(figures))
    rows = [Row(**fields) for name in BENCHMARKS for fields in figures.get(name, [])]
    print("| work | Reprise | peer | times as fast |\n| --- | --- | --- | --- |", *map(line, rows), sep="\n")
    draw([row for row in rows if row.peer], FIGURES.with_name("performance.png"))


if __name__ == "__main__":
    main(sys.argv[1:])
