"""Verdicts on the Lightning and Trainer examples, and the trainings that are only observed."""

import json
import shutil
from importlib.util import find_spec

import pytest
import torch

from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.record.files import read_json, write_json
from rank_runtime.record.rows import read_rows
from tests.support.user import REPOSITORY, Run
from tests.support.without_prefect import (
    PRELOAD_FRAMEWORKS,
    carry_out,
    notes_of,
    prepare_rerun,
    prepare_script,
    verdict_on,
    warnings_of,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]
OFTEN = "job.recovery.checkpoint_every_steps=10"
FIT = "trainer.fit(Regression(), loader(256, shuffle=True), loader(64, shuffle=False))"
CRASH = """
class Crash(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and trainer.global_step == 35:
            raise ValueError("planted")
"""


def example(project, name, *changes):
    text = (REPOSITORY / "examples" / name / "train.py").read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    (project / "train.py").write_text(text.replace("import argparse", "import argparse, os"))


def train(project, *overrides, arguments=()):
    return carry_out(prepare_script(project, PRELOAD_FRAMEWORKS, *overrides, arguments=arguments))


def is_observed(run):
    return all("observed" in row for row in read_rows(run.folder.fingerprints(0, 0))) and run.heartbeat().step


# Lightning logs to TensorBoard where that is installed, as after `make long`.
OF_TENSORBOARD = ["hparams.yaml", "the times and ids in a name"] if find_spec("tensorboard") else []


@pytest.mark.parametrize(
    ("name", "ignored"),
    [("lightning_script", OF_TENSORBOARD), ("huggingface_script", ["timings", "training_args.bin"])],
)
def test_an_example_that_is_killed_in_its_rerun_is_identical(project, name, ignored):
    example(project, name)
    run = train(project)
    rerun = carry_out(prepare_rerun(run, interrupt_at=12))
    verdict = verdict_on(rerun)

    assert "each resume is checked" in notes_of(run)
    assert rerun.proofs() == ["exact"]
    assert warnings_of(run) == ""
    assert rerun.heartbeat().first_step == 13
    assert (verdict.answer, verdict.trained_state) == ("identical", "identical"), verdict.reason
    assert sorted(verdict.ignored) == ignored


def test_a_window_from_a_checkpoint_leaves_the_originals_files_alone(project):
    example(project, "lightning_script")
    run = train(project, OFTEN, "job.recovery.keep=9")
    files = {path: path.stat().st_mtime_ns for path in run.folder.work(0).rglob("*.ckpt")}
    rerun = carry_out(prepare_rerun(run, from_step=20, steps=15))

    assert verdict_on(rerun).covered.startswith("only a part of the run, and no files: steps 20 to 34")
    assert verdict_on(rerun).answer == "identical"
    assert files == {path: path.stat().st_mtime_ns for path in run.folder.work(0).rglob("*.ckpt")} != {}
    assert list(rerun.folder.work(0).rglob("*.ckpt"))


def test_a_released_record_is_rerun_without_any_of_this(project):
    example(project, "lightning_script")
    plain = train(project, "script.adapt=off")
    write_json(plain.folder.facts_file, read_json(plain.folder.facts_file) | {"runtime_version": 1})
    rerun = carry_out(prepare_rerun(plain, "~script.adapt"))

    assert rerun.heartbeat().step is None
    assert not rerun.folder.fingerprints(0, 0).exists()
    assert verdict_on(rerun).trained_state == "identical"


def test_observing_changes_no_bit(project):
    example(project, "lightning_script")
    plain, observed = train(project, "script.adapt=off"), train(project, "script.adapt=observe")

    assert is_observed(observed) == 64
    assert compare(Record(plain.folder), Record(observed.folder)).answer == "identical"


