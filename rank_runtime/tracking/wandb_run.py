"""The W&B run of an element. If W&B fails or does not answer, the training goes on."""

import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rank_runtime.config.elements import REDUCER
from rank_runtime.config.schema import EXPERIMENT_RUNNER, Job, Wandb
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.binding import JOB_LOG_VARIABLE
from rank_runtime.record.evaluations import subject_of
from rank_runtime.record.files import read_yaml, write_atomically
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.heartbeat import Heartbeat
from rank_runtime.record.notes import add_note, read_note
from rank_runtime.record.rows import Row
from rank_runtime.secrets import redact
from rank_runtime.tracking.uploader import UPLOAD_THREAD
from rank_runtime.tracking.wandb_calls import LogOnce, LoopStep, OnLog, hear_logs
from rank_runtime.tracking.wandb_history import AXIS, History

_USERS_AXIS = "step"
_MAX_WAIT_BEFORE_RESTART_S = 40  # The nodes are wanted back, and the next attempt sends what is missing.
_WARNINGS = ("nan-loss", "nan-weights", "untracked")
_NAMES = ("entity", "project", "name", "notes", "job_type")
_NOT_JOB_INFO = ("format_version", "git_diff", "packages", "inputs")


def _config_for_wandb(config: dict[str, Any]) -> dict[str, Any]:
    is_experiment = config.get("runner", {}).get("_target_") == EXPERIMENT_RUNNER
    return {**config["runner"]["config"], "job": config["job"]} if is_experiment else config


def init_disabled_run(config: dict[str, Any]) -> None:
    """Start a disabled run, in which `wandb.config` and `wandb.summary` work and `wandb.log` does nothing.

    It serves the ranks other than 0, `job.debug`, and a rank 0 whose real run could not start.
    """
    import wandb

    try:
        wandb.init(mode="disabled", config=_config_for_wandb(config))
    except Exception:  # A WANDB_* variable is invalid. Rank 0's warning says which.
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            del os.environ[name]
        with suppress(Exception):
            wandb.teardown()
            wandb.init(mode="disabled", config=_config_for_wandb(config))


