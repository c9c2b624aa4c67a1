"""A copy of the snapshot that is handed from element to element shows no trace of the last one."""

import os
import shutil
import subprocess

import pytest

from rank_runtime.record.files import files_under
from rank_runtime.supervisor.working_folder import WorkingFolders
from tests.support.without_prefect import prepare, write_files, write_project


def rewrite_in_secret(work):
    times = (work / "a.txt").stat()
    (work / "a.txt").write_text("z")
    os.utime(work / "a.txt", ns=(times.st_atime_ns, times.st_mtime_ns))


# What an element does, and the outputs that it is left with.
CHANGES = {
    "nothing": (lambda work: None, {}),
    "writes": (
        lambda work: write_files(work, {"out/new.pt": "1", "a.txt": "22"}),
        {"out/new.pt": "1", "a.txt": "22"},
    ),
    "deletes": (lambda work: [shutil.rmtree(work / "deep"), (work / "a.txt").unlink()], {}),
    "renames": (lambda work: (work / "deep").rename(work / "moved"), {"moved/er/b.txt": "b"}),
    "puts a folder for a file": (
        lambda work: [(work / "a.txt").unlink(), write_files(work, {"a.txt/x": "1"})],
        {"a.txt/x": "1"},
    ),
    "puts a link for a folder": (
        lambda work: [shutil.rmtree(work / "deep"), (work / "deep").symlink_to(work.parents[4] / "deep")],
        {},
    ),
    "changes modes": (lambda work: [(work / name).chmod(0o700) for name in ("a.txt", "deep")], {}),
    "sets the time back": (rewrite_in_secret, {}),
    "removes an input's link": (lambda work: (work / "data").unlink(), {}),
    "caches": (lambda work: write_files(work, {"deep/__pycache__/kernel.nbi": "1"}), {}),
}


def contents(folder):
    files = (path for path in files_under(folder) if not path.is_symlink())
    return {str(path.relative_to(folder)): (path.read_text(), path.stat().st_mode) for path in files}


@pytest.mark.parametrize("name", CHANGES)
def test_the_next_element_gets_the_snapshot_and_the_last_keeps_its_outputs(project, name):
    write_project(project, "", scheduler={"num_array_jobs": 3}, inputs=["data"])
    write_files(project, {"a.txt": "a", "deep/er/b.txt": "b", "data/set.txt": "d"})
    run, (change, outputs) = prepare(project).folder, CHANGES[name]
    snapshot, folders = contents(run.code), WorkingFolders(run, reuses=True)

    inodes = set()
    for element in range(3):
        work = folders.prepare(element)
        assert (contents(work), (work / "data/set.txt").read_text()) == (snapshot, "d")
        assert (work / "deep").stat().st_mode == (run.code / "deep").stat().st_mode
        inodes.add(((work / "mine.py").stat().st_ino, (work / "mine.py").stat().st_ctime_ns))
        change(work)
        folders.release(element)
    folders.close()

    assert (len(inodes) == 1) == (name not in ("changes modes", "removes an input's link"))
    for element in range(3):
        assert {path: text for path, (text, _) in contents(run.work(element)).items()} == outputs
    assert (contents(run.code), (project / "deep/er/b.txt").read_text()) == (snapshot, "b")
    assert not list(run.root.glob("work/spare-*"))


def test_a_folder_in_which_a_detached_process_still_works_is_not_handed_on(project):
    write_project(project, "", scheduler={"num_array_jobs": 2})
    folders = WorkingFolders(run := prepare(project).folder, reuses=True)
    with subprocess.Popen(
        ["sh", "-c", "read line; touch late"], cwd=folders.prepare(0), stdin=subprocess.PIPE
    ):
        folders.release(0)
        folders.prepare(1)

    assert [(run.work(element) / "late").exists() for element in (0, 1)] == [True, False]
