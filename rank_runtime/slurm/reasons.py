"""Which of Slurm's refusals and pending reasons pass by waiting, and what mends the others."""

import re

_KEY = "job.scheduler.slurm"
_SIZE_KEYS = f"job.scheduler.num_nodes, and cpus_per_task, gpus_per_node and mem_gb in {_KEY}"
SHORTER_TIME = f"Lower {_KEY}.time; a run that needs longer is requeued and goes on."
OTHER_ACCOUNT = f"Set {_KEY}.account to one that may submit there."
_OTHER_QOS = f"Set {_KEY}.qos to one that your account may use there."
_OTHER_PARTITION = f"Set {_KEY}.partition to one that you may use."
SMALLER_JOB = f"Ask for less in {_SIZE_KEYS}, or choose another partition or QOS."

OWN_SUBMIT_LIMIT = re.compile("AssocMaxSubmitJobLimit|QOSMaxSubmitJobPerUserLimit")
"""The user's own jobs fill this limit. If there are none, the limit is 0, as it is for an account that is shut."""
DOUBTFUL_REASONS = ("InvalidAccount", "InvalidQOS", "PartitionNodeLimit")
"""Slurm also shows these for a while when its accounting or some nodes are down. They are final only if they last."""
SUBMIT_LIMIT = re.compile("MaxSubmit|GrpSubmit")
_PASSING_REFUSAL = re.compile(
    rf"{SUBMIT_LIMIT.pattern}|MaxJobCount|temporarily (unavailable|unable)|nodes are busy|presently disabled"
    r"|submissions disabled|partition not available|Partition in DOWN state|I/O error writing script|usage threshold"
    r"|Required node not available|Licenses currently unavailable|reservation not usable now"
)

# The first pattern that matches gives the fix. Slurm names an accounting limit alike in a refusal and in the queue.
_FIXES_OF_REASONS = {
    r"MaxWallDurationPerJob|PartitionTimeLimit|Max\w+MinutesPerJob": SHORTER_TIME,
    r"(QOS|Assoc)Max\w+Per(Job|Node)|PartitionNodeLimit|MaxMemPerLimit": SMALLER_JOB,
    r"QOSMin": f"That QOS is for larger jobs. Raise {_SIZE_KEYS}, or choose another QOS or partition.",
    r"PartitionConfig|BadConstraints": f"No nodes of the partition fit. Check {_SIZE_KEYS}, and the constraint.",
    r"InvalidAccount|AccountNotAllowed": OTHER_ACCOUNT,
    r"InvalidQOS|QOSNotAllowed": _OTHER_QOS,
    r"Reservation(Deleted|Invalid)": f"Name another reservation in {_KEY}.additional_parameters, or none.",
    r"DependencyNeverSatisfied": f"Remove the dependency from {_KEY}.additional_parameters.",
    r"JobHoldMaxRequeue|requeued.held": "Slurm has given up on starting it. Resuming queues a new job.",
}
_FIXES_OF_REFUSALS = {
    **_FIXES_OF_REASONS,
    rf"{OWN_SUBMIT_LIMIT.pattern}|Invalid account": OTHER_ACCOUNT,
    r"Invalid qos": _OTHER_QOS,
    r"[Ii]nvalid partition|No partition specified|not permitted to use this partition": _OTHER_PARTITION,
    r"time limit is invalid": f"Set {_KEY}.time within the limit of the partition and the QOS.",
    r"generic resource": f"Lower {_KEY}.gpus_per_node, choose a partition with GPUs, or set job.device_type=cpu.",
    r"(node|partition) configuration|Node count|More processors|CPU count|Memory (spec|req)": SMALLER_JOB,
    r"Invalid feature": f"Correct {_KEY}.constraint.",
    r"Invalid node name": f"Correct {_KEY}.exclude.",
    r"Invalid job array": "This site has no job arrays of that size. Set job.scheduler.launcher=dask.",
}
_EXPLANATIONS = {
    r"^(Priority|Resources)$": "it waits for its turn",
    r"Grp\w+(?<!Run)Minutes|GrpWall": "your group has used up its budget, until the site renews it",
    r"Grp|PerAccount": "your group's other jobs use up its share",
    r"PerUser|AssocMaxJobs": "your running jobs use up your share. If there are none, this one is too large",
    r"ReqNodeNotAvail|DOWN": "nodes are down, or reserved for maintenance before the job would end",
    r"JobHeld": "it is held until `scontrol release`",
    r"Partition(Down|Inactive)": "the partition is closed for now",
}


def _look_up(table: dict[str, str], text: str) -> str | None:
    return next((value for pattern, value in table.items() if re.search(pattern, text)), None)


def refusal_passes(message: str) -> bool:
    """Whether `sbatch` may accept the same job later. An unknown refusal is final."""
    return bool(_PASSING_REFUSAL.search(message))


def fix_for_refusal(message: str) -> str:
    return _look_up(_FIXES_OF_REFUSALS, message) or f"Change {_KEY} as the message asks."


def fix_for_pending(reason: str, partition: str | None) -> str | None:
    """Return the fix if waiting cannot cure `reason`, and None if it can, or if the reason is unknown.

    A job that may go to several partitions shows the reason of only one, and may still start in another.
    """
    return None if "," in (partition or "") else _look_up(_FIXES_OF_REASONS, reason)


def explain_pending(reason: str) -> str:
    """Return the reason with what it means, or with its fix."""
    meaning = _look_up(_FIXES_OF_REASONS, reason) or _look_up(_EXPLANATIONS, reason)
    return f"{reason} ({meaning.rstrip('.')})" if meaning else reason
