"""Random programs that create, append, rename, link and delete files, by many kinds of path."""

import json
import random
import shutil
from pathlib import Path

import pytest

from prefect_reprise.tasks import cleaning
from tests.support.disk import WITHOUT_LANDLOCK, state_of
from tests.support.without_prefect import (
    carry_out,
    fork,
    prepare_rerun,
    prepare_script,
    verdict_on,
    write_files,
)

pytestmark = pytest.mark.slow
PROGRAM = (Path(__file__).parents[1] / "projects/random_files.py").read_text()
ROOTS = ["scratch", "home", "data_features", "linked"]
OF_THE_USER = {
    f"{root}/{name}": f"the user's {name}\n" for root in ROOTS for name in ("a", "d/b", "d/e/c", "notes")
}
KINDS = "write write append save safetensors update mkdir rename rename symlink link remove rmtree chmod copy list"


def draw_steps(rng):
    def path():
        folders = rng.choices(["d", "e", "n"], k=rng.choice([0, 0, 1, 1, 2]))
        return [rng.choice(ROOTS), "/".join([*folders, rng.choice("abcden")]), rng.randrange(5)]

    steps = [[rng.choice(KINDS.split()), path(), path()] for _ in range(60)]
    return json.dumps([*steps, ["plant", [rng.choice(ROOTS), "planted", rng.randrange(5)], path()]])


def make_world(world, monkeypatch):
    shutil.rmtree(world, ignore_errors=True)
    write_files(world, OF_THE_USER)
    monkeypatch.setenv("SCRATCH", str(world / "scratch"))
    monkeypatch.setenv("HOME", str(world / "home"))


@pytest.mark.parametrize("seed", range(3))
def test_nothing_outside_changes_and_a_planted_difference_shows(project, tmp_path, monkeypatch, seed):
    world = tmp_path / "world"
    make_world(world, monkeypatch)
    write_files(project, {"train.py": PROGRAM, "steps.json": draw_steps(random.Random(seed))})
    (project / "linked").symlink_to(world / "linked")
    overrides = [WITHOUT_LANDLOCK] if seed == 0 else []
    original = carry_out(prepare_script(project, arguments=[str(world / "data")]))

    def state():
        return state_of(world), state_of(original.root), state_of(project, left_out=[project / "runs"])

    before = state()
    planted = carry_out(prepare_rerun(original, "+job.env.PLANTED=1", *overrides))
    assert state() == before
    verdict = verdict_on(planted)
    assert verdict.answer == "diverged"
    assert any("planted" in each.name for each in verdict.differences) or verdict.num_differences > 10
    forked = fork(original, *overrides)
    cleaning.delete(cleaning.whole_runs([str(planted.root), str(forked.root)]))
    assert state() == before and not planted.root.exists()


@pytest.mark.parametrize("seed", [100, 102, 114, 126, 139])
def test_a_fenced_program_sees_what_it_would_see_on_the_disk(project, tmp_path, monkeypatch, seed):
    """The original does nothing, so its rerun begins with the disk as it is. It notes each call's result."""
    world = tmp_path / "world"
    make_world(world, monkeypatch)
    write_files(project, {"train.py": PROGRAM, "steps.json": draw_steps(random.Random(seed))})
    (project / "linked").symlink_to(world / "linked")
    idle = carry_out(prepare_script(project, "+job.env.IDLE=1", arguments=[str(world / "data")]))
    before = state_of(world)
    fenced = carry_out(prepare_rerun(idle, "job.env.IDLE=0"))
    assert state_of(world) == before

    plain = carry_out(prepare_script(project, arguments=[str(world / "data")]))
    assert state_of(world) != before
    seen, expected = ((run.folder.work(0) / "seen").read_text().splitlines() for run in (fenced, plain))
    assert seen == expected


@pytest.mark.parametrize("seed", range(200, 202))
def test_elements_that_follow_one_another_see_what_runs_would_see(project, tmp_path, monkeypatch, seed):
    world, seen = tmp_path / "world", []
    write_files(project, {"train.py": PROGRAM, "steps.json": draw_steps(random.Random(seed))})
    (project / "linked").symlink_to(world / "linked")
    for launches in ([1, 1], [2]):
        make_world(world, monkeypatch)
        for size in launches:
            shape = f"job.scheduler.num_array_jobs={size}", "job.scheduler.max_parallel=1"
            run = carry_out(prepare_script(project, *shape, arguments=[str(world / "data")])).folder
            seen += [(run.work(element) / "seen").read_text().splitlines() for element in run.elements]

    assert seen[:2] == seen[2:]
