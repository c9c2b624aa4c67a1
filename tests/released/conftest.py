import json
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from rank_runtime.record.files import digest_of, files_under
from tests.released.record import STORE
from tests.released.stored import HERE


@pytest.fixture
def answers(project, monkeypatch, version):
    """Unpacks the runs into the current folder, and returns what the release said about them."""
    with tarfile.open(HERE / f"format-{version}.tar.gz") as archive:
        archive.extractall(project, filter="data")
    monkeypatch.chdir(project)
    return json.loads(
        (project / "answers.json").read_text().replace(f"/tmp/format-{version}/project/", f"{project}/")
    )


@pytest.fixture
def bucket(answers, project, s3, monkeypatch):
    def upload(path):
        content = path.read_bytes()
        url = f"{STORE}/{path.relative_to(project / 'bucket')}"
        s3.write(url, content, Metadata={"xxh3-128": digest_of(content)})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(s3.delete, (f"{STORE}/{name}" for name in s3.listing(STORE))))
        list(pool.map(upload, files_under(project / "bucket")))
    for name, value in s3.variables().items():
        monkeypatch.setenv(name, value)
