"""What the snapshot must not store: files of credentials, and secrets that are typed into other files."""

import os
import re
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from prefect_reprise.tasks import git
from prefect_reprise.tasks.config.inline_secrets import secrets_in_text, variable_for
from rank_runtime.secrets import is_secret_file, is_unmistakable, secret_values

MAX_BYTES_TO_SEARCH = 64 << 20
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\n)+[\w+/:-]{8}")
_PLACEHOLDER = re.compile(rb"<reprise secret (\w+)>")


def private_files(root: Path, start_folder: str, names: Collection[str]) -> list[str]:
    """Return the uncommitted files that hold credentials, and give the secrets in the others a variable each.

    The run reaches them through links. That goes for a `.env` that git ignores too.
    """
    uncommitted = git.uncommitted(root, names)
    modes = {name: found.st_mode for name in names if (found := _status(f"{root}/{name}"))}
    modes = {name: mode for name, mode in modes.items() if stat.S_ISREG(mode)}
    # Under `umask 077` a mode says nothing about one file, since all have it.
    are_modes_meant = any(mode & 0o044 and name.endswith(".py") for name, mode in modes.items())
    beside = (
        os.path.normpath(f"{folder}/{name}")
        for folder in {".", start_folder}
        for name in _names(root / folder)
    )
    private = {
        name for name in beside if is_secret_file(name) and name not in names and (root / name).is_file()
    }
    for name in (name for name in modes if name in uncommitted):
        is_hidden = any(part.startswith(".") for part in name.split("/"))
        is_for_its_owner = not modes[name] & 0o044 and (is_hidden or are_modes_meant)
        content = _small_text(root / name)
        is_template = is_secret_file(name) and not git.is_edited(root / name)  # Git may not watch it.
        has_key = (is_secret_file(name) and not is_template) or _PRIVATE_KEY.search(content)
        if has_key or (is_for_its_owner and not name.endswith(".py")):
            private.add(name)
        else:
            _set_variables(content, is_env=False)
    for name in filter(is_secret_file, sorted(private)):
        _set_variables(_small_text(root / name), is_env=True)
    return sorted(private)


def _status(path: str) -> os.stat_result | None:
    with suppress(OSError):
        return os.lstat(path)
    return None


def _names(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.is_dir() else []


def _small_text(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        if b"\0" not in (start := file.read(8192)) and path.stat().st_size <= MAX_BYTES_TO_SEARCH:
            return start + file.read()
    return b""


def _set_variables(content: bytes, *, is_env: bool) -> None:
    for name, value in secrets_in_text(os.fsdecode(content), is_env=is_env):
        variable_for(value, name)


def hide_secrets(content: bytes, secrets: dict[str, bytes]) -> tuple[bytes, list[str]]:
    """Return `content` with a placeholder for each secret, and the variables that held those."""
    found = []
    for name, value in secrets.items():
        if value in content:
            content = content.replace(value, f"<reprise secret {name}>".encode())
            found.append(name)
    return content, found


def secrets_to_hide() -> dict[str, bytes]:
    """A secret that is an ordinary word would be found all over the code."""
    is_typed = re.compile("REPRISE_SECRET_").match
    known = secret_values().items()
    return {name: os.fsencode(value) for name, value in known if is_typed(name) or is_unmistakable(value)}


def reveal_secrets(paths: Iterable[Path]) -> None:
    """Put back the secrets that this process has variables for, in files that then only their owner can read."""
    for path in (path for path in paths if path.is_file() and not path.is_symlink()):
        if path.stat().st_size < 2 * MAX_BYTES_TO_SEARCH and _PLACEHOLDER.search(
            content := path.read_bytes()
        ):
            path.chmod((mode := path.stat().st_mode & 0o700) | 0o600)
            path.write_bytes(_PLACEHOLDER.sub(lambda match: os.environb.get(match[1], match[0]), content))
            path.chmod(mode)


def readers_of(root: Path, names: Iterable[str], group: int) -> int:
    """Return the mode of a folder that lets nobody in who cannot read all these files. It belongs to `group`."""
    files = [f"{root}/{name}" for name in names]
    folders = {
        up
        for folder in {str(root), *map(os.path.dirname, files)}
        for up in (folder, *map(str, Path(folder).parents))
    }
    mode = 0o777
    for paths, right in ((files, stat.S_IROTH), (folders, stat.S_IXOTH)):
        for found in filter(None, map(_status, paths)):
            if not found.st_mode & right:
                mode &= 0o770 if found.st_mode & right << 3 and found.st_gid == group else 0o700
    return mode
