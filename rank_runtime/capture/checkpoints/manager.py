"""The saving, committing, deleting and restoring of an element's checkpoints."""

import math
import shutil
import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from rank_runtime.capture.checkpoints import files
from rank_runtime.capture.checkpoints.evaluated import EvaluationQueue
from rank_runtime.capture.checkpoints.fork_start import ForkStart, checking_overrides_survive
from rank_runtime.capture.checkpoints.memory import HostBuffers, find_shortfall
from rank_runtime.capture.checkpoints.replicas import without_replicas
from rank_runtime.capture.checkpoints.sharded import with_local_pieces
from rank_runtime.capture.checkpoints.staging import RankPart
from rank_runtime.capture.checkpoints.tracked import TrackedState
from rank_runtime.capture.checkpoints.unchanged import Unchanged
from rank_runtime.capture.nan_detector import NanDetector, start_nan_check
from rank_runtime.capture.tensor_access import own_bytes
from rank_runtime.capture.trees import leaves, map_leaves
from rank_runtime.config.elements import REDUCER, element_label
from rank_runtime.config.schema import job_of
from rank_runtime.distributed.exchange import Exchange
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.notes import add_note
from rank_runtime.tracking import telemetry


class Checkpoints:
    """One rank's handle on its element's checkpoints. All ranks must make the same calls in the same order.

    Each rank writes its files into a temporary folder. Rank 0 then commits the checkpoint by renaming that folder.
    """

    def __init__(
        self,
        attempt: Attempt,
        *,
        tracked: TrackedState,
        exchange: Exchange,
        keep: int,
        flush_rows: Callable[[], None],
        nan_detector: NanDetector,
        on_capture: Callable[[int], None] = lambda _step: None,
    ) -> None:
        """`on_capture` is called in each save, before any rank can go on."""
        self._on_capture = on_capture
        self.final_save_error: str | None = None
        """The reason why the checkpoint at the end of the loop could not be saved, if so."""
        self.pinned: list[int] = []
        """The steps whose checkpoints are kept however old they are."""
        self.last_save: tuple[float, float] | None = None
        """For how many seconds the last one has held up the training, and how many it took to its commit."""
        self.expected_bytes = 0
        self._began_at = self._staged_at = 0.0
        self._nan_detector = nan_detector
        self._attempt = attempt
        self._folder = attempt.run.checkpoints(attempt.element)
        self._tracked = tracked
        self._exchange = exchange
        self._keep = keep
        self._flush_rows = flush_rows
        self._buffers, self._unchanged = HostBuffers(), Unchanged(self._folder)
        self._writer: threading.Thread | None = None
        self._writer_error: BaseException | None = None
        self._newest_step = 0
        self._linked: dict[str, str] = {}
        self._has_warned_of_shortfall = False
        is_evaluated = attempt.run.evaluations and attempt.element != REDUCER
        self._evaluations = EvaluationQueue(attempt) if is_evaluated else None

    def is_evaluated(self, step: int) -> bool:
        return bool(self._evaluations and self._evaluations.is_due(step))

    @cached_property
    def fork_start(self) -> ForkStart | None:
        """It is set if this attempt starts from the checkpoint of the run's parent."""
        fork = self._attempt.run.facts.fork if self._attempt.is_forked else None
        return (
            ForkStart(self._attempt, fork, self._exchange) if fork and self._step_to_restore is None else None
        )

    def read_newest(self, *, only: str | None = None) -> Any:
        """Return the state in the newest undamaged checkpoint, or None. Its tensors stay mapped from their files."""
        if (step := self._step_to_restore) is None:
            return self.fork_start and self.fork_start.read(self._tracked, [], only=only)
        return files.Reader(self._folder.at(step)).state(self._exchange.rank, only=only)

    def read(self, step: int) -> Any:
        """The same for an older one."""
        damages = self._exchange.gather(files.find_damage(self._folder.at(step), self._exchange))
        return None if any(damages) else files.Reader(self._folder.at(step)).state(self._exchange.rank)

    def delete_all(self) -> None:
        self.wait()
        for step in self._folder.steps() if self._exchange.rank == 0 else ():
            self._delete(step)
            shutil.rmtree(self._folder.sequel(step), ignore_errors=True)
        self._exchange.all_reduce_max(0)

    def restore(self) -> dict[str, Any] | None:
        """Load the newest undamaged checkpoint and return the loop's state in it, or None if there is none."""
        if (step := self._step_to_restore) is None:
            self._tracked.record_as_built()
            if not self.fork_start:
                return None
            self._newest_step, job = (
                self.fork_start.step,
                job_of(self._attempt.run.config_of(self._attempt.element)),
            )
            if self._exchange.rank < files.world_size_of(self._folder.of_parent):
                self._unchanged.adopt(self._folder.of_parent, self._exchange.rank)
            return self.fork_start.restore(self._tracked, self._live_tensors(), job.verify.ignore)
        part = self._attempt.part
        changed = part.changed if part.first_step == step else {}
        with telemetry.span("checkpoint_load", step=step), checking_overrides_survive(changed, self._tracked):
            saved = files.Reader(self._folder.at(step)).state(self._exchange.rank, self._live_tensors())
            self._tracked.restore(saved)
        self._unchanged.adopt(self._folder.at(step), self._exchange.rank)
        self._tracked.built, self._newest_step = saved.get("built", ""), step
        loop: dict[str, Any] = saved["loop"]
        return loop

    def _live_tensors(self) -> list[Any]:
        return [*self._tracked.parameters(), *leaves(self._tracked.compared_states()).values()]

    @cached_property
    def _step_to_restore(self) -> int | None:
        """The step of the newest undamaged checkpoint. Finding it sets the damaged ones aside."""
        is_first = self._exchange.rank == 0
        for leftover in self._folder.all_unfinished() if is_first else ():
            shutil.rmtree(leftover, ignore_errors=True)
        for step in reversed(self._exchange.broadcast(self._folder.steps() if is_first else None)):
            path = self._folder.at(step)
            if damage := next(
                filter(None, self._exchange.gather(files.find_damage(path, self._exchange))), None
            ):
                if is_first:
                    path.rename(self._folder.damaged(step, self._attempt.number))
                    self._warn(f"damaged-{step}", f"the checkpoint of step {step} was set aside: {damage}")
                continue
            return int(step)
        return None

    def mark_start(self) -> None:
        """Call it before the first step, after any restore."""
        self._tracked.mark_start()
        # Adam has two moments for each weight.
        self.expected_bytes = 3 * sum(map(own_bytes, self._tracked.parameters()))
        state = {"tracked": self._tracked.compared_states(), "values": self._tracked.values()}
        self._unchanged.look(with_local_pieces(state), self._tracked.trained_memory(), {})

    def _own_share(self, state: dict[str, Any]) -> tuple[Any, dict[str, str]]:
        """Return what this rank must write of the state, and the keys of the unchanged tensors in that."""
        share, digests = without_replicas(with_local_pieces(state), self._exchange)
        return share, self._unchanged.look(share, self._tracked.trained_memory(), digests)

    def allocate_buffers(self) -> None:
        """Start allocating the host buffers in the background, so that the first save does not stall for them."""
        self.wait()
        share, keys = self._own_share(self._tracked.capture())
        changing = map_leaves(lambda path, leaf: None if path in keys else leaf, share)
        self._reserve(RankPart(changing), is_wanted=True)

    def has(self, step: int) -> bool:
        """Whether there is nothing new to save at `step`. It waits for the checkpoint that is being written."""
        self.wait()
        return step == self._newest_step

    def save(self, loop: dict[str, Any], *, waits: bool, is_last: bool = False) -> None:
        """Save the tracked state, together with the loop's own.

        It returns once the state is copied, and writes in the background. With `waits`, or if memory is too short
        for a copy, it returns once the checkpoint is written.
        """
        self.wait()
        step, self._began_at, self._staged_at = loop["step"], time.monotonic(), math.inf
        with telemetry.span("checkpoint_save_sync", step=step):
            has_nan = start_nan_check(self._tracked.parameters())
            state = self._tracked.capture()
            self._on_capture(step)
            if self._evaluations and self.is_evaluated(step):
                self._evaluations.look_at(self._tracked.root_modules())
            unfinished = self._folder.unfinished(step, self._attempt.number)
            rest, self._linked = self._unchanged.set_apart(
                *self._own_share(state | {"loop": loop}), unfinished
            )
            part = RankPart(rest)
            # A save that training waits for gains little from buffers, so it uses them only if they exist.
            is_reserved = self._reserve(part, is_wanted=not waits or self._buffers.are_in_use)
            can_stage = is_reserved and not self._buffers.bytes_missing(part.large)
            snapshot = part.stage(self._buffers) if can_stage else part.in_place()
        if waits or not can_stage:
            self._write(snapshot, step, has_nan, is_last)
            self.wait()
        else:
            self._staged_at = time.monotonic()
            self._writer = threading.Thread(
                target=self._write,
                args=(snapshot, step, has_nan, is_last),
                name="reprise-checkpoint",
                daemon=True,
            )
            self._writer.start()

    def wait(self) -> None:
        """Wait for the work in the background, and raise any unexpected error that the writing thread had."""
        self._buffers.wait()
        if self._writer:
            self._writer.join()
        if self._writer_error:
            raise self._writer_error

    def _reserve(self, part: RankPart, *, is_wanted: bool) -> bool:
        """Start allocating buffers if they are wanted and fit in memory, and return whether so. It is a collective."""
        needed_bytes = self._buffers.bytes_missing(part.large) + part.array_bytes if is_wanted else 0
        shortfall = find_shortfall(needed_bytes, self._exchange)
        if shortfall and not self._has_warned_of_shortfall:
            self._has_warned_of_shortfall = True
            self._warn(
                "memory",
                f"{shortfall.node} has {shortfall.free_bytes / 1e9:.2f} GB of memory free, too little for the "
                f"{shortfall.needed_bytes / 1e9:.2f} GB copy from which a checkpoint is written in the background. "
                "Training waits for each write instead. To avoid that, raise job.scheduler.slurm.mem_gb.",
            )
        if is_wanted and not shortfall:
            self._buffers.reserve(part.large, part.paths)
        return is_wanted and not shortfall

    def _write(self, snapshot: Any, step: int, has_nan: Callable[[], bool], is_last: bool) -> None:
        try:
            with telemetry.span("checkpoint_save_async", step=step):
                own_part = self._write_own_part(snapshot, step)
            self._nan_detector.check_weights(step, have_nan=has_nan())
            with telemetry.span("checkpoint_save_finalization", step=step):
                is_finite = self._nan_detector.losses_were_finite_before(step) and not has_nan()
                parts, finite = zip(*self._exchange.gather([own_part, is_finite]), strict=True)
                problem = next((part for part in parts if isinstance(part, str)), None)
                if self._exchange.rank == 0:
                    problem = self._commit(step, list(parts), problem, is_finite=all(finite))
                    if problem and not is_last:
                        self._warn(
                            "unsaved",
                            f"the checkpoint of step {step} failed, and training goes on: {problem}",
                        )
                if not (problem := self._exchange.broadcast(problem)):
                    self._newest_step, now = step, time.monotonic()
                    self.last_save = min(now, self._staged_at) - self._began_at, now - self._began_at
                elif is_last:
                    self.final_save_error = (
                        f"the last checkpoint, of step {step}, could not be saved: {problem}"
                    )
        except BaseException as error:
            self._writer_error = error

    def _write_own_part(self, snapshot: Any, step: int) -> dict[str, str] | str:
        """Return the digests of this rank's files, or the error message if they could not be written."""
        self._attempt.exit_if_superseded()
        try:
            digests = files.write(
                snapshot, self._folder.unfinished(step, self._attempt.number), self._exchange.rank
            )
            # The steps before a checkpoint never run again, so their rows must be on disk first.
            self._flush_rows()
        except OSError as error:
            return f"rank {self._exchange.rank}: {error}"
        return digests | self._linked

    def _commit(self, step: int, parts: list[Any], problem: str | None, *, is_finite: bool) -> str | None:
        """On rank 0, make the checkpoint visible, or delete it if there is a problem. Return the problem, if any."""
        self._attempt.exit_if_superseded()
        unfinished = self._folder.unfinished(step, self._attempt.number)
        if not problem:
            try:
                files.write_manifest(unfinished, step, parts, is_finite=is_finite)
                if self._evaluations and self.is_evaluated(step):
                    self._evaluations.add(unfinished, step)
                unfinished.rename(self._folder.at(step))
                self._delete_old_checkpoints()
            except OSError as error:
                problem = str(error)
        if problem:
            shutil.rmtree(unfinished, ignore_errors=True)
        return problem

    def _delete_old_checkpoints(self) -> None:
        """Keep the newest `keep` checkpoints, and the newest one without NaN."""
        steps = self._folder.steps()
        last_finite = next((step for step in reversed(steps) if files.is_finite(self._folder.at(step))), None)
        for step in (step for step in steps[: -self._keep] if step not in (last_finite, *self.pinned)):
            self._delete(step)
        for step in self._folder.steps_with_sequels():
            if step < min(steps[-self._keep :][0], steps[-1] if last_finite is None else last_finite):
                shutil.rmtree(self._folder.sequel(step), ignore_errors=True)

    def _delete(self, step: int) -> None:
        # It is renamed first, so that a half-deleted checkpoint never looks complete.
        renamed = self._folder.at(step).rename(self._folder.unfinished(step, self._attempt.number))
        shutil.rmtree(renamed, ignore_errors=True)

    def _warn(self, topic: str, text: str) -> None:
        run, element, number = self._attempt.run, self._attempt.element, self._attempt.number
        print(f"reprise: {text}", flush=True)
        add_note(run, f"{topic}-{element}-{number}", f"{element_label(element)}: {text}")
