"""Recognising secrets, and removing them from text with `redact`.

Text is redacted at one place for each way out of a process: `RepriseError` for our messages, `Ledger.add` and
`add_note` for the run's state, `checked_metric` for rows, `StreamRedactor` for a rank's output, and a filter
on Prefect's loggers. A config holds references in place of secrets. S3, W&B and Prefect's artifacts get only
what has already been stored in these ways.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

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
_ISSUERS = ("hf_", "gh[pousr]_", "github_pat_", "glpat-", "sk-", "xox[abp]-", "pn[ub]_", "wandb_v1_")
# Each has a pattern of its own, since one that starts with fixed characters is searched for many times as fast.
_ISSUED_TOKENS = [re.compile(rf"{start}[\w-]{{20,}}", re.ASCII) for start in _ISSUERS]
_ISSUED_TOKENS += [re.compile(rf"{start}[A-Z0-9]{{16}}\b") for start in ("AKIA", "ASIA")]
# DATASET_KEY is named like a secret, and only its value can tell.
_WEAK_NAME = re.compile(r"(?<!API)(?<!ACCESS)_KEY$", re.IGNORECASE)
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
_SECRET_FILE = re.compile(
    r"(^|/)(\.env(\..*)?|[^/]*\.env|\.envrc)$"
    r"|(^|/)\.(ssh|aws|gnupg|kube|docker|azure|kaggle|config/(gcloud|gh|rclone))/"
    r"|(^|/)(\.(netrc|git-credentials|pypirc|npmrc|pgpass|s3cfg|boto)|kaggle\.json|credentials(\.json)?"
    r"|huggingface/(stored_)?tokens?|id_(rsa|dsa|ecdsa|ed25519))$"
)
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
    return any(pattern.fullmatch(value) for pattern in _ISSUED_TOKENS) and looks_random(value)


def issued_tokens_in(text: str) -> list[str]:
    """Return the tokens that stand in `text` as words of their own."""
    matches = (match for pattern in _ISSUED_TOKENS for match in pattern.finditer(text))
    words = (match[0] for match in matches if not re.match(r"[\w-]", text[match.start() - 1 : match.start()]))
    return list(filter(looks_random, words))


def is_unmistakable(value: str) -> bool:
    """True for a secret that no data holds by chance, as it might hold `password`."""
    return looks_random(value) or len(value) >= 2 * MIN_SECRET_LENGTH


def is_secret(name: str, value: str) -> bool:
    """True if a variable is a secret, judging by both its name and its value."""
    may_be_one = _MAY_NAME_A_SECRET.search(name) and not _NAMES_A_SETTING.search(name)
    is_one_word = len(value) >= MIN_SECRET_LENGTH and re.fullmatch(r"(?![\d._e]+$|/)[\w+/=.~-]+", value)
    is_word = _WEAK_NAME.search(name) and not re.search("SECRET|PASS", name) and not looks_random(value)
    return (
        (names_a_secret(name) and not is_word)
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


def unmistakable_secrets() -> list[bytes]:
    """Return this process's secrets that can be masked in any file."""
    return [os.fsencode(text) for text in _spellings(secret_values()) if is_unmistakable(text)]


def _spellings(secrets: Mapping[str, str]) -> dict[str, str]:
    """Return the name for each way to write a secret. `repr` and JSON escape a backslash, a quote or a newline."""
    spellings: dict[str, str] = {}
    for name, value in secrets.items():
        for text in (json.dumps(value)[1:-1], repr(value)[1:-1], repr(f'"{value}')[2:-1], value):
            spellings.setdefault(text, name)
    return spellings


def mask(data: bytes, secrets: Iterable[bytes]) -> bytes:
    """Overwrite each secret with stars. The length stays, so that a pickle can still be read."""
    for secret in secrets:
        data = data.replace(secret, b"*" * len(secret))
    return data


def _without_values(text: str, spellings: Mapping[str, str]) -> str:
    for spelling, name in spellings.items():
        text = text.replace(spelling, f"<{name}>")
    return text


def _without_tokens(text: str) -> str:
    """Remove what is known for a secret by its form alone."""
    return without_url_login(_without_values(text, dict.fromkeys(issued_tokens_in(text), "secret")))


def redact(text: str, secrets: Mapping[str, str] | None = None) -> str:
    """Return `text` without URL logins, and with each secret replaced by `<NAME>`.

    By default, the secrets are those in this process's environment.
    """
    return _without_tokens(_without_values(text, _spellings(secret_values() if secrets is None else secrets)))


class StreamRedactor:
    """Redacts output that arrives in pieces, which may cut a secret or a URL in two."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        # Latin-1 maps each byte to one character, which costs no time and cannot fail.
        self._secrets = {
            os.fsencode(text).decode("latin-1"): name for text, name in _spellings(secrets).items()
        }
        self._held = ""

    def feed(self, piece: bytes) -> bytes:
        """Take the next piece, and return the output that is safe to write. An empty piece ends the stream."""
        text = _without_values(self._held + piece.decode("latin-1"), self._secrets)
        cut = self._start_of_unfinished(text) if piece else len(text)
        self._held = text[cut:]
        return _without_tokens(text[:cut]).encode("latin-1", "replace")

    def _start_of_unfinished(self, text: str) -> int:
        """Return the index from which to hold text back, since a word or a secret may continue in the next piece."""
        starts = (value[:length] for value in self._secrets for length in range(1, len(value)))
        cut = len(text) - max((len(start) for start in starts if text.endswith(start)), default=0)
        word = _LAST_WORD.match(text[max(0, cut - _MAX_URL) : cut][::-1])
        return cut - (word.end() if word else 0)
