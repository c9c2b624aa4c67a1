"""The state behind `rt`: one object per process."""

import atexit
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from omegaconf import OmegaConf

from rank_runtime.config.schema import Job
from rank_runtime.errors import BadInput
from rank_runtime.record.entries import Ending
from rank_runtime.record.files import FORMAT_VERSION
from rank_runtime.record.folder import RunFolder, element_label
from rank_runtime.record.ledger import add_note, read_note
from rank_runtime.record.rank_exit import RankExit
from rank_runtime.tracking.heartbeat_writer import HeartbeatWriter
from rank_runtime.tracking.metrics import checked_metric
from rank_runtime.tracking.wandb_run import WandbRun
from rank_runtime.training import cluster_env, process_group
from rank_runtime.training.checkpoints.manager import Checkpoints
from rank_runtime.training.checkpoints.tracked import TrackedState
from rank_runtime.training.context import Context
from rank_runtime.training.exchange import Exchange
from rank_runtime.training.failures import NotFinite
from rank_runtime.training.interruption import Interruption
from rank_runtime.training.loop import Loop
from rank_runtime.training.randomness import derive_seed
from rank_runtime.training.recorder import Recorder
from rank_runtime.training.shutdown import exit_if_superseded, exit_now


@dataclass(frozen=True)
class Home:
    """Where a rank that Reprise started keeps things."""

    run: RunFolder
    element: int
    attempt: int


