"""Nothing private is stored or sent, and the run can still read it."""

import gzip
import json
import os
import shutil
from unittest import mock

import pytest

from prefect_reprise.tasks.publish import finish_record
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.origin import Origin
from prefect_reprise.tasks.runs.rerun import RerunOptions, plan_rerun
from rank_runtime.outputs.contents import launch_files
from rank_runtime.secrets import StreamRedactor, redact
from tests.support.repositories import commit
from tests.support.user import Run
from tests.support.without_prefect import (
    carry_out,
    prepare_rerun,
    prepare_script,
    train,
    verdict_on,
    warnings_of,
    write_files,
)

FILES = {
    ".ssh/id_rsa": "key-of-ssh",
    ".aws/credentials": "key-of-aws",
    "kaggle.json": '{"username": "me", "key": "key-of-kaggle-1a2b3c4d5e6f7a"}',
    "deploy/server": "-----BEGIN OPENSSH PRIVATE KEY-----\nkey-of-the-server",
    "mine.txt": "key-by-its-mode",
}
IN_ENV, IN_CODE, IN_CONFIG = "env0a1b2c3d4e5f6", "hf_" + "c0de" * 8, "conf1a2b3c4d5e6f7a8b"
IN_HEADER, IN_FLAG = "hf_" + "h3ad" * 8, "flag9z8y7x6w5v4u3t2s"
SCRIPT = f"""
    import hashlib, json, pathlib, sys
    TOKEN = "TOKEN"
    read = [pathlib.Path(name).read_text() for name in {[*FILES, ".env", "settings.yaml"]}]
    print(read[2], read[-2:], TOKEN, sys.argv)
    pathlib.Path("digest").write_text(hashlib.md5(repr([read, TOKEN]).encode()).hexdigest())
    json.dump(sys.argv, open("arguments.json", "w"))
"""


@pytest.fixture(autouse=True)
def own_variables():
    with mock.patch.dict(os.environ):
        yield


def test_credentials_reach_the_run_and_its_rerun_and_nothing_that_is_stored(project, s3):
    commit(project, "Begin", {"train.py": SCRIPT, "settings.yaml": "lr: 1\n", ".gitignore": ".env\n"})
    edits = {"train.py": SCRIPT.replace('"TOKEN"', repr(IN_CODE)), "settings.yaml": f"api_key: {IN_CONFIG}\n"}
    write_files(project, FILES | edits | {".env": f"export SERVICE_TOKEN={IN_ENV}\nLR=0.1\n"})
    (project / "mine.txt").chmod(0o600)
    arguments = ["--header", f"Authorization: Bearer {IN_HEADER}", "--api-key", IN_FLAG]
    with mock.patch.dict(os.environ):
        run = carry_out(prepare_script(project, *s3.overrides(), arguments=arguments))
        finish_record(run.folder)

    record = run.folder.facts.record
    stored = [s3.read(f"{record}/{name}") for name in s3.listing(record)]
    stored += [path.read_bytes() for path in (*launch_files(run.folder), run.folder.variables_file)]
    text = b"".join(gzip.decompress(each) if each.startswith(b"\x1f\x8b") else each for each in stored)
    assert [
        each
        for each in ("key-of", "key-by", IN_ENV, IN_CODE, IN_CONFIG, IN_HEADER, IN_FLAG)
        if each.encode() in text
    ] == []
    assert b"LR=0.1" in text and all(name in warnings_of(run) for name in FILES)
    assert json.loads((run.folder.work(0) / "arguments.json").read_text())[1:] == arguments

    shutil.rmtree(run.root)
    origin = Origin(record, [], str(s3.credentials), str(project))
    rerun = carry_out(Run(create_run(plan_rerun(origin, RerunOptions())).root))
    assert (verdict_on(rerun).answer, verdict_on(rerun).compared) == ("identical", {"files": 2})
    assert IN_ENV not in rerun.log() and rerun.root.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("name", "mode"), [(".", 0o700), ("sub", 0o700), ("sub/model.py", 0o600), ("..", 0o700)]
)
def test_a_run_is_no_more_readable_than_its_code(project, tmp_path, name, mode):
    write_files(project, {"train.py": "", "sub/model.py": ""})
    (project / name).chmod(mode)
    run = prepare_script(project)

    for each in (run.folder, prepare_rerun(run).folder):
        paths = each.root, each.code_archive, each.git_diff_file, each.job_env_file
        assert [path.stat().st_mode & 0o077 for path in paths] == [0] * 4


@pytest.mark.parametrize("secret", ["back\\slash-123", "two\nlines-123", "a'quote\"-1234", "schlüssel-123"])
def test_a_secret_is_found_where_it_is_escaped(secret):
    for text in (repr({"A": secret}), json.dumps([secret]), secret):
        redactor = StreamRedactor({"MY_TOKEN": secret})
        streamed = redactor.feed(text.encode()) + redactor.feed(b"")
        assert "<MY_TOKEN>" in streamed.decode() == redact(text, {"MY_TOKEN": secret})


def test_a_secret_that_cannot_be_masked_is_not_uploaded(project, s3):
    source = """
        import gzip
        class Runner:
            def run(self):
                rt.track(model=torch.nn.Linear(1, 1))
                rt.state(key=(key := os.environ["MY_TOKEN"]))
                for step in rt.steps(2):
                    pass
                Path("secret.gz").write_bytes(gzip.compress(key.encode() * 9))
                Path("harmless.gz").write_bytes(gzip.compress(b"harmless"))
                np.savez_compressed("secret.npz", key=np.bytes_(key * 9))
    """
    os.environ["MY_TOKEN"] = IN_FLAG
    run = train(project, source, *s3.overrides())
    finish_record(run.folder)

    names = {name.rpartition("/")[2] for name in s3.listing(run.folder.facts.record)}
    assert "harmless.gz" in names and not names & {
        "secret.gz",
        "secret.npz",
        "rank-000000.pt",
        "complete.json",
    }
    assert "holds a secret that cannot be masked" in warnings_of(run)
