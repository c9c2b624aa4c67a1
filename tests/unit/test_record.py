"""The ledger, the sweep file and the redaction of secrets."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given, settings, strategies

from rank_runtime.errors import BadInput
from rank_runtime.record.entries import Allocation, Cancel, Cause, Claim, Ending, Failure, Outcome, Resume
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, PartialLedger
from rank_runtime.record.sweeps import changes_of, read_sweep, write_sweep
from rank_runtime.secrets import StreamRedactor, names_a_secret, redact
from rank_runtime.supervisor.backlog import Backlog
from rank_runtime.supervisor.outcomes import close_claim
from tests.support.without_prefect import prepare, write_project


@pytest.fixture
def run(project):
    write_project(project, "", recovery={"max_restarts": 0})
    run = prepare(project)
    run.ledger.add(Allocation(number=0, generation=0, lane=0))
    return run


def claim(attempt=0, allocation=0):
    return Claim(element=0, attempt=attempt, allocation=allocation, restart=0)


def test_one_of_many_gets_a_claim(run):
    with ThreadPoolExecutor(16) as pool:
        wins = list(pool.map(lambda number: run.ledger.add(claim(allocation=number)), range(64)))

    assert wins.count(True) == 1
    assert run.ledger.last_claim(0).allocation == wins.index(True)


def test_a_late_outcome_cannot_undo_success(run):
    stale = run.ledger
    stale.add(claim())
    close_claim(run.ledger, claim(), Ending.SUCCEEDED, Cause.NONE, None)

    assert close_claim(stale, claim(), Ending.LOST, Cause.NODE_FAILURE, None).action == "finish"
    stale.add(Resume(generation=1, overrides={}))
    assert run.ledger.run_state() == "succeeded"


def test_resume_clears_failure_and_cancel_but_old_allocations_still_stop(run):
    ledger = run.ledger
    ledger.add(claim())
    close_claim(ledger, claim(), Ending.CRASHED, Cause.NONE, Failure("broke"))
    assert run.ledger.run_state() == "failed"
    ledger.add(Cancel(generation=0))
    assert run.ledger.run_state() == "cancelled"
    ledger.add(Resume(generation=1, overrides={}))

    assert run.ledger.state(0) == "pending"
    assert [ledger.was_cancelled_since(generation) for generation in (0, 1)] == [True, False]


def test_a_folder_from_a_later_release_is_refused_by_name(run):
    facts = json.loads(run.folder.facts_file.read_text())
    run.folder.facts_file.write_text(json.dumps(facts | {"format_version": 99}))

    with pytest.raises(BadInput, match=r"run\.json has format version 99"):
        _ = RunFolder(run.root).facts


def test_names_of_secrets():
    secret = [
        "HF_TOKEN",
        "WANDB_API_KEY",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_ACCESS_KEY_ID",
        "PGPASSWORD",
        "SLURM_JWT",
    ]
    plain = ["num_tokens", "TOKENIZERS_PARALLELISM", "SSH_AUTH_SOCK", "MONKEY", "DB_PASSWORD_FILE", "PATH"]
    assert list(filter(names_a_secret, secret + plain)) == secret


def test_logins_are_removed_from_urls():
    text = "https://token@host/a s3://id:key@bucket ssh://git@host/r me@example.org"
    assert redact(text, {}) == "https://host/a s3://bucket ssh://git@host/r me@example.org"


@pytest.mark.parametrize("size", range(1, 12))
def test_a_secret_is_found_wherever_the_stream_is_cut(size):
    data = "é hf_12345678 hf_1".encode()
    redactor = StreamRedactor({"T": "hf_12345678"})
    pieces = [data[start : start + size] for start in range(0, len(data), size)]

    assert b"".join(map(redactor.feed, [*pieces, b""])).decode() == "é <T> hf_1"


VALUES = strategies.recursive(
    strategies.text() | strategies.integers() | strategies.none(),
    lambda inner: (
        strategies.lists(inner, max_size=3) | strategies.dictionaries(strategies.text(), inner, max_size=3)
    ),
    max_leaves=5,
)


@given(strategies.dictionaries(strategies.integers(0, 200), VALUES, min_size=1))
@settings(derandomize=True, deadline=None, database=None)
def test_each_line_of_a_sweep_file_is_found_and_holds_what_was_written(tmp_path_factory, values):
    path = tmp_path_factory.mktemp("sweep") / "sweep.yaml"
    changes = {element: [{"path": ["runner", "x"], "value": value}] for element, value in values.items()}
    write_sweep(path, changes)

    assert read_sweep(path) == {element: changes_of(path, element) for element in changes} == changes


def test_a_ledger_reads_no_more_than_its_reader_needs(tmp_path, monkeypatch):
    run = RunFolder(tmp_path / "run")
    run.make()
    run.facts = SimpleNamespace(elements=range(600), has_reducer=False)
    ledger = Ledger(run)
    for first in (0, 300):
        ledger.add(Allocation(number=first, generation=0, elements=[*range(first, first + 300)]))
    finished = {"ending": "succeeded", "cause": "none", "action": "finish", "failure": None, "generation": 0}
    for element in range(300):
        ledger.add(Claim(element=element, attempt=0, allocation=element, restart=0))
        ledger.add(Outcome(element=element, attempt=0, resume_point="", made_progress=True, **finished))
    ledger.refresh()
    listed, real_listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path.name) or real_listdir(path))
    ledger.refresh()

    assert listed == ["ledger", "elements-001", "added"]
    assert ledger.tally() == {"succeeded": 300, "pending": 300}

    part = PartialLedger(run, 300, 599)
    backlog = Backlog(part, part.allocation(599), range(600))
    assert next(backlog.pending()) == 300
    assert (part.all(Claim), part.load_element(299), len(part.all(Claim))) == ([], "succeeded", 1)
    ledger.add(Claim(element=300, attempt=0, allocation=300, restart=0))
    ledger.add(
        Outcome(element=300, attempt=0, resume_point="", made_progress=True, **finished | {"action": "fail"})
    )
    assert (next(backlog.pending()), part.last_claim(300), backlog.may_be_over()) == (301, None, False)
    ledger.add(Cancel(generation=0))
    listed.clear()
    assert list(backlog.pending()) == []
    assert listed == ["elements-001", "elements-002", "elements-001", "ledger", "elements-001"]
    ledger.add(Resume(generation=1, overrides={}))
    part.refresh()
    assert next(backlog.pending()) == 300
