"""The digests that say what a run's files should hold, so that a damaged copy is never taken for the good one."""

import re
from contextlib import suppress
from pathlib import Path

from rank_runtime.record.checkpoints import CheckpointFolder
from rank_runtime.record.files import digest_of_file, read_json

CHECKPOINT = re.compile(r"checkpoints/[^/]+/(?:step-\d+|parent)(?=/)")
"""Matches the checkpoint's folder at the start of a name in the record."""
_SHARED = re.compile(rf"{CHECKPOINT.pattern}/(unchanged-\w+\.pt)")
SHARED_FOLDER = "checkpoints/unchanged/"


def shared_name(digest: str) -> str:
    """Return the name of a file that several checkpoints have."""
    return f"unchanged-{digest}.pt"


def object_name(name: str) -> str:
    """Return where a file of the record lies on S3. That is its name, unless checkpoints share it."""
    return SHARED_FOLDER + match[1] if (match := _SHARED.fullmatch(name)) else name


def listed_in(manifest: object) -> dict[str, str] | None:
    """Return the digest of each file that a checkpoint's manifest lists, or None if it is no manifest."""
    with suppress(TypeError, KeyError, AttributeError):
        by_rank = manifest["digests_by_rank"]  # type: ignore[index]
        return {name: digest for digests in by_rank for name, digest in digests.items()}
    return None


def of_checkpoint(folder: Path) -> dict[str, str] | None:
    """Return the digests of a checkpoint's files by their names in it, or None if its manifest cannot be read."""
    with suppress(OSError, ValueError):
        return listed_in(read_json(folder / CheckpointFolder.MANIFEST))
    return None


def is_whole(checkpoint: Path) -> bool:
    """Read all of a checkpoint, and return whether it is as it was saved."""
    with suppress(OSError):
        if digests := of_checkpoint(checkpoint):
            return all(digest_of_file(checkpoint / name) == digest for name, digest in digests.items())
    return False
