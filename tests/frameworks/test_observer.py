"""Scripts that Reprise does not resume, and observes through torch's optimizer hooks."""

import shutil

import pytest

from prefect_reprise.tasks.models.verdict import verdict_of
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.status.summary import summarize
from prefect_reprise.tasks.verify.compare import compare
from tests.support.user import REPOSITORY
from tests.support.without_prefect import (
    carry_out,
    prepare_rerun,
    prepare_script,
    verdict_on,
    warnings_of,
    write_files,
)

pytestmark = pytest.mark.slow
SCRIPT = """
import os, time, torch

class Noise(torch.nn.Module):
    def forward(self, x):
        return x + (int.from_bytes(os.urandom(4)) / 2**32 if step == int(os.environ.get("NOISE_AT", -1)) else 0)

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.noise, self.last = torch.nn.Linear(4, 8), Noise(), torch.nn.Linear(8, 1)

    def forward(self, x):
        return self.last(self.noise(self.first(x)))

model, start = Net(), 0
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
if os.path.exists("saved.pt"):
    weights, start = torch.load("saved.pt")
    model.load_state_dict(weights)
for step in range(start, int(os.environ.get("STEPS", 30))):
    assert (step, os.environ["TORCHELASTIC_RESTART_COUNT"]) != (int(os.environ.get("CRASH_AT", -1)), "0")
    if (step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (int(os.environ.get("KILL_AT", -1)), "0"):
        os.kill(os.getpid(), 9)
    torch.manual_seed(step)
    model(torch.randn(4, 4)).square().mean().backward()
    if step == int(os.environ.get("FLIP_AT", -1)):
        model.last.weight.grad[0, 0] += 1
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(float(os.environ.get("PAUSE", 0)) * (step == 5))
    if step % 10 == 9 and "SAVES" in os.environ:
        torch.save((model.state_dict(), step + 1), "saved.pt")
print(torch.distributed.is_initialized(), model.last.bias.item().hex(), torch.rand(1).item().hex())
"""


@pytest.fixture
def train(project):
    write_files(project, {"train.py": SCRIPT})
    return lambda *overrides, **env: carry_out(
        prepare_script(
            project,
            "script.adapt=observe",
            *overrides,
            *(f"job.env.{name}={value}" for name, value in env.items()),
        )
    )


def verdict(first, second):
    return compare(Record(first.folder), Record(second.folder))


def test_it_has_a_step_and_a_speed_and_the_same_bits_as_unobserved(train):
    observed, plain = train(), train("script.adapt=off")
    (row,) = summarize(observed.ledger).as_json()["elements"]

    assert (row["step"], row["steps_per_s"] > 0) == (30, True)
    assert observed.log() == plain.log()
    assert observed.log().startswith("False 0x") or observed.log().startswith("False -0x")
    assert verdict_on(carry_out(prepare_rerun(observed))).answer == "identical"
    assert verdict_on(carry_out(prepare_rerun(plain))).answer == "unverifiable"


def test_a_verdict_names_the_first_step_and_parameter(train):
    clean = train(STEPS=260)
    early, late = (verdict(clean, train(STEPS=260, FLIP_AT=step)).first_divergence for step in (12, 230))

    assert (early.step, early.name) == (12, "Net/last.weight")
    assert (late.step, late.name) == (231, "Net/last.bias")  # Only the smallest is fingerprinted by then.


def test_one_step_more_is_a_difference(train):
    assert verdict(train(), train(STEPS=31)).answer == "diverged"


def test_a_long_pause_is_no_stall(train):
    assert len(train("job.recovery.hang_timeout_s=1", PAUSE=4).outcomes()) == 1


@pytest.mark.parametrize(("crash_at", "first_step"), [(25, 20), (20, 20), (5, 0)])
def test_the_step_of_a_script_that_resumes_by_itself_is_found(train, crash_at, first_step):
    clean, hurt = (train("script.resume_if=saved.pt", SAVES=1, CRASH_AT=step) for step in (-1, crash_at))

    assert (hurt.heartbeat().first_step, hurt.heartbeat().step) == (first_step, 30)
    assert hurt.folder.fingerprints(0, 0).read_text() == clean.folder.fingerprints(0, 0).read_text()


def test_a_kill_that_takes_the_last_rows_with_it_is_no_divergence(train):
    clean, hurt = (train("script.resume_if=saved.pt", SAVES=1, KILL_AT=step) for step in (-1, 12))

    assert (len(hurt.outcomes()), verdict(clean, hurt).answer) == (2, "identical")


def test_locate_names_the_module(train):
    verdict = verdict_of(carry_out(prepare_rerun(train(NOISE_AT=7), locate=True), only_training=False).folder)

    assert (verdict.first_divergence.step, verdict.located.module, verdict.located.step) == (
        7,
        "Net.noise",
        7,
    )


@pytest.mark.parametrize(
    ("trap", "answer"),
    [([], "identical"), (["--trap=prefetch"], "diverged"), (["--trap=iterator"], "diverged")],
)
def test_the_ported_loop_resumes_exactly_and_its_traps_are_caught(project, trap, answer):
    shutil.copy(REPOSITORY / "examples/ported_loop/train.py", project)
    run = carry_out(prepare_script(project, arguments=trap))
    found = verdict_on(carry_out(prepare_rerun(run, interrupt_at=12)))

    assert (found.answer, warnings_of(run)) == (answer, "")
    assert not trap or (found.first_divergence.step, "some state is not tracked" in found.likely_cause) == (
        13,
        True,
    )
