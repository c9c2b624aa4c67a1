"""What a plain script gets beside its resume, and that it notices nothing."""

import json

import pytest

from prefect_reprise.tasks.models.verdict import verdict_of
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.verify.compare import compare
from tests.projects.plain_loops import HELPERS, script
from tests.support.wandb_files import offline_run_of, read_offline_run
from tests.support.without_prefect import (
    carry_out,
    fork,
    notes_of,
    prepare_rerun,
    prepare_script,
    verdict_on,
    warnings_of,
    write_files,
)

pytestmark = pytest.mark.slow
EPOCHS = """
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, default=0.01)
    options, model, loader = parser.parse_args(), new_model(), new_loader()
    optimizer, count = torch.optim.Adam(model.parameters(), options.lr), 0
    for epoch in range(options.epochs):
        for x, y in loader:
            step(model, optimizer, (x, y + (count == int(os.environ.get("CHANGE_AT", -1)))))
            count += 1
    report(model, count, optimizer.param_groups[0]["lr"])
"""


def train(project, source, *overrides, expect="succeeded", arguments=()):
    write_files(project, {"helpers.py": HELPERS, "train.py": script(source)})
    often = "job.recovery.checkpoint_every_steps=4"
    return carry_out(prepare_script(project, often, *overrides, arguments=arguments), expect)


def result(run):
    return json.loads((run.folder.work(0) / "result.json").read_text())


def test_it_is_compared_by_step_and_can_be_interrupted(project):
    run = train(project, EPOCHS)
    rerun = carry_out(prepare_rerun(run, interrupt_at=9))
    changed = compare(Record(run.folder), Record(train(project, EPOCHS, "job.env.CHANGE_AT=10").folder))

    assert "loop at train.py:9 is checkpointed" in notes_of(run)
    assert [(row["step"], *row["values"]) for row in run.metrics()] == [(step, "loss") for step in range(14)]
    assert (rerun.proofs(), rerun.heartbeat().first_step, verdict_on(rerun).answer) == (
        ["exact"],
        10,
        "identical",
    )
    assert changed.first_divergence.step == 10
    sparser = verdict_on(carry_out(prepare_rerun(run, "job.verify.every_steps=5")))
    assert (sparser.answer, list(sparser.unseen)) == ("identical", [])


def test_locate_names_the_module(project):
    noise = """
    class Noise(nn.Module):
        def forward(self, x):
            return x + int.from_bytes(os.urandom(4)) / 2**32 * (count == 9)
    new_model = lambda: nn.Sequential(nn.Linear(4, 1), Noise())"""
    rerun = carry_out(prepare_rerun(train(project, noise + EPOCHS), locate=True), only_training=False)
    located = verdict_of(rerun.folder).located

    assert (located.module, located.step) == ("Sequential.1", 9)


def test_a_fork_trains_longer_or_with_another_rate(project):
    parent = train(project, EPOCHS, "job.recovery.keep=9")
    longer = fork(parent, script_args=["--epochs=3"])
    faster = fork(parent, from_step=8, script_args=["--lr=0.02"])

    assert result(longer) == result(train(project, EPOCHS, arguments=["--epochs=3"]))
    assert (longer.heartbeat().first_step, faster.heartbeat().first_step) == (14, 8)
    assert result(faster)[1] == [14, 0.02]


def test_a_crash_after_the_training_does_not_repeat_it(project):
    run = train(
        project, f"{EPOCHS}    assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1' == os.environ['STEPS']"
    )

    assert (run.proofs(), result(run)) == (["exact"], result(train(project, EPOCHS)))


def test_what_it_logs_becomes_its_metrics(project):
    source = """
    import wandb
    wandb.init(mode="disabled")
    (model, optimizer), scaler = new_pair(), torch.amp.GradScaler("cpu")
    for index in range(3):
        for _ in range(2):
            scaler.scale(model(torch.ones(2, 4)).sum() * 0 + index).backward()
        scaler.step(optimizer), scaler.update()
        wandb.log({"val": {"score": torch.tensor(2 * index)}, "picture": np.ones(3)})
    wandb.log({"test": 7})
    """
    rows = [(row["step"], row["values"]) for row in train(project, source).metrics()]

    assert rows == [
        *((step, {"loss": 2 * step, "val/score": 2 * step}) for step in range(3)),
        (None, {"test": 7}),
    ]


def test_its_own_wandb_init_names_the_jobs_run(project):
    source = """
    import wandb
    run = wandb.init(project="mine", name="first", config={"lr": 0.1})
    report(run.project, run.name, wandb.config.lr)
    wandb.log({"score": 1})
    """
    run = train(project, source, "job.wandb.mode=offline")

    assert result(run)[1] == ["mine", "first", 0.1]
    assert [row["score"] for row in offline_run_of(run).history] == [1]


def test_each_seed_keeps_one_wandb_run(project):
    source = """
    import wandb
    for seed in range(3):
        wandb.init(mode="offline", name=f"seed{seed}")
        model, optimizer = new_pair()
        for index, batch in enumerate(new_loader()):
            step(model, optimizer, batch)
            wandb.log({"index": index})
        wandb.finish()
    """
    work = train(project, source, "job.env.FAULTS=TERM@17").folder.work(0)
    found = [read_offline_run(path) for path in work.glob("wandb/offline-run-*/*.wandb")]

    assert sorted((each.run.display_name, [row["index"] for row in each.history]) for each in found) == [
        (f"seed{seed}", list(range(7))) for seed in range(3)
    ]


