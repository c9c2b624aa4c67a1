"""The runs that format 1 lacks: half-trained scripts, and files outside the run folder."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from prefect_reprise.tasks import control
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.record.files import digest_of_file, read_json, write_json
from tests.released.record import SCRIPTS
from tests.released.stored import verdict_of_rerun
from tests.support.disk import state_of
from tests.support.user import Run
from tests.support.without_prefect import carry_out

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("version", "script"), [(2, "lightning"), (2, "transformers"), *((3, script) for script in SCRIPTS)]
)
def test_a_half_trained_script_resumes_and_reruns_to_its_bits(answers, bucket, script):
    finished, cancelled = (Run(Path(f"runs/{name}-{script}").resolve()) for name in ("finished", "cancelled"))
    control.resume(cancelled.folder)
    carry_out(cancelled)

    assert cancelled.heartbeat().first_step == 6
    torch.testing.assert_close(
        *(torch.load(run.folder.work(0) / "model.pt") for run in (finished, cancelled))
    )
    assert compare(Record(finished.folder), Record(cancelled.folder)).answer == "identical"
    assert verdict_of_rerun(f"finished-{script}").answer == "identical"


@pytest.fixture
def outside(answers, project, monkeypatch):
    """Makes the stored run name the unpacked folders, since the ones that it wrote to may not be this test's."""
    run = Run("runs/outside-run").folder
    for path in (run.config_file, run.outside_file):
        path.write_text(path.read_text().replace("/tmp/format-2/out", f"{project}/out"))
    facts = read_json(run.facts_file)
    facts["digests"]["config.yaml"] = digest_of_file(run.config_file)
    write_json(run.facts_file, facts)
    monkeypatch.setenv("SCRATCH", str(project / "scratch"))
    for name in ("out", "scratch"):  # An archive rounds the times.
        os.utime(project / name / "model.txt", (facts["created"] + 0.01,) * 2)
    return run


@pytest.mark.parametrize("version", [2], ids=["format 2"])
@pytest.mark.parametrize("has_its_list", [True, False], ids=["listed", "as in format 1"])
def test_its_files_outside_are_left_alone_and_compared(outside, project, has_its_list):
    if not has_its_list:
        outside.outside_file.unlink()
    before = state_of(project, left_out=[project / "runs"])
    same, other = verdict_of_rerun("outside-run"), verdict_of_rerun("outside-run", "job.seed=1")

    assert state_of(project, left_out=[project / "runs"]) == before
    assert (same.answer, same.compared) == ("identical", {"files": 2})
    assert [each.name for each in other.differences] == [
        f"{project}/{name}/model.txt" for name in ("out", "scratch")
    ]
    shutil.rmtree(project / "scratch")
    (project / "scratch").mkdir()
    assert verdict_of_rerun("outside-run").answer == "unverifiable"
