"""A resume seeks in a stream that has a `state_dict`, and gets the batches of an unbroken run."""

import os
import re
import shutil

import pytest

from rank_runtime.record.files import to_yaml
from tests.support.user import PROJECTS
from tests.support.without_prefect import PRELOAD_FRAMEWORKS, carry_out, prepare, warnings_of

pytestmark = pytest.mark.slow
QUICK = ["plain own 0", "plain own 2", "plain torchdata 2", "rt own 2", "lightning own 0", "trainer own 0"]
LONG = [
    *("plain hf 0", "plain hf 2", "plain hf-torchdata 2", "plain indexed-torchdata 2", "plain hf-shuffled 0"),
    *("plain incomplete 0", "plain hf-shuffled 2", "trainer hf-shuffled 0", "trainer hf-shuffled 2"),
    *("rt hf 0", "rt indexed-torchdata 0", "lightning hf 2", "lightning torchdata 2", "trainer hf 2"),
]
CASES = [
    pytest.param(name, ranks, marks=[pytest.mark.long] * (name not in QUICK or ranks > 1))
    for name, ranks in [
        *((each, 1) for each in [*QUICK, *LONG]),
        ("trainer own 2", 2),
        ("trainer hf 0", 2),
        ("trainer hf-shuffled 2", 2),
    ]
    if re.search(os.environ.get("TEST_STREAMS", ""), name)
]


@pytest.mark.parametrize(("case", "num_ranks"), CASES)
def test_each_of_two_resumes_seeks(project, case, num_ranks):
    shutil.copy(PROJECTS / "streams.py", project / "train.py")
    stop = 170 // num_ranks
    job = {"scheduler": {"ranks_per_node": num_ranks, "max_parallel": 1}}
    entries = [
        {"config": {"script": {"args": [*case.split(), *faults]}}} for faults in ([], [str(stop), "9"])
    ]
    (project / "config.yaml").write_text(to_yaml({"job": job, "script": {"file": "train.py", "args": []}}))
    (project / "sweep.yaml").write_text(to_yaml({"array": entries}))
    run = carry_out(
        prepare(project, *[PRELOAD_FRAMEWORKS] * case.startswith(("light", "train")), array="sweep.yaml")
    )
    logs = [
        (run.folder.attempt(*key).logs / "rank-000000.log").read_text() for key in ((0, 0), (1, 1), (1, 2))
    ]
    whole, second, third = (int(re.findall(r"samples made: (\d+)", log)[0]) for log in logs)

    assert ([each.proof for each in run.restarts(1)], warnings_of(run)) == (["exact", "exact"], ""), (
        run.restarts(1)
    )
    assert len({(run.folder.work(each) / "result.json").read_text() for each in (0, 1)}) == 1
    if "incomplete" in case:
        assert "does not lead to the same batches" in logs[1]
    else:
        assert (second < 200, third < whole - 150) == (True, True), (whole, second, third)
