"""The Prefect profile through which a plain `prefect` command finds the private server, past any proxy."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_SSL_CERT_FILE,
    PREFECT_API_URL,
    Profile,
    get_current_settings,
    load_profiles,
    save_profiles,
)

from prefect_reprise.services.server import PrivateServer
from prefect_reprise.tasks.find import reprise_home
from rank_runtime.record.files import write_atomically

_NO_PROXY_AT_START = getproxies().get("no", "")


NAME = "reprise"


def _earlier_file() -> Path:
    return reprise_home() / "services" / "earlier-profile"


def url_in_profile() -> str | None:
    """The server's address in the `reprise` profile, if Reprise has made that profile."""
    profiles = load_profiles()
    is_ours = NAME in profiles.names and _earlier_file().exists()
    return profiles[NAME].settings.get(PREFECT_API_URL) if is_ours else None


def settings_for(server: PrivateServer) -> dict[Any, str]:
    """Return the settings with which a client reaches the server."""
    trusted = {PREFECT_API_SSL_CERT_FILE: file} if (file := server.certificate_file) else {}
    return {PREFECT_API_URL: server.api_url, PREFECT_API_AUTH_STRING: server.password, **trusted}


def activate(server: PrivateServer) -> None:
    """Write the profile, make it the active one, and remember which one was.

    There is no profile while the shell would send `prefect`'s calls, and with them the password, to a proxy.
    """
    if export_to_bypass_proxy(server.api_url):
        deactivate()
        return
    profiles = load_profiles()
    if profiles.active_name != NAME or not _earlier_file().exists():
        write_atomically(_earlier_file(), "" if profiles.active_name == NAME else profiles.active_name or "")
    kept = profiles.active_profile.settings if profiles.active_profile else {}
    kept = {setting: value for setting, value in kept.items() if setting != PREFECT_API_SSL_CERT_FILE}
    if NAME in profiles.names:
        profiles.remove_profile(NAME)
    path = get_current_settings().profiles_path
    profiles.add_profile(Profile(name=NAME, settings={**kept, **settings_for(server)}, source=path))
    profiles.set_active(NAME)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o600)
    path.chmod(0o600)
    save_profiles(profiles)


def deactivate() -> None:
    """Remove the profile, and make the earlier one active again."""
    if url_in_profile() is None:
        return
    profiles = load_profiles()
    if profiles.active_name == NAME:
        earlier = _earlier_file().read_text()
        profiles.set_active(earlier if earlier in profiles.names else "ephemeral")
    profiles.remove_profile(NAME)
    save_profiles(profiles)
    _earlier_file().unlink()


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
