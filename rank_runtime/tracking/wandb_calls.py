"""The program's own calls of W&B: one run for all attempts, in which each step is logged once."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rank_runtime.record.attempt import Attempt
from rank_runtime.record.files import write_atomically
from rank_runtime.record.rows import encode_row, read_rows
from rank_runtime.secrets import redact

LoopStep = Callable[[], int | None]
"""Returns the step of our loop, or None before it has begun."""
OnLog = Callable[[dict[str, Any]], None]
"""It hears of all that the program logs."""


class LogOnce:
    """Stands in for a run's `log`, and lists the calls.

    A resumed attempt leaves out those that W&B has, and sends again those before the checkpoint that it lacks. An
    offline run lacks all of them. Of a call that is sent again, only the numbers and texts are left.
    """

    def __init__(
        self, attempt: Attempt, name: str, run: Any, send: Callable[..., None], loop_step: LoopStep
    ) -> None:
        checkpoints = attempt.run.checkpoints(attempt.element)
        self._path = checkpoints.trail / f"wandb-{name}.calls"
        self._run, self._send, self._loop_step, self._pid = run, send, loop_step, os.getpid()
        self._unwritten: list[dict[str, Any]] = []
        resumed_at = max(checkpoints.steps(), default=None) if attempt.number else None
        calls = [] if resumed_at is None else list(read_rows(self._path))
        first_missing = run.step if run.resumed else 0
        done = [each for each in calls if each["loop_step"] is None or each["loop_step"] < (resumed_at or 0)]
        repeated = [each for each in calls[len(done) :] if each["wandb_step"] < first_missing]
        self._has_start, self._num_repeated = bool(calls), len(repeated)
        if self._path.exists():
            write_atomically(self._path, b"".join(map(encode_row, [*done, *repeated])))
        for each in (each for each in done if each["wandb_step"] >= first_missing):
            send(each["data"], step=each["step"], commit=each["commit"])

    def __call__(self, data: dict[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        loop_step = self._loop_step()
        if loop_step is None and self._has_start:
            return
        if self._num_repeated:
            self._num_repeated -= 1
            return
        wandb_step = self._run.step if step is None else step
        self._send(data, step=step, commit=commit)
        call = {"loop_step": loop_step, "wandb_step": wandb_step, "step": step, "commit": commit}
        self._unwritten.append(call | {"data": _plain(data)})
        if loop_step is None:
            del self._unwritten[:-1000]  # The script may never have a loop of ours.
        elif os.getpid() == self._pid:
            with suppress(OSError), self._path.open("a") as file:
                file.writelines(redact(json.dumps(each)) + "\n" for each in self._unwritten)
                self._unwritten.clear()


def _plain(data: dict[str, Any]) -> dict[str, Any]:
    plain = {}
    for name, value in data.items():
        with suppress(AttributeError, RuntimeError, ValueError):
            is_plain = isinstance(value, int | float | str)
            plain[name] = _plain(value) if isinstance(value, dict) else value if is_plain else value.item()
    return plain


class OwnRuns:
    """Stands in for `wandb.init`. An attempt that resumes gives the nth run the id that the first attempt's had."""

    def __init__(self, attempt: Attempt, rank: int, loop_step: LoopStep, on_log: OnLog) -> None:
        self._attempt, self._rank, self._loop_step, self._on_log = attempt, rank, loop_step, on_log
        self._num_before_loop = 0
        self.is_catching_up: Callable[[], bool] = bool
        """True while a plain script is on its way from its first step to the checkpoint."""

    def _next_name(self, trail: Path, saved_step: int) -> str:
        """A run that begins inside the loop, as one for each seed does, is named by that step."""
        paths = trail.glob(f"wandb-{self._rank}-at-*.run") if self.is_catching_up() else ()
        steps = [step for path in paths if (step := int(path.stem.rpartition("-")[2])) < saved_step]
        if (began := max(steps, default=self._loop_step())) is not None:
            return f"{self._rank}-at-{began}"
        self._num_before_loop += 1
        return f"{self._rank}-{self._num_before_loop - 1}"

    def init(self, init: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
        import wandb

        checkpoints = self._attempt.run.checkpoints(self._attempt.element)
        if wandb.run is not None:
            return init(*arguments, **options)
        name = self._next_name(checkpoints.trail, max(checkpoints.steps(), default=0))
        path, earlier = checkpoints.trail / f"wandb-{name}.run", None
        if self._attempt.number and checkpoints.steps() and path.exists():
            earlier = json.loads(path.read_text())
            options = options | {"id": earlier["id"], "resume": "allow"}
        run = init(*arguments, **options)
        if not run.disabled:
            folder = str(Path(run.dir).parent)
            if earlier and earlier["is_offline"] and earlier["folder"] != folder:
                _archive(Path(earlier["folder"]))
            with suppress(OSError):
                write_atomically(
                    path, json.dumps({"id": run.id, "folder": folder, "is_offline": run.offline})
                )
        log = run.log if run.disabled else LogOnce(self._attempt, name, run, run.log, self._loop_step)
        return hear_logs(run, log, self._on_log)


def hear_logs(run: Any, log: Callable[..., None], on_log: OnLog) -> Any:
    """Have the program's calls of `run.log` and `wandb.log` go to both functions. Return the run."""
    import wandb

    def both(data: dict[str, Any], *arguments: Any, **keywords: Any) -> None:
        log(data, *arguments, **keywords)
        on_log(data)

    run.log = vars(wandb)["log"] = both
    return run


def _archive(offline_run: Path) -> None:
    """Only the newest needs `wandb sync`, and an earlier one with the same id must not be sent over it."""
    with suppress(OSError):
        (earlier := offline_run.with_name("earlier")).mkdir(exist_ok=True)
        offline_run.rename(earlier / f"before-{offline_run.name}")
