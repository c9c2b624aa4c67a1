"""What a run writes outside its folder is recorded, and a run that is made from it leaves all that as it is."""

import os
import tempfile

import pytest
import torch

from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.origin import Origin
from prefect_reprise.tasks.runs.reduction import plan_reduction
from prefect_reprise.tasks.status.summary import describe_failure
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.errors import Unverifiable
from rank_runtime.outputs.contents import all_files
from rank_runtime.outputs.journal import by_name, read_events
from rank_runtime.outputs.written import all_outputs
from tests.support.disk import WITHOUT_LANDLOCK, needs_landlock, state_of
from tests.support.s3 import BUCKET
from tests.support.user import Run
from tests.support.without_prefect import (
    carry_out,
    fork,
    prepare_rerun,
    prepare_script,
    train,
    verdict_on,
    warnings_of,
    write_files,
    write_project,
)

pytestmark = pytest.mark.slow
PREAMBLE = """\
import os, random, shutil, subprocess, sys, tempfile
from pathlib import Path
import numpy as np, torch
OUT = Path(os.environ["SCRATCH"] + "/out")
"""


@pytest.fixture
def out(tmp_path, monkeypatch):
    write_files(tmp_path, {"scratch/out/notes.txt": "the user's"})
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    return tmp_path / "scratch/out"


@pytest.fixture
def launch(project, out):
    def launch(source, *overrides, arguments=()):
        write_files(project, {"train.py": source})
        (project / "train.py").write_text(PREAMBLE + (project / "train.py").read_text())
        return carry_out(prepare_script(project, *overrides, arguments=arguments))

    return launch


def rerun(run, out, *overrides, expect="succeeded"):
    before = state_of(out.parent)
    again = carry_out(prepare_rerun(run, *overrides), expect)
    assert state_of(out.parent) == before
    return again


def labels(run):
    return sorted(output.label for output in all_outputs(run.folder))


