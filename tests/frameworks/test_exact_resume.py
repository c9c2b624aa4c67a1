"""Unedited Lightning and Trainer scripts, and an accelerate loop: whatever happens, the result is an unbroken run's.

Each case is two elements of one run, an unbroken one and a hurt one, so that all cases share the frameworks' imports.
"""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from rank_runtime.record.files import to_yaml
from tests.support.user import PROJECTS
from tests.support.without_prefect import PRELOAD_FRAMEWORKS, carry_out, prepare, warnings_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]
# Checkpoints come every third step, and an epoch has six. So these resume in mid-epoch, at an epoch's start,
# just after a validation, and after the last step.
EVERYWHERE = ["kill@4", "kill@7", "term@10", "kill@validation2", "kill@end"]
CASES = {
    3: {
        "lightning": ("with_lightning.py", [], EVERYWHERE),
        "lightning, workers": ("with_lightning.py", ["--workers", "1"], ["kill@10"]),
        "lightning, manual": ("with_lightning.py", ["--variant", "manual"], ["kill@8"]),
        "transformers": ("with_transformers.py", [], EVERYWHERE),
        "transformers, workers": ("with_transformers.py", ["--workers", "1"], ["kill@10"]),
        "accelerate": ("with_accelerate.py", [], ["kill@4", "kill@16"]),
    },
    1: {
        "lightning, one rank": ("with_lightning.py", ["--workers", "2"], ["term@1", "kill@16"]),
        "lightning, stream": ("with_lightning.py", ["--variant", "stream"], ["kill@4", "kill@7", "kill@10"]),
        "lightning, two loaders": ("with_lightning.py", ["--variant", "two loaders"], ["kill@10"]),
        "transformers, stream": ("with_transformers.py", ["--variant", "stream"], ["kill@4", "kill@10"]),
    },
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    made = {}
    for num_ranks, cases in CASES.items():
        project = shutil.copytree(PROJECTS / "trainers", tmp_path_factory.mktemp("trainers") / "project")
        job = {
            "scheduler": {"ranks_per_node": num_ranks, "max_parallel": 1},
            "recovery": {"checkpoint_every_steps": 3, "max_restarts": 9},
        }
        entries = [
            {"config": {"script": {"file": file, "args": [*options, "--faults", *faults]}}}
            for file, options, planned in cases.values()
            for faults in ([], planned)
        ]
        (project / "config.yaml").write_text(
            to_yaml({"job": job, "script": {"file": "common.py", "args": []}})
        )
        (project / "sweep.yaml").write_text(to_yaml({"array": entries}))
        made[num_ranks] = carry_out(prepare(project, PRELOAD_FRAMEWORKS, array="sweep.yaml"))
    return made


def without_timings(rows):
    return [
        (
            row["step"],
            {
                name: value
                for name, value in row["values"].items()
                if "runtime" not in name and "second" not in name
            },
        )
        for row in rows
    ]


def files_of(run, element):
    work = run.folder.work(element)
    return {
        str(path.relative_to(work)) for path in work.rglob("*") if path.suffix in (".ckpt", ".safetensors")
    }


@pytest.mark.parametrize(("num_ranks", "name"), [(n, name) for n, cases in CASES.items() for name in cases])
def test_the_hurt_element_continues_and_ends_as_the_unbroken_one(runs, num_ranks, name):
    run, faults = runs[num_ranks], CASES[num_ranks][name][2]
    clean = 2 * list(CASES[num_ranks]).index(name)
    hurt = clean + 1

    endings = ["crashed" if fault.startswith("kill") else "interrupted" for fault in faults]
    assert [outcome.ending for outcome in run.outcomes(hurt)] == [*endings, "succeeded"]
    first_steps = [run.heartbeat(0, hurt, attempt).first_step for attempt in range(len(faults) + 1)]
    assert first_steps == sorted(set(first_steps))
    restarts = [each for each in run.restarts(hurt) if each.proof != "exact"]
    assert all("has left no step" in each.detail for each in restarts), restarts
    for rank in range(num_ranks):
        results = [torch.load(run.folder.work(each) / f"final-{rank}.pt") for each in (hurt, clean)]
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert without_timings(run.metrics(rank, hurt)) == without_timings(run.metrics(rank, clean))
        assert (
            run.folder.fingerprints(hurt, rank).read_text()
            == run.folder.fingerprints(clean, rank).read_text()
        )
    assert files_of(run, hurt) == files_of(run, clean)
    for file in (file for file in files_of(run, clean) if file.endswith("last.ckpt")):
        saved = [torch.load(run.folder.work(each) / file, weights_only=False) for each in (hurt, clean)]
        assert saved[0]["global_step"] == saved[1]["global_step"]


def test_steps_and_metrics_are_the_frameworks_own(runs):
    run = runs[3]
    for element, names in (
        (0, {"loss", "train_loss_step", "val_loss"}),
        (6, {"step_loss", "loss", "eval_loss"}),
    ):
        assert (run.heartbeat(0, element).step, run.heartbeat(0, element).num_steps) == (18, 18)
        assert names <= {name for row in run.metrics(0, element) for name in row["values"]}
    assert [row["step"] for row in run.metrics() if "val_loss" in row["values"]] == [2, 5, 8, 11, 14, 17]


def test_nothing_is_warned_of(runs):
    assert [warnings_of(run) for run in runs.values()] == ["", ""]


@pytest.mark.parametrize(
    "name",
    [
        "transformers, workers",
        *(pytest.param(f"lightning, {each}", marks=pytest.mark.long) for each in ("workers", "manual")),
    ],
)
def test_the_bits_are_those_of_torchrun(runs, name, tmp_path):
    file, options, _ = CASES[3][name]
    project = shutil.copytree(PROJECTS / "trainers", tmp_path / "project")
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
    subprocess.run([sys.executable, "-m", *launcher, file, *options], cwd=project, check=True)

    hurt = runs[3].folder.work(2 * list(CASES[3]).index(name) + 1)
    for rank in range(3):
        results = [torch.load(folder / f"final-{rank}.pt") for folder in (hurt, project)]
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_accelerates_ranks_share_one_shuffle_and_sync_on_an_epochs_last_batch(runs):
    rows = [[row["values"] for row in runs[3].metrics(rank, 10)] for rank in range(3)]

    assert [row["syncs"] for row in rows[0]] == [0, 0, 1, 0, 0, 1, 0, 0, 1, 0, 1] * 2
    epochs = [
        [label for own in rows for row in own[at : at + 11] for label in json.loads(row["labels"])]
        for at in (0, 11)
    ]
    assert len(set(epochs[0])) == 132
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1])
