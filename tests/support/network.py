"""Hosts as network namespaces, joined by a bridge in the first. None has a way to this machine's own network."""

import os
import subprocess


def _ip(*words):
    subprocess.run(["ip", *words], check=True)


class Network:
    def __init__(self, hosts):
        self._names = {host: f"reprise-{os.getpid()}-{host}" for host in hosts}

    def address(self, host):
        return f"10.77.0.{list(self._names).index(host) + 1}"

    def enter(self, host):
        return ["nsenter", f"--net=/run/netns/{self._names[host]}"]

    def __enter__(self):
        hub = next(iter(self._names.values()))
        for host, name in self._names.items():
            _ip("netns", "add", name)
            if name == hub:
                _ip("-n", hub, "link", "add", "eth0", "type", "bridge")
            else:
                _ip(
                    "-n",
                    hub,
                    "link",
                    "add",
                    host,
                    "up",
                    "master",
                    "eth0",
                    "type",
                    "veth",
                    "peer",
                    "eth0",
                    "netns",
                    name,
                )
            _ip("-n", name, "address", "add", f"{self.address(host)}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                _ip("-n", name, "link", "set", device, "up")
        return self

    def __exit__(self, *_):
        for name in self._names.values():
            _ip("netns", "delete", name)
