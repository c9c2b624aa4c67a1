"""What training leaves unchanged is stored, uploaded and fingerprinted once."""

import shutil

import pytest
import torch

import rank_runtime as rt
from prefect_reprise.tasks import cleaning
from prefect_reprise.tasks.records import StoredRecord
from prefect_reprise.tasks.repair import sync
from rank_runtime.outputs.digests import is_whole
from rank_runtime.record.rows import read_rows
from rank_runtime.s3.mirror import UploadCheck
from rank_runtime.s3.store import Store
from tests.support.s3 import BUCKET
from tests.support.without_prefect import carry_out, fork, prepare, write_project

pytestmark = pytest.mark.slow
MB = 1 << 20
CODE = """
class Runner:
    def run(self):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(1024, 2048).requires_grad_(False), torch.nn.Linear(2048, 1))
        optimizer = torch.optim.Adam(model[1].parameters())
        rt.track(model=model, optimizer=optimizer)
        for step in rt.steps(9):
            if step == 5 and first_attempt():
                die_once_saved()
            if step == int(os.environ.get("TOUCH_AT", -1)):
                model[0].weight.data[7, 7] += 1
            model(torch.ones(1024)).square().sum().backward()
            optimizer.step()
        report(weight=model[0].weight[7, 7].item())
"""


def bytes_on_disk(*folders):
    stats = (path.stat() for folder in folders for path in folder.rglob("*.pt"))
    return sum({each.st_ino: each.st_size for each in stats}.values())


def test_a_sweep_its_resumes_a_fork_and_s3_share_one_copy(project, s3, tmp_path):
    store = {"url": f"s3://{BUCKET}/{tmp_path.name}", "credentials": str(s3.credentials)}
    scheduler = {"num_array_jobs": 2, "max_parallel": 1}
    write_project(project, CODE, scheduler=scheduler, store=store, recovery={"checkpoint_every_steps": 2})
    run = carry_out(prepare(project), only_training=False)
    checkpoints, child = run.folder.checkpoints(1), fork(run, elements=[0], from_step=8)

    assert (run.proofs(1), checkpoints.steps()) == (["exact"], [8, 9])
    assert bytes_on_disk(run.root, child.root) // MB == 8
    assert rt.load_checkpoint(checkpoints.at(9))["model"]["0.weight"].shape == (2048, 1024)
    rows = [
        row for row in read_rows(run.folder.fingerprints(0, 0)) if "model/0.weight" in row.get("tensors", {})
    ]
    assert [row["step"] for row in rows] == [8, None]
    names = Store(str(s3.credentials)).list(run.folder.facts.record)
    assert [name.rpartition("/")[0] for name in names if "unchanged-" in name] == ["checkpoints/unchanged"]

    fetched = (
        StoredRecord(run.folder.facts.record, str(s3.credentials)).fetch(tmp_path / "fetched", bool).folder
    )
    assert (is_whole(fetched.checkpoints(1).at(9)), bytes_on_disk(fetched.root) // MB) == (True, 8)
    shutil.rmtree(checkpoints.root)
    assert (sync(run.folder, UploadCheck.RECEIPT).lost, is_whole(checkpoints.at(9))) == ([], True)
    cleaning.delete([cleaning.Item("", "", [run.root], 0)])
    assert is_whole(child.folder.checkpoints(0).of_parent)


def test_a_change_behind_torchs_back_is_saved(project):
    write_project(project, CODE, recovery={"checkpoint_every_steps": 2}, env={"TOUCH_AT": 2})
    run = carry_out(prepare(project))
    torch.manual_seed(0)

    assert rt.load_checkpoint(run.folder.checkpoints(0).at(8))["model"]["0.weight"][7, 7].item() > 0.9
    assert run.result("0-0.json") == {"weight": (torch.nn.Linear(1024, 2048).weight[7, 7] + 1).item()}
