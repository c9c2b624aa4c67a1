"""A resume has the arguments, the variables and the inputs of its launch, from whichever shell."""

import json
import os
import shutil
from unittest import mock

import pytest

from prefect_reprise.tasks import control
from prefect_reprise.tasks.publish import finish_record
from prefect_reprise.tasks.runs.continuation import plan_continuation
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.origin import Origin
from rank_runtime.errors import BadInput
from tests.support.user import Run
from tests.support.without_prefect import carry_out, prepare_rerun, prepare_script, verdict_on, write_files

pytestmark = pytest.mark.slow
SCRIPT = """
    import json, os, pathlib, sys
    everything = dict(os.environ)
    seen = [sys.argv[1:], os.environ.get("LOSS_SCALE"), os.getenv("ONLY_LATER")]
    pathlib.Path("data/cache").touch()
    log = pathlib.Path(os.environ["OUT"], "attempts")
    with log.open("a") as file:
        file.write("x")
    assert log.read_text() == "xx"
    json.dump(seen, open("seen.json", "w"))
"""


@pytest.fixture
def fail_once(project, tmp_path, monkeypatch):
    def fail_once(*overrides, dataset="cifar100"):
        write_files(project, {"train.py": SCRIPT, "data/rows": "1"})
        with mock.patch.dict(os.environ, LOSS_SCALE="0.5", DATASET_KEY=dataset, UNREAD="nobody's business"):
            settings = "job.recovery.max_restarts=0", "job.inputs=[data]", *overrides
            run = carry_out(prepare_script(project, *settings, arguments=["--dataset", dataset]), "failed")
            finish_record(run.folder)
        return run

    with mock.patch.dict(os.environ, OUT=str(tmp_path)):
        yield fail_once


def seen_by(run):
    return json.loads((run.folder.work(0) / "seen.json").read_text())


@pytest.mark.parametrize("dataset", ["cifar100", "imagenet_first_hundred"])
def test_another_shell_changes_nothing(fail_once, dataset):
    run = fail_once(dataset=dataset)
    os.environ.update(DATASET_KEY="another-dataset", ONLY_LATER="1")
    control.resume(run.folder)

    assert seen_by(carry_out(run)) == [["--dataset", dataset], "0.5", None]
    rerun = carry_out(prepare_rerun(run, "job.recovery.max_restarts=1"))
    assert seen_by(rerun) == [["--dataset", dataset], None, "1"]
    assert {"variable LOSS_SCALE: 0.5 -> none", "variable ONLY_LATER: none -> 1"} < set(
        verdict_on(rerun).changes
    )


def test_a_resume_from_s3_has_the_variables_that_were_read_and_the_files_outside(
    fail_once, s3, project, tmp_path
):
    run = fail_once(*s3.overrides())
    record = run.folder.facts.record
    assert not any(b"nobody's" in s3.read(f"{record}/{name}") for name in s3.listing(record))
    shutil.rmtree(run.root)
    (tmp_path / "attempts").unlink()
    os.environ["ONLY_LATER"] = "1"
    origin = Origin(record, [], str(s3.credentials), str(project))

    assert seen_by(carry_out(Run(create_run(plan_continuation(origin)).root))) == [
        ["--dataset", "cifar100"],
        "0.5",
        None,
    ]
    write_files(project, {"data/rows": "2"})
    with pytest.raises(BadInput, match="The input data has changed"):
        create_run(plan_continuation(origin))


def test_changed_data_is_refused_with_the_way_to_go_on(fail_once, project):
    run = fail_once()
    write_files(project, {"data/rows": "2"})
    with pytest.raises(BadInput, match=r"The input data has changed.*reprise fork.*check_inputs=false"):
        control.resume(run.folder)

    assert run.ledger.generation == 0
    control.resume(run.folder, ["job.recovery.check_inputs=false"])
    carry_out(run)


def test_the_ranks_of_an_unseeded_script_draw_their_own_numbers_and_repeat_them(project):
    script = "import os, torch; open(os.environ['RANK'], 'w').write(str(torch.rand(4)))"
    write_files(project, {"train.py": script})
    run = carry_out(prepare_script(project, "job.scheduler.ranks_per_node=2"))

    assert len({(run.folder.work(0) / rank).read_text() for rank in "01"}) == 2
    assert verdict_on(carry_out(prepare_rerun(run))).answer == "identical"
