"""The start-up of a rank, the call of the user's code, and the tear-down after it."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import hydra.utils
import torch
import torch.distributed as dist
from omegaconf import DictConfig, OmegaConf

from rank_runtime.capture.checkpoints.evaluated import make_weights
from rank_runtime.capture.checkpoints.fork_start import not_restored_error
from rank_runtime.capture.checkpoints.tracked import Places, TrackedState
from rank_runtime.capture.randomness import current_gpu, derive_seed, make_deterministic, seed_everything
from rank_runtime.config.elements import REDUCER, Stage
from rank_runtime.config.schema import job_of, unescape_interpolations
from rank_runtime.config.script import Script, script_of
from rank_runtime.config.trees import for_rank, map_strings, merged
from rank_runtime.distributed import flight_recorder, process_group
from rank_runtime.distributed.exchange import Exchange, check_same_run
from rank_runtime.frameworks.hydra_job import HydraJobRunner
from rank_runtime.frameworks.observer import Observer
from rank_runtime.frameworks.trainers import Trainers
from rank_runtime.hooks.install import Listeners, install
from rank_runtime.loop.cluster_env import add_measurements, record_rank
from rank_runtime.loop.interruption import Interrupted, Interruption
from rank_runtime.loop.loop import PartDone
from rank_runtime.loop.rank import Context, Rank
from rank_runtime.loop.recorder import Recorder
from rank_runtime.plain.training import PlainTraining
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.binding import RESUMES_VARIABLE
from rank_runtime.record.files import digest_of, from_yaml
from rank_runtime.s3.store import JobStore
from rank_runtime.tracking import telemetry, telemetry_backends
from rank_runtime.tracking.heartbeat_writer import HeartbeatWriter
from rank_runtime.tracking.uploader import uploading
from rank_runtime.tracking.wandb_calls import OwnRuns
from rank_runtime.tracking.wandb_run import WandbRun, init_disabled_run, init_with_config
from rank_runtime.training.runner import call_runner
from rank_runtime.training.script import run_script

_MIN_COLLECTIVE_TIMEOUT_S = 1800


class RankLifecycle:
    """Sets a rank up (config, device, process group, seeds, uploads, W&B), and runs the user's code in it."""

    def __init__(
        self,
        attempt: Attempt,
        heartbeat_writer: HeartbeatWriter,
        interruption: Interruption,
        stack_descriptor: int,
    ) -> None:
        self._stack_descriptor = stack_descriptor
        self._attempt, self._heartbeat_writer, self._interruption = attempt, heartbeat_writer, interruption
        self._stage, self._is_reducer = Stage.of(attempt.element), attempt.element == REDUCER
        self._place = process_group.Placement.from_environment()
        self._stored_config = attempt.folder.config.read_bytes()
        self._config_for_all_ranks = from_yaml(self._stored_config)
        own = for_rank(self._config_for_all_ranks, self._place.rank)
        # A Hydra job's config is resolved by its app, secrets included, and is slow to parse twice.
        self._hydra_job = map_strings(unescape_interpolations, own.get("script", {}).get("hydra"))
        self._config = DictConfig(merged(own, {"script": {"hydra": None}}) if self._hydra_job else own)
        self._job = job_of(self._config_for_all_ranks)
        self._config.job.graph_parallel = self._job.graph_parallel
        self._observer: Observer | None = None
        self._plain: PlainTraining | None = None
        device_type, is_script = (
            self._job.device_for(self._stage),
            "script" in self._config and not self._is_reducer,
        )
        # Once CUDA has started, it ignores the variables that a script sets, and the script cannot fork.
        self._leaves_cuda = is_script and attempt.run.facts.behaviour.leaves_cuda_to_scripts
        choose = process_group.device_for if self._leaves_cuda else process_group.choose_device
        self._device = choose(device_type, self._place.local_rank)
        _keep_tritons_cache_on_the_node(attempt)
        self._store = JobStore.of(attempt.run, self._job.store.credentials)
        logs_to_wandb = (
            self._job.wandb
            and self._place.rank == 0
            and not self._job.debug
            and not attempt.run.facts.is_replay
        )
        self._wandb_run = (
            WandbRun(attempt.run, attempt.element, attempt.number, self._job, heartbeat_writer.heartbeat)
            if logs_to_wandb
            else None
        )
        self._script: Script | None = None
        if is_script:
            section: Any = OmegaConf.to_container(self._config.script, resolve=True)
            self._script = script_of(section | {"hydra": self._hydra_job})
        listeners = self._listeners_for(self._script) if self._script else Listeners()
        if not self._job.wandb:
            own_runs = OwnRuns(attempt, self._place.rank, _loop_step, self._on_log)
            own_runs.is_catching_up = self._plain.is_catching_up if self._plain else bool
            listeners.wandb_init = own_runs.init
        else:
            listeners.wandb_init = self._wandb_run.init if self._wandb_run else init_with_config
        listeners.is_one_process = self._leaves_cuda and self._place.world_size == 1
        install(attempt, listeners)

    def _device_in_use(self) -> torch.device:
        """A script has chosen its GPU by its first step, or uses none."""
        if not self._leaves_cuda:
            return self._device
        return torch.device("cpu") if (index := current_gpu()) is None else torch.device("cuda", index)

    @cached_property
    def _recorder(self) -> Recorder:
        """It is made on first use, since a script may have nothing to record."""
        run = self._attempt.run
        project = os.path.abspath(run.code_of(self._attempt.element))
        return Recorder(
            self._attempt,
            self._place.rank,
            self._job,
            tracked=TrackedState(self._device_in_use, project, Places(str(run.root), run.facts.own_places)),
            on_metrics=self._wandb_run.add if self._wandb_run else None,
        )

    def _on_log(self, values: dict[str, Any]) -> None:
        if self._plain:
            self._plain.log(values)

    def _flush_rows(self) -> None:
        with suppress(OSError):
            if "_recorder" in vars(self):
                self._recorder.flush()

    def run(self) -> None:
        """Return once the user's code has succeeded and its outputs are written. `main` calls it once."""
        attempt, place, options = self._attempt, self._place, self._job.telemetry
        if not options.enabled:
            self._run()
            return
        telemetry_backends.turn_on(options.backends, attempt.run, attempt.element, place.rank)
        with telemetry.span(
            "main_function",
            rank=place.rank,
            world_size=place.world_size,
            node=process_group.node_name(),
            timezone=telemetry_backends.time_zone(),
            checkpoint_strategy="async",
        ):
            self._run()

    def _run(self) -> None:
        attempt, rank = self._attempt, self._place.rank
        shape = self._job.shape(self._stage)
        process_group.choose_gloo_interface()
        if attempt.run.facts.evaluates:
            make_weights(attempt, rank)
        work = self._prepare_script(self._script) if self._script else self._prepare_runner()
        record_rank(attempt, self._place, self._device)
        with (
            uploading(
                attempt.run,
                self._store,
                attempt.element,
                rank,
                num_nodes=shape.num_nodes,
                should_stop_waiting=lambda: bool(self._interruption.signal),
            ),
            self._logging_to_wandb(),
        ):
            # Under torchrun, the ranks of a script that does not seed itself draw different numbers.
            is_own = rank and self._script and attempt.run.facts.behaviour.seeds_script_ranks_apart
            seed_everything(derive_seed(self._job.seed, rank) if is_own else self._job.seed)
            if self._job.deterministic:
                make_deterministic(fills_memory=self._job.fill_uninitialized_memory)
            self._heartbeat_writer.heartbeat.work_began_at = time.time()
            self._heartbeat_writer.write()
            self._call(work)
        if dist.is_initialized() and not self._interruption.signal:
            dist.destroy_process_group()

    @contextmanager
    def _logging_to_wandb(self) -> Iterator[None]:
        if not self._wandb_run:
            if self._job.wandb:
                init_disabled_run(for_rank(self._config_for_all_ranks, self._place.rank))
            yield
            return
        self._wandb_run.start(
            self._config_for_all_ranks, self._place.world_size, self._flush_rows, _loop_step, self._on_log
        )
        has_returned = False
        try:
            yield
            has_returned = True
        finally:
            self._flush_rows()
            interruption = self._interruption
            was_signalled = interruption.signal or self._attempt.folder.signalled.exists()
            is_preempted = bool(was_signalled) and (
                not has_returned or interruption.may_be_handled_by_user_code()
            )
            self._wandb_run.close(has_succeeded=has_returned and not is_preempted, is_preempted=is_preempted)

    def _prepare_runner(self) -> Callable[[], None]:
        """Join the other ranks, start fairchem's logger if there is one, and return the call of the runner."""
        rank, job = self._join(), self._job
        if job.logger and not job.debug and rank.context.rank == rank.context.element == 0:
            log_dir = self._config.job.metadata.log_dir
            arguments = {
                "config": self._config_for_all_ranks,
                "run_id": rank.context.run_id,
                "run_name": job.run_name,
                "log_dir": log_dir,
            }
            hydra.utils.instantiate(self._config.job.logger, _partial_=True)(**arguments)
        return partial(call_runner, rank, self._attempt)

    def _prepare_script(self, script: Script) -> Callable[[], None]:
        # A script usually initializes the process group itself, so we join only if it calls `rt`.
        Rank.on_first_use = self._join
        resumes = os.environ.pop(RESUMES_VARIABLE) == "1"
        return partial(run_script, script, self._attempt, self._interruption, resumes=resumes)

    def _listeners_for(self, script: Script) -> Listeners:
        """Through these a script is observed, or resumed, without an edit."""
        attempt, rank, listeners = self._attempt, self._place.rank, Listeners()
        if script.hydra:
            job = HydraJobRunner(script.hydra, attempt, rank, lambda: self._recorder)
            listeners.hydra_job = job.run, job.before_compose
        if script.adapt != "off" and attempt.run.facts.behaviour.adapts_frameworks:
            observer = self._observer = Observer(
                attempt, rank, self._heartbeat_writer, lambda: self._recorder
            )
            listeners.around_optimizer_step = observer.before_step, observer.after_step
            join = partial(self._join, needs_group=False)
            is_ours = script.adapt == "auto" and not (script.resume_if or script.signal)
            if is_ours and attempt.run.facts.behaviour.resumes_plain_loops:
                listeners.plain_loop = self._plain = PlainTraining(
                    attempt,
                    device=self._device_in_use,
                    heartbeat_writer=self._heartbeat_writer,
                    join=join,
                    recorder=lambda: self._recorder,
                    observer=observer,
                )
            give_way = self._plain.give_way if self._plain else lambda: None
            listeners.trainers = Trainers(attempt, script, join, observer, give_way).methods()
        return listeners

    def _join(self, *, needs_group: bool = True) -> Rank:
        """Join the process group unless the user's code has, and create this process's `Rank`."""
        attempt, job, place = self._attempt, self._job, self._place
        if self._leaves_cuda:
            is_up_to_us = needs_group and self._device.type == "cuda" and not current_gpu()
            self._device = (
                process_group.choose_device("cuda", place.local_rank)
                if is_up_to_us
                else self._device_in_use()
            )
        if needs_group and not dist.is_initialized():
            with telemetry.span("distributed_code_initialization"):
                process_group.join(place, self._device, self._rendezvous(), self._timeout())
        exchange = (
            Exchange.on_new_group()
            if not (needs_group and dist.is_initialized())
            or dist.get_backend() != process_group.backend_for(self._device)
            else Exchange(device=self._device)
        )
        check_same_run(exchange, attempt.run.facts.run_id, digest_of(self._stored_config))
        self._heartbeat_writer.count_collectives(dist.group.WORLD)
        if place.world_size > 1:
            flight_recorder.report_after_stack_dump(
                self._stack_descriptor, attempt.folder.collectives(place.rank)
            )
        graph_group, data_group = process_group.make_graph_parallel_groups(
            None if self._is_reducer or not needs_group else job.graph_parallel_group_size
        )
        context = Context(
            run_id=attempt.run.facts.run_id,
            element=self._config.job.metadata.array_job_num,
            attempt=attempt.number,
            rank=place.rank,
            local_rank=place.local_rank,
            world_size=place.world_size,
            device=self._device,
            rank_seed=derive_seed(job.seed, place.rank),
            results_dir=attempt.run.results,
            config=self._config,
            store=self._store,
            elements=attempt.elements,
            graph_group=graph_group,
            data_group=data_group,
        )
        rank = Rank(context, attempt, job, self._heartbeat_writer, self._interruption, self._recorder)
        if job.on_process_group:
            hydra.utils.instantiate(self._config.job.on_process_group)
        return rank

    def _call(self, work: Callable[[], None]) -> None:
        ours = set(sys.modules)
        try:
            work()
        except PartDone:
            pass
        except SystemExit as request:
            if request.code:
                raise
            if self._interruption.signal and "script" not in self._config:
                raise Interrupted from None
        finally:
            if self._observer and not Rank.current:  # The script's next attempt finds its step by these rows.
                self._flush_rows()
        if self._plain:
            self._plain.finish()
        if self._attempt.is_forked and not (Rank.current and Rank.current.loop):
            raise not_restored_error("the code has ended without a loop that Reprise resumes")
        path = self._attempt.run.cluster_env(self._attempt.element, self._place.rank)
        add_measurements(path, self._device_in_use(), self._heartbeat_writer.step_timer.mean_s, ours)
        if self._observer:
            self._observer.finish()
        if Rank.current:
            Rank.current.finish()
        elif "_recorder" in vars(self):
            self._recorder.close()

    def _timeout(self) -> timedelta:
        # The supervisor must time out first: it names the rank that stalled, and torch only those that waited.
        hang_timeout_s = self._job.recovery.hang_timeout_s or 86400
        return timedelta(seconds=max(_MIN_COLLECTIVE_TIMEOUT_S, 2 * hang_timeout_s))

    def _rendezvous(self) -> dist.Store:
        if self._place.world_size == 1:
            return dist.HashStore()
        if self._job.shape(self._stage).distributed_init_method == "file":
            return process_group.file_store(self._place, self._attempt.folder.rendezvous)
        return process_group.tcp_store(self._place, self._timeout())


def _keep_tritons_cache_on_the_node(attempt: Attempt) -> None:
    """On a shared file system, ranks that compile one kernel together crash. Inductor's cache has the kernels too."""
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") == str(attempt.run.compile_cache):
        os.environ.setdefault(
            "TRITON_CACHE_DIR", f"{os.environ.get('TMPDIR') or '/tmp'}/reprise-triton-{os.getuid()}"
        )


def _loop_step() -> int | None:
    loop = Rank.current and Rank.current.loop
    return loop.step if loop and loop.has_begun else None