def test_its_code_is_seen_as_it_was_written(project):
    source = """
    import cloudpickle, dis, inspect, traceback
    def total(x: torch.Tensor):
        for _ in range(2):
            x = torch.sin(x)
        return x
    def fails():
        for each in [0]:
            torch.ones(1)[each + 1]
    try:
        fails()
    except IndexError as error:
        lines = [(each.name, each.line) for each in traceback.extract_tb(error.__traceback__)]
    before = set(globals())
    while torch.ones(1) < 0:
        pass
    report(
        lines, inspect.getsource(total).count("\\n"), sorted(set(globals()) - before),
        torch.jit.script(total)(torch.zeros(1)).item(), b"reprise_sites" in cloudpickle.dumps(total),
        [each.opname for each in dis.get_instructions(fails)],
    )
    """
    assert result(train(project, source)) == result(train(project, source, "script.adapt=off"))


def test_a_debugger_steps_through_the_same_lines(project):
    source = """
    import sys
    lines = []
    def loop():
        for index in range(2):
            first = torch.ones(1)
            second = first + index
    def trace(frame, event, _):
        lines.extend([frame.f_lineno] * (event == "line" and frame.f_code.co_name == "loop"))
        return trace
    sys.settrace(trace), loop(), sys.settrace(None)
    report([line for line, _ in itertools.groupby(lines)])
    """
    assert result(train(project, source)) == result(train(project, source, "script.adapt=off"))


def test_what_stands_in_the_way_is_named_and_it_starts_over(project):
    source = """
    (model, optimizer), lines = new_pair(), open(__file__)
    rows = map(len, lines)
    for _ in range(6):
        step(model, optimizer, (torch.randn(2, 4), torch.ones(2, 1) * next(rows)))
    report(model)
    """
    hurt = train(project, source, "job.env.FAULTS=TERM@5")

    assert "only observed, and starts over after a fault: rows (a map) cannot be saved" in warnings_of(hurt)
    assert (hurt.folder.checkpoints(0).steps(), result(hurt)) == ([], result(train(project, source)))


def test_a_result_that_is_in_no_variable_leaves_a_resume_unproven(project):
    source = """
    (model, optimizer), loader, history = new_pair(), new_loader(), []
    def train_epoch():
        for batch in loader:
            step(model, optimizer, batch)
    for _ in range(3):
        history.append([model[0].weight.sum().item(), train_epoch()])
    """
    hurt = train(project, source, "job.env.FAULTS=TERM@10")

    assert "train.py:8 keeps the result of one call in no variable" in warnings_of(hurt)
    assert hurt.proofs() == ["unproven"]


def test_a_script_that_imports_the_runtime_hears_that_its_own_loop_is_not_saved(project):
    assert "these steps are in none" in notes_of(train(project, f"\n    import rank_runtime{EPOCHS}"))


def test_a_script_that_takes_rank_for_gpus_is_told_of_plain(project):
    source = "if 'RANK' in os.environ: torch.distributed.init_process_group('nccl')"
    run = train(project, source, "job.device_type=cpu", "job.recovery.max_restarts=0", expect="failed")

    assert "script.plain=true" in run.outcomes()[0].failure.message


def test_a_stall_in_the_loop_is_found(project):
    hang = "time.sleep(600 * (count == 9 and os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')); count += 1"
    run = train(project, EPOCHS.replace("count += 1", hang), "job.recovery.hang_timeout_s=4")

    assert [each.ending for each in run.outcomes()] == ["stalled", "succeeded"]
    assert result(run) == result(train(project, EPOCHS))


@pytest.mark.parametrize("hang", ["time.sleep(600 * RANK)", "threading.Timer(600 * RANK, int).start()"])
def test_a_hang_at_exit_is_a_stall(project, hang):
    overrides = "job.scheduler.ranks_per_node=2", "job.recovery={hang_timeout_s:1,max_restarts:0}"
    (outcome,) = train(project, hang, *overrides, expect="failed").outcomes()

    assert (outcome.ending, outcome.failure.rank) == ("stalled", 1)


def test_a_warm_up_before_a_trainer_gives_way(project):
    source = """
    import lightning.pytorch as pl
    model, optimizer = new_pair()
    for batch in new_loader():
        step(model, optimizer, batch)
    class Module(pl.LightningModule):
        def training_step(self, batch):
            return F.mse_loss(model(batch[0]), batch[1])
        def configure_optimizers(self):
            return torch.optim.SGD(model.parameters(), 0.1)
    (module := Module()).model = model
    torch.manual_seed(0), random.seed(0)
    pl.Trainer(max_epochs=2, logger=False, enable_checkpointing=False).fit(module, new_loader())
    report(model)
    """
    preload = "job.scheduler.preload=[lightning.pytorch]"
    clean, hurt = (
        train(project, source, preload, f"job.env.FAULTS={fault}") for fault in ("none", "TERM@12")
    )

    assert (hurt.proofs(), hurt.heartbeat().first_step, hurt.heartbeat().step) == (["exact"], 5, 14)
    assert compare(Record(clean.folder), Record(hurt.folder)).answer == "identical"
