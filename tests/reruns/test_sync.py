"""A good copy is never replaced by a bad one, in the folder or on S3."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from prefect_reprise.tasks import cleaning
from prefect_reprise.tasks.publish import finish_record, publish
from prefect_reprise.tasks.records import Record, open_record
from prefect_reprise.tasks.repair import sync
from prefect_reprise.tasks.results.outputs import files_of
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.record.files import files_under
from rank_runtime.s3 import content
from rank_runtime.s3.mirror import Mirror, UploadCheck
from rank_runtime.s3.store import Store
from tests.support.s3 import BUCKET
from tests.support.without_prefect import prepare, train, warnings_of, write_project

SOURCE = """
    class Runner:
        def run(self):
            rt.track(model=torch.nn.Linear(1, 1))
            for step in rt.steps(4):
                rt.log(loss=step)
            Path("score.txt").write_text("good")
            torch.save(torch.ones(1), os.environ["MODEL"])
"""
NEWEST = "checkpoints/element-000000/step-000000004"


@pytest.fixture
def run(project, s3, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL", str(tmp_path / "model.pt"))
    run = train(project, SOURCE, *s3.overrides(), recovery={"checkpoint_every_steps": 2})
    finish_record(run.folder)
    return run


def objects(s3, run):
    record = run.folder.facts.record
    return {name: s3.read(f"{record}/{name}") for name in s3.listing(record) if name != "manifest.json"}


def what_clean_says(run):
    return cleaning.whole_runs([str(run.root)])[0].what


@pytest.mark.parametrize("check", [UploadCheck.CONTENT, UploadCheck.STORED_DIGEST])
def test_a_damaged_folder_is_repaired_and_s3_keeps_the_good_copy(run, s3, tmp_path, check):
    names = [f"{NEWEST}/rank-000000.pt", f"{NEWEST}/complete.json", "code.tar.gz", "canonical_config.yaml"]
    truncated, stored = [run.root / name for name in names[:3]], objects(s3, run)
    purged = [run.folder.work(0) / "score.txt", tmp_path / "model.pt", run.folder.code / "mine.py"]
    good = {path: path.read_bytes() for path in (*truncated, *purged)}
    for path in truncated:
        os.truncate(path, 10)
    for path in purged:
        path.unlink()
    publish(run.folder)
    assert objects(s3, run) == stored and "differs from what was recorded" in warnings_of(run)
    assert "no other whole copy" in what_clean_says(run)
    assert cleaning.leftovers(all_projects=False) == []

    repairs = sync(run.folder, check)
    assert (len(repairs.restored), repairs.lost, objects(s3, run)) == (5, [], stored)
    assert {path: path.read_bytes() for path in good} == good
    assert [path.stat().st_size for path in files_under(run.folder.replaced)] == [10] * 3
    assert vars(sync(run.folder, check)) == {"restored": [], "repaired": [], "lost": []}


def test_purged_checkpoints_come_back_and_what_neither_has_is_reported(run, s3):
    shutil.rmtree(run.root / NEWEST)
    publish(run.folder)
    (run.folder.work(0) / "score.txt").write_text("bad!")
    s3.delete(f"{run.folder.facts.record}/work/element-000000/project/score.txt")

    assert sync(run.folder, UploadCheck.CONTENT).lost == ["work/element-000000/project/score.txt"]
    assert run.folder.checkpoints(0).steps() == [2, 4]


def test_a_later_runs_file_stays_and_the_output_comes_into_the_folder(run, s3, tmp_path):
    (tmp_path / "model.pt").write_text("of a later run")
    sync(run.folder, UploadCheck.CONTENT)

    assert (tmp_path / "model.pt").read_text() == "of a later run"
    assert [torch.load(file.path) for file in files_of(run.folder) if file.name.endswith(".pt")] == [1]
    fetched = open_record(run.folder.facts.record, tmp_path / "fetched", str(s3.credentials))
    assert compare(fetched, Record(run.folder)).compared["files"] == 2


def test_a_model_with_a_secret_comes_back_without_it(project, s3, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "a1b2c3d4e5f6a7b8c9d0")
    monkeypatch.setenv("MODEL", str(tmp_path / "model.pt"))
    run = train(project, SOURCE.replace("torch.ones(1)", "os.environ['MY_TOKEN']"), *s3.overrides())
    finish_record(run.folder)
    monkeypatch.delenv("MY_TOKEN")
    assert sync(run.folder, UploadCheck.CONTENT).restored == []
    (tmp_path / "model.pt").unlink()
    sync(run.folder, UploadCheck.CONTENT)

    for record in (
        Record(run.folder),
        open_record(run.folder.facts.record, tmp_path / "fetched", str(s3.credentials)),
    ):
        assert [torch.load(file.path) for file in files_of(record.folder) if file.name.endswith(".pt")] == [
            "*" * 20
        ]


def test_clean_says_on_s3_only_of_what_it_finds_there(run, s3, tmp_path):
    assert "which is on S3 too (the 1 file(s) that it wrote outside" in what_clean_says(run)
    s3.delete(f"{run.folder.facts.record}/outside{tmp_path}/model.pt")
    assert "no other whole copy" in what_clean_says(run)


def test_a_large_log_goes_in_parts_and_those_of_a_killed_upload_are_deleted(project, s3, monkeypatch):
    write_project(project, "")
    folder, secret = prepare(project, *s3.overrides()).folder, "a1b2c3d4e5f6a7b8c9d0"
    monkeypatch.setenv("MY_TOKEN", secret)
    rows = folder.results / "rows.jsonl"
    rows.write_bytes(b"x" * (content.BLOCK_BYTES - 5) + secret.encode() + b"\n")
    key, store = f"{folder.facts.record}/results/rows.jsonl".split("/", 3)[3], Store(str(s3.credentials))

    def die_after_one_part(*_):
        upload = s3.client.create_multipart_upload(Bucket=BUCKET, Key=key)["UploadId"]
        s3.client.upload_part(Bucket=BUCKET, Key=key, UploadId=upload, PartNumber=1, Body=b"x")
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(store, "put_content", die_after_one_part)
        Mirror(folder, store).send([rows])
    assert s3.client.list_multipart_uploads(Bucket=BUCKET, Prefix=key)["Uploads"]
    monkeypatch.setattr(Path, "read_bytes", lambda path, read=Path.read_bytes: path != rows and read(path))
    Mirror(folder, store).complete({})

    assert not s3.client.list_multipart_uploads(Bucket=BUCKET, Prefix=key).get("Uploads")
    assert s3.read(f"s3://{BUCKET}/{key}") == b"x" * (content.BLOCK_BYTES - 5) + b"*" * 20 + b"\n"
    assert "results/rows.jsonl" in json.loads(s3.read(f"{folder.facts.record}/manifest.json"))["digests"]
