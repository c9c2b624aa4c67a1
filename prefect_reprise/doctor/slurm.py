"""Whether Slurm would take a run's jobs, and treat them well."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from prefect_reprise.doctor.finding import Finding
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.launch import batch_script
from rank_runtime.config.schema import Job
from rank_runtime.record.entries import Allocation
from rank_runtime.record.folder import RunFolder
from rank_runtime.slurm import commands
from rank_runtime.slurm.commands import SlurmError


def check_slurm(job: Job, site: Site, *, has_reducer: bool) -> Iterator[Finding]:
    """Read the cluster's limits, and try the real batch scripts with `sbatch --test-only`."""
    yield _limits()
    if partition := site.partition(job.scheduler.slurm):
        limit = f"{partition.max_minutes} minutes" if partition.max_minutes else "no time limit"
        nodes = f"nodes of up to {partition.cpus_per_node} CPUs and {partition.mem_mb // 1024} GB"
        yield Finding(
            "partition",
            "ok",
            f"{partition.name}: {limit}, {nodes}, {'' if partition.has_gpus else 'no '}GPUs",
        )
    for for_reducer in (False, True) if has_reducer else (False,):
        yield _request(job, site, for_reducer=for_reducer)


def _limits() -> Finding:
    try:
        settings = commands.settings()
    except SlurmError as error:
        return Finding(
            "Slurm", "warning", f"its limits cannot be read: {error}", "Make sure that scontrol works."
        )
    detail = ", ".join(
        f"{name} {settings.get(name)}" for name in ("SLURM_VERSION", "MaxArraySize", "KillWait")
    )
    if re.search("CANCEL", settings.get("PreemptMode", "")):
        fix = (
            "Preempted jobs may be cancelled, not requeued. Keep the flow alive, so that it queues new ones."
        )
        return Finding("Slurm", "warning", f"{detail}, PreemptMode {settings['PreemptMode']}", fix)
    return Finding("Slurm", "ok", detail)


def _request(job: Job, site: Site, *, for_reducer: bool) -> Finding:
    name, section = (
        ("reducer's request", "job.scheduler.reducer") if for_reducer else ("request", "job.scheduler")
    )
    shape = job.shape(for_reducer=for_reducer)
    allocation = Allocation(number=0, generation=0, for_reducer=for_reducer)
    script = batch_script.render(
        RunFolder(Path(job.run_dir, "doctor")), job, allocation, site.partition(shape.slurm)
    )
    with tempfile.NamedTemporaryFile("w", suffix=".sbatch") as file:
        file.write(script)
        file.flush()
        try:
            commands.submit_test_only(Path(file.name), batch_script.submit_environment(script))
        except SlurmError as error:
            fix = f"Change {section} to fit the partition and your account. `reprise run --dry-run` shows the request."
            return Finding(name, "failed", " ".join(str(error).split()), fix)
    return Finding(
        name, "ok", f"Slurm would take {shape.num_nodes} node(s) with {shape.ranks_per_node} rank(s) each"
    )
