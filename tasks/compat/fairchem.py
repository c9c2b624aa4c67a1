"""The keys of fairchem's `job` section that Reprise's schema lacks. Every config may use them."""

from typing import Any

from rank_runtime.errors import BadInput
from rank_runtime.wording import did_you_mean

# Reprise arranges the rendezvous by itself.
_IGNORED_SCHEDULER_KEYS = ("rdzv_backend", "rdzv_endpoint", "run_id", "use_ray", "ray_cluster")
_GRAPH_PARALLEL_KEYS = ("group_size", "mode", "partition")


def translate_job(job: dict[str, Any]) -> dict[str, Any]:
    """Return a `job` section with fairchem's keys renamed to ours, or dropped where they are not needed."""
    job = dict(job)
    if isinstance(scheduler := job.get("scheduler"), dict):
        if scheduler.get("use_ray"):
            raise BadInput(
                "job.scheduler.use_ray: Reprise has no Ray mode. Remove the key to run on Slurm itself."
            )
        job["scheduler"] = {
            key: value for key, value in scheduler.items() if key not in _IGNORED_SCHEDULER_KEYS
        }
    if isinstance(section := job.get("graph_parallel"), dict):
        for key in section.keys() - _GRAPH_PARALLEL_KEYS:
            raise BadInput(
                f"job.graph_parallel.{key} is not a known key.{did_you_mean(str(key), _GRAPH_PARALLEL_KEYS)}"
            )
        job |= {f"graph_parallel_{key}": section[key] for key in section.keys() & {"mode", "partition"}}
        sizes = {job.pop("graph_parallel").get("group_size"), job.get("graph_parallel_group_size")} - {None}
        if len(sizes) > 1:
            raise BadInput(
                "job.graph_parallel.group_size and job.graph_parallel_group_size differ. Set only one."
            )
        job["graph_parallel_group_size"] = next(iter(sizes), None)
    return job


def job_aliases(job: dict[str, Any]) -> dict[str, Any]:
    """Return the keys under which a fairchem config reads our values, as in `${job.graph_parallel.group_size}`."""
    return {"graph_parallel": {key: job[f"graph_parallel_{key}"] for key in _GRAPH_PARALLEL_KEYS}}
