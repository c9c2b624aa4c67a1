"""Which Prefect server a command talks to: the user's if one is configured, else the private one."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
from prefect import get_client
from prefect.settings import (
    PREFECT_API_URL,
    get_current_settings,
    temporary_settings,
)

from prefect_reprise.services import profile
from prefect_reprise.services.profile import bypass_proxy
from prefect_reprise.services.server import PrivateServer
from rank_runtime.errors import RepriseError

_RETRY_DELAYS_S = (1, 2, 4, 8)


@dataclass(frozen=True)
class Connection:
    """The server in use. `private` and `notice` are set if it is Reprise's own."""

    api_url: str
    private: PrivateServer | None = None
    notice: str | None = None


def has_user_configured_server() -> bool:
    """Whether the user has configured a server other than the private one."""
    return get_current_settings().api.url not in (
        None,
        "",
        profile.url_in_profile(),
        PrivateServer().inner_url,
    )


@contextmanager
def connected(*, is_for_a_flow: bool = False) -> Iterator[Connection]:
    """Point Prefect's client at a server that answers. The private one is started if it is needed."""
    configured = get_current_settings().api.url
    if configured and has_user_configured_server():
        _check(configured)
        yield Connection(configured)
        return
    server = PrivateServer()
    verb = "Started a" if server.ensure_running() else "Using the"
    bypass_proxy(server.api_url)
    bypass_proxy(server.loopback_url)
    if configured and configured not in (server.api_url, server.inner_url):
        profile.activate(server)
    where = f" on {server.other_host}" if server.other_host else ""
    notice = f"{verb} private Prefect server{where} at {server.ui_url} (its password is in {server.password_file})."
    inner = {PREFECT_API_URL: server.inner_url} if is_for_a_flow and not server.other_host else {}
    with temporary_settings(profile.settings_for(server) | inner):
        yield Connection(server.api_url, server, notice)


def _wait_for_hello() -> None:
    """Retry for some seconds, since a server that restarts, or a proxy in front of it, fails for that long."""
    for delay_s in (*_RETRY_DELAYS_S, None):
        try:
            with get_client(sync_client=True) as client:
                client.hello()
            return
        except httpx.HTTPError as error:
            is_final = isinstance(error, httpx.HTTPStatusError) and error.response.is_client_error
            if is_final or delay_s is None:
                raise
            time.sleep(delay_s)


def _check(url: str) -> None:
    try:
        _wait_for_hello()
    except httpx.HTTPError as error:
        problem = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise RepriseError(
            f"The Prefect server at {url} cannot be used: {problem}. Check PREFECT_API_URL and "
            "PREFECT_API_AUTH_STRING, or unset them to use a private server."
        ) from None
