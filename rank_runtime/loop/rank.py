"""The state behind the `rt` functions, of which each process has one."""

import atexit
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from omegaconf import DictConfig, OmegaConf

from rank_runtime.capture.checkpoints.tracked import TrackedState
from rank_runtime.capture.randomness import derive_seed
from rank_runtime.config.schema import Job
from rank_runtime.distributed import process_group
from rank_runtime.distributed.exchange import Exchange
from rank_runtime.loop.interruption import Interruption
from rank_runtime.loop.loop import Loop
from rank_runtime.loop.recorder import Recorder
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.notes import add_note
from rank_runtime.record.versions import Behaviour
from rank_runtime.s3.store import JobStore
from rank_runtime.tracking.heartbeat_writer import HeartbeatWriter
from rank_runtime.tracking.row_writer import checked_metric


@dataclass(frozen=True)
class Context:
    """Everything that the user's code can know about the rank it runs in."""

    run_id: str
    element: int
    """The index in the run's array. It is 0 in the reducer."""
    attempt: int
    rank: int
    local_rank: int
    world_size: int
    device: torch.device
    rank_seed: int
    """It depends only on `job.seed` and the rank, so it is the same in every element and every attempt."""
    results_dir: Path
    """The folder for outputs, which all elements and the reducer share."""
    config: DictConfig
    store: JobStore | None
    """The job's S3 store, or None without `job.store.url`."""
    graph_group: dist.ProcessGroup | None = None
    """The consecutive ranks that share a graph, or None without `job.graph_parallel_group_size`."""
    data_group: dist.ProcessGroup | None = None
    """The ranks that have this rank's position in their graph groups, or None if there are no such groups."""
    elements: Sequence[int] = (0,)
    """The indices of the run's elements. A reducer should read these, since a run may have only some of a sweep's."""


class Rank:
    """All that the `rt` functions work on in this process. `current_rank()` returns the only instance."""

    current: ClassVar["Rank | None"] = None
    on_first_use: ClassVar[Callable[[], "Rank"] | None] = None
    """Creates the rank when a script first calls `rt`. A runner's rank exists before its code starts."""

    def __init__(
        self,
        context: Context,
        attempt: Attempt | None,
        job: Job,
        heartbeat_writer: HeartbeatWriter,
        interruption: Interruption,
        recorder: Recorder | None = None,
    ) -> None:
        self.context = context
        self.heartbeat_writer = heartbeat_writer
        self.interruption = interruption
        self.tracked = recorder.tracked if recorder else TrackedState(context.device)
        self.loop: Loop | None = None
        self.has_frameworks_loop = False
        self.counts_own_steps = False
        """True once the code has logged a step of its own outside a loop."""
        self.behaviour = attempt.run.facts.behaviour if attempt else Behaviour()
        self._attempt = attempt
        self._recovery, self._signal_lead_s = job.recovery, job.scheduler.slurm.signal_lead_s
        self._interrupt_at = attempt.part.interrupt_at if attempt else None
        self._evaluated_step = context.config.job.metadata.checkpoint_step if attempt else None
        self._exchange = Exchange.on_new_group()  # Only the main thread may use this one.
        self._default_group = dist.group.WORLD
        self._recorder = recorder
        Rank.current = self

    @property
    def is_in_loop(self) -> bool:
        return self.loop is not None and self.loop.is_running

    def new_loop(self, *, is_frameworks: bool = False) -> Loop:
        if self.has_frameworks_loop:
            raise RuntimeError(
                "Reprise has checkpointed this script's Trainer, and a rank can have one loop. "
                "Set script.adapt=observe to have rt.steps or rt.batches checkpointed instead."
            )
        self.has_frameworks_loop = is_frameworks
        if self.loop:
            raise RuntimeError(
                "A rank can have one rt.steps or rt.batches loop, since a checkpoint stands for one place "
                "in it. Use a plain loop for evaluation, or one loop with phases."
            )
        self.loop = Loop(
            self.context.rank,
            attempt=self._attempt,
            recovery=self._recovery,
            signal_lead_s=self._signal_lead_s,
            tracked=self.tracked,
            recorder=self._recorder,
            exchange=self._exchange,
            heartbeat_writer=self.heartbeat_writer,
            interruption=self.interruption,
        )
        return self.loop

    def drop_loop(self, *, with_records: bool) -> None:
        """Forget a plain loop that has turned out to be a Trainer's warm-up. All ranks call it."""
        if with_records and self.loop and self._recorder:
            self.loop.checkpoints().delete_all()
            self._recorder.drop_all()
        self.loop, self.has_frameworks_loop = None, False
        self.tracked.clear()

    def log(self, values: dict[str, Any], step: int | None) -> None:
        """Record one row of metrics. `rank_runtime.record.rows` describes the keys that say where it belongs."""
        step = step if self._evaluated_step is None else self._evaluated_step
        step_keys: dict[str, int | None] = {"step": None if step is None else int(step)}
        if self.loop and self.loop.is_running:
            step_keys = (
                {"step": self.loop.step} if step is None else step_keys | {"loop_step": self.loop.step}
            )
        elif step is not None:
            self.counts_own_steps = True
            step_keys["attempt"] = self.context.attempt
            self.heartbeat_writer.heartbeat.step = step_keys["step"]
            if not self.loop:
                self.heartbeat_writer.step_timer.add(int(step), time.time())
            self.heartbeat_writer.write()
        checked = {str(name): checked_metric(name, value) for name, value in values.items()}
        if self._recorder:
            self._recorder.add_metrics(step_keys, checked)
            self._recorder.stop_if_not_finite()
        # Code that owns its loop need not log at every step, so any step from `--interrupt-at` on counts.
        if (
            self._interrupt_at is not None
            and not self.loop
            and step is not None
            and int(step) >= self._interrupt_at
        ):
            assert self._attempt is not None
            self._attempt.kill_rank_0_once(self.context.rank, self.flush_rows)

    def warn(self, topic: str, text: str) -> None:
        """Add a warning to the run, once for each topic."""
        if self._attempt and self.context.rank == 0:
            add_note(self._attempt.run, topic, text)

    def flush_rows(self) -> None:
        if self._recorder:
            self._recorder.flush()

    def finish(self) -> None:
        """Complete the checkpoints and the rows. Every rank calls it once, after the user's code has succeeded."""
        assert self._recorder is not None
        if self.loop:
            # A failed save is raised this late so that the code after the loop can save the model elsewhere.
            self.loop.confirm_final_checkpoint()
        self.heartbeat_writer.beat(is_watched=False)
        has_its_group = dist.group.WORLD is self._default_group
        if has_its_group:  # FSDP's state_dict() needs the group, which the user's code may have destroyed.
            self._recorder.add_final_tensors()
        self._recorder.close()
        self._recorder.stop_if_not_finite()
        if has_its_group:
            # This is a barrier. Rank 0 must end last: it hosts the rendezvous, and uploads what the others wrote.
            self._exchange.all_reduce_max(0)


def current_rank() -> Rank:
    """Return this process's rank, creating it on first use."""
    return Rank.current or (Rank.on_first_use or _standalone_rank)()


def _standalone_rank() -> Rank:
    """Create the rank of a program that plain `python` or `torchrun` has started. It saves nothing."""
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