def init_with_config(init: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
    """Call `wandb.init`. If that returns the run which is open already, it has dropped the config."""
    import wandb

    before: Any = wandb.run
    run = init(*arguments, **options)
    if run is before and options.get("config") is not None:
        run.config.update(options["config"], allow_val_change=True)
    return run


class WandbRun:
    """The W&B run that rank 0 logs to. It has the same id in every attempt."""

    def __init__(self, run: RunFolder, element: int, attempt: int, job: Job, heartbeat: Heartbeat) -> None:
        self._folder, self._element, self._attempt = run, element, attempt
        self._job, self._options, self._heartbeat = job, job.wandb or Wandb(), heartbeat
        self._run: Any = None
        self._history: History | None = None
        self._send: Any = None
        self._finish: Any = None
        self._has_logged = self._is_closed = self._is_opening = False
        self._start: Callable[[], None] = lambda: None
        self._own_names_file = run.wandb(element) / "own-names.json"
        self._own_metrics: set[str] = set()
        self._is_script = "script" in run.config
        self._defined = {AXIS, _USERS_AXIS}
        self._lock = threading.Lock()

    def start(
        self,
        config: dict[str, Any],
        world_size: int,
        flush_rows: Callable[[], None],
        loop_step: LoopStep,
        on_log: OnLog,
    ) -> None:
        """Open the run, offline if the server cannot be used. It is called before the user's code."""
        self._start = partial(self.start, config, world_size, flush_rows, loop_step, on_log)
        self._is_opening = True
        try:
            self._open(config)
            self._wrap_log_and_finish(flush_rows, loop_step, on_log)
            self._record_job_details(world_size)
        except Exception as error:
            self._warn(f"W&B is off for now, and training goes on: {error}", topic="wandb-off")
            if not self._run:
                init_disabled_run(config)
        self._is_opening = False

    def init(self, init: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
        """Stand in for the program's `wandb.init`. It gets this run, with what it says and `job.wandb` does not."""
        if self._run and not self._is_closed and not self._is_opening:
            own = {
                key: options[key] for key in _NAMES if options.get(key) and not getattr(self._options, key)
            }
            if own != self._own_names() and not self._has_logged:  # A run cannot move to another project.
                write_atomically(self._own_names_file, json.dumps(own))
                with self._lock:
                    self._finish()
                    self._run = self._history = None
                    self._start()
        return init_with_config(init, arguments, options)

    def _own_names(self) -> dict[str, str]:
        return json.loads(self._own_names_file.read_text()) if self._own_names_file.exists() else {}

    def _open(self, config: dict[str, Any]) -> None:
        import wandb

        folder = self._folder.wandb(self._element)
        folder.mkdir(parents=True, exist_ok=True)
        arguments: dict[str, Any] = {**self._arguments(config), **self._own_names(), "dir": folder}
        mode: Any = self._options.mode or os.environ.get("WANDB_MODE") or "online"
        self._archive_offline_runs(folder)
        if mode == "online":
            try:
                self._run = wandb.init(**arguments, mode="online", resume="allow")
            except Exception as error:
                problem = str(error).strip().partition("\n")[0].rstrip(".")
                self._warn(
                    f"W&B cannot be used ({problem}), so it is logged offline. `wandb sync` sends that later."
                )
                wandb.teardown()  # Otherwise W&B's service process would keep the run id in use.
                mode = "offline"
        if not self._run:
            self._run = wandb.init(**arguments, mode=mode)
        last_logged_step = self._run.summary.get(AXIS) if self._run.resumed else None
        self._history = History(self._folder.metrics(self._element, 0), last_logged_step, self._log)

    def _wrap_log_and_finish(
        self, flush_rows: Callable[[], None], loop_step: LoopStep, on_log: OnLog
    ) -> None:
        """Make the user's own `wandb.log` and `wandb.finish` work alongside `rt.log`."""
        run: Any = self._run
        self._send, self._finish = run.log, run.finish

        def log(data: dict[str, Any], step: int | None = None, commit: bool | None = None) -> None:
            self._own_metrics.update(data)
            # Our rows move W&B's own step on, and it would drop a row whose step it has passed.
            if step is not None and self._has_logged:
                self._log({**data, _USERS_AXIS: step}, _USERS_AXIS)
            else:
                self._send(data, step=step, commit=commit)

        def finish(exit_code: int | None = None, **_: object) -> None:
            flush_rows()
            self.close(has_succeeded=not exit_code, is_preempted=False)

        attempt = Attempt(self._folder, self._element, self._attempt)
        hear_logs(run, LogOnce(attempt, "job", run, log, loop_step), on_log)
        run.finish = finish

    def _arguments(self, config: dict[str, Any]) -> dict[str, Any]:
        job, options, facts = self._job, self._options, self._folder.facts
        is_reducer = self._element == REDUCER
        suffix = "reducer" if is_reducer else str(self._element)
        name = (options.name or job.run_name) + f"-{suffix}" * (is_reducer or len(self._folder.elements) > 1)
        job_type = "reduce" if is_reducer else options.job_type or "train"
        if facts.evaluates:
            element, step = subject_of(self._folder, self._element)
            name, job_type = f"{options.name or job.run_name}-{element}-step-{step}", "evaluate"
        job_info = {
            key: value
            for key, value in read_yaml(self._folder.job_env_file).items()
            if key not in _NOT_JOB_INFO
        }
        settings = {
            **dict.fromkeys(["init_timeout", "login_timeout", "finish_timeout"], options.timeout_s),
            **({"base_url": options.base_url} if options.base_url else {}),
            # W&B need not capture output or code: `close` attaches the log, and the run folder has the code.
            "console": "off",
            "silent": True,
            "disable_git": True,
            "save_code": False,
            "symlink": False,
        }
        return {
            "id": f"{facts.run_id}-{suffix}",
            "group": facts.evaluates or facts.run_id,
            "name": name,
            "entity": options.entity,
            "project": options.project or os.environ.get("WANDB_PROJECT") or job.project,
            "job_type": job_type,
            "notes": options.notes,
            "tags": [tag[:64] for tag in job.tags if tag],
            "config": _config_for_wandb(config)
            | {f"JOB_INFO/{key}": value for key, value in job_info.items()},
            "allow_val_change": True,
            "settings": settings,
        }

    def _archive_offline_runs(self, folder: Path) -> None:
        """Move earlier attempts' offline runs away. This one gets the whole history, which a sync would undo."""
        for earlier in folder.glob("wandb/offline-run-*"):
            (folder / "earlier").mkdir(exist_ok=True)
            earlier.rename(folder / "earlier" / f"before-attempt-{self._attempt:03}-{earlier.name}")

    def _record_job_details(self, world_size: int) -> None:
        job_id = os.environ.get("SLURM_JOB_ID")
        ids = {"slurm_jobid": job_id, "slurm_array_jobid": os.environ.get("SLURM_ARRAY_JOB_ID")}
        self._run.summary.update({**ids, "mpi_size": world_size, "attempt": self._attempt})
        folder = self._folder.wandb(self._element)
        write_atomically(folder / f"wandb-run-{job_id or 'local'}", self._run.id)
        if not self._run.offline and self._run.url:
            write_atomically(self._folder.wandb_url(self._element), self._run.url)

    def add(self, rows: list[Row]) -> None:
        """Log metric rows. The thread that flushes them calls this."""
        with self._lock:
            if history := self._history:
                self._call_or_warn(lambda: history.add(rows, self._heartbeat.step))

    def _log(self, values: dict[str, Any], axis: str = AXIS) -> None:
        if axis == AXIS and self._is_script:  # What the program has sent by itself comes back as a metric.
            values = {name: each for name, each in values.items() if name not in self._own_metrics}
        self._has_logged = True
        for name in values.keys() - self._defined if axis in values else ():
            self._run.define_metric(name, step_metric=axis, step_sync=False)
            self._defined.add(name)
        self._send(values)

    def close(self, *, has_succeeded: bool, is_preempted: bool) -> None:
        """Log what is left, attach the logs and finish the run. It waits at most twice `job.wandb.timeout_s`."""

        def finish() -> None:
            with self._lock:
                history, self._history = self._history, None
            # Online, the step that a crash has cut short is left to the next attempt, which has all of it.
            if history and (has_succeeded or is_preempted or self._run.offline):
                history.finish()
            for log in filter(Path.exists, self._logs()):
                copy = Path(self._run.dir, log.relative_to(self._folder.logs))
                write_atomically(copy, redact(log.read_text(errors="replace")))
                self._run.save(copy, base_path=self._run.dir, policy="now", glob=False)
            notes = (read_note(self._folder, f"{topic}-{self._element}") for topic in _WARNINGS)
            if warning := " ".join(filter(None, notes)):
                self._run.summary.update({"warning": warning})
            if is_preempted:
                self._run.mark_preempting()
            self._finish(exit_code=0 if has_succeeded else 1)

        if self._run and not self._is_closed:
            self._is_closed = True
            closing = threading.Thread(
                target=self._call_or_warn, args=(finish,), name=UPLOAD_THREAD, daemon=True
            )
            closing.start()
            timeout_s = 2 * self._options.timeout_s
            closing.join(timeout_s if has_succeeded else min(timeout_s, _MAX_WAIT_BEFORE_RESTART_S))
            if closing.is_alive():
                self._warn(
                    "W&B does not answer, so the end of a run may be missing. `wandb sync` sends it later."
                )

    def _logs(self) -> list[Path]:
        return [self._folder.attempt(self._element, self._attempt).log(0), Path(os.environ[JOB_LOG_VARIABLE])]

    def _call_or_warn(self, call: Callable[[], None]) -> None:
        import wandb

        try:
            if wandb.run is self._run:  # The user's code may have started another run.
                call()
        except Exception as error:
            self._warn(f"Logging to W&B failed, and training goes on: {error!r}")

    def _warn(self, text: str, topic: str = "wandb") -> None:
        add_note(self._folder, topic, text)
