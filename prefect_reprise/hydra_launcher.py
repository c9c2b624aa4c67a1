"""Launching the jobs of a Hydra sweep as a run, and handing their results back to the sweeper."""

import gc
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import wrapt
from hydra.core.config_loader import ConfigLoader
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig, OmegaConf

from prefect_reprise.cli.flow_process import FlowProcess
from prefect_reprise.cli.output import Output
from prefect_reprise.cli.start import start
from prefect_reprise.tasks.compat.hydra_sweep import HydraRequest
from rank_runtime.errors import RepriseError
from rank_runtime.record.files import read_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State

_MAX_FORKS = 8
_compose_in_fork: Callable[[list[str]], DictConfig]


class JobFailed(Exception):
    """What the sweeper gets in place of a job's own exception, which is not stored as an object."""


class SweepLauncher:
    """Serves one sweep. A sweeper such as Optuna's calls `launch` once for each batch of trials."""

    def __init__(self, loader: ConfigLoader, config: DictConfig) -> None:
        # The flow's process imports Prefect while the configs are composed.
        self._flow: FlowProcess | None = FlowProcess()
        gc.set_threshold(100_000)  # At the default of 700, much of the time to compose goes to the collector.
        self._config, self._compose = config, loader.load_sweep_config
        # The sweeper composes each job once to check it, and drops the result. `launch` makes that check in parallel.
        loader.load_sweep_config = self._compose_on_first_use  # type: ignore[method-assign]

    def _compose_on_first_use(self, master_config: DictConfig, sweep_overrides: list[str]) -> Any:
        return wrapt.LazyObjectProxy(partial(self._compose, master_config, sweep_overrides))

    def launch(self, job_overrides: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        """Run the jobs to their end. Bad input, a cancel or Ctrl-C ends the process, and with it the sweep."""
        sweep_dir = Path(self._config.hydra.sweep.dir).absolute()  # This fixes `${now:}` for all jobs.
        sweep_dir.mkdir(parents=True, exist_ok=True)
        if "mode" in self._config.hydra.sweep:
            sweep_dir.chmod(int(str(self._config.hydra.sweep.mode), 8))
        jobs = _compose_all(partial(self._compose, self._config), list(map(list, job_overrides)))
        output, flow, self._flow, runs = Output(False), self._flow, None, list[RunFolder]()
        try:
            request = HydraRequest.from_jobs(self._config, jobs, first_number, sweep_dir)
            start(request, output, dry_run=False, detach=False, flow=flow, on_created=runs.append)
        except RepriseError as error:
            sys.exit(output.refuse(error))
        ledger = Ledger(runs[0])
        if ledger.is_cancelled or not ledger.run_state().is_final:
            sys.exit(1)
        return [_result_of(ledger, element, job) for element, job in enumerate(jobs)]


def _compose_all(compose: Callable[[list[str]], DictConfig], jobs: list[list[str]]) -> list[DictConfig]:
    """Compose each job's config, in forks of this process, which have the app's resolvers and config classes."""
    global _compose_in_fork
    _compose_in_fork = compose
    if (num_workers := min(len(os.sched_getaffinity(0)), len(jobs), _MAX_FORKS)) > 1:
        # What fails there is done again here: a config may not pickle, and an error should be Hydra's own.
        with (
            suppress(Exception),
            ProcessPoolExecutor(num_workers, multiprocessing.get_context("fork")) as pool,
        ):
            return list(pool.map(_compose_one, jobs))
    return list(map(compose, jobs))


def _compose_one(overrides: list[str]) -> DictConfig:
    return _compose_in_fork(overrides)


def _result_of(ledger: Ledger, element: int, config: DictConfig) -> JobReturn:
    result = JobReturn(
        overrides=list(config.hydra.overrides.task),
        cfg=OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]),
        task_name=config.hydra.job.name,
        status=JobStatus.COMPLETED,
    )
    if ledger.state(element) is State.SUCCEEDED:
        path = ledger.run.attempt(element, ledger.num_attempts(element) - 1).return_value
        # There is no such file if the app has called `sys.exit(0)`.
        result.return_value = read_json(path) if path.exists() else None
    else:
        failure = next((each.failure for each in reversed(ledger.outcomes(element)) if each.failure), None)
        result.status = JobStatus.FAILED
        result.return_value = JobFailed(
            f"{failure.headline}\n{failure.detail}" if failure else "it never started"
        )
    return result
