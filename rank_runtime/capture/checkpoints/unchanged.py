"""The tensors that training leaves as they are, such as frozen weights. A run writes them once.

They go into a file of their own, which later checkpoints and the run's other elements take by a hard link. So each
checkpoint's folder is whole, and any may be deleted.
"""

import os
import uuid
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rank_runtime.capture.checkpoints import files
from rank_runtime.capture.checkpoints.staging import RankPart, is_plain
from rank_runtime.capture.fingerprints.tensors import start_fingerprints
from rank_runtime.capture.tensor_access import identity, own_bytes
from rank_runtime.capture.trees import MARK, is_marked, map_leaves, tensors_in
from rank_runtime.outputs import digests
from rank_runtime.record.checkpoints import CheckpointFolder
from rank_runtime.record.files import digest_of, digest_of_file, version_of, write_scratch

MIN_BYTES = 4 << 20
"""Less than this is not worth a file."""


@dataclass
class _File:
    keys: set[str]
    digest: str
    version: list[int]


class Unchanged:
    """One rank's. A tensor is known by a digest of all of it, since a change through `.data` shows in nothing else."""

    def __init__(self, folder: CheckpointFolder) -> None:
        self._folder = folder
        self._files: dict[str, _File] = {}
        self._seen: set[str] = set()
        """The keys of the tensors at the last look."""
        self._can_link = True

    def adopt(self, checkpoint: Path, rank: int) -> None:
        """Go on with the files of a checkpoint that has been found whole."""
        listed = digests.of_checkpoint(checkpoint) or {}
        for marker in files.Reader(checkpoint).stored(rank).values():
            if is_marked(marker, files.UNCHANGED) and (name := marker["file"]) in listed:
                own = self._files.get(name) or _File(
                    set(), listed[name], version_of((checkpoint / name).stat())
                )
                self._files.setdefault(name, own).keys.add(marker["key"])

    def look(self, state: Any, trained: set[Hashable], known: dict[str, str]) -> dict[str, str]:
        """Return the keys of the tensors that are as at the last look, by path. `known` has some of the digests."""
        tensors = {
            path: tensor
            for path, each in tensors_in(state).items()
            if own_bytes(each)
            and is_plain(tensor := each.detach())
            and not tensor.is_meta
            and identity(tensor) not in trained
        }
        if not self._can_link or sum(each.nbytes for each in tensors.values()) < MIN_BYTES:
            return {}
        new = start_fingerprints({path: each for path, each in tensors.items() if path not in known})()
        keys = {
            path: f"{known.get(path) or new[path]['digest']} {each.stride()}"
            for path, each in tensors.items()
        }
        same = {path: key for path, key in keys.items() if key in self._seen}
        self._seen = set(keys.values())
        return same if sum(tensors[path].nbytes for path in same) >= MIN_BYTES else {}

    def set_apart(self, state: Any, keys: dict[str, str], checkpoint: Path) -> tuple[Any, dict[str, str]]:
        """Put the tensors with these `keys` into `checkpoint`. Return the rest of the state, and the files' digests."""
        tensors = {keys[path]: each.detach() for path, each in tensors_in(state).items() if path in keys}
        self._files = {
            name: each
            for name, each in self._files.items()
            if each.keys & tensors.keys() and self._link(self._folder.root, name, each, checkpoint)
        }
        new = {
            key: tensors[key]
            for key in sorted(set(tensors).difference(*(f.keys for f in self._files.values())))
        }
        if self._can_link and sum(each.nbytes for each in new.values()) >= MIN_BYTES:
            with suppress(OSError):  # They then stay in the state, whose write reports a full disk.
                self._add(new, checkpoint)
        names = {key: name for name, each in self._files.items() for key in each.keys}

        def replace(path: str, leaf: Any) -> Any:
            name = names.get(keys.get(path, "")) if isinstance(leaf, torch.Tensor) else None
            return {MARK: files.UNCHANGED, "file": name, "key": keys[path]} if name else leaf

        return map_leaves(replace, state), {name: each.digest for name, each in self._files.items()}

    def _add(self, tensors: dict[str, torch.Tensor], checkpoint: Path) -> None:
        hint = self._folder.holder_of(digest_of(" ".join(tensors).encode()))
        checkpoint.mkdir(parents=True, exist_ok=True)
        with suppress(OSError, ValueError, StopIteration):
            element, digest = hint.read_text().split()
            name, holder = digests.shared_name(digest), self._folder.root.with_name(element)
            source = next(holder.glob(f"step-*/{name}"))
            own = _File(set(tensors), digest, version_of(source.stat()))
            if digest_of_file(source) == digest and self._link(holder, name, own, checkpoint):
                self._files[name] = own
                return
        draft = checkpoint / f"draft-{uuid.uuid4()}"
        try:
            digest = files.save(RankPart(tensors).in_place(), draft)
            if not (path := checkpoint / digests.shared_name(digest)).exists():
                draft.rename(path)
        finally:
            draft.unlink(missing_ok=True)
        self._files[path.name] = _File(set(tensors), digest, version_of(path.stat()))
        write_scratch(hint, f"{self._folder.root.name} {digest}")

    def _link(self, holder: Path, name: str, file: _File, checkpoint: Path) -> bool:
        for source in holder.glob(f"*/{name}"):
            try:
                if version_of(source.stat()) == file.version:
                    checkpoint.mkdir(parents=True, exist_ok=True)
                    os.link(source, checkpoint / name)
                    return True
            except FileExistsError:  # Another rank has the same tensors.
                return True
            except FileNotFoundError:
                continue
            except OSError:
                self._can_link = False
        return False
