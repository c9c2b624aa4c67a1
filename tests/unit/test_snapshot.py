import gzip
import json
import re
import subprocess
import tarfile

import pytest

from rank_runtime.errors import BadInput
from rank_runtime.record.files import files_under, read_yaml
from tests.support.without_prefect import prepare, write_files, write_project

CLUTTER = {
    "env/pyvenv.cfg": "",
    "env/lib/x.py": "",
    "conda/conda-meta/x.json": "",
    "__pycache__/x.pyc": "",
    ".env": "TOKEN=1",
    ".gitignore": "*.ckpt\n",
    "old.ckpt": "",
}


def git(folder, *arguments):
    options = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "protocol.file.allow=always",
    ]
    return subprocess.run(
        ["git", *options, *arguments], cwd=folder, check=True, capture_output=True, text=True
    ).stdout


def commit(folder):
    git(folder, "init", "-q", "-b", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "work")
    return git(folder, "rev-parse", "HEAD").strip()


def names(run):
    return {str(path.relative_to(run.folder.code)) for path in files_under(run.folder.code)} - {
        "config.yaml",
        "mine.py",
    }


def test_the_work_tree_as_the_user_sees_it(project, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_PASSWORD", "correct-horse")
    write_files(tmp_path / "library", {"inner.py": "old"})
    commit(tmp_path / "library")
    write_project(project, "")
    write_files(project, {"edited.py": "old", "deleted.py": "", "run.sh": ""})
    commit(project)
    git(project, "submodule", "add", "-q", str(tmp_path / "library"), "vendor")
    head = commit(project)
    (project / "deleted.py").unlink()
    (project / "run.sh").chmod(0o755)
    edits = {
        "edited.py": "${{ x }} correct-horse",
        "new é.bin": "",
        "vendor/inner.py": "new",
        "vendor/added.py": "",
    }
    write_files(project, CLUTTER | edits)
    prepare(project, "job.run_dir=earlier")
    run = prepare(project)

    assert names(run) == {*edits, "run.sh", ".gitignore", ".gitmodules"}
    assert (run.folder.code / "vendor/inner.py").read_text() == "new"
    assert (run.folder.code / "run.sh").stat().st_mode & 0o100
    job_env = read_yaml(run.folder.job_env_file)
    assert (job_env["commit_id"], job_env["git_branch"], job_env["PWD"]) == (head, "main", str(project))
    assert "+${{ x }} <MY_PASSWORD>" in job_env["git_diff"] == run.folder.git_diff_file.read_text()
    with tarfile.open(run.folder.code_archive) as archive:
        assert names(run) <= set(archive.getnames())


def test_without_git(project):
    write_project(project, "", code={"include": ["keep.ckpt"], "exclude": ["notes/"]}, inputs=["data"])
    extras = {
        "keep.ckpt": "",
        "notes/a": "",
        "data/a": "1234",
        "git_commit.txt": "abc\n",
        "key.json": '{"region_name": "x"}',
    }
    write_files(project, CLUTTER | extras)
    prepare(project, "job.run_dir=earlier")
    run = prepare(project, "job.store.credentials=key.json")

    assert names(run) == {".gitignore", "keep.ckpt", "git_commit.txt"}
    job_env = read_yaml(run.folder.job_env_file)
    assert job_env["commit_id"] == "abc"
    assert job_env["inputs"]["data"]["size"] == 4


def test_links_never_lead_back_into_the_live_tree(project, tmp_path):
    write_project(project, "")
    write_files(tmp_path, {"elsewhere/a": ""})
    (project / "absolute.py").symlink_to(project / "mine.py")
    (project / "data").symlink_to("../elsewhere")
    run = prepare(project)

    assert (run.folder.code / "absolute.py").resolve() == run.folder.code / "mine.py"
    assert run.folder.facts.input_links == {"data": str(tmp_path / "elsewhere")}


def test_a_project_in_a_subfolder_gets_the_whole_work_tree(project):
    write_project(project / "experiments", "")
    write_files(project, {"shared.py": ""})
    commit(project)
    run = prepare(project / "experiments")

    assert (run.folder.facts.start_folder, "shared.py" in names(run)) == ("experiments", True)


def test_a_fresh_checkout_brings_its_own_code_and_config(project, tmp_path):
    upstream = tmp_path / "upstream"
    write_project(upstream, "# latest", seed=5)
    head = commit(upstream)
    write_project(project, "# local", code={"git": {"url": str(upstream), "ref": "main"}})
    run = prepare(project)

    assert (run.folder.code / "mine.py").read_text().endswith("# latest")
    assert (run.folder.facts.commit, run.folder.config["job"]["seed"]) == (head, 5)
    assert run.root.parent == project / "runs"
    with pytest.raises(BadInput, match="cannot check out nope"):
        prepare(project, "job.code.git.ref=nope")
    assert len(list(run.root.parent.iterdir())) == 1


@pytest.mark.parametrize("folder", [".", "subfolder"])
def test_private_files_stay_out_of_the_diff_and_the_rest_of_the_record(project, folder):
    root, code = project / folder, {"root": ".", "exclude": ["local.yaml"]}
    write_project(root, "", code=code, store={"credentials": "keys.json"}, inputs=["data"])
    private = ["keys.json", "local.yaml", "deploy/.env", "data/rows.csv", "data/renamed.csv"]
    public = ["public.json", "staged.json"]
    write_files(root, {name: json.dumps({"region_name": f"<was in {name}>"}) for name in private + public})
    commit(project)
    git(root, "mv", "data/renamed.csv", "data/new.csv")
    private.remove("data/renamed.csv")
    write_files(root, {name: json.dumps({"region_name": f"<is in {name}>"}) for name in private + public})
    git(root, "add", "local.yaml", "staged.json")
    run = prepare(root).folder

    def files_quoted_in(text):
        return set(re.findall("<(?:was|is) in (.*?)>", text))

    assert files_quoted_in(run.git_diff_file.read_text()) == set(public)
    assert files_quoted_in(read_yaml(run.job_env_file)["git_diff"]) == set(public)
    assert files_quoted_in(gzip.decompress(run.code_archive.read_bytes()).decode()) == set(public)


def test_links_to_runs_and_environments_are_no_inputs_but_links_within_an_input_count(project, tmp_path):
    write_project(project, "", inputs=["data"])
    write_files(tmp_path, {"scratch/runs/old": "", "scratch/env/pyvenv.cfg": "", "scratch/train/a": "123"})
    (project / "data").mkdir()
    for link, target in {"runs": "runs", ".venv": "env", "data/train": "train"}.items():
        (project / link).symlink_to(tmp_path / "scratch" / target)
    (project / "data/loop").symlink_to(".")
    inputs = read_yaml(prepare(project).folder.job_env_file)["inputs"]

    assert {name: facts["size"] for name, facts in inputs.items()} == {"data": 3}
