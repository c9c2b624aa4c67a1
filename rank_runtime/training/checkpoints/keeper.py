"""Saving, completing, retiring and restoring the checkpoints of an element. All ranks make every call."""

import shutil
import threading
from collections.abc import Callable
from typing import Any

import torch

from rank_runtime.record.folder import RunFolder, element_label
from rank_runtime.record.ledger import leave_note
from rank_runtime.tracking import telemetry
from rank_runtime.training.checkpoints import files
from rank_runtime.training.checkpoints.staging import Stage, Staged
from rank_runtime.training.checkpoints.tracked import Tracked
from rank_runtime.training.checkpoints.trees import leaves
from rank_runtime.training.exchange import Exchange


class Checkpoints:
    def __init__(
        self,
        run: RunFolder,
        element: int,
        attempt: int,
        *,
        tracked: Tracked,
        device: torch.device,
        exchange: Exchange,
        keep: int,
        flush_rows: Callable[[], None],
    ) -> None:
        self._run, self._element, self._attempt = run, element, attempt
        self._folder = run.checkpoints(element)
        self._tracked = tracked
        self._exchange = exchange
        self._keep = keep
        self._flush_rows = flush_rows
        self._stage = Stage(device)
        self._writer: threading.Thread | None = None
        self._broke_with: BaseException | None = None
        self._newest_step = 0

    def restore(self) -> dict[str, Any] | None:
        """Load the newest checkpoint that is whole, and return what the loop saved in it."""
        is_first = self._exchange.rank == 0
        for leftover in self._folder.all_unfinished() if is_first else ():
            shutil.rmtree(leftover, ignore_errors=True)
        for step in reversed(self._exchange.broadcast(self._folder.steps() if is_first else None)):
            path = self._folder.at(step)
            if damage := next(
                filter(None, self._exchange.gather(files.find_damage(path, self._exchange))), None
            ):
                if is_first:
                    path.rename(self._folder.damaged(step, self._attempt))
                    self._warn(f"damaged-{step}", f"the checkpoint of step {step} was set aside: {damage}")
                continue
            live = [*self._tracked.parameters(), *leaves(self._tracked.object_states()).values()]
            with telemetry.span("checkpoint_load", step=step):
                saved = files.read(path, live, self._exchange)
                self._tracked.restore(saved)
            self._newest_step = step
            loop: dict[str, Any] = saved["loop"]
            return loop
        return None

    def save(self, loop: dict[str, Any]) -> None:
        """Returns once the state is copied."""
        self.wait()
        if loop["step"] != self._newest_step:
            with telemetry.span("checkpoint_save_sync", step=loop["step"]):
                staged = self._stage.copy({**self._tracked.capture(), "loop": loop})
            self._writer = threading.Thread(
                target=self._write, args=(staged, loop["step"]), name="reprise-checkpoint", daemon=True
            )
            self._writer.start()

    def wait(self) -> None:
        if self._writer:
            self._writer.join()
        if self._broke_with:
            raise self._broke_with

    def _write(self, staged: Staged, step: int) -> None:
        try:
            with telemetry.span("checkpoint_save_async", step=step):
                own_part = self._write_own_part(staged, step)
            with telemetry.span("checkpoint_save_finalization", step=step):
                parts = self._exchange.gather(own_part)
                problem = next((part for part in parts if isinstance(part, str)), None)
                if self._exchange.rank == 0:
                    problem = self._complete(step, parts, problem)
                if not self._exchange.broadcast(problem):
                    self._newest_step = step
        except BaseException as error:
            self._broke_with = error

    def _write_own_part(self, staged: Staged, step: int) -> dict[str, str] | str:
        try:
            digests = files.write(staged, self._folder.unfinished(step, self._attempt), self._exchange)
            self._flush_rows()  # The steps before a checkpoint are never run again.
        except OSError as error:
            return f"rank {self._exchange.rank}: {error}"
        return digests

    def _complete(self, step: int, parts: list[Any], problem: str | None) -> str | None:
        unfinished = self._folder.unfinished(step, self._attempt)
        if not problem:
            try:
                files.write_manifest(unfinished, step, parts)
                unfinished.rename(self._folder.at(step))
                self._retire_old_ones()
            except OSError as error:
                problem = str(error)
        if problem:
            shutil.rmtree(unfinished, ignore_errors=True)
            self._warn("unsaved", f"the checkpoint of step {step} failed, and training goes on: {problem}")
        return problem

    def _retire_old_ones(self) -> None:
        for step in self._folder.steps()[: -self._keep]:
            # Renamed first, so that a half deleted one never looks complete.
            doomed = self._folder.at(step).rename(self._folder.unfinished(step, self._attempt))
            shutil.rmtree(doomed, ignore_errors=True)

    def _warn(self, topic: str, text: str) -> None:
        label = element_label(self._element)
        print(f"reprise: {text}", flush=True)
        leave_note(self._run, f"{topic}-{self._element}-{self._attempt}", f"{label}: {text}")
