"""A run's evaluations. Each is an element of a run of their own, which lies in the first one's folder.

So they are queued, restarted and cancelled as elements are, and nothing that happens to them reaches the training.
Rank 0 of the training calls `enqueue`. The evaluation's supervisor calls `hand_back`, and then `release_weights`.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rank_runtime.config.elements import Config, changes_from
from rank_runtime.config.schema import job_of
from rank_runtime.config.script import Evaluator
from rank_runtime.config.trees import merged
from rank_runtime.record.files import (
    check_version,
    names_in,
    read_json,
    with_version,
    write_json,
    write_once,
)
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.record.notes import add_note
from rank_runtime.record.rows import Row, current_rows

WEIGHTS = "weights.pt"


def config_of_evaluation(trained: Config) -> Config:
    """Return the config with which an element's checkpoints are evaluated."""
    shape = job_of(trained).scheduler.for_evaluator()
    job = trained["job"] | {"scheduler": shape.model_dump(), "call": "run", "regression": {"limits": {}}}
    job |= dict.fromkeys(["runner_state_path", "logger", "graph_parallel_group_size"])
    if shape.slurm.gpus_per_node == 0:
        job["device_type"] = "cpu"
    if threads := trained["job"]["scheduler"]["evaluator"].get("slurm", {}).get("cpus_per_task"):
        job = merged(job, {"env": {"OMP_NUM_THREADS": str(threads)}})
    return {"job": job, **Evaluator.model_validate(trained["evaluator"]).program}


def subject_of(evaluations: RunFolder, number: int) -> tuple[int, int]:
    """Return the element and the step that an evaluation is of."""
    element, step = evaluations.additions.origin_of(number)
    return element, step


def _result_file(run: RunFolder, element: int, step: int) -> Path:
    return run.evaluated(element) / f"step-{step:09}.json"


def is_enqueued(run: RunFolder, element: int, step: int) -> bool:
    """An attempt that was killed before it could commit a checkpoint may have queued its evaluation."""
    assert run.evaluations is not None
    if not _result_file(run, element, step).exists():
        return False
    run.evaluations.refresh()
    return [element, step] in run.evaluations.additions.read("origins").values()


def enqueue(run: RunFolder, element: int, step: int) -> None:
    """Call it once the weights are in their folder. The result is empty until the evaluation has succeeded."""
    evaluations = run.evaluations
    assert evaluations is not None
    write_once(_result_file(run, element, step), json.dumps(with_version({"step": step, "values": {}})))
    changes = list(changes_from(evaluations.config, config_of_evaluation(run.config_of(element))))
    while True:
        evaluations.refresh()
        number = (additions := evaluations.additions).end
        if additions.append({number: changes}, {number: [element, step]}):
            return


def hand_back(evaluations: RunFolder, number: int) -> None:
    """Give the trained element the last value of each metric that its evaluation has logged."""
    run, (element, step) = RunFolder(evaluations.root.parent), subject_of(evaluations, number)
    values = {
        name: each
        for row in current_rows(evaluations.metrics(number, 0))
        for name, each in row["values"].items()
    }
    if not values:
        add_note(
            run,
            "evaluator-silent",
            "The evaluator has logged no metric. It gives them to `rank_runtime.log`.",
        )
    write_json(_result_file(run, element, step), with_version({"step": step, "values": values}))


def release_weights(evaluations: RunFolder, number: int) -> None:
    shutil.rmtree(evaluations.weights(*subject_of(evaluations, number)), ignore_errors=True)


def is_evaluating(run: RunFolder) -> bool:
    """Whether an evaluation is running, or waits and can still get a job."""
    if not run.evaluations:
        return False
    states = (ledger := Ledger(run.evaluations)).tally()
    return bool(states[State.RUNNING] or (states[State.PENDING] and not ledger.halt))


def evaluated_rows(run: RunFolder, element: int) -> list[Row]:
    """Return a row for each evaluation of the element, by step."""
    folder = run.evaluated(element)
    paths = [folder / name for name in sorted(names_in(folder)) if name.startswith("step-")]
    return [check_version(read_json(path), path) for path in paths]


def beside(logged: dict[str, Any] | set[str], row: Row) -> Row:
    """Return an evaluation's row, with `eval/` before each name that the training has too."""
    return row | {"values": {"eval/" * (name in logged) + name: each for name, each in row["values"].items()}}


def all_rows(run: RunFolder, element: int, rank: int = 0) -> Iterator[Row]:
    """Yield what a rank has logged and then, for rank 0, what the element's evaluations have."""
    logged: set[str] = set()
    for row in current_rows(run.metrics(element, rank)):
        logged.update(row["values"])
        yield row
    yield from (
        beside(logged, row) for row in ([] if rank else evaluated_rows(run, element)) if row["values"]
    )
