"""What Slurm says about the cluster: its settings, partitions and nodes, and the way from here to those.

With `PrivateData`, a site hides its partitions and nodes from ordinary users. Its settings can always be read.
"""

import ipaddress
import re
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from rank_runtime.slurm.commands import SlurmError, run_slurm
from rank_runtime.slurm.units import parse_minutes

LOOPBACK = "127.0.0.1"


DEFAULT_LARGEST_ARRAY = 1001
_NUM_PEERS = 8


@dataclass(frozen=True)
class Partition:
    """A Slurm partition. The CPU and memory figures are those of its largest nodes."""

    name: str
    is_default: bool
    max_minutes: int
    """0 stands for no limit."""
    cpus_per_node: int
    mem_mb: int
    has_gpus: bool
    largest_nodes: str = ""


def settings() -> dict[str, str]:
    return dict(re.findall(r"^([\w\[\]]+) *= *(.*)$", run_slurm("scontrol", "show", "config"), re.MULTILINE))


def largest_array(settings: Mapping[str, str]) -> int:
    """Return the largest number of members that a job array may have. It is 0 where arrays are turned off."""
    limits = re.findall(r"max_array_tasks=(\d+)", settings.get("SchedulerParameters", ""))
    return min(map(int, [settings.get("MaxArraySize", DEFAULT_LARGEST_ARRAY), *limits]))


def signals_children_of_tasks() -> bool:
    """Whether a signal to a job step also reaches the processes that its tasks have started, as our ranks are.

    With cgroups it reaches only the tasks, unless the site asks for more, and with `pgid` only their process groups.
    """
    with suppress(SlurmError):
        found = settings()
        return "linuxproc" in found["ProctrackType"] or found.get("SignalChildrenProcesses") == "yes"
    return False


def signals_only_tasks() -> bool:
    """Whether such a signal reaches no process but the tasks themselves. That is so at most sites."""
    with suppress(SlurmError):
        return "cgroup" in settings()["ProctrackType"] and not signals_children_of_tasks()
    return True


def partitions() -> dict[str, Partition]:
    """Return the partitions by name. There are none if the site hides them."""
    try:
        output = run_slurm(
            "sinfo", "--noheader", "--all", "--exact", "--format=%P|%l|%c|%m|%G|%N", timeout_s=30
        )
    except SlurmError as error:
        if "permission denied" in str(error):
            return {}
        raise
    rows: dict[str, list[list[str]]] = {}
    for name, *columns in (line.split("|") for line in output.splitlines() if line.count("|") == 5):
        rows.setdefault(name, []).append([column.rstrip("+") for column in columns])
    found = []
    for name, kinds in rows.items():
        limit, _, memory, _, nodes = max(kinds, key=lambda kind: int(kind[2]))
        found.append(
            Partition(
                name=name.removesuffix("*"),
                is_default=name.endswith("*"),
                max_minutes=parse_minutes(limit),
                cpus_per_node=max(int(kind[1]) for kind in kinds),
                mem_mb=int(memory),
                has_gpus=any("gpu" in kind[3] for kind in kinds),
                largest_nodes=nodes,
            )
        )
    return {partition.name: partition for partition in found}


def details(kind: str, name: str) -> dict[str, str]:
    """Return the fields of a node or a partition, or none if Slurm does not give them. Of a list, it takes the last."""
    with suppress(SlurmError):
        return dict(re.findall(r"(\w+)=(\S*)", run_slurm("scontrol", "--oneliner", "show", kind, name)))
    return {}


def grace_s(partition: str) -> int:
    """Return how long a preempted job goes on after its signal. If Slurm does not say, that is its default."""
    kill_wait = "30"
    with suppress(SlurmError):
        kill_wait = settings().get("KillWait", kill_wait).split()[0]
    return max(int(kill_wait), int(details("partition", partition).get("GraceTime", 0)))


def _list_nodes(node_list: str | None, *options: str) -> list[str]:
    selection = [f"--nodes={node_list}"] if node_list else []
    with suppress(SlurmError):
        output = run_slurm("sinfo", "--noheader", "--all", "--Node", *options, *selection, timeout_s=30)
        return list(dict.fromkeys(output.split()))
    return []


def nodes_that_are_down(node_list: str) -> list[str]:
    """Return those of the nodes that Slurm shows as down, which is none if it hides them."""
    return _list_nodes(node_list, "--format=%N", "--states=down")


def peer_addresses(node_list: str | None = None) -> list[str]:
    """Return addresses on the network that joins the nodes: some of theirs or, if those are hidden, the controller's.

    The nodes' names would not do, since they need not resolve.
    """
    if addresses := _list_nodes(node_list, "--format=%o"):
        return addresses[-_NUM_PEERS:]
    with suppress(SlurmError):
        return re.findall(r"([^()]+)\)?$", settings().get("SlurmctldHost[0]", ""))
    return []


def address_facing_nodes() -> str:
    """This host's address, as the compute nodes can reach it."""
    return address_facing(peer_addresses())


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def address_facing(hosts: Iterable[str]) -> str:
    """Return this host's address on the route to `hosts`. It is loopback only if they are all this host."""
    resolved_any = False
    for host in hosts:
        try:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
                probe.connect((host, 9))  # Connecting a datagram socket picks a route and sends nothing.
                address: str = probe.getsockname()[0]
        except OSError:
            continue
        if not is_loopback(address):
            return address
        resolved_any = True
    return LOOPBACK if resolved_any else socket.getfqdn()
