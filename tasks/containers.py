"""The command that runs a program in a container, and the digest of its image."""

import csv
import io
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prefect_reprise.tasks.find import reprise_home
from rank_runtime.config.schema import Container
from rank_runtime.errors import BadInput
from rank_runtime.record.files import digest_of, digest_of_file, files_under, write_atomically

_MAKE_A_FILE = {"apptainer": "apptainer pull train.sif docker://...", "pyxis": "enroot import docker://..."}


@dataclass(frozen=True)
class Entry:
    """What comes before a program to put it into the container."""

    prefix: list[str]
    srun_options: list[str]


def check_container(container: Container, *, is_on_slurm: bool) -> None:
    if not os.path.exists(container.image):
        raise BadInput(
            f"job.scheduler.container.image: there is no {container.image}. A tag can move, so name a file, "
            f"as `{_MAKE_A_FILE[container.runtime]}` makes."
        )
    if container.runtime == "pyxis" and not is_on_slurm:
        raise BadInput(
            "job.scheduler.container.runtime=pyxis is a part of srun. Without Slurm, use apptainer."
        )
    for source in (each.partition(":")[0] for each in container.mounts):
        if not os.path.isabs(source) or not os.path.exists(source):
            raise BadInput(f"job.scheduler.container.mounts: {source} must be an absolute path that exists.")


def enter(container: Container, folders: Iterable[str | Path], options: Iterable[str] = ()) -> Entry:
    """`folders` are bound at their own paths. `options` are Apptainer's; Pyxis gives the step's GPUs by itself."""
    own = sorted({os.path.abspath(each) for each in folders if os.path.exists(each)})
    tops = [each for each in own if not any(each.startswith(f"{other}/") for other in own)]
    given = [each.split(":", 2) for each in container.mounts]
    mounts = [*([each, each] for each in tops), *(each * 2 if len(each) == 1 else each for each in given)]
    if container.runtime == "pyxis":
        for path in (path for mount in mounts for path in mount if {*path} & {",", ":"}):
            raise BadInput(f"Pyxis cannot mount {path}, which has a comma or a colon in it.")
        flags = [f"--container-image={container.image}", "--no-container-remap-root"]
        return Entry(
            [], [*flags, *([f"--container-mounts={','.join(map(':'.join, mounts))}"] if mounts else [])]
        )
    if not (program := shutil.which("apptainer") or shutil.which("singularity")):
        raise BadInput(
            "job.scheduler.container needs `apptainer` on the PATH. Load its module before you launch."
        )
    binds = (word for mount in mounts for word in ("--mount", _mount_option(*mount)))
    return Entry([program, "exec", *options, *binds, container.image], [])


def _mount_option(source: str, target: str, *flags: str) -> str:
    """Apptainer reads it as a row of CSV, so a path may have any character."""
    csv.writer(text := io.StringIO(), lineterminator="").writerow(
        ["type=bind", f"src={source}", f"dst={target}", *flags]
    )
    return text.getvalue()


def image_digest(image: str) -> str:
    """A file is read only once, for as long as it stays the same. A folder counts by its files' sizes and times."""
    if os.path.isdir(image):
        versions = (
            (each, (found := each.lstat()).st_size, found.st_mtime_ns) for each in files_under(Path(image))
        )
        return digest_of(repr(list(versions)).encode(errors="surrogateescape"))
    found = os.stat(image)
    version = repr([image, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns])
    known = reprise_home() / "images" / digest_of(version.encode(errors="surrogateescape"))
    with suppress(FileNotFoundError):
        return known.read_text()
    write_atomically(known, digest := digest_of_file(Path(image)))
    return digest
