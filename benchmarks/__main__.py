"""`python -m benchmarks [NAME...]` measures, and prints the table of docs/reference/performance.md.

Figures are kept in build/benchmarks.json, so that the rows can be measured one at a time.
"""

import json
import sys
from dataclasses import asdict

from benchmarks import gpu, growth, large, launches, parts
from benchmarks.lab import open_lab
from benchmarks.login_node import login_node
from benchmarks.plot import draw
from benchmarks.rows import Row, line
from tests.support.user import REPOSITORY

BENCHMARKS = {
    each.__name__: each
    for each in (
        *(launches.long_sweep, launches.two_nodes, launches.hydra_sweep),
        *(launches.packing, launches.restart, launches.first_step),
        *(
            parts.steps,
            parts.trainers,
            parts.walk,
            parts.signals,
            parts.checkpoint,
            parts.large_state,
            parts.shared_state,
        ),
        *(large.whole_cost, large.signalled_save, large.stream),
        *(parts.files, parts.snapshot, parts.upload, parts.commands),
        *(growth.long_runs, growth.long_logs, growth.large_array),
        *(launches.scaling, login_node, gpu.gpu, gpu.gpu_long),
    )
}
FIGURES = REPOSITORY / "build/benchmarks.json"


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
    if with_peers := [row for row in rows if row.peer]:
        draw(with_peers, FIGURES.with_name("performance.png"))


if __name__ == "__main__":
    main(sys.argv[1:])
