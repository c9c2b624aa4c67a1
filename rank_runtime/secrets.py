"""Recognising secrets, and removing them from text with `redact`.

Text is redacted at one place for each way out of a process: `RepriseError` for our messages, `Ledger.add` and
`add_note` for the run's state, `checked_metric` for rows, `StreamRedactor` for a rank's output, and a filter
on Prefect's loggers. A config holds references in place of secrets. S3, W&B and Prefect's artifacts get only
what has already been stored in these ways.
"""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

MIN_SECRET_LENGTH = 8
"""The length of the shortest secret. Replacing every "1" or "true" would wreck the text and hide nothing."""

_SECRET_WORD = r"(^|_)(TOKEN|KEY|APIKEY|PAT|JWT|AUTH|PASS|CREDENTIALS?)"
_SECRET_NAME = re.compile(
    rf"{_SECRET_WORD}(_?\d+)?$|SECRET|PASSWORD|PASSWD|PASSPHRASE|ACCESS_KEY|API_KEY|AUTH_STRING",
    re.IGNORECASE,
)
_NAMES_A_PATH = re.compile(r"_(FILE|PATH|DIR)$", re.IGNORECASE)
# HF_TOKEN_READ is a secret, and TOKEN_TYPE is a setting.
_MAY_NAME_A_SECRET = re.compile(rf"{_SECRET_WORD}_", re.IGNORECASE)
_NAMES_A_SETTING = re.compile(
    r"_(FILE|PATH|DIR|SOCK|URL|HOST|TYPE|MODE|METHOD|FORMAT|NAME|USER|COLUMN|FIELD|PREFIX|SUFFIX|IDS?)$",
    re.IGNORECASE,
)
# The token formats of Hugging Face, GitHub, GitLab, OpenAI, Anthropic, Slack, Prefect, W&B and AWS.
_ISSUED_TOKEN = re.compile(
    r"(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|pn[ub]_|wandb_v1_)[\w-]{20,}|A[KS]IA[A-Z0-9]{16}"
)
# After the colon comes a password, which may hold anything, unless it is a port.
_URL_LOGIN = re.compile(
    r"://(?:[^/\s:@\[]*+:(?!\d+/)[^\s@'\"]++@|(?:(?<=http://)|(?<=https://))[^/\s@]++@)(?:[^/\s@]*+@)*",
    re.ASCII,
)
# A pattern that starts with one fixed character is searched for many times as fast, so `?` and `&` get one each.
_URL_PARAMETERS = {
    start: re.compile(
        rf"{re.escape(start)}(?=[\w.-]++=[^&\s]{{8}})(?i:((?P<sure>[\w-]*(?:signature|credential|password|secret"
        r"|api_?key|(?:access|auth|private|security).token)|token)|[\w-]*token|key|sig))=(?P<value>[^&\s'\"$<]{8,})",
        re.ASCII,
    )
    for start in "?&"
}
_SECRET_FILE = re.compile(r"(^|/)(\.env(\..*)?|[^/]*\.env|\.envrc|\.netrc|\.git-credentials)$")
_LAST_WORD = re.compile(r"\S*", re.ASCII)
_MAX_URL = 4096


def names_a_secret(name: str) -> bool:
    """Whether a variable of this name is a secret whatever its value."""
    return bool(_SECRET_NAME.search(name)) and not _NAMES_A_PATH.search(name)


def looks_random(value: str) -> bool:
    """True for keys that a service has generated, and False for words such as `validation_split_2024`."""
    return any(
        (not run.isalpha() and not run.isdigit()) or len(re.findall("[a-z][A-Z]", run)) > 3
        for run in re.findall(r"[A-Za-z0-9]{12,}", value)
    )


def is_issued_token(value: str) -> bool:
    return bool(_ISSUED_TOKEN.fullmatch(value)) and looks_random(value)


def is_secret(name: str, value: str) -> bool:
    """True if a variable is a secret, judging by both its name and its value."""
    may_be_one = _MAY_NAME_A_SECRET.search(name) and not _NAMES_A_SETTING.search(name)
    is_one_word = len(value) >= MIN_SECRET_LENGTH and re.fullmatch(r"(?![\d._e]+$|/)[\w+/=.~-]+", value)
    return (
        names_a_secret(name)
        or bool(may_be_one and is_one_word)
        or is_issued_token(value)
        or has_url_login(value)
    )


def is_secret_file(name: str) -> bool:
    return bool(_SECRET_FILE.search(name))


def has_url_login(text: str) -> bool:
    return without_url_login(text) != text


def without_url_login(text: str) -> str:
    """Return `text` without the logins in its URLs, and without parameters' values that grant access."""

    def hidden(parameter: re.Match[str]) -> str:
        is_hidden = parameter["sure"] or looks_random(parameter["value"])
        return f"{parameter[0][0]}{parameter[1]}=<secret>" if is_hidden else parameter[0]

    # The searches for a character are far quicker than the patterns, and a rank waits for its output.
    if "@" in text:
        text = _URL_LOGIN.sub("://", text)
    for start, pattern in _URL_PARAMETERS.items():
        text = pattern.sub(hidden, text) if start in text else text
    return text


def secret_values(env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the secrets in `env` by name, longest first, so that none is half replaced by a shorter one."""
    return dict(_secrets_among(tuple(env.items())))


@lru_cache(maxsize=4)
def _secrets_among(variables: tuple[tuple[str, str], ...]) -> list[tuple[str, str]]:
    found = [
        (name, value)
        for name, value in variables
        if len(value) >= MIN_SECRET_LENGTH and is_secret(name, value) and not os.path.exists(value)
    ]
    return sorted(found, key=lambda item: -len(item[1]))


def _without_values(text: str, secrets: Mapping[str, str]) -> str:
    for name, value in secrets.items():
        text = text.replace(value, f"<{name}>")
    return text


def redact(text: str, secrets: Mapping[str, str] | None = None) -> str:
    """Return `text` without URL logins, and with each secret replaced by `<NAME>`.

    By default, the secrets are those in this process's environment.
    """
    return without_url_login(_without_values(text, secret_values() if secrets is None else secrets))


def redact_all(tree: Any) -> Any:
    """Return a copy of nested dicts and lists, with each string redacted."""
    if isinstance(tree, dict):
        return {key: redact_all(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return list(map(redact_all, tree))
    return redact(tree) if isinstance(tree, str) else tree


class StreamRedactor:
    """Redacts output that arrives in pieces, which may cut a secret or a URL in two."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        # Latin-1 maps each byte to one character, which costs no time and cannot fail.
        self._secrets = {name: os.fsencode(value).decode("latin-1") for name, value in secrets.items()}
        self._held = ""

    def feed(self, piece: bytes) -> bytes:
        """Take the next piece, and return the output that is safe to write. An empty piece ends the stream."""
        text = _without_values(self._held + piece.decode("latin-1"), self._secrets)
        cut = self._start_of_unfinished(text) if piece else len(text)
        self._held = text[cut:]
        return without_url_login(text[:cut]).encode("latin-1", "replace")

    def _start_of_unfinished(self, text: str) -> int:
        """Return the index from which to hold text back, since a word or a secret may continue in the next piece."""
        starts = (value[:length] for value in self._secrets.values() for length in range(1, len(value)))
        cut = len(text) - max((len(start) for start in starts if text.endswith(start)), default=0)
        word = _LAST_WORD.match(text[max(0, cut - _MAX_URL) : cut][::-1])
        return cut - (word.end() if word else 0)