class Rank:
    current: ClassVar["Rank | None"] = None
    on_first_use: ClassVar[Callable[[], "Rank"] | None] = None

    def __init__(
        self,
        context: Context,
        home: Home | None,
        job: Job,
        heartbeat_writer: HeartbeatWriter,
        interruption: Interruption,
        tracker: WandbRun | None = None,
    ) -> None:
        self.context = context
        self.recovery = job.recovery
        self._is_deterministic = job.deterministic
        self.heartbeat_writer = heartbeat_writer
        self.interruption = interruption
        self.tracked = TrackedState(context.device)
        self.loop: Loop | None = None
        self.exchange = Exchange.on_new_group()
        """For the main thread."""
        self._world = dist.group.WORLD
        self._home = home
        self._checkpoints: Checkpoints | None = None
        self.runtime_version = home.run.facts.runtime_version if home else FORMAT_VERSION
        self.rerun = home.run.facts.rerun if home else None
        self.recorder: Recorder | None = None
        if home:
            self.recorder = Recorder(
                home.run,
                home.element,
                context.rank,
                tracked=self.tracked,
                device=context.device,
                every_steps=job.verify.every_steps,
                on_metrics=tracker.add if tracker else None,
                ignore=job.verify.ignore,
                before_writing=partial(exit_if_superseded, home.run, home.element, home.attempt),
            )
        Rank.current = self

    def new_loop(self) -> Loop:
        if self.loop:
            raise RuntimeError(
                "A rank can have one rt.steps or rt.batches loop, since a checkpoint stands for one place "
                "in it. Use a plain loop for evaluation, or one loop with phases."
            )
        self.loop = Loop(self)
        return self.loop

    def open_checkpoints(self) -> Checkpoints | None:
        # Skipping steps with nothing to restore would silently go on from fresh weights.
        if self._home and self.tracked:
            self._checkpoints = Checkpoints(
                self._home.run,
                self._home.element,
                self._home.attempt,
                tracked=self.tracked,
                exchange=Exchange.on_new_group(),
                keep=self.recovery.keep,
                flush_rows=self.flush_rows,
                nan_detector=self.recorder.nan_detector if self.recorder else None,
            )
        return self._checkpoints

    def loop_begins_at(self, step: int) -> None:
        if not self._home or not self.recorder:
            return
        path = self._home.run.cluster_env(self._home.element, self.context.rank)
        if self.context.rank == 0:
            cluster_env.add_loaders(path)
        # Other hardware or another version, on any rank, may sum in another order.
        attempt = self._home.attempt
        has_moved = attempt > 0 and self.exchange.all_reduce_max(cluster_env.has_changed_in(path, attempt))[0]
        may_vary = has_moved or (self.context.device.type == "cuda" and not self._is_deterministic)
        self.recorder.loop_begins_at(step, has_exact_sums=not may_vary)

    def log(self, values: dict[str, Any], step: int | None) -> None:
        place: dict[str, int | None] = {"step": None if step is None else int(step)}
        if self.loop and self.loop.is_running:
            place = {"step": self.loop.step} if step is None else place | {"loop_step": self.loop.step}
        elif step is not None:
            place["attempt"] = self.context.attempt
            self.heartbeat_writer.heartbeat.step = place["step"]
            self.heartbeat_writer.write()
        checked = {str(name): checked_metric(name, value) for name, value in values.items()}
        if self.recorder:
            self.recorder.add_metrics(place, checked)
            self.stop_if_not_finite()
        if self.rerun and "attempt" in place and not self.loop and self._has_passed_its_kill(int(step or 0)):
            self.die_once()

    def stop_if_not_finite(self) -> None:
        if self.recorder and self.recorder.nan_detector.problem and self.recovery.on_nan == "stop":
            self.recorder.flush()
            raise NotFinite(self.recorder.nan_detector.problem)

    def is_killed_after(self, step: int) -> bool:
        return self.rerun is not None and self.rerun.interrupt_at == step

    def _has_passed_its_kill(self, step: int) -> bool:
        """Code that owns its loop need not log at every step."""
        return (
            self.rerun is not None and self.rerun.interrupt_at is not None and step >= self.rerun.interrupt_at
        )

    def die_once(self) -> None:
        """For `rerun --interrupt-at`."""
        assert self._home is not None and self.rerun is not None
        run, element = self._home.run, self._home.element
        if self.context.rank == 0 and not read_note(run, topic := f"interrupted-{element}"):
            self.flush_rows()
            text = f"killed after step {self.rerun.interrupt_at}, as --interrupt-at asks"
            add_note(run, topic, f"{element_label(element)} is {text}.", is_warning=False)
            self._write_exit(Ending.CRASHED, text)
            os.kill(os.getpid(), signal.SIGKILL)

    def abort(self, error: BadInput) -> NoReturn:
        """From any thread, for when the main one waits in a collective that will never end."""
        print(error, file=sys.stderr, flush=True)
        self._write_exit(Ending.REFUSED, str(error))
        exit_now(has_succeeded=False)

    def _write_exit(self, ending: Ending, message: str) -> None:
        if home := self._home:
            path = home.run.attempt(home.element, home.attempt).rank_exit(self.context.rank)
            RankExit(ending, time.time(), message).write(path)

    def flush_rows(self) -> None:
        if self.recorder:
            self.recorder.flush()

    def finish(self) -> None:
        """After the user's code has succeeded."""
        assert self.recorder is not None
        if self._checkpoints:
            self._checkpoints.wait()
            # Only now, so that the code after the loop has had its chance to save the model elsewhere.
            if problem := self._checkpoints.final_save_error:
                raise OSError(problem)
        self.heartbeat_writer.beat(is_watched=False)
        has_its_group = dist.is_initialized() and dist.group.WORLD is self._world
        if has_its_group:  # FSDP's state_dict() needs it.
            self.recorder.add_final_tensors()
        self.recorder.close()
        self.stop_if_not_finite()
        if has_its_group:
            self.exchange.all_reduce_max(0)  # Rank 0 holds the rendezvous, and uploads what the others wrote.


def current_rank() -> Rank:
    return Rank.current or (Rank.on_first_use or _outside_reprise)()


def _outside_reprise() -> Rank:
    place = process_group.Placement.from_environment()
    device = process_group.choose_device("cuda" if torch.cuda.is_available() else "cpu", place.local_rank)
    if not dist.is_initialized():
        store = None if "MASTER_ADDR" in os.environ else dist.HashStore()
        process_group.join(place, device, store, timedelta(minutes=30))
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    results_dir = Path("results").absolute()
    results_dir.mkdir(exist_ok=True)
    context = Context(
        run_id=Exchange(device=device).broadcast(time.strftime("%Y%m%d-%H%M%S")),
        element=0,
        attempt=0,
        rank=dist.get_rank(),
        local_rank=place.local_rank,
        world_size=dist.get_world_size(),
        device=device,
        rank_seed=derive_seed(0, dist.get_rank()),
        results_dir=results_dir,
        config=OmegaConf.create(),
        store=None,
    )
    heartbeat_writer = HeartbeatWriter(None)
    return Rank(context, None, Job(run_name="standalone"), heartbeat_writer, Interruption(heartbeat_writer))
