"""A Cancel or Pause that is carried out late must not stop what was resumed since."""

from uuid import uuid4

from prefect.states import Suspended

from prefect_reprise.flows.stopping import finish_stop
from prefect_reprise.tasks import control
from tests.support.without_prefect import prepare, write_project


def test_a_run_that_was_resumed_after_the_request_is_left_alone(project):
    write_project(project, "class Runner: ...")
    run, request = prepare(project), Suspended()
    control.mark_cancelled(run.folder)
    control.resume(run.folder)

    finish_stop(run.folder, request, uuid4())
    assert not run.ledger.is_cancelled
