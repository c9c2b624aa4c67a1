"""Two elements of a sweep at one path, with the order of their calls fixed."""

import os

from rank_runtime.fence.owners import Owners
from rank_runtime.fence.places import Places
from rank_runtime.fence.view import View
from rank_runtime.outputs.journal import Journal, Kind
from tests.support.without_prefect import prepare, write_project


def test_the_winner_of_a_race_for_a_lock_can_free_it(project, tmp_path):
    write_project(project, "", scheduler={"num_array_jobs": 2})
    run, lock = prepare(project).folder, tmp_path / "lock"
    loser, winner = (
        View(Places(run, []), journal := Journal(run, element), owners=Owners(run, element, journal))
        for element in (0, 1)
    )
    for view in (loser, winner):  # Both find no lock, and the second is the first to make it.
        path = view.path_to_write(*view.resolve(str(lock)), Kind.UPDATED)
    os.close(os.open(path, os.O_CREAT | os.O_EXCL))
    winner.remove(winner.resolve(str(lock))[1], as_folder=False)

    assert not lock.exists()
