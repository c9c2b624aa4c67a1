"""No secret reaches a run folder, and harmless text stays as it is."""

import os
import subprocess
import tarfile
from unittest import mock

import pytest

from prefect_reprise.tasks import control
from prefect_reprise.tasks.schedulers.batch_script import job_name
from rank_runtime.errors import BadInput
from rank_runtime.record.files import files_under
from rank_runtime.secrets import StreamRedactor, is_secret, redact
from tests.support.without_prefect import prepare, train, warnings_of, write_files, write_project

SECRET = "abc123XYZ789qrs456"


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


def files_with(text, run):
    found = [
        path.name for path in files_under(run.root) if path.is_file() and text.encode() in path.read_bytes()
    ]
    with tarfile.open(run.folder.code_archive) as archive:
        files = (member for member in archive if member.isfile())
        return found + [
            member.name for member in files if text.encode() in archive.extractfile(member).read()
        ]


@pytest.mark.parametrize(
    ("name", "value", "is_one"),
    [
        ("HF_TOKEN_READ", SECRET, True),
        ("WANDB_KEY_TEAM", SECRET, True),
        ("ANYTHING", "hf_" + SECRET * 2, True),
        ("TOKEN_BUDGET", "1000000000", False),
        ("TOKEN_TYPE", "sentencepiece", False),
        ("TOKENIZERS_PARALLELISM", "false", False),
    ],
)
def test_which_variables_are_secrets(name, value, is_one):
    assert is_secret(name, value) == is_one


@pytest.mark.parametrize(
    "text",
    [
        "https://host/data?key=validation&split=1",
        "http://localhost:4200/runs/@latest",
        "git@github.com:org/repo.git",
    ],
)
def test_harmless_text_stays(text):
    assert redact(text, {}) == text


@pytest.mark.parametrize(
    "url", [f"https://me:ab/{SECRET}@host/x", f"https://host/x?X-Amz-Signature={SECRET}&a=1"]
)
def test_a_url_is_redacted_wherever_a_read_cuts_it(url):
    line = f"fetching {url} now\n".encode()
    for cut in range(1, len(line)):
        redactor = StreamRedactor({})
        written = b"".join(map(redactor.feed, (line[:cut], line[cut:], b"")))
        assert written.decode() == redact(line.decode(), {})
        assert SECRET.encode() not in written and b"host/x" in written


def test_a_typed_secret_reaches_the_code_and_not_the_record(project):
    source = """
        class Runner:
            def __init__(self, api_key):
                self.api_key = api_key

            def run(self):
                print(self.api_key)
                rt.log(note=f"key {self.api_key}")
                report(reversed=self.api_key[::-1])
    """
    run = train(project, source, f"+runner.api_key={SECRET}")

    assert run.result("0-0.json") == {"reversed": SECRET[::-1]}
    assert files_with(SECRET, run) == []
    assert "write ${oc.env:API_KEY} in its place" in warnings_of(run)


def test_a_secret_in_a_setup_line_is_moved_at_launch_and_on_resume(project):
    write_project(project, "")
    run = prepare(project, f"job.scheduler.slurm.setup=['export MY_API_KEY={SECRET}']")
    control.resume(run.folder, [f"job.scheduler.slurm.setup=['export MY_API_KEY={SECRET[::-1]}']"])

    assert files_with(SECRET, run) == files_with(SECRET[::-1], run) == []
    assert run.folder.config["job"]["scheduler"]["slurm"]["setup"] == [
        'export MY_API_KEY="$REPRISE_SECRET_MY_API_KEY"'
    ]
    assert "export MY_API_KEY in your shell" in warnings_of(run)


def test_resume_refuses_a_variables_secret_in_an_override(project, monkeypatch):
    monkeypatch.setenv("HF_TOKEN_READ", SECRET)
    write_project(project, "")
    run = prepare(project, "+runner.token=${oc.env:HF_TOKEN_READ}")
    with pytest.raises(BadInput, match="<HF_TOKEN_READ> holds a secret"):
        control.resume(run.folder, [f"job.scheduler.slurm.account={SECRET}"])

    assert files_with(SECRET, run) == []


def test_an_edited_dot_env_is_read_by_the_code_and_not_stored(project):
    source = "class Runner:\n def run(self): report(env=Path('.env').read_text()[::-1])"
    write_project(project, source)
    write_files(project, {".env": "KEY="})
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "."],
    ):
        subprocess.run(["git", *command], cwd=project, check=True, capture_output=True)
    write_files(project, {".env": f"KEY={SECRET}"})
    run = train(project, source)

    assert run.result("0-0.json") == {"env": f"KEY={SECRET}"[::-1]}
    assert files_with(SECRET, run) == []


def test_two_runs_with_one_id_have_jobs_of_different_names(project):
    write_project(project, "")
    runs = [prepare(project, "job.timestamp_id=same", f"job.run_dir=../{place}").folder for place in "ab"]

    assert len({job_name(run, "train", 0) for run in runs}) == 2
