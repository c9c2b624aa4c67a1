"""Telling secrets from other values, and keeping them out of what is stored."""

import os
import re
from collections.abc import Mapping

# The last word decides where a word has harmless uses: HF_TOKEN is a secret, TOKEN_BUDGET is not.
_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|KEY|APIKEY|PAT|JWT|AUTH|PASS|CREDENTIALS?)(_?\d+)?$"
    r"|SECRET|PASSWORD|PASSWD|PASSPHRASE|ACCESS_KEY|API_KEY|AUTH_STRING",
    re.IGNORECASE,
)
_NAMES_A_PLACE = re.compile(r"_(FILE|PATH|DIR)$", re.IGNORECASE)
_URL_LOGIN = re.compile(
    r"(?:(?<=://)[^/\s:@]*:|(?<=http://)|(?<=https://))[^/\s@]+@"
    r"|(?<=[?&])(?:[\w-]*(?:token|signature|credential|password|secret|api_?key)|key|sig)=[^&\s'\"$]{8,}&?",
    re.IGNORECASE,
)
# Replacing "1" or "true" wherever it occurs would wreck the text and hide nothing.
_SHORTEST_SECRET = 8


def names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _NAMES_A_PLACE.search(name)


def has_url_login(text: str) -> bool:
    return bool(_URL_LOGIN.search(text))


def without_url_login(text: str) -> str:
    return _URL_LOGIN.sub("", text)


def is_secret(name: str, value: str) -> bool:
    return names_a_secret(name) or has_url_login(value)


def secret_values(env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The secrets of `env` by name, longest first, so that none is half replaced by a shorter one."""
    found = [
        (name, value)
        for name, value in env.items()
        if len(value) >= _SHORTEST_SECRET and is_secret(name, value) and not os.path.exists(value)
    ]
    return dict(sorted(found, key=lambda item: -len(item[1])))


def redact(text: str, secrets: Mapping[str, str] | None = None) -> str:
    for name, value in (secret_values() if secrets is None else secrets).items():
        text = text.replace(value, f"<{name}>")
    return without_url_login(text)


class StreamRedactor:
    """Redacts output that arrives in pieces, which may cut a secret in two."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._secrets = secrets
        self._held = ""

    def feed(self, piece: bytes) -> bytes:
        """What is safe to write now. An empty piece ends the stream."""
        text = redact(self._held + os.fsdecode(piece), self._secrets)
        cut = len(text) - (self._length_of_open_secret(text) if piece else 0)
        self._held = text[cut:]
        return os.fsencode(text[:cut])

    def _length_of_open_secret(self, text: str) -> int:
        starts = (value[:length] for value in self._secrets.values() for length in range(1, len(value)))
        return max((len(start) for start in starts if text.endswith(start)), default=0)
