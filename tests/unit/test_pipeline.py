"""The order of a run's steps, and the jobs that it wants, from its ledger alone."""

import pytest

from prefect_reprise.tasks import control
from prefect_reprise.tasks.pipeline import Step, next_step
from prefect_reprise.tasks.schedulers.wanted import jobs_wanted
from rank_runtime.config.elements import REDUCER, Stage
from rank_runtime.config.schema import job_of
from rank_runtime.record.entries import Allocation, Cause, Claim, Ending, Failure
from rank_runtime.supervisor.outcomes import close_claim
from tests.support.without_prefect import prepare, prepare_rerun, write_project


def steps_of(run):
    step, found = None, []
    while step := next_step(run.ledger, step):
        found.append(str(step))
    return " ".join(found)


def end(run, element, ending=Ending.SUCCEEDED):
    ledger = run.ledger
    ledger.add(Allocation(number=0, generation=0))
    ledger.add(claim := Claim(element=element, attempt=0, allocation=0, restart=0))
    close_claim(ledger, claim, ending, Cause.NONE, None if ending is Ending.SUCCEEDED else Failure("no"))


def test_a_run_is_reduced_judged_and_published_each_in_its_turn(project):
    write_project(project, "", reducer=True, regression={"limits": {"loss": "+1%"}})
    run = prepare(project)
    run.ledger.add(Allocation(number=0, generation=0))
    assert steps_of(run) == "train"
    end(run, 0)
    assert steps_of(run) == "train reduce"
    end(run, REDUCER)
    assert steps_of(run) == "train reduce check publish"


def test_a_failed_run_is_only_published(project):
    write_project(project, "", reducer=True, regression={"limits": {"loss": "+1%"}})
    end(run := prepare(project), 0, Ending.REFUSED)

    assert steps_of(run) == "train publish"


@pytest.mark.parametrize(("locate", "steps"), [(False, "compare"), (True, "compare replay locate")])
def test_a_rerun_gets_a_verdict_unless_it_is_cancelled(project, locate, steps):
    write_project(project, "", regression={"limits": {"loss": "+1%"}})
    end(original := prepare(project), 0)
    end(rerun := prepare_rerun(original, locate=locate), 0)
    assert steps_of(rerun) == f"train {steps} publish"

    control.mark_cancelled(rerun.folder)
    assert next_step(rerun.ledger, Step.TRAIN) is Step.PUBLISH


def test_a_pool_grows_to_its_room_and_takes_the_free_lanes(project):
    write_project(project, "", scheduler={"num_array_jobs": 5})
    ledger = prepare(project).ledger
    ledger.add(Allocation(number=0, generation=0, lane=1))

    wanted = jobs_wanted(ledger, Stage.ARRAY, job_of(ledger.run.config), room=3)
    assert [(each.number, each.lane) for each in wanted] == [(1, 0), (2, 2)]
    assert len(jobs_wanted(ledger, Stage.ARRAY, job_of(ledger.run.config), room=9)) == 4
