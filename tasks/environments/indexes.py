"""The package indexes that the user has configured. Installers do not note which of them a package came from."""

import configparser
import os
import subprocess
import tomllib
from contextlib import suppress
from pathlib import Path

from uv import find_uv_bin

from rank_runtime.secrets import looks_random, redact, without_url_login

_VARIABLES = {
    "index-url": ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"),
    "extra-index-url": ("UV_INDEX", "UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL"),
    "find-links": ("UV_FIND_LINKS", "PIP_FIND_LINKS"),
}


def index_settings(prefix: Path, project: Path) -> dict[str, list[str]]:
    """Return the addresses of each setting, with their logins. Variables win over uv's files, and those over pip's."""
    parser, of_uv = configparser.RawConfigParser(strict=False), _uv_settings(project)
    with suppress(configparser.Error, UnicodeError):  # pip itself tells the user of that.
        parser.read(_pip_files(prefix))
    settings = {}
    for key, variables in _VARIABLES.items():
        values = [
            *(
                os.environ.get(name, "").replace(",", " " if name == "UV_FIND_LINKS" else ",")
                for name in variables
            ),
            " ".join(of_uv.get(key, ())),
            *(parser.get(section, key, fallback="") for section in ("install", "global")),
        ]
        if value := next(filter(None, values), None):
            settings[key] = value.split()
    return settings


def without_credentials(url: str) -> str:
    """Some indexes take their token as a part of the path."""
    if not url.startswith("http"):
        return url
    scheme_and_host, path = (parts := redact(without_url_login(url)).split("/"))[:3], parts[3:]
    return "/".join([*scheme_and_host, *("<secret>" if looks_random(part) else part for part in path)])


def _uv_settings(project: Path) -> dict[str, list[str]]:
    for name in ("uv.toml", "pyproject.toml"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            content = tomllib.loads((project / name).read_text(encoding="utf-8"))
            table = content if name == "uv.toml" else content["tool"]["uv"]
            indexes = table.get("index", [])
            default = [each["url"] for each in indexes if each.get("default")] or [table.get("index-url", "")]
            extra = [each["url"] for each in indexes if not each.get("default")] + table.get(
                "extra-index-url", []
            )
            return {"index-url": default, "extra-index-url": extra, "find-links": table.get("find-links", [])}
    return {}


def uv_variables(settings: dict[str, list[str]]) -> dict[str, str]:
    """Return the variables that give uv these settings. It reads no pip.conf, and arguments would show in `ps`."""
    return {
        _VARIABLES[key][0]: ("," if key == "find-links" else " ").join(present)
        for key, urls in settings.items()
        if (present := [url for url in urls if _may_exist(url)])
    }


def _may_exist(url: str) -> bool:
    """pip passes over a folder that is gone, and uv fails."""
    path = url.removeprefix("file://")
    return "://" in path or os.path.exists(path)


def _pip_files(prefix: Path) -> list[Path]:
    """In the order in which pip reads them."""
    if (named := os.environ.get("PIP_CONFIG_FILE")) == os.devnull:
        return []
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    folders = [Path("/etc/xdg/pip"), Path("/etc"), Path.home() / ".pip", user / "pip", prefix]
    return [*(folder / "pip.conf" for folder in folders), *([Path(named)] if named else [])]


def run_uv(*arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
    """It runs outside the project, whose pyproject.toml and .python-version describe today's environment."""
    as_pip = {"UV_INDEX_STRATEGY": "unsafe-best-match"}  # A version may come from any of the indexes.
    env = as_pip | dict(os.environ) | {"NO_COLOR": "1", "GIT_TERMINAL_PROMPT": "0"} | variables
    argv = [find_uv_bin(), "--no-progress", *arguments]
    return subprocess.run(argv, cwd="/", env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
