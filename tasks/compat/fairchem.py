"""The keys by which fairchem's `job` section goes beyond ours."""

from typing import Any

from rank_runtime.errors import BadInput

# Reprise arranges the rendezvous by itself.
_NOT_NEEDED = ("rdzv_backend", "rdzv_endpoint", "run_id", "use_ray", "ray_cluster")


def in_our_keys(job: dict[str, Any]) -> dict[str, Any]:
    job = dict(job)
    if isinstance(scheduler := job.get("scheduler"), dict):
        if scheduler.get("use_ray"):
            raise BadInput(
                "job.scheduler.use_ray: Reprise has no Ray mode. Remove the key to run on Slurm itself."
            )
        job["scheduler"] = {key: value for key, value in scheduler.items() if key not in _NOT_NEEDED}
    if isinstance(section := job.get("graph_parallel"), dict) and section.keys() <= {"group_size"}:
        sizes = {job.pop("graph_parallel").get("group_size"), job.get("graph_parallel_group_size")} - {None}
        if len(sizes) > 1:
            raise BadInput(
                "job.graph_parallel.group_size and job.graph_parallel_group_size differ. Set only one."
            )
        job["graph_parallel_group_size"] = next(iter(sizes), None)
    return job