def test_each_way_to_save_gets_its_own_copy_and_reads_it_back(launch, out, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    original = launch("""
        import sqlite3, tarfile, safetensors.torch, tokenizers
        value = torch.rand(3)
        torch.save(value, OUT / "model.pt")
        assert torch.load(OUT / "model.pt").equal(value) and torch.load(OUT / "model.pt", mmap=True).equal(value)
        safetensors.torch.save_file({"w": value}, OUT / "model.safetensors")
        assert safetensors.torch.load_file(OUT / "model.safetensors")["w"].equal(value)
        torch.jit.save(torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)), OUT / "traced.pt")
        torch.jit.load(OUT / "traced.pt")
        tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(OUT / "tokenizer.json"))
        tokenizers.Tokenizer.from_file(str(OUT / "tokenizer.json"))
        np.savetxt(OUT / "values.txt", value.numpy())
        assert np.allclose(np.loadtxt(OUT / "values.txt"), value)
        with sqlite3.connect(OUT / "study.db") as database:
            database.execute("create table trials (loss)")
        with tempfile.NamedTemporaryFile(dir=OUT) as file, open(OUT / "README.md", "w") as readme:
            assert readme.name == str(OUT / "README.md") and os.path.exists(file.name)
            readme.write("constant")
        os.close(os.open("marker", os.O_WRONLY | os.O_CREAT, dir_fd=os.open(OUT, os.O_RDONLY)))
        with tarfile.open(OUT / "all.tar", "w") as archive:
            archive.add(OUT / "README.md", "README.md")
        from torch._inductor.runtime.cache_dir_utils import default_cache_dir
        os.makedirs(default_cache_dir(), exist_ok=True)
        Path(default_cache_dir(), "header").write_bytes(os.urandom(4))
        Path(tempfile.mkdtemp(), "left-behind").write_bytes(os.urandom(4))
    """)
    names = "README.md all.tar marker model.pt model.safetensors study.db tokenizer.json traced.pt values.txt"
    assert labels(original) == [str(out / name) for name in names.split()]

    same = rerun(original, out)
    assert (verdict_on(same).answer, verdict_on(same).compared) == ("identical", {"files": 8})
    other = verdict_on(rerun(same, out, "job.seed=1"))
    assert {each.name.split("/out/")[1].split("/")[0] for each in other.differences} == {
        *("model.pt", "model.safetensors", "traced.pt", "values.txt")
    }


def test_a_rerun_finds_the_disk_as_its_original_did(launch, out, project):
    write_files(out, {"all.csv": "an earlier run\n", "best.txt": "an earlier best", "cleared/old": ""})
    write_files(project, {"data/raw": "raw"})
    original = launch(
        """
        os.makedirs(OUT / "new/deep")
        assert sorted(os.listdir(OUT)) == ["all.csv", "best.txt", "cleared", "new", "notes.txt"]
        shutil.rmtree(OUT / "cleared")
        os.mkdir(OUT / "cleared")
        with open(OUT / "all.csv", "a") as file:
            print("this run", file=file)
        os.rename(OUT / "best.txt", OUT / "best.bak")
        (OUT / "new/deep/model").write_text((OUT / "best.bak").read_text())
        os.rename(OUT / "new/deep", OUT / "new/final")
        (OUT / "latest").symlink_to("new/final")
        open("data/cache", "x").write((OUT / "latest/model").read_text())
        assert [path.name for path in OUT.rglob("model")] == ["model"]
        """,
        "job.inputs=[data]",
    )
    write_files(out, {"cleared/later-notes": "the user's"})
    verdict = verdict_on(rerun(original, out))

    assert (verdict.answer, verdict.compared, verdict.changes) == ("identical", {"files": 4}, [])
    assert (verdict.unseen, verdict.ignored) == ([], {})


@pytest.mark.long
def test_a_spawned_process_is_fenced_too(launch, out):
    original = launch("""
        import multiprocessing
        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=torch.save, args=(random.random(), OUT / "m"))
            child.start()
            child.join()
    """)
    assert verdict_on(rerun(original, out, "job.seed=1")).first_divergence.name == str(out / "m")


@needs_landlock
@pytest.mark.parametrize("check", [True, False], ids=["checked", "unchecked"])
def test_the_kernel_stops_a_program_and_the_message_names_the_path(launch, out, check):
    original = launch(f"""
        subprocess.run('echo $$ > "$SCRATCH/out/model"', shell=True, check={check}, capture_output={check})
        Path("constant").write_text("1")
    """)
    stopped = rerun(original, out, expect="failed" if check else "succeeded")

    message = describe_failure(stopped.ledger) if check else warnings_of(stopped)
    assert f"job.verify.shared_paths=[{out}/model]" in message
    assert (len(stopped.outcomes()), verdict_on(stopped).answer) == (1, "unverifiable")
    shared = verdict_on(carry_out(prepare_rerun(original, f"job.verify.shared_paths=[{out}/model]")))
    assert (shared.answer, shared.ignored) == ("identical", {"job.verify.shared_paths": [f"{out}/model"]})


def test_a_program_is_given_the_runs_own_folder(launch, out):
    original = launch("""
        (OUT / "new").mkdir()
        (OUT / "new/a").write_text(str(random.random()))
        subprocess.run(["cp", OUT / "new/a", OUT / "new/b"], check=True)
    """)
    assert verdict_on(rerun(original, out)).compared == {"files": 2}
    assert len(verdict_on(rerun(original, out, "job.seed=1")).differences) == 2


def test_without_the_kernel_python_is_fenced_and_the_verdict_says_what_is_not(launch, out):
    original = launch("""
        import io
        torch.save(torch.rand(1), OUT / "model.pt")
        if "RAW" in os.environ:
            io.FileIO(OUT / "model.pt", "w")
    """)
    verdict = verdict_on(rerun(original, out, WITHOUT_LANDLOCK))
    assert verdict.answer == "identical" and "the kernel could not stop" in verdict.unseen[0]

    refused = rerun(original, out, WITHOUT_LANDLOCK, "+job.env.RAW=1", expect="failed")
    assert f"A write to {out}/model.pt was stopped" in describe_failure(refused.ledger)


def test_a_client_of_its_own_cannot_replace_an_object(launch, out, s3, monkeypatch):
    for name, value in s3.variables().items():
        monkeypatch.setenv(name, value)
    original = launch(
        """
        import boto3
        boto3.client("s3").put_object(Bucket="runs", Key="own-client/model", Body=os.urandom(8))
    """.replace("runs", BUCKET)
    )
    content = s3.read(address := f"s3://{BUCKET}/own-client/model")

    assert f"A write to {address} was stopped" in describe_failure(
        rerun(original, out, expect="failed").ledger
    )
    assert s3.read(address) == content


def test_an_output_that_has_been_overwritten_since_is_compared_by_its_digest(launch, out):
    original = launch("(OUT / 'model').write_text(str(random.random()))")
    (out / "model").write_text("of a later run")

    assert verdict_on(rerun(original, out)).answer == "identical"
    verdict = verdict_on(rerun(original, out, "job.seed=1"))
    assert (verdict.answer, "overwritten or removed since" in verdict.reason) == ("unverifiable", True)


def test_a_file_that_only_one_run_writes_is_a_difference_and_other_peoples_are_none(launch, out):
    original = launch(f"""
        # {out}/notes.txt
        (OUT / "model").write_text("1")
        if "MORE" in os.environ:
            (OUT / "more").touch()
        if not (OUT / "theirs").exists():
            subprocess.run('touch "$SCRATCH/out/theirs"', shell=True)
    """)
    assert verdict_on(rerun(original, out)).answer == "identical"
    assert verdict_on(rerun(original, out, "+job.env.MORE=1")).reason.endswith("only the second run has it")


def test_runs_with_other_folders_are_compared(launch, out):
    source = "os.mkdir(sys.argv[2]); Path(sys.argv[2], 'model').write_text(sys.argv[2] + ' ' + str(random.random()))"
    runs = [launch(source, arguments=["--out", f"{out}/{name}"]) for name in "ab"]

    assert compare(*(Record(run.folder) for run in runs)).answer == "identical"


@pytest.mark.parametrize("name", ["../out", "../../out", "../../../out"])
def test_a_path_above_the_working_folder_is_an_output(launch, out, name):
    original = launch("Path(sys.argv[1]).write_bytes(os.urandom(8))", arguments=[name])

    assert verdict_on(rerun(original, out)).answer == "diverged"
    assert (original.folder.work(0) / name).resolve() in all_files(original.folder)


def test_reading_records_and_copies_nothing(launch, out):
    write_files(out, {f"data/{number}": "1" for number in range(20)})
    original = launch("Path('sum').write_text(''.join(path.read_text() for path in OUT.glob('data/*')))")
    again = rerun(original, out)

    assert verdict_on(again).answer == "identical"
    assert by_name(read_events(original.folder, 0)) == {} and not again.folder.outside.exists()


def test_an_input_that_was_overwritten_is_refused(launch, out):
    original = launch("(OUT / 'notes.txt').write_text('new')", f"job.inputs=[{out}/notes.txt]")
    with pytest.raises(Unverifiable, match="has overwritten its input"):
        prepare_rerun(original)


def test_a_fork_leaves_older_files_alone_and_can_read_what_it_is_pointed_to(project, out):
    source = """
        class Runner:
            def __init__(self, steps, start_from=None):
                self.steps, self.text = steps, Path(start_from).read_text() if start_from else ""

            def run(self):
                rt.track(model=torch.nn.Linear(1, 1))
                for step in rt.steps(self.steps):
                    pass
                Path(os.environ["SCRATCH"], f"out/model_{self.steps}.txt").write_text(self.text + "trained")
    """
    write_files(out, {"model_20.txt": "older"})
    parent = train(project, source, "+runner.steps=10")
    before = state_of(out)
    child = fork(parent, "runner.steps=20", f"+runner.start_from={out}/model_10.txt")

    assert state_of(out) == before
    assert [each.path.read_text() for each in all_outputs(child.folder)] == ["trainedtrained"]


@pytest.mark.parametrize("parallel", [1, 3])
def test_elements_that_write_to_one_place_keep_their_files(project, out, parallel):
    source = f"""
        from filelock import FileLock
        class Runner:
            def run(self):
                ctx, out = rt.context(), Path(os.environ["SCRATCH"], "out")
                for path in (out / "model.pt", ctx.results_dir / "model.pt"):
                    torch.save(ctx.element, path)
                with FileLock(out / "lock"), open(out / "started", "a") as file:
                    (out / "inside").mkdir()
                    file.write("x")
                    time.sleep(0.05)
                    (out / "inside").rmdir()
                while (out / "started").stat().st_size < {parallel}:
                    time.sleep(0.01)
                assert torch.load(out / "model.pt") == torch.load(ctx.results_dir / "model.pt") == ctx.element
    """
    original = train(project, source, scheduler={"num_array_jobs": 3, "max_parallel": parallel})
    again = rerun(original, out)

    for run in (original, again):
        models = [each for each in all_outputs(run.folder) if each.name.endswith("model.pt")]
        assert [(each.element, torch.load(each.path)) for each in models] == sorted(
            [(0, 0), (1, 1), (2, 2)] * 2
        )
    assert "Several elements write" in warnings_of(original)
    assert (out / "started").read_text() == "xxx" and verdict_on(again).answer == "identical"


def test_an_element_that_clears_the_folder_keeps_the_others_files(project, out):
    source = """
        import shutil
        class Runner:
            def run(self):
                shutil.rmtree(out := Path(os.environ["SCRATCH"], "out"))
                out.mkdir()
                (out / f"model-{rt.context().element}").write_text("trained")
    """
    run = train(project, source, scheduler={"num_array_jobs": 2, "max_parallel": 1})

    assert [(each.element, each.path.read_text()) for each in all_outputs(run.folder)] == [
        (0, "trained"),
        (1, "trained"),
    ]
    assert os.listdir(out) == ["model-1"]


def test_a_reduction_reads_the_elements_files_and_changes_none(project, out):
    source = """
        OUT = Path(os.environ["SCRATCH"], "out/made")
        class Runner:
            def run(self):
                OUT.mkdir(exist_ok=True)
                (OUT / f"{rt.context().element}.part").write_text("a")
        class Reducer:
            def reduce(self):
                with open(OUT / "all", "x") as file:
                    for part in sorted(OUT.glob("*.part")):
                        file.write(part.read_text())
                        part.write_text("b")
    """
    parent = train(
        project, source.replace('part.write_text("b")', "pass"), reducer=True, scheduler={"num_array_jobs": 2}
    )
    write_project(project, source, reducer=True, scheduler={"num_array_jobs": 2})
    before = state_of(out)
    reduction = carry_out(
        Run(create_run(plan_reduction(Origin(str(parent.root), project_dir=str(project)))).root)
    )

    assert state_of(out) == before
    assert sorted(each.path.read_text() for each in all_outputs(reduction.folder)) == ["aa", "b", "b"]


@pytest.mark.parametrize(
    "folder", ["OUT", "Path(tempfile.gettempdir(), 'out')", "Path(os.environ['IN_MEMORY'])"]
)
def test_a_model_beside_a_cache_or_temporary_files_is_an_output(launch, out, monkeypatch, folder):
    for name in ("TORCH_HOME", "TRITON_CACHE_DIR") if folder == "OUT" else ():
        monkeypatch.setenv(name, str(out.parent))
    monkeypatch.setenv("TMPDIR", str(out.parent / "tmp"))
    (out.parent / "tmp").mkdir()
    (out.parent / "hub").mkdir()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        monkeypatch.setenv("IN_MEMORY", in_memory)
        original = launch(f"""
            (folder := {folder}).mkdir(exist_ok=True)
            torch.save(value := torch.rand(1), folder / "model.pt")
            assert torch.load(folder / "model.pt") == value
        """)
        answers = [verdict_on(rerun(original, out, f"job.seed={seed}")).answer for seed in (0, 1)]

    assert answers == ["identical", "diverged"]


def test_a_cache_that_the_script_chooses_is_shared(launch, out):
    original = launch("""
        os.environ["HF_HOME"] = str(OUT / "new")
        if "OFFLINE" not in os.environ:
            os.makedirs(OUT / "new/hub")
            (OUT / "new/hub/weights").write_text("downloaded")
        shutil.copy(OUT / "new/hub/weights", "copy")
    """)
    assert labels(original) == []
    assert verdict_on(rerun(original, out, "+job.env.OFFLINE=1")).answer == "identical"


def test_a_program_reads_the_runs_own_file_in_a_folder_that_was_there_before(launch, out):
    write_files(out, {"older/notes": "the user's"})
    original = launch("""
        (OUT / "model").write_text(text := str(random.random()))
        read = subprocess.check_output(["sh", "-c", 'cat "$0/model" "$0/older/notes"', OUT], text=True)
        assert read == text + "the user's"
        (OUT / "older/more").write_text("1")
    """)
    assert [each.name for each in verdict_on(rerun(original, out, "job.seed=1")).differences] == [
        f"{out}/model"
    ]


def test_compiled_code_can_read_a_variable(launch):
    run = launch("""
        scaled = torch.compile(lambda x: x * len(os.environ.get("SCRATCH")), fullgraph=True, backend="eager")
        Path("result").write_text(str(scaled(torch.tensor(1)).item()))
    """)
    assert (run.folder.work(0) / "result").read_text() == str(len(os.environ["SCRATCH"]))


def test_live_elements_share_a_lock_replace_a_link_and_give_programs_their_own_file(project, out):
    source = """
        import subprocess
        from filelock import SoftFileLock
        class Runner:
            def run(self):
                own, out = str(rt.context().element), Path(os.environ["SCRATCH"], "out")
                for _ in range(2):
                    with SoftFileLock(out / "lock", timeout=60):
                        (out / "latest").unlink(missing_ok=True)
                        (out / "latest").symlink_to(own)
                        (out / "text").write_text(own)
                (out / f"ready-{own}").touch()
                deadline = time.monotonic() + 120
                while len(list(out.glob("ready-*"))) < 2 and time.monotonic() < deadline:
                    time.sleep(0.01)
                assert os.readlink(out / "latest") == subprocess.check_output(["cat", out / "text"], text=True) == own
    """
    train(project, source, scheduler={"num_array_jobs": 2, "max_parallel": 2})
    assert not (out / "lock").exists()


def test_a_folder_that_a_live_element_has_made_is_removed_only_for_the_other(project, out):
    source = """
        import shutil
        class Runner:
            def run(self):
                element, out = rt.context().element, Path(os.environ["SCRATCH"], "out")
                (folder := out / "checkpoint/inner").mkdir(parents=True, exist_ok=True)
                (out / f"made-{element}").touch()
                while not (out / ("made-1", "removed")[element]).exists():
                    time.sleep(0.01)
                if element == 0:
                    shutil.rmtree(folder.parent)
                    assert not folder.parent.exists() and "checkpoint" not in os.listdir(out)
                    folder.mkdir(parents=True)
                    (out / "removed").touch()
                torch.save(element, folder / "model.pt")
    """
    original = train(project, source, scheduler={"num_array_jobs": 2, "max_parallel": 2})

    for run in (original, rerun(original, out)):
        models = [each for each in all_outputs(run.folder) if each.name.endswith(".pt")]
        assert [torch.load(each.path) for each in models] == [0, 1]
        assert [len(run.outcomes(element)) for element in (0, 1)] == [1, 1]


def test_a_file_that_the_original_read_and_then_replaced_is_explained(launch, out):
    original = launch("(OUT / 'notes.txt').write_text((OUT / 'notes.txt').read_text() + '!')")

    assert "has written that file, so it is hidden" in describe_failure(
        rerun(original, out, expect="failed").ledger
    )
