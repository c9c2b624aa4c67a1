"""Which of this host's addresses other hosts can reach."""

import ipaddress
import socket
from collections.abc import Iterable

LOOPBACK = "127.0.0.1"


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
