"""Whether Slurm would take a run's jobs, start them, and treat them well."""

import math
from collections.abc import Iterator
from pathlib import Path

from prefect_reprise.doctor import Finding
from prefect_reprise.tasks.config.site_file import site_file
from prefect_reprise.tasks.config.slurm_site import SlurmSite, asked
from prefect_reprise.tasks.schedulers import bad_nodes, batch_script
from rank_runtime.config.elements import Stage
from rank_runtime.config.schema import Job, Slurm
from rank_runtime.record.entries import Allocation
from rank_runtime.record.folder import RunFolder
from rank_runtime.slurm import cluster, commands, reasons
from rank_runtime.slurm.commands import SlurmError, SlurmNoAnswer

_UNITS = {"minutes": "minutes", "node": "nodes", "cpu": "CPUs", "gres/gpu": "GPUs"}


def check_slurm(job: Job, site: SlurmSite, *, has_reducer: bool) -> Iterator[Finding]:
    """Read the cluster's and the user's limits, and try the real batch scripts with `sbatch --test-only`."""
    slurm = job.scheduler.slurm
    yield from (_settings(site), _partition(slurm, site), _account(slurm, site), _job_counts(job, site))
    for stage in (Stage.ARRAY, Stage.REDUCER) if has_reducer else (Stage.ARRAY,):
        yield _request(job, site, stage)
    if nodes := bad_nodes.remembered():
        detail = "; ".join(f"{node.name}: {node.reason}" for node in nodes.values())
        yield Finding(
            "bad nodes",
            "warning",
            detail,
            f"Your runs avoid them for a day. To end that, empty {bad_nodes.folder()}.",
        )


def _settings(site: SlurmSite) -> Finding:
    if not (settings := site.settings):
        return Finding(
            "Slurm", "warning", "its settings cannot be read", "Make sure that `scontrol show config` works."
        )
    detail = ", ".join(
        f"{name} {settings.get(name)}" for name in ("SLURM_VERSION", "MaxArraySize", "KillWait")
    )
    if "CANCEL" in settings.get("PreemptMode", ""):
        fix = (
            "Preempted jobs may be cancelled, not requeued. Keep the flow alive, so that it queues new ones."
        )
        return Finding("Slurm", "warning", f"{detail}, PreemptMode {settings['PreemptMode']}", fix)
    return Finding("Slurm", "ok", detail)


def _partition(slurm: Slurm, site: SlurmSite) -> Finding:
    if not (partition := site.partition(slurm)):
        why = (
            "there is no default"
            if site.partitions
            else "Slurm hides them, so the probe job tries the time limit"
        )
        return Finding("partition", "skipped", why)
    limit = f"{partition.max_minutes} minutes" if partition.max_minutes else "no time limit"
    nodes = f"nodes of up to {partition.cpus_per_node} CPUs and {partition.mem_mb // 1024} GB"
    return Finding(
        "partition", "ok", f"{partition.name}: {limit}, {nodes}, {'' if partition.has_gpus else 'no '}GPUs"
    )


def _account(slurm: Slurm, site: SlurmSite) -> Finding:
    if not site.accounting:
        why = "sacctmgr does not answer" if site.enforces_accounting else "the site needs none"
        return Finding("account", "skipped", why)
    if not (association := site.association(slurm)) or not association.can_submit:
        usable = next(iter(site.accounting.usable_accounts), "NAME")
        fix = f"Add the line `job.scheduler.slurm.account: {usable}` to {site_file()}."
        return Finding("account", "failed", site.describe_limits(slurm), fix)
    qos = site.accounting.qos_of(association, asked(slurm, "qos"))
    limits = [f"{limit.value} {_UNITS[name]}" for name, limit in site.limits(slurm).items() if name in _UNITS]
    return Finding(
        "account", "ok", f"{association.account}, QOS {qos}: {', '.join(limits) or 'no limit'} for a job"
    )


def _job_counts(job: Job, site: SlurmSite) -> Finding:
    shape, largest = job.scheduler, cluster.largest_array(site.settings)
    if shape.launcher == "sbatch" and not largest:
        return Finding(
            "job counts", "failed", "job arrays are turned off", "Set job.scheduler.launcher=dask."
        )
    caps = {
        name: limit for name, limit in site.limits(shape.slurm).items() if name in ("submitted", "running")
    }
    said = [f"the {limit.source} allows {limit.value} {name} jobs" for name, limit in caps.items()]
    detail = ", ".join([*said, f"an array may have {largest} members"])
    num_jobs = (
        shape.num_array_jobs
        if shape.launcher == "sbatch"
        else min(shape.num_array_jobs, shape.max_parallel or shape.num_array_jobs)
    )
    if any(0 < limit.value < num_jobs for limit in caps.values()):
        fix = f"The run would use {num_jobs}, so some wait. job.scheduler.max_parallel leaves room for other runs."
        return Finding("job counts", "warning", detail, fix)
    return Finding("job counts", "ok", detail)


def _request(job: Job, site: SlurmSite, stage: Stage) -> Finding:
    name, shape = "reducer's request" if stage is Stage.REDUCER else "request", job.shape(stage)
    own_keys = " The reducer's keys are under job.scheduler.reducer." if stage is Stage.REDUCER else ""
    partition = site.usable_partition(shape.slurm)
    allocation = Allocation(number=0, generation=0, stage=stage)
    script = batch_script.render(RunFolder(Path(job.run_dir, "doctor")), job, allocation, partition)
    try:
        commands.submit_test_only(script, batch_script.submit_environment(script))
    except SlurmError as error:
        message = " ".join(str(error).split())
        association = site.association(shape.slurm)
        can_submit = association is None or association.can_submit
        if isinstance(error, SlurmNoAnswer) or (can_submit and reasons.refusal_passes(message)):
            return Finding(name, "warning", message, "This may pass, and a run would wait for that.")
        return Finding(name, "failed", message, reasons.fix_for_refusal(message) + own_keys)
    # Slurm accepts a job past the limits of its QOS or account, and then never starts it.
    sizes = _sizes(batch_script.request(job, partition, stage))
    for key, limit in site.limits(shape.slurm).items():
        if sizes.get(key, 0) > limit.value:
            detail = f"it asks for {sizes[key]:g} {_UNITS[key]}, and the {limit.source} allows {limit.value}"
            return Finding(
                name,
                "failed",
                detail,
                (reasons.SHORTER_TIME if key == "minutes" else reasons.SMALLER_JOB) + own_keys,
            )
    return Finding(
        name, "ok", f"Slurm would take {shape.num_nodes} node(s) with {shape.ranks_per_node} rank(s) each"
    )


def _sizes(options: dict[str, object]) -> dict[str, float]:
    """The whole job's size, under the names that `Limits` has."""

    def count(name: str) -> int:
        """GPUs may come with their type, as in `a100:8`."""
        text = str(options.get(name)).rpartition(":")[2]
        return int(text) if text.isdecimal() else 0

    num_tasks = count("nodes") * count("ntasks-per-node")
    per_node = count("gpus-per-node") or ("gpu" in str(options.get("gres")) and count("gres"))
    return {
        "minutes": math.inf if options["time"] == 0 else count("time"),
        "node": count("nodes"),
        "cpu": num_tasks * max(1, count("cpus-per-task")),
        "gres/gpu": count("gpus") or count("nodes") * per_node or num_tasks * count("gpus-per-task"),
    }
