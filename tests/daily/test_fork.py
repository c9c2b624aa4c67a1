"""Forks of `rt` code, in real processes on this machine."""

import shutil

import pytest
import torch

from prefect_reprise.tasks import cleaning
from prefect_reprise.tasks.publish import publish
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.fork import plan_fork
from prefect_reprise.tasks.runs.origin import Origin
from prefect_reprise.tasks.runs.rerun import RerunOptions, original_of, plan_rerun
from prefect_reprise.tasks.status.summary import describe_failure
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.errors import BadInput
from tests.support.user import PROJECTS, Run
from tests.support.without_prefect import (
    carry_out,
    fork,
    notes_of,
    prepare,
    prepare_rerun,
    prepare_script,
    train,
    verdict_on,
    warnings_of,
    write_files,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fork")]
TWO_RANKS = "job.scheduler.ranks_per_node=2"


def project_in(folder):
    return shutil.copytree(PROJECTS / "forked", folder, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """Twelve steps on two ranks."""
    return carry_out(prepare(project_in(tmp_path_factory.mktemp("fork") / "project"), TWO_RANKS))


def logged(run, name, rank=0):
    return {row["step"]: row["values"][name] for row in run.metrics(rank) if name in row["values"]}


def test_trained_longer_it_has_the_bits_of_a_longer_run(parent):
    longer = fork(parent, "runner.epochs=4")
    straight = carry_out(prepare(parent.root.parents[1], TWO_RANKS, "runner.epochs=4"))

    verdict = compare(Record(straight.folder), Record(longer.folder))
    assert (verdict.answer, verdict.compared["files"]) == ("identical", 1)
    assert "steps 12 to 23" in verdict.covered
    assert longer.folder.facts.parent == str(parent.root)
    assert not warnings_of(longer)


def test_a_new_rate_and_decay_take_effect_as_if_they_had_always_held(parent):
    run = fork(parent, "rate=0.02", "runner.gamma=0.1", from_step=5)

    assert logged(run, "lr") == pytest.approx({step: 0.02 * 0.1 ** (step // 4) for step in range(5, 12)})
    assert logged(run, "noise").items() <= logged(parent, "noise").items()
    assert "optimizer/0/lr changes from 0.005 to 0.002" in notes_of(run)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("runner.patience=50", "rt.state/patience starts at 50 in the fork and started at 100"),
        ("runner.scale=2.0", "builds model/0.weight with other values"),
        ("runner.heat=2.0", "builds model/heat with other values"),
    ],
)
def test_a_change_that_the_checkpoint_would_undo_is_refused(parent, override, message):
    run = fork(parent, override, from_step=5, expect="failed")

    assert message in describe_failure(run.ledger)
    assert ([outcome.ending for outcome in run.outcomes()], run.metrics()) == (["refused"], [])


@pytest.mark.parametrize("overrides", [[], ["job.seed=1"]])
def test_other_initial_weights_of_a_plain_script_are_refused(project, overrides):
    source = """
    import sys, torch
    weight = (torch.randn(1000) * float(sys.argv[-1])).requires_grad_()
    optimizer = torch.optim.SGD([weight], 0.01)
    for step in range(3 * (len(sys.argv) - 1)):
        weight.square().mean().backward()
        optimizer.step()
    """
    write_files(project, {"train.py": source})
    plain = carry_out(prepare_script(project, arguments=["1"]))
    fork(plain, *overrides, script_args=["1"])

    assert "would undo a change" in describe_failure(
        fork(plain, *overrides, script_args=["2"], expect="failed").ledger
    )


def test_on_three_ranks_it_reads_the_rest_of_the_epoch_and_says_what_became_of_the_state(parent):
    first = fork(parent, "job.recovery.checkpoint_every_steps=3", "runner.epochs=3", from_step=5)
    run = fork(first, "job.scheduler.ranks_per_node=3", from_step=9)  # That is half of the second epoch.

    def samples(run, num_ranks, steps):
        rows = (logged(run, name, rank) for name in ("first", "second") for rank in range(num_ranks))
        return sorted(each[step] for each in rows for step in steps)

    assert samples(run, 3, (9, 10)) == samples(first, 2, (9, 10, 11))
    assert logged(run, "epoch") == {9: 1, 10: 1, 11: 2, 12: 2, 13: 2, 14: 2}
    assert (
        len({logged(run, "noise", rank)[9] for rank in range(3)} - set(logged(parent, "noise").values())) == 3
    )
    for text in ("3 rank(s) load the checkpoint of 2", "running_mean", "seeded anew", "after 2 of its 4"):
        assert text in notes_of(run)


def test_a_new_seed_takes_effect_and_no_step_left_is_said(parent):
    reseeded, idle = fork(parent, "seed=1", from_step=10), fork(parent)

    assert set(logged(reseeded, "noise").values()).isdisjoint(logged(parent, "noise").values())
    assert "only the code after it runs" in warnings_of(idle)
    torch.testing.assert_close(*(torch.load(each.folder.results / "model.pt") for each in (idle, parent)))


def test_todays_code_gets_its_new_keys_and_the_fork_reruns_after_its_parent_is_gone(project, monkeypatch):
    monkeypatch.chdir(project_in(project))
    parent = carry_out(prepare(project))
    for name, old, new in (
        ("trainer.py", "    patience: int", "    patience: int\n    mark: int"),
        ("trainer.py", "epoch=epoch", "epoch=epoch, mark=self.mark"),
        ("config.yaml", "gamma: 0.5", "gamma: 0.9\n  mark: 7"),
    ):
        (project / name).write_text((project / name).read_text().replace(old, new))
    run = fork(parent, from_step=20, new_code=True)
    cleaning.delete(cleaning.whole_runs([str(parent.root)]))
    cleaning.delete(cleaning.leftovers(all_projects=False))

    assert logged(run, "mark") == dict.fromkeys(range(20, 24), 7)
    assert run.folder.config["runner"]["gamma"] == 0.5
    assert "another runner.gamma" in warnings_of(run)
    assert not parent.root.exists()
    assert verdict_on(carry_out(prepare_rerun(run, interrupt_at=21))).answer == "identical"


@pytest.mark.long
def test_from_s3_alone_and_its_rerun_too(project, s3, tmp_path):
    parent = carry_out(prepare(project_in(project), *s3.overrides()))
    publish(parent.folder)
    shutil.rmtree(parent.root)

    def origin(run, *overrides):
        return Origin(run.folder.facts.record, overrides, str(s3.credentials), str(tmp_path))

    run = carry_out(Run(create_run(plan_fork(origin(parent, "rate=0.02"), from_step=20)).root))
    publish(run.folder)
    shutil.rmtree(run.root)
    rerun = create_run(plan_rerun(origin(run), RerunOptions(steps=2)))
    carry_out(Run(rerun.root))

    verdict = compare(original_of(rerun), Record(rerun))
    assert (verdict.answer, "steps 20 to 21" in verdict.covered) == ("identical", True)
    assert logged(Run(rerun.root), "lr")[20] == 0.02 * 0.5**5


def test_sharded_state_loads_on_other_ranks_and_state_split_by_hand_does_not(project):
    code = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    class Runner:
        def run(self):
            ctx = rt.context()
            model = torch.nn.Linear(5, 7)
            if ctx.element == 0:
                fully_shard(model, mesh=init_device_mesh("cpu", (ctx.world_size,)))
            optimizer = torch.optim.AdamW(model.parameters())
            rt.track(model=model, optimizer=optimizer)
            for step in rt.steps(3):
                model(torch.ones(4, 5) + ctx.rank).sum().backward()
                optimizer.step()
            if ctx.element == 0:
                tensors = [model.weight, optimizer.state[model.weight]["exp_avg"]]
                report(values=[each.full_tensor().tolist() for each in tensors])
    """
    parent = train(project, code, ranks=2, scheduler={"num_array_jobs": 2, "max_parallel": 1})
    run = fork(parent, "job.scheduler.ranks_per_node=3", expect="failed")

    assert run.result("0-2.json") == parent.result("0-0.json")
    assert "element 1 failed" in describe_failure(run.ledger)
    assert "neither replicated nor sharded" in describe_failure(run.ledger)


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ([], {"from_step": 7}, r"has checkpoints at \[5, 10, 12\]"),
        ([], {"elements": [1]}, "--element 1: this run has 0 to 0"),
        ([], {"script_args": ["--lr=1"]}, "Only a plain script"),
        (["runner.epoch=3"], {}, "Did you mean runner.epochs"),
        (["job.scheduler.num_array_jobs=2"], {}, "cannot change"),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_made(parent, overrides, options, message):
    before = set(parent.root.parent.iterdir())
    with pytest.raises(BadInput, match=message):
        create_run(plan_fork(Origin(str(parent.root), overrides), **options))
    assert set(parent.root.parent.iterdir()) == before
