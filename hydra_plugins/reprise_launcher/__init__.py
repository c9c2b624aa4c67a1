"""The Hydra plugin behind `hydra/launcher=reprise`. `prefect_reprise.hydra_launcher` does the work.

Hydra imports every installed plugin whenever any app starts, so this module imports nothing else until it is used.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass
class LauncherConfig:
    """`hydra.launcher`: the keys of hydra-submitit-launcher, and two of our own. docs/how-to/hydra.md explains them."""

    _target_: str = f"{__name__}.RepriseLauncher"
    _recursive_: bool = False
    name: str = "${hydra.job.name}"
    timeout_min: int = 60
    nodes: int = 1
    tasks_per_node: int = 1
    array_parallelism: int = 256
    signal_delay_s: int = 120
    cpus_per_task: int | None = None
    gpus_per_node: int | None = None
    mem_gb: int | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    exclude: str | None = None
    comment: str | None = None
    gres: str | None = None
    cpus_per_gpu: int | None = None
    gpus_per_task: int | None = None
    mem_per_gpu: str | None = None
    mem_per_cpu: str | None = None
    setup: list[str] | None = None
    srun_args: list[str] | None = None
    additional_parameters: dict[str, Any] = field(default_factory=dict)
    # These have no effect. The logs are in the run folder, and requeues go on while a job makes progress.
    submitit_folder: str | None = None
    stderr_to_stdout: bool = False
    max_num_timeout: int = 0
    # These are Reprise's own.
    job: dict[str, Any] = field(default_factory=dict)
    script: dict[str, Any] = field(default_factory=dict)


class RepriseLauncher(Launcher):
    """Runs each batch of a sweep as one Reprise run, with an element for each job."""

    def __init__(self, **_keys: Any) -> None:
        """The keys are read from the app's config, where their interpolations resolve."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from prefect_reprise.hydra_launcher import SweepLauncher

        self._launcher = SweepLauncher(hydra_context.config_loader, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._launcher.launch(job_overrides, initial_job_idx)


ConfigStore.instance().store(group="hydra/launcher", name="reprise", node=LauncherConfig, provider="reprise")
