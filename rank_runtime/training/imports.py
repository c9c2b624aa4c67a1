"""The import rules that make the snapshot the only source of the user's code."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType


def import_roots(tree: Path, start_folder: str) -> list[Path]:
    """Return the folders of `tree` that go on `sys.path`, in order of priority."""
    start = tree / start_folder
    return [root for root in dict.fromkeys([start, start / "src", tree, tree / "src"]) if root.is_dir()]


class SnapshotFinder:
    """An import hook that redirects imports from the live project to the snapshot.

    Without it, an editable install would lead a rank to code that has changed since the launch.
    """

    def __init__(self, live_root: Path, copy: Path) -> None:
        self._live_root = live_root
        self._copy = copy

    def in_copy(self, path: str) -> str:
        """Return the snapshot's counterpart of a path in the live project. Any other path is returned as it is."""
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self._live_root) or real.is_relative_to(self._copy):
            return path
        inside = real.relative_to(self._live_root)
        environments = (Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve())
        is_installed = {"site-packages", "dist-packages"} & set(inside.parts) or any(
            real.is_relative_to(prefix)
            and prefix != self._live_root
            and prefix.is_relative_to(self._live_root)
            for prefix in environments
        )
        return path if is_installed else str(self._copy / inside)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if path is not None:
            return None
        others = (finder.find_spec(name, None, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        return spec and self._redirected(spec)

    def _redirected(self, spec: ModuleSpec) -> ModuleSpec:
        places = list(spec.submodule_search_locations or [])
        if not spec.has_location or spec.origin is None:
            moved = [self.in_copy(place) for place in places]
            return spec if moved == places else _fixed_namespace(spec.name, moved)
        origin = self.in_copy(spec.origin)
        if origin == spec.origin:
            return spec
        if not os.path.exists(origin):
            raise ModuleNotFoundError(
                f"{spec.name} is at {spec.origin}, which is not in the snapshot. "
                "If git ignores it, name it in job.code.include.",
                name=spec.name,
            )
        _add_to_pythonpath([str(Path(origin).parents[1 if places else 0])])
        return spec_from_file_location(spec.name, origin) or spec


def _fixed_namespace(name: str, places: Sequence[str] | None) -> ModuleSpec:
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = list(places or [])
    return spec


def import_from_snapshot(live_root: Path, copy: Path, start_folder: str) -> None:
    """Make this process and its Python children import the user's code from the snapshot at `copy`."""
    finder = SnapshotFinder(live_root, copy.resolve())
    moved = [new for old in sys.path if (new := finder.in_copy(old)) != old]
    roots = list(dict.fromkeys([*map(str, import_roots(copy, start_folder)), *moved]))
    sys.path[:] = dict.fromkeys([*roots, *map(finder.in_copy, sys.path)])
    sys.meta_path.insert(0, finder)
    inherited = filter(None, os.environ.pop("PYTHONPATH", "").split(os.pathsep))
    _add_to_pythonpath([*roots, *map(finder.in_copy, inherited)])


def _add_to_pythonpath(folders: list[str]) -> None:
    """Pass `folders` on to the Python processes that the user's code starts, which lack our import hook."""
    current = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*current, *folders]))
