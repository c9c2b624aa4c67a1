"""State that a resume loses is found out: by the run itself, and by a rerun that is interrupted on purpose."""

import pytest
import torch

from prefect_reprise.tasks import control
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.status.summary import describe_failure, summarize
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.errors import BadInput
from tests.support.without_prefect import carry_out, prepare, prepare_rerun, train, verdict_on

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("resume is checked")]
# Element 0 resumes exactly, element 1 keeps an iterator of its own, and element 2 also appends to a file.
SOURCE = """
class Runner:
    def __init__(self, lr):
        self.lr = lr

    def run(self):
        ctx, model = rt.context(), torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=self.lr)
        rt.track(model=model, optimizer=optimizer)
        loader = torch.utils.data.DataLoader(range(100), int(os.environ.get("BATCH", 1)))
        batches = iter(loader)
        for step in rt.steps(12):
            if step == 7 and first_attempt() and "CRASH" in os.environ:
                rows = ctx.results_dir.parent / f"metrics/element-{ctx.element:06}/rank-000000.jsonl"
                while not rows.exists() or '"step":6' not in rows.read_text():
                    time.sleep(0.05)
                die_once_saved()
            loss = model(torch.tensor([float(next(batches)[0] if ctx.element == 1 else step)])).abs().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rt.log(loss=loss, seconds_per_step=0.0 if first_attempt() else 1.0)
            if ctx.element == 2:
                with open(ctx.results_dir / "curve.csv", "a") as file:
                    print(step, file=file)
"""
OVERRIDES = [
    "+runner.lr=0.01",
    "job.recovery={checkpoint_every_steps:4,keep:9}",
    "job.scheduler.num_array_jobs=3",
]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return train(tmp_path_factory.mktemp("checked"), SOURCE, *OVERRIDES)


def test_an_inexact_resume_stops_the_element_until_it_is_told_to_go_on(original, monkeypatch):
    monkeypatch.setenv("CRASH", "1")
    overrides = *OVERRIDES, "job.verify.ignore=[seconds_per_step]"
    hurt = carry_out(prepare(original.root.parents[1], *overrides), expect="failed")

    assert [hurt.ledger.state(element) for element in range(3)] == ["succeeded", "failed", "succeeded"]
    assert [hurt.proofs(element) for element in (1, 2)] == [["inexact"], hurt.proofs(0)]
    assert "the resume at step 4 is inexact: step 4 was done again" in describe_failure(hurt.ledger)
    assert hurt.folder.checkpoints(1).steps() == [4]
    control.resume(hurt.folder, ["job.recovery.on_inexact=continue"])
    carry_out(hurt)

    assert "exact" not in hurt.proofs(1)
    records = Record(original.folder), Record(hurt.folder)
    verdict = compare(*records, ignore=["seconds_per_step"])
    assert {found.element for found in verdict.differences} == {1}
    assert (verdict.first_divergence.step, verdict.first_divergence.name) == (4, "loss")
    assert "resumed: some state is not tracked." in verdict.likely_cause


def test_interrupt_at_finds_the_element_that_does_not_resume(original):
    overrides = "job.verify.ignore=[seconds_per_step]", "job.recovery.max_restarts=0"
    rerun = carry_out(prepare_rerun(original, *overrides, interrupt_at=5))

    rows = summarize(rerun.ledger).as_json()["elements"]
    resumes = [each for row in rows for each in row["restarts"]]
    assert [(each["attempt"], each["step"]) for each in resumes] == [(1, 6)] * 3
    assert [each["proof"] == "inexact" for each in resumes] == [False, True, False]
    assert "step 6 was done again" in resumes[1]["detail"]
    assert "as --interrupt-at asks" in rows[0]["survived"][0]
    verdict = verdict_on(rerun)
    assert {found.element for found in verdict.differences} == {1}
    assert (verdict.first_divergence.step, verdict.trained_state) == (6, "diverged")
    assert "where attempt 1 resumed" in verdict.likely_cause


def test_reading_a_config_in_the_loop_is_no_untracked_state(project):
    source = """
    class Runner:
        def run(self):
            config = rt.context().config
            rt.track(model=torch.nn.Linear(1, 1))
            for step in rt.steps(8):
                assert config.job.verify.get("missing") is None
                if step == 3 and first_attempt():
                    os.kill(os.getpid(), signal.SIGTERM)
    """
    assert train(project, source).proofs() == ["exact"]


def test_the_loaders_settings_are_among_the_changes(original, monkeypatch):
    monkeypatch.setenv("BATCH", "2")
    variable, change = verdict_on(carry_out(prepare_rerun(original, steps=2))).changes

    assert variable == "variable BATCH: none -> 2"
    assert change.startswith("loader of range: num_workers=0 batch_size=1 ")
    assert "-> num_workers=0 batch_size=2 " in change


def test_what_cannot_work_is_refused(original):
    with pytest.raises(BadInput, match="has the steps 0 to 11, and one must follow"):
        prepare_rerun(original, interrupt_at=11)
    with pytest.raises(BadInput, match="1 ranks saved that checkpoint, and it does not load on 2"):
        prepare_rerun(original, "job.scheduler.ranks_per_node=2", from_step=4)


def test_a_window_keeps_a_new_value_that_the_training_does_not_change(original):
    rerun = carry_out(prepare_rerun(original, "runner.lr=1e-5", from_step=4))
    last = torch.load(rerun.folder.checkpoints(0).at(12) / "rank-000000.pt")

    assert last["tracked"]["optimizer"]["param_groups"][0]["lr"] == 1e-5
