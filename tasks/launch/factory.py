"""Choosing the launcher and the scaler for a run."""

from contextlib import AbstractContextManager, nullcontext

from prefect_reprise.tasks.launch.arrays import ArrayScaler
from prefect_reprise.tasks.launch.launchers import BashLauncher, Launcher, LocalLauncher, SlurmLauncher
from prefect_reprise.tasks.launch.scaler import JobScaler
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger


def open_launcher(run: RunFolder, *, for_reducer: bool = False) -> AbstractContextManager[Launcher]:
    """The launcher of the run's array, or of its reducer. Closing it leaves the jobs running."""
    if run.facts.launcher == "dask" and not for_reducer and not Ledger(run).array_has_succeeded:
        from prefect_reprise.tasks.launch.dask_cluster import dask_launcher  # Dask takes a second to import.

        return dask_launcher(run)
    kind = (
        SlurmLauncher
        if run.facts.submits_slurm_jobs
        else BashLauncher
        if run.facts.launcher == "bash"
        else LocalLauncher
    )
    return nullcontext(kind(run, for_reducer=for_reducer))


def scaler_for(launcher: Launcher) -> JobScaler:
    """The scaler that decides how many jobs the launcher starts, and when."""
    is_job_array = launcher.run.facts.launcher == "sbatch" and not launcher.for_reducer
    return (ArrayScaler if is_job_array else JobScaler)(launcher)
