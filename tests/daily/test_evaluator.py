"""Evaluations of checkpoints, beside the training."""

import shutil

import pytest
import torch

from prefect_reprise import open_run
from prefect_reprise.tasks import control
from prefect_reprise.tasks.models.report import report_of
from prefect_reprise.tasks.status.values import curves_of
from rank_runtime.capture.checkpoints.evaluated import _plain_keys
from rank_runtime.errors import BadInput
from rank_runtime.record.entries import Claim
from tests.support.faulty import end_flow
from tests.support.user import REPOSITORY, Run
from tests.support.waiting import wait_for
from tests.support.wandb_files import offline_run_of
from tests.support.without_prefect import carry_out, prepare, prepare_rerun, verdict_on, write_project

SOURCE = """
class Runner:
    def __init__(self, hold=None, dies=False):
        self.hold, self.dies = hold, dies

    def run(self):
        rt.track(model=torch.nn.parallel.DistributedDataParallel(model := torch.nn.Linear(1, 1)))
        for step in rt.steps(6):
            model.weight.data.fill_(step + 1)
            rt.log(loss=1.0)
            if self.dies and step == 3 and first_attempt():
                die_once_saved()
        while self.hold and os.path.exists(self.hold):
            time.sleep(0.1)

class Evaluator:
    def __init__(self, path, broken=None, hold=None):
        self.path, self.broken, self.hold = path, broken, hold

    def run(self):
        (model := torch.nn.Linear(1, 1)).load_state_dict(torch.load(self.path))
        assert not (self.broken and os.path.exists(self.broken) and model.weight == 6), "on purpose"
        while self.hold and os.path.exists(self.hold):
            time.sleep(0.1)
        rt.log(score=model.weight.item(), loss=0.5)
"""
EVALUATOR = [
    "evaluator._target_=mine.Evaluator",
    "evaluator.every_steps=2",
    "+evaluator.path=${job.metadata.checkpoint_path}",
]


def scores(run):
    return curves_of(run.folder, 0).get("score", [])


def test_wrappers_leave_no_prefix():
    inner = torch.nn.ModuleDict({"module": torch.nn.Linear(1, 1, bias=False)})
    wrapped = torch.nn.DataParallel(torch.nn.Sequential(torch.compile(inner, backend="eager")))
    assert _plain_keys(wrapped) == {"0.module.weight": "module.0._orig_mod.module.weight"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (EVALUATOR[:1], "evaluator.every_steps is missing"),
        (["evaluator.every_steps=2"], "Give either `_target_`"),
        ([*EVALUATOR, "evaluator.every_steps=0"], "evaluator.every_steps=0"),
        ([*EVALUATOR, "evaluator._target_=missing.Class"], "no module missing"),
        (["evaluator.every_steps=2", "evaluator.script.file=missing.py"], "no such file"),
        ([*EVALUATOR, "job.scheduler.evaluator.nodes=2"], "job.scheduler.evaluator.nodes is not a known key"),
        (["+runner.hold=${job.metadata.checkpoint_path}"], "only the evaluator has"),
    ],
)
def test_a_bad_evaluator_is_refused(project, overrides, message):
    write_project(project, SOURCE)
    with pytest.raises(BadInput, match=message):
        prepare(project, *overrides)


def test_the_manuals_example(project):
    shutil.copytree(REPOSITORY / "examples/plain_loop", project / "examples/plain_loop")
    run = carry_out(prepare(project, config="examples/plain_loop/evaluated.yaml"))
    (first, early), (last, late) = curves_of(run.folder, 0)["test_error"]

    weights = torch.load(run.folder.work(0) / "model.pt")
    points = torch.randn(1024, 4, generator=torch.Generator().manual_seed(1))
    guess = (points @ weights["0.weight"].T + weights["0.bias"]).tanh() @ weights["3.weight"][0] + weights[
        "3.bias"
    ]
    assert (first, last, late) == (16, 32, pytest.approx((guess - points.sum(1).sin()).abs().mean().item()))
    assert open_run(run.root).results()[0]["test_error_best"] == min(early, late)


