"""The limits that Slurm's accounting sets for a user, through associations and qualities of service (QOS).

This is a forecast. A site's submit plugin can change any request, so only Slurm's own answer refuses a run.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from rank_runtime.slurm.commands import run_slurm
from rank_runtime.slurm.units import parse_minutes

_TIMEOUT_S = 15
_COUNTED_RESOURCES = ("node", "cpu", "gres/gpu")


@dataclass(frozen=True)
class Limit:
    """A limit's value, and who sets it, as in `QOS normal`."""

    value: int
    source: str


Limits = dict[str, Limit]
"""The keys are `minutes`, `submitted` and `running`, and for one job's size `node`, `cpu` and `gres/gpu`."""


@dataclass(frozen=True)
class Association:
    """The user's membership of an account, on one partition or, if that is empty, on all."""

    account: str
    partition: str
    allowed_qos: list[str]
    default_qos: str
    limits: Limits

    @property
    def can_submit(self) -> bool:
        return "submitted" not in self.limits or self.limits["submitted"].value > 0


@dataclass(frozen=True)
class Qos:
    """A quality of service."""

    limits: Limits
    flags: str


@dataclass(frozen=True)
class Accounting:
    """What `sacctmgr` says about one user on one cluster."""

    default_account: str
    associations: list[Association]
    qos: dict[str, Qos]

    @classmethod
    def read(cls, user: str, cluster: str) -> Self:
        """Raises SlurmError if the site does not let its users ask."""
        own = (f"user={user}", f"cluster={cluster}")
        associations = [
            Association(account, partition, qos.split(","), default_qos, _limits(f"account {account}", *rest))
            for account, partition, qos, default_qos, *rest in _rows(
                "Account,Partition,QOS,DefaultQOS,MaxWall,MaxSubmit,MaxJobs,MaxTRES", "assoc", *own
            )
        ]
        qualities = {
            name: Qos(_limits(f"QOS {name}", *rest), flags)
            for name, flags, *rest in _rows(
                "Name,Flags,MaxWall,MaxSubmitPU,MaxJobsPU,MaxTRES,MaxTRESPU", "qos"
            )
        }
        defaults = [account for (account,) in _rows("DefaultAccount", "user", user)]
        return cls(defaults[0] if defaults else "", associations, qualities)

    @property
    def usable_accounts(self) -> list[str]:
        return sorted({each.account for each in self.associations if each.can_submit})

    def association(self, account: str | None, partition: str | None) -> Association | None:
        """Return the association that a job would run under. One for its partition wins over a general one."""
        own = [
            each for each in self.associations if each.account == (account or self.default_account).lower()
        ]
        by_partition = {each.partition: each for each in own}
        return by_partition.get(partition or "") or by_partition.get("") or next(iter(own), None)

    def qos_of(self, association: Association, asked: str | None) -> str:
        """Return the name of the QOS that a job would get."""
        only = association.allowed_qos[0] if len(association.allowed_qos) == 1 else "normal"
        return asked or association.default_qos or only

    def limits(self, association: Association, qos: str | None, partition_qos: str | None) -> Limits:
        """Return a job's limits. Each comes from the first that sets it: the partition's QOS, its own, its account."""
        no_qos = Qos({}, "")
        own, of_partition = (
            self.qos.get(self.qos_of(association, qos), no_qos),
            self.qos.get(partition_qos or "", no_qos),
        )
        first, second = (own, of_partition) if "OverPartQOS" in own.flags else (of_partition, own)
        return association.limits | second.limits | first.limits


def _rows(fields: str, *selection: str) -> Iterator[list[str]]:
    output = run_slurm(
        "sacctmgr", "--noheader", "--parsable2", "show", *selection, f"format={fields}", timeout_s=_TIMEOUT_S
    )
    return (row for line in output.splitlines() if len(row := line.split("|")) == fields.count(",") + 1)


def _limits(source: str, wall: str, submitted: str, running: str, *resources: str) -> Limits:
    """`resources` are lists such as `cpu=8,gres/gpu=2`. One job can exceed neither a job's limit nor a user's."""
    values = {"minutes": parse_minutes(wall)} if wall else {}
    values |= {
        name: int(text) for name, text in (("submitted", submitted), ("running", running)) if text.isdecimal()
    }
    for name, _, count in (each.partition("=") for each in ",".join(resources).split(",")):
        if name in _COUNTED_RESOURCES and count.isdecimal():
            values[name] = min(int(count), values.get(name, int(count)))
    return {name: Limit(value, source) for name, value in values.items()}
