"""Keeping calls to the private server, and so its password, away from the site's HTTP proxy."""

import os
from urllib.parse import urlsplit
from urllib.request import getproxies

_NO_PROXY_AT_START = getproxies().get("no", "")


def _hosts(no_proxy: str) -> list[str]:
    return [each.strip() for each in no_proxy.split(",") if each.strip()]


def bypass_proxy(url: str) -> None:
    """Exempt the host of `url`, in this process and in those that it starts."""
    hosts, host = _hosts(getproxies().get("no", "")), urlsplit(url).hostname or ""
    if getproxies().keys() - {"no"} and not {host, "*"} & set(hosts):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join([*hosts, host])


def export_to_bypass_proxy(url: str) -> str | None:
    """The line that the user's shell needs, if any, so that a plain `prefect` command goes to `url` directly."""
    hosts, host = _hosts(_NO_PROXY_AT_START), urlsplit(url).hostname or ""
    is_proxied = getproxies().keys() & {urlsplit(url).scheme, "all"} and not {host, "*"} & set(hosts)
    return f"export no_proxy={','.join([*hosts, host])}" if is_proxied else None