def test_each_checkpoint_is_kept_and_evaluated_once_and_a_failure_is_only_shown(project, tmp_path):
    (broken := tmp_path / "broken").touch()
    write_project(project, SOURCE, recovery={"keep": 1}, regression={"limits": {"score": "-1%"}})
    run = prepare(project, *EVALUATOR, "+runner.dies=true", f"+evaluator.broken={broken}")
    carry_out(run, only_training=False)

    assert (scores(run), run.folder.checkpoints(0).steps()) == ([(2, 2.0), (4, 4.0)], [6])
    assert (
        "at step 6 failed" in (warning := open_run(run.root).status()["warnings"][-1])
        and "on purpose" in warning
    )
    assert report_of(run.folder).verdict == "regressed"
    broken.unlink()
    control.resume(run.folder)
    carry_out(run, only_training=False)

    status, (row,) = open_run(run.root).status(), open_run(run.root).results()
    assert [(each["step"], each["attempts"]) for each in status["evaluations"]] == [(2, 1), (4, 1), (6, 3)]
    assert (row["score"], row["loss"], row["eval/loss"], report_of(run.folder).means) == (
        6,
        1,
        0.5,
        {"score": 6},
    )
    assert not list(run.folder.evaluations.all_weights.iterdir())

    rerun = carry_out(prepare_rerun(run))
    assert verdict_on(rerun).answer == "identical"
    result = rerun.folder.evaluated(0) / "step-000000004.json"
    result.write_text(result.read_text().replace("4.0", "4.5"))
    assert (verdict_on(rerun).answer, verdict_on(rerun).first_divergence.step) == ("diverged", 4)


@pytest.mark.long
def test_wandb_has_each_evaluation_at_its_step(project):
    write_project(project, SOURCE, wandb=True)
    run = carry_out(prepare(project, *EVALUATOR, "evaluator.every_steps=6"))
    logged = offline_run_of(Run(run.folder.all_evaluations))
    assert (logged.run.run_group, logged.history[0]["train_step"], logged.history[0]["score"]) == (
        run.root.name,
        6,
        6,
    )


def start(shell, *overrides):
    (hold := shell.cwd.parent / "hold").touch()
    write_project(
        shell.cwd, SOURCE, scheduler={"mode": "slurm", "evaluator": {"max_parallel": 1, "slurm": {"time": 7}}}
    )
    arguments = [*EVALUATOR, *(each.format(hold) for each in overrides), "--detach"]
    return Run(shell.json("run", "config.yaml", *arguments)["run_dir"]), hold


def test_evaluations_are_tasks_that_end_while_the_training_goes_on(slurm, shell, deployed):
    run, hold = start(shell, "+runner.hold={}", "evaluator.every_steps=3")
    wait_for(lambda: len(scores(run)) == 2, "the evaluations")
    assert slurm.job(Run(run.folder.all_evaluations).job_ids()[0])["TimeLimit"] == "00:07:00"
    hold.unlink()
    wait_for(lambda: not run.flows(), "the flow")

    names = {f"evaluate element 0 at step {step}" for step in (3, 6)}
    deployed.assert_graph(deployed.flow_run_of(run), {"publish": {"snapshot code", "element 0", *names}})


@pytest.mark.long
def test_with_no_flow_the_training_queues_them_and_the_last_ends_the_run(slurm, shell, s3):
    run, hold = start(shell, "+evaluator.hold={}", *s3.overrides())
    end_flow(run)
    evaluations = Run(run.folder.all_evaluations)
    wait_for(
        lambda: evaluations.heartbeat().work_began_at and run.ledger.run_state() == "succeeded",
        "an evaluation",
    )
    assert shell.json("status", run.root)["state"] == "running"
    urgent = slurm.occupy("urgent")
    evaluations.wait_for_outcome()
    hold.unlink()
    slurm.call("scancel", urgent)
    wait_for(lambda: len(scores(run)) == 3 and not slurm.queue(), "the end")

    assert (evaluations.ledger.count(Claim), shell.json("status", run.root)["unsynced"]) == (4, [])
    assert (
        shell.json("rerun", run.folder.facts.record, "--credentials", s3.credentials)["verdict"]
        == "identical"
    )


@pytest.mark.long
def test_a_cancel_stops_them_and_a_resume_goes_on(slurm, shell):
    run, hold = start(shell, "+evaluator.hold={}")
    wait_for(
        lambda: Run(run.folder.all_evaluations).heartbeat().work_began_at and run.ledger.array_has_succeeded,
        "one",
    )
    assert (shell.json("cancel", run.root)["state"], slurm.queue()) == ("cancelled", {})
    hold.unlink()
    assert "Evaluations: 3 succeeded" in shell.reprise("resume", run.root).stdout
    shell.reprise("logs", f"{run.root.name}-evaluations", "-e", "2")
