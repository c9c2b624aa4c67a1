"""Seeded property tests of the verdict. Each element of a sweep is one trial; $REPRISE_TEST_SEED draws others."""

import json
import os
import random
import shutil
import string
from dataclasses import replace

import pytest

from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.record.folder import RunFolder
from tests.support.user import PROJECTS
from tests.support.without_prefect import carry_out, prepare, warnings_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("random plants")]
SEED = int(os.environ.get("REPRISE_TEST_SEED", 0))
IN_THE_STATE = [
    "weight",
    "array",
    "count",
    "names",
    "rate",
    "generator",
    "plain value",
    "tensor in rt.state",
    "list",
]
IN_FILES = ["argument", "beside objects", "result", "own checkpoint", "json", "pickle", "csv", "extra file"]
PLACES = [*IN_THE_STATE, "global generator", "metric", "text", *IN_FILES]
ELEMENTS = range(len(PLACES))


def random_word(choices, longest):
    return "".join(choices.choices(string.ascii_letters + string.digits, k=choices.randint(1, longest)))


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    project, choices = tmp_path_factory.mktemp("plants") / "project", random.Random(SEED)
    shutil.copytree(PROJECTS / "random_plants", project)

    def train(plan, longest_id):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PLAN", json.dumps(plan))
            place = (
                f"job.run_dir=../{random_word(choices, 30)}",
                f"job.timestamp_id='{random_word(choices, longest_id)}'",
            )
            return carry_out(prepare(project, *place, f"job.scheduler.num_array_jobs={len(PLACES)}"))

    return train


@pytest.fixture(scope="module")
def reference(train):
    return train({}, longest_id=2)


def verdict_on_element(element, *runs):
    folders = [RunFolder(run.root) for run in runs]
    for folder in folders:
        folder.facts = replace(folder.facts, subset=[element])
    return compare(*map(Record, folders), ignore=[f"of-{other}" for other in ELEMENTS if other != element])


def test_one_difference_anywhere_is_never_identical(train, reference):
    choices = random.Random(SEED)
    plan = {
        element: {"place": place, "step": choices.randrange(9), "index": choices.randrange(1000)}
        for element, place in enumerate(choices.sample(PLACES, len(PLACES)))
    }
    planted = train(plan, longest_id=20)

    answers = {plan[each]["place"]: verdict_on_element(each, reference, planted).answer for each in ELEMENTS}
    assert answers == dict.fromkeys(PLACES, "diverged")


def test_an_honest_run_is_identical_whatever_its_id_its_folder_and_its_interruptions(train, reference):
    choices = random.Random(SEED)
    honest = train({element: {"cut_at": choices.randrange(14)} for element in ELEMENTS}, longest_id=20)

    assert max(map(honest.ledger.num_attempts, ELEMENTS)) == 2
    assert warnings_of(honest) == ""
    for runs in ((reference, honest), (honest, reference)):
        verdict = compare(*(Record(run.folder) for run in runs))
        assert (verdict.answer, verdict.trained_state, verdict.differences) == ("identical", "identical", [])
    assert verdict.ignored["*time*"] == ["step_time"]
