"""Recorded environments, built again by uv from an index and repositories on this machine."""

import shutil
import subprocess
from dataclasses import replace

import pytest

from prefect_reprise.tasks.environments.description import Environment, Package
from prefect_reprise.tasks.environments.indexes import index_settings, uv_variables
from prefect_reprise.tasks.models.verdict import Verdict
from prefect_reprise.tasks.publish import finish_record
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.origin import Origin
from prefect_reprise.tasks.runs.rerun import RerunOptions, plan_rerun, rebuild_environment
from rank_runtime.errors import Unverifiable
from rank_runtime.record.entries import Note
from tests.support.repositories import commit, install, make_environment, publish_wheel, write_package
from tests.support.user import Run
from tests.support.without_prefect import (
    bisect,
    carry_out,
    prepare,
    train,
    verdict_on,
    warnings_of,
    write_files,
    write_project,
)

pytestmark = pytest.mark.slow

SOURCE = """
import scaling

class Runner:
    def run(self):
        for step in rt.steps(4):
            rt.log(loss=scaling.FACTOR * step)
"""


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """A venv with version 1 of three packages, of which the index has a version 2 as well."""
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "index").as_uri())
    for name in ("before", "scaling", "unused"):
        for version in (1, 2):
            publish_wheel(tmp_path / "index", name, version, f"FACTOR = {version}")
    install(folder := make_environment(tmp_path / "venv"), "before==1", "scaling==1", "unused==1")
    yield folder
    shutil.rmtree(tmp_path / "home", ignore_errors=True)


@pytest.mark.long
def test_after_an_upgrade_the_address_is_enough_and_bisect_names_the_package(
    environment, project, s3, tmp_path, monkeypatch
):
    good = train(project, SOURCE, f"job.scheduler.environment={environment}", *s3.overrides())
    finish_record(good.folder)
    install(environment, "scaling==2", "unused==2")
    bad = carry_out(prepare(project, f"job.scheduler.environment={environment}"))
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    found = bisect(good, bad)
    assert (found["cause"], found["package"], found["changes"]) == (
        "environment",
        "scaling",
        ["package scaling: 1 -> 2"],
    )

    record = good.folder.facts.record
    for gone in (project, environment):
        shutil.rmtree(gone)
    origin = Origin(record, [], str(s3.credentials), str(tmp_path))
    rerun = create_run(plan_rerun(origin, RerunOptions(rebuild=True)))
    verdict = verdict_on(carry_out(Run(rerun.root)))

    assert (verdict.answer, verdict.not_rebuilt) == ("identical", [])
    assert [change.partition(":")[0] for change in verdict.changes] == ["config job.scheduler.environment"]
    assert "from an earlier build" in Run(rerun.root).ledger.get(Note, "rebuilt").text


