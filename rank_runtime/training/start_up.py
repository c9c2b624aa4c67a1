"""The life of a rank, from the process group to the tear-down."""

from datetime import timedelta

import torch.distributed as dist
from omegaconf import DictConfig, OmegaConf

from rank_runtime.record.binding import job_of
from rank_runtime.record.files import digest_of, from_yaml, write_yaml
from rank_runtime.record.folder import REDUCER
from rank_runtime.record.schema import Job
from rank_runtime.record.store import JobStore
from rank_runtime.tracking.cluster_env import describe_rank
from rank_runtime.tracking.heart import Heart
from rank_runtime.tracking.uploader import uploading
from rank_runtime.training import process_group
from rank_runtime.training.context import Context
from rank_runtime.training.exchange import Exchange, agree_on_run
from rank_runtime.training.interruption import Interrupted, Interruption
from rank_runtime.training.loop import EndOfWindow
from rank_runtime.training.randomness import derive_seed, make_deterministic, seed_everything
from rank_runtime.training.rank import Home, Rank
from rank_runtime.training.runner import call_runner

_SHORTEST_COLLECTIVE_TIMEOUT_S = 1800


def live(home: Home, heart: Heart, interruption: Interruption) -> None:
    run = home.run
    stored_config = run.attempt(home.element, home.attempt).config.read_bytes()
    job = job_of(from_yaml(stored_config))
    place = process_group.Placement.from_environment()
    device = process_group.choose_device(
        job.device_for(for_reducer=home.element == REDUCER), place.local_rank
    )
    process_group.point_gloo_at_the_peers()
    process_group.join(place, device, _store(home, job, place), _timeout(job))
    agree_on_run(Exchange(device=device), run.facts.run_id, digest_of(stored_config))
    heart.count_collectives(dist.group.WORLD)
    context = Context(
        run_id=run.facts.run_id,
        element=0 if home.element == REDUCER else home.element,
        attempt=home.attempt,
        rank=place.rank,
        local_rank=place.local_rank,
        world_size=place.world_size,
        device=device,
        rank_seed=derive_seed(job.seed, place.rank),
        results_dir=run.results,
        config=_bound(stored_config),
        store=JobStore.of(run, job.store.credentials),
    )
    rank = Rank(context, home, job, heart, interruption)
    write_yaml(run.cluster_env(home.element, place.rank), describe_rank(context))
    with uploading(run, context.store, home.element, place.rank, gives_up=lambda: bool(interruption.signal)):
        seed_everything(job.seed)
        if job.deterministic:
            make_deterministic()
        _call(rank, home)
    if dist.is_initialized() and not interruption.signal:
        dist.destroy_process_group()


def _call(rank: Rank, home: Home) -> None:
    try:
        call_runner(rank, home)
    except EndOfWindow:
        pass
    except SystemExit as request:
        if request.code:
            raise
        if rank.interruption.signal:
            raise Interrupted from None
    rank.finish()


def _bound(stored_config: bytes) -> DictConfig:
    config = OmegaConf.create(from_yaml(stored_config))
    assert isinstance(config, DictConfig)
    return config


def _timeout(job: Job) -> timedelta:
    # Longer than the supervisor's, whose report names the rank that stalled and not those that waited.
    return timedelta(seconds=max(_SHORTEST_COLLECTIVE_TIMEOUT_S, 2 * (job.recovery.hang_timeout_s or 86400)))


def _store(home: Home, job: Job, place: process_group.Placement) -> dist.Store:
    if job.shape(for_reducer=home.element == REDUCER).distributed_init_method == "file":
        return process_group.file_store(place, home.run.attempt(home.element, home.attempt).rendezvous)
    return process_group.tcp_store(place, _timeout(job))