@pytest.mark.parametrize("path", ["last", "pretrained.ckpt"])
def test_a_checkpoint_that_the_script_passes_is_where_its_first_attempt_starts(project, path):
    pretraining = "first = lightning.Trainer(max_steps=11, enable_progress_bar=False, logger=False)\n"
    pretraining += f"{FIT.replace('trainer', 'first')}\nfirst.save_checkpoint('pretrained.ckpt')"
    example(project, "lightning_script", FIT, pretraining)
    shutil.copy(train(project).folder.work(0) / "pretrained.ckpt", project)
    saver = "lightning.pytorch.callbacks.ModelCheckpoint('saved', save_last=True)"
    example(
        project,
        "lightning_script",
        *("\nparser = argparse", CRASH + "\nparser = argparse"),
        *("enable_progress_bar=False", f"enable_progress_bar=False, callbacks=[Crash(), {saver}]"),
        *("shuffle=False))", f"shuffle=False), ckpt_path={path!r})"),
    )
    included = "job.code.include=[pretrained.ckpt]"
    hurt = train(project, OFTEN, included)
    (project / "train.py").write_text((project / "train.py").read_text().replace("== 35", "== -1"))
    plain = train(project, "script.adapt=off", included)

    assert (hurt.proofs(), hurt.heartbeat().first_step > 0) == (["exact"], True)
    weights = [torch.load(run.folder.work(0) / "saved/last.ckpt")["state_dict"] for run in (hurt, plain)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_handler_that_ends_the_fit_is_not_taken_for_its_end(project):
    stopper = """
class Stopper(lightning.Callback):
    def on_train_start(self, trainer, _):
        signal.signal(signal.SIGTERM, lambda *_: setattr(trainer, "should_stop", True))
    def on_train_batch_start(self, trainer, *_):
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and trainer.global_step == 4:
            os.kill(os.getpid(), signal.SIGTERM)
"""
    example(
        project,
        "lightning_script",
        *("\nparser = argparse", f"import signal{stopper}\nparser = argparse"),
        *("enable_progress_bar=False", "enable_progress_bar=False, callbacks=[Stopper()]"),
    )
    run = train(project, arguments=["--epochs", "2"])

    assert (run.proofs(), run.heartbeat().first_step, run.heartbeat().step) == (["exact"], 5, 16)


def test_our_checkpoint_beats_one_that_the_script_finds_only_after_a_restart(project):
    example(
        project,
        "lightning_script",
        *("\nparser = argparse", CRASH + "\nparser = argparse"),
        *("enable_progress_bar=False", "enable_progress_bar=False, callbacks=[Crash()]"),
        *(
            FIT,
            f"found = 'torn' if os.path.exists('torn') else None\nopen('torn', 'w')\n{FIT[:-1]}, ckpt_path=found)",
        ),
    )
    run = train(project, OFTEN)

    assert run.heartbeat().first_step in (20, 30)  # The newest may still have been in writing.


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "import torch\n",
            "import torch\nlightning.__version__ = '3.0.0'\n",
            "Lightning 3.0.0 is outside the versions",
        ),
        (
            "enable_progress_bar=False",
            "enable_progress_bar=False, callbacks=[lightning.pytorch.callbacks.StochasticWeightAveraging(0.01)]",
            "StochasticWeightAveraging changes the training",
        ),
    ],
)
def test_what_cannot_be_exact_is_said_and_still_runs(project, old, new, words):
    example(project, "lightning_script", old, new)
    run = train(project, arguments=["--epochs", "2"])

    assert words in warnings_of(run)
    assert (is_observed(run), run.folder.checkpoints(0).steps()) == (16, [])


def test_a_fault_in_a_second_fit_starts_the_script_over(project):
    """The script skips a fit whose output exists, so a resumed attempt would give the second the first's weights."""
    folds = f"""
for fold in range(2):
    if not os.path.exists(f"fold-{{fold}}.pt"):
        trainer = lightning.Trainer(max_epochs=1, enable_progress_bar=False)
        {FIT}
        assert fold == 0 or os.environ["TORCHELASTIC_RESTART_COUNT"] == os.environ["SUCCEEDS_IN"]
        torch.save(trainer.model.state_dict(), f"fold-{{fold}}.pt")
"""
    example(project, "lightning_script", FIT, folds)
    clean, hurt = (train(project, f"job.env.SUCCEEDS_IN={attempt}") for attempt in (0, 1))

    assert "has begun a second training" in warnings_of(clean)
    assert (len(hurt.outcomes()), hurt.heartbeat().step) == (2, 16)
    assert compare(Record(clean.folder), Record(hurt.folder)).answer == "identical"


@pytest.mark.long
def test_the_fit_after_a_search_for_the_learning_rate_is_the_one_that_resumes(project):
    search = "model = Regression()\nmodel.lr = 0.1\n"
    search += (
        "lightning.pytorch.tuner.Tuner(trainer).lr_find(model, loader(256, shuffle=True), num_training=20)\n"
    )
    example(project, "lightning_script", FIT, search + FIT.replace("Regression()", "model"))
    rerun = carry_out(prepare_rerun(train(project, arguments=["--epochs", "4"]), interrupt_at=22))

    assert (rerun.heartbeat().first_step, verdict_on(rerun).answer) == (23, "identical")


@pytest.mark.long
def test_fine_tuning_distilgpt2_on_three_ranks(shell, project):
    """It needs the model in Hugging Face's cache, which `make long` sees to."""
    shutil.copy(REPOSITORY / "examples/huggingface_script/train.py", project)
    job = ["job.scheduler.mode=local", "job.scheduler.ranks_per_node=3", "job.env.HF_HUB_OFFLINE=1"]
    said = shell.reprise(
        "run", "train.py", *job, "--json", "--", "--model", "distilbert/distilgpt2", "--steps", 8
    )
    run = Run(json.loads(said.stdout)["run_dir"])
    verdict = shell.json("rerun", run.root, "--interrupt-at", 2)

    (restart,) = verdict["elements"][0]["restarts"]
    assert (verdict["verdict"], restart["step"], restart["proof"]) == ("identical", 3, "exact")
    first, last = (row["values"]["eval_loss"] for row in run.metrics() if "eval_loss" in row["values"])
    assert last < first
    shutil.rmtree(project / "runs")  # They take gigabytes.