def test_each_source_comes_back_or_is_named(environment, project, tmp_path, monkeypatch):
    names = ("from_git", "editable", "edited", "from_folder")
    folders = {name: write_package(tmp_path / name, name, 1, "FACTOR = 1") for name in names}
    for name in names[:3]:
        commit(folders[name], "Begin")
    (folders["edited"] / "edited.py").write_text("FACTOR = 1 # in no commit")
    write_package(project / "lib", "own", 1, "FACTOR = 1")
    sources = [f"git+{folders['from_git'].as_uri()}", folders["from_folder"]]
    install(
        environment,
        *sources,
        *(f"--editable={each}" for each in (folders["editable"], folders["edited"], project / "lib")),
    )
    write_project(project, "")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "http://user:a,long-password@127.0.0.1:1/x7Kq29dLm4Pz81/simple")
    record = Record(prepare(project, f"job.scheduler.environment={environment}").folder)
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", (tmp_path / "index").as_uri())
    recorded = record.folder.job_env_file.read_text()
    assert ("http://127.0.0.1:1/<secret>/simple" in recorded, "long-password" in recorded) == (True, False)
    assert rebuild_environment(record).folder == str(environment)

    for name in names:
        commit(folders[name], "Double", {f"{name}.py": "FACTOR = 2"})
    shutil.rmtree(project / "lib")
    publish_wheel(tmp_path / "index", "later", 1, "")
    install(environment, *sources, "later", "before==2")
    wanted = Environment.of_run(record.folder)
    rebuilt = rebuild_environment(record, replace(wanted, conda=["mkl=2024.1=h1_0"]))
    shutil.rmtree(environment)

    code = (
        "import before, scaling, from_git, editable, edited, from_folder, own, importlib.util as u;"
        "print(*(m.FACTOR for m in (before, scaling, from_git, editable, own, edited, from_folder)),"
        "u.find_spec('later'))"
    )
    assert (
        subprocess.check_output([f"{rebuilt.folder}/bin/python", "-c", code], text=True)
        == "1 1 1 1 1 2 2 None\n"
    )
    installed = rebuilt.account.partition("uv has installed ")[2].split(", ")
    assert [each.split()[0] for each in installed] == ["before", "editable", "from-git", "own"]
    edited, from_folder, conda = rebuilt.shortfalls
    assert (
        "in no commit" in edited,
        "is not recorded" in from_folder,
        "mkl: 2024.1=h1_0 -> none" in conda,
    ) == (True,) * 3
    assert (
        (tmp_path / rebuilt.folder / "bin/torchrun")
        .read_text()
        .startswith(f"#!{rebuilt.folder}/bin/python\n")
    )
    assert (
        "Not rebuilt:\n  package edited"
        in Verdict(answer="identical", not_rebuilt=rebuilt.shortfalls).describe()
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"packages": {"scaling": Package("3")}}, r"(?s)UV_FIND_LINKS.*scaling==3"),
        ({"python": "3.1.4"}, "Python 3.1.4"),
    ],
)
def test_what_is_not_to_be_had_is_refused_and_leaves_nothing(environment, project, tmp_path, change, message):
    write_project(project, "")
    record = Record(prepare(project).folder)

    with pytest.raises(Unverifiable, match=message):
        rebuild_environment(record, replace(Environment.of_run(record.folder), **change))
    assert not list(tmp_path.glob("home/environments/*"))


def test_uv_gets_the_indexes_of_pip_conf_and_of_the_project(tmp_path, monkeypatch):
    lines = f"[global]\nindex-url = http://127.0.0.1:1/a\nfind-links =\n  {tmp_path}\n  {tmp_path}/gone\n"
    write_files(tmp_path, {"pip.conf": lines})
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    write_files(tmp_path, {"pyproject.toml": '[[tool.uv.index]]\nurl = "http://127.0.0.1:1/b"'})

    assert uv_variables(index_settings(tmp_path, tmp_path)) == {
        "UV_DEFAULT_INDEX": "http://127.0.0.1:1/a",
        "UV_INDEX": "http://127.0.0.1:1/b",
        "UV_FIND_LINKS": str(tmp_path),
    }


def test_an_attempt_with_other_packages_says_so_as_it_starts(project, tmp_path):
    write_files(tmp_path, {"packages/scaling-1.dist-info/METADATA": ""})
    source = f"""
    class Runner:
        def run(self):
            if rt.context().element == 0:
                os.rename("{tmp_path}/packages/scaling-1.dist-info", "{tmp_path}/packages/scaling-2.dist-info")
            else:
                report(notes=os.listdir(rt.context().results_dir.parent / "ledger"))
    """
    scheduler = {"num_array_jobs": 2, "max_parallel": 1}
    run = train(project, source, f"job.env.PYTHONPATH={tmp_path}/packages", scheduler=scheduler)

    assert "Attempt 0 of element 1 starts with other packages" in warnings_of(run)
    assert "scaling: 1 -> 2" in warnings_of(run)
    assert any("packages" in name for name in run.result("1-0.json")["notes"])


@pytest.mark.long
def test_through_the_command_line(environment, project, shell, s3, tmp_path):
    shell = shell.with_(REPRISE_HOME=str(shell.cwd.parent / "home"), PREFECT_HOME=str(tmp_path / "prefect"))
    write_project(project, SOURCE, scheduler={"environment": str(environment)})
    try:
        record = shell.json("run", "config.yaml", *s3.overrides())["record"]
        install(environment, "scaling==2")
        for path in project.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        rerun = ["rerun", record, "--credentials", s3.credentials]
        assert "package scaling: 1 -> 2" in shell.json(*rerun, code=3)["likely_cause"]
        said = shell.reprise(*rerun, "--rebuild").stdout
    finally:
        shell.reprise("down")

    assert "uv has installed scaling 1." in said
    assert "\nidentical\n" in said
