"""Import hooks: the snapshot as the only source of the user's code, and no mpi4py where it cannot work."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

from rank_runtime.environment import KIT_START
from rank_runtime.errors import BadInput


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
    _add_to_pythonpath(
        [*roots, *map(finder.in_copy, inherited), *[str(KIT_START.parent)] * KIT_START.exists()]
    )


def _add_to_pythonpath(folders: list[str]) -> None:
    """Pass `folders` on to the Python processes that the user's code starts, which lack our import hook."""
    current = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*current, *folders]))


_SET_BY_MPI_LAUNCHERS = ("PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")


def _mpi_world_error(world_size: int) -> BadInput:
    return BadInput(
        f"The experiment uses mpi4py, but its COMM_WORLD would not span the {world_size} ranks. Start it as "
        f"`mpirun -n {world_size} reprise launch ...`, or on Slurm set job.scheduler.mpi=pmix."
    )


class MpiGuard:
    """An import hook that refuses mpi4py if no MPI launcher started the ranks.

    Each rank would otherwise silently get a COMM_WORLD of size one.
    """

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        if world_size > 1:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: object) -> None:
        if name == "mpi4py.MPI" and not any(variable in os.environ for variable in _SET_BY_MPI_LAUNCHERS):
            raise _mpi_world_error(self._world_size)

    def check(self) -> None:
        """Raise if MPI has been initialized with another number of ranks than the job has."""
        if (
            (mpi := sys.modules.get("mpi4py.MPI"))
            and mpi.Is_initialized()
            and mpi.COMM_WORLD.size != self._world_size
        ):
            raise _mpi_world_error(self._world_size)
