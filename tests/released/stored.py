"""What the tests of all released formats share."""

from pathlib import Path

from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.origin import Origin
from prefect_reprise.tasks.runs.rerun import RerunOptions, original_of, plan_rerun
from prefect_reprise.tasks.verify.compare import compare
from tests.released.record import STORE
from tests.support.user import Run
from tests.support.without_prefect import carry_out

HERE = Path(__file__).parent
JOB = f"{STORE}/demo/default/train"
WHOLE_RUN = "the whole run: steps 0 to 11 of 1 element(s); 72 logged values, 162 tensor digests, 1 files"


def assert_holds(answer, released, *, with_values=True):
    """Keys may be added at any depth."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert_holds(answer[key], value, with_values=with_values)
    elif isinstance(released, list) and (with_values or any(isinstance(each, dict) for each in released)):
        assert (len(answer) == len(released)) if with_values else answer
        for pair in zip(answer, released, strict=False):
            assert_holds(*pair, with_values=with_values)
    elif with_values:
        assert answer == released, (answer, released)


def verdict_of_rerun(name, *overrides, from_step=None):
    origin = Origin(name, ["job.store.url=null", *overrides])
    rerun = create_run(plan_rerun(origin, RerunOptions(from_step=from_step)))
    carry_out(Run(rerun.root))
    return compare(original_of(rerun), Record(rerun))
