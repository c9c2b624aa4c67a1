"""Reading, writing and hashing the files of a run folder.

Writes are atomic by means that hold on NFS and Lustre: `rename` to replace a file, and `link` to create it
once. NFS clients also remember for up to a minute that a name did not exist, so a file that another host may
create is looked for with `names_in`, and opened only once it is listed.
"""

import bz2
import errno
import gzip
import json
import lzma
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import xxhash
import yaml

from rank_runtime.errors import BadInput

FORMAT_VERSION = 3
DRAFT_PREFIX = ".draft-"
WEIGHT_SUFFIXES = frozenset(
    {".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp", ".npz", ".npy", ".pkl", ".msgpack", ".onnx"}
)
UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
"""The function that opens a compressed file, by the file's first bytes."""
_STALE_DELAYS_S = (0.1, 1, 5)
T = TypeVar("T")


def _retrying_if_stale(read: Callable[[], T]) -> T:
    """NFS answers ESTALE when another host has just replaced a file, or its server has restarted. That passes."""
    for delay_s in _STALE_DELAYS_S:
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            time.sleep(delay_s)
    return read()


def names_in(folder: Path) -> list[str]:
    """List a folder, which makes NFS ask its server whether it has changed. A missing folder is empty."""
    try:
        return _retrying_if_stale(lambda: os.listdir(folder))
    except FileNotFoundError:
        return []


def is_listed(path: Path) -> bool:
    """`path.exists()`, for a file that another host may have just created."""
    return path.name in names_in(path.parent)


@contextmanager
def _draft_beside(path: Path, content: str | bytes, mode: int, *, is_durable: bool = True) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(DRAFT_PREFIX + uuid.uuid4().hex)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content.encode(errors="surrogateescape") if isinstance(content, str) else content)
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    with _draft_beside(path, content, mode) as draft:
        draft.replace(path)


def write_scratch(path: Path, content: str) -> None:
    """Like `write_atomically`, without the wait for the disk. It is for a file that only its own attempt reads."""
    with _draft_beside(path, content, 0o666, is_durable=False) as draft:
        draft.replace(path)


def write_once(path: Path, content: str, mode: int = 0o666) -> bool:
    """Create `path` whole unless it exists. Of any number of callers on any hosts, one gets True."""
    with _draft_beside(path, content, mode) as draft:
        try:
            os.link(draft, path)
        except FileExistsError:
            # NFS repeats a call whose reply was lost, and the repeat fails although the link is ours.
            return draft.stat().st_nlink == 2
        return True


def write_json(path: Path, data: Any, mode: int = 0o666) -> None:
    write_atomically(path, json.dumps(data, indent=1) + "\n", mode)


def read_json(path: Path) -> Any:
    return json.loads(_retrying_if_stale(path.read_bytes))


_SafeDumper: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


class _Dumper(_SafeDumper):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    # PyYAML would leave "1e3" bare, which OmegaConf and YAML 1.2 read as a number.
    text = text.encode(errors="backslashreplace").decode()  # A file name need not be valid UTF-8.
    looks_numeric = bool(text) and text[0] in "+-.0123456789"
    style = "'" if looks_numeric else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=style if text.isprintable() else '"')


_Dumper.add_representer(str, _represent_text)


def to_yaml(data: Any, **options: Any) -> str:
    return str(yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30, **options))


def to_yaml_line(data: Any) -> str:
    return to_yaml(data, default_flow_style=True).rstrip("\n")


def write_yaml(path: Path, data: Any) -> None:
    write_atomically(path, to_yaml(data))


def from_yaml(text: bytes) -> Any:
    return yaml.load(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def read_yaml(path: Path) -> Any:
    return from_yaml(_retrying_if_stale(path.read_bytes))


def with_version(data: dict[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **data}


def check_version(data: dict[str, Any], source: object) -> dict[str, Any]:
    """Return `data` without its format version. Raises BadInput if this release cannot read that version."""
    version = data.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise BadInput(
            f"{source} has format version {version}, and this Reprise reads 1 to {FORMAT_VERSION}. "
            "Upgrade Reprise."
        )
    return {key: value for key, value in data.items() if key != "format_version"}


def digest_of(content: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def digest_of_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def copy_file(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)  # It may be a link, which must not be written through.
    shutil.copy2(source, target, follow_symlinks=False)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # It is on another file system, or is another user's.
        copy_file(source, target)


def version_of(found: os.stat_result) -> list[int]:
    """Return what tells one content of a file from the next without reading it."""
    return [found.st_size, found.st_mtime_ns]


def files_under(folder: Path, enters: Callable[[str], bool] = lambda _path: True) -> Iterator[Path]:
    """Yield every file and link below `folder`, in a fixed order. Links are not followed."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from files_under(Path(entry.path), enters) if enters(entry.path) else ()
        elif entry.is_symlink() or entry.is_file():
            yield Path(entry.path)


def only_grows(path: Path) -> bool:
    """True for logs and row files. They are only appended to, so they may be read while being written."""
    return path.suffix in (".log", ".jsonl")
