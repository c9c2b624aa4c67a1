"""What the Slurm cluster allows this user: its partitions and its accounting together."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property

from prefect_reprise.tasks.find import user_name
from rank_runtime.config.schema import Slurm
from rank_runtime.slurm import cluster
from rank_runtime.slurm.accounting import Accounting, Association, Limits
from rank_runtime.slurm.cluster import Partition
from rank_runtime.slurm.commands import SlurmError

_NO_CLUSTER = re.compile(
    "not on the PATH|configuration (file|source)|Could not establish a config|fetch config"
)


def asked(slurm: Slurm, name: str) -> str | None:
    """Return the partition, the account or the QOS that `sbatch` would be given."""
    value = slurm.options.get(name) or getattr(slurm, name) or os.environ.get(f"SBATCH_{name.upper()}")
    return str(value) if value else None


class SlurmSite:
    """An instance asks Slurm each question only once. What the site hides, or does not answer, is empty or None."""

    def __init__(self) -> None:
        self._details = cache(cluster.details)

    @cached_property
    def _partitions_or_error(self) -> Mapping[str, Partition] | SlurmError:
        try:
            return cluster.partitions()
        except SlurmError as error:
            return error

    @property
    def error(self) -> SlurmError | None:
        """Why Slurm cannot be used from here."""
        return self._partitions_or_error if isinstance(self._partitions_or_error, SlurmError) else None

    @property
    def is_configured(self) -> bool:
        """True on a machine that belongs to a cluster, even if Slurm hides all or its controller is down."""
        return not (self.error and _NO_CLUSTER.search(str(self.error)))

    @property
    def partitions(self) -> Mapping[str, Partition]:
        return {} if isinstance(self._partitions_or_error, SlurmError) else self._partitions_or_error

    @cached_property
    def settings(self) -> dict[str, str]:
        with suppress(SlurmError):
            return {} if self.error else cluster.settings()
        return {}

    @property
    def enforces_accounting(self) -> bool:
        return self.settings.get("AccountingStorageEnforce", "none") != "none"

    @cached_property
    def accounting(self) -> Accounting | None:
        with suppress(SlurmError):
            return (
                Accounting.read(user_name(), self.settings["ClusterName"])
                if self.enforces_accounting
                else None
            )
        return None

    def partition(self, slurm: Slurm) -> Partition | None:
        """Return the partition that a job would go to.

        Of several, it is the one with the shortest time limit, so that the default limit fits them all.
        """
        names = (asked(slurm, "partition") or "").split(",")
        chosen = [
            each
            for each in self.partitions.values()
            if each.name in names or (names == [""] and each.is_default)
        ]
        return min(chosen, key=lambda each: each.max_minutes or float("inf"), default=None)

    def may_have_gpus(self, slurm: Slurm) -> bool:
        """Whether the job's partition has GPUs or, where that is hidden, the cluster."""
        partition = self.partition(slurm)
        return partition.has_gpus if partition else "gpu" in self.settings.get("GresTypes", "")

    def association(self, slurm: Slurm) -> Association | None:
        partition = self.partition(slurm)
        name = partition.name if partition else asked(slurm, "partition")
        return self.accounting.association(asked(slurm, "account"), name) if self.accounting else None

    def limits(self, slurm: Slurm) -> Limits:
        """Return the limits that the accounting sets for a job."""
        if not (self.accounting and (association := self.association(slurm))):
            return {}
        if "limits" not in self.settings["AccountingStorageEnforce"]:
            return {}
        partition = self.partition(slurm)
        partition_qos = self._details("partition", partition.name).get("QoS") if partition else None
        return self.accounting.limits(association, asked(slurm, "qos"), partition_qos)

    def usable_partition(self, slurm: Slurm) -> Partition | None:
        """Return the job's partition, cut down to what the job can get of it. The defaults of a request come from this.

        Where a limit cannot be known, there is no default time, and Slurm picks one that it allows.
        """
        if not (partition := self.partition(slurm)):
            return None
        limit = self.limits(slurm).get("minutes")
        minutes = min(filter(None, [partition.max_minutes, limit.value if limit else 0]), default=0)
        node = self._details("node", partition.largest_nodes) if partition.has_gpus else {}
        return replace(
            partition,
            max_minutes=0 if self.enforces_accounting and not self.accounting else minutes,
            mem_mb=partition.mem_mb - int(node.get("MemSpecLimit", 0)),
            cpus_per_node=partition.cpus_per_node
            - int(node.get("CPUTot", 0))
            + int(node.get("CPUEfctv", node.get("CPUTot", 0))),
        )

    def array_size(self, slurm: Slurm) -> int:
        """Return how many members one job array should have at most.

        Under a limit on submitted jobs it is half of that, so that one array can be queued while another runs.
        """
        limit = self.limits(slurm).get("submitted")
        return max(1, min(cluster.largest_array(self.settings), limit.value // 2 if limit else 2**31))

    def describe_limits(self, slurm: Slurm) -> str:
        """Return sentences with the limits that are known, to follow a refusal."""
        association, partition = self.association(slurm), self.partition(slurm)
        sentences = []
        if self.accounting and not (association and association.can_submit):
            name = asked(slurm, "account") or self.accounting.default_account
            usable = ", ".join(self.accounting.usable_accounts) or "none; ask the site for one"
            sentences.append(
                f"You cannot submit under the account {name or '(none)'}. Yours that can: {usable}."
            )
        elif limit := self.limits(slurm).get("minutes"):
            sentences.append(f"The {limit.source} allows {limit.value} minutes.")
        if partition and partition.max_minutes:
            sentences.append(f"The partition {partition.name} allows {partition.max_minutes} minutes.")
        return " ".join(sentences)
