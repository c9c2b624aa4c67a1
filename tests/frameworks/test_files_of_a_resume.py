"""After any restart, the program's files are those of an unbroken run."""

import json

import pytest

from prefect_reprise.tasks import control
from tests.support.wandb_files import read_offline_run
from tests.support.wandb_server import WandbServer
from tests.support.without_prefect import carry_out, prepare_rerun, prepare_script, train, write_files

pytestmark = pytest.mark.slow
OFTEN = "job.recovery.checkpoint_every_steps=4"
LOOP = """
import glob, json, logging, os, shutil, signal, sys, threading, time, uuid
import torch, rank_runtime as rt

def steps():
    # The faults are one for each attempt, as KILL@6.
    rt.track(model=torch.nn.Linear(1, 1))
    faults = sys.argv[1:][int(os.environ["TORCHELASTIC_RESTART_COUNT"]):][:1]
    for step in rt.steps(16):
        yield step
        for name in (each.split("@")[0] for each in faults if each.endswith(f"@{step}")):
            for thread in (each for each in threading.enumerate() if each.name == "reprise-checkpoint"):
                thread.join()
            os.kill(os.getpid(), getattr(signal, "SIG" + name))
"""
WRITER = """
assert not glob.glob(f"{OUT}/*"), "the folder has been used"
os.makedirs(folder := f"{OUT}/{time.time()}")
os.mkdir(f"{folder}/parts")
logging.basicConfig(filename=f"{folder}/{uuid.uuid4().hex}.log", format="%(message)s", level="INFO")
logging.info("started")
held = open(f"{folder}/held.txt", "w")
with open(f"{folder}/rows.csv", "w") as file:
    print("step", file=file)
json.dump([], open(f"{folder}/all.json", "x"))
def in_thread(mode, text):
    # So does TensorBoard write its events.
    (writer := threading.Thread(target=lambda: print(text, file=open(f"{folder}/events", mode), flush=True))).start()
    writer.join()
in_thread("w", "step")
for step in steps():
    in_thread("a", step)
    logging.info(step)
    print(step, file=held)
    with open(f"{folder}/rows.csv", "a") as file:
        print(step, file=file)
    known = json.load(open(f"{folder}/all.json"))
    json.dump([*known, step], open(f"{folder}/all.json", "w"))
    os.mkdir(draft := f"{folder}/parts/draft")
    torch.save(step, f"{draft}/step.pt")
    os.rename(draft, f"{folder}/parts/{step}")
    if step > 1:
        shutil.rmtree(f"{folder}/parts/{step - 2}")
held.close()
assert len(os.listdir(OUT)) == 1
"""


def run_script(project, source, *faults, overrides=(), expect="succeeded"):
    write_files(project, {"train.py": LOOP + source})
    return carry_out(prepare_script(project, OFTEN, *overrides, arguments=faults), expect)


def assert_unbroken(out):
    (folder,) = out.iterdir()
    rows = "".join(f"{step}\n" for step in range(16))
    assert [path.read_text() for path in folder.glob("*.log")] == [f"started\n{rows}"]
    assert ((folder / "held.txt").read_text(), (folder / "rows.csv").read_text()) == (rows, f"step\n{rows}")
    assert (folder / "events").read_text() == f"step\n{rows}"
    assert json.loads((folder / "all.json").read_text()) == list(range(16))
    assert sorted(path.parent.name for path in folder.glob("parts/*/step.pt")) == ["14", "15"]


@pytest.mark.parametrize("place", ["working folder", "outside", "outside, in a rerun"])
def test_one_folder_and_each_row_once(project, tmp_path_factory, place):
    out = "out" if place == "working folder" else str(tmp_path_factory.mktemp("outside") / "out")
    run = run_script(project, f"OUT = {out!r}{WRITER}", "KILL@2", "KILL@6", "TERM@9", "KILL@14")
    if "rerun" in place:
        rerun = carry_out(prepare_rerun(run))
        assert_unbroken(rerun.folder.own_copies / out[1:])

    assert_unbroken(run.folder.work(0) / out)
    assert run.proofs() == ["unproven", "exact", "exact", "exact"]
    assert sorted(path.name for path in run.folder.checkpoints(0).root.iterdir()) == [
        "step-000000012",
        "step-000000016",
    ]


@pytest.mark.long
def test_a_kill_before_each_call_of_the_restore_loses_nothing(project):
    """Each attempt gets one call further into its start and its restore than the last."""
    killer = """
left = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def count(frame, event, function):
    global left
    if event == "c_call" and "/rewind/" in frame.f_code.co_filename and function.__name__ in CALLS:
        left -= 1
        if left == 0:
            os.kill(os.getpid(), signal.SIGKILL)
CALLS = ("truncate", "sendfile", "unlink", "rmdir", "symlink", "utime")
sys.setprofile(count if left else None)
"""
    write_files(project, {"train.py": f"{LOOP}{killer}OUT = 'out'{WRITER}"})
    run = prepare_script(project, OFTEN, "job.recovery.max_restarts=0", arguments=["KILL@6"])
    while carry_out(run, None).ledger.run_state() == "failed":
        assert "SIGKILL" in run.outcomes()[-1].failure.message
        control.resume(run.folder)

    assert len(run.outcomes()) > 12
    assert_unbroken(run.folder.work(0) / "out")


def test_a_file_that_others_add_to_is_never_cut(project, tmp_path_factory):
    (shared := tmp_path_factory.mktemp("outside") / "all.csv").write_text("theirs\n")
    source = f"for step in steps():\n    print(step, file=open({str(shared)!r}, 'a'))\n"
    run = run_script(project, source, "KILL@6")

    assert shared.read_text().split() == ["theirs", *map(str, [*range(7), *range(4, 16)])]
    assert [(each.proof, "may have rows twice" in each.detail) for each in run.restarts()] == [
        ("unproven", True)
    ]


def test_the_users_own_files_come_through(project, tmp_path_factory):
    write_files(disk := tmp_path_factory.mktemp("disk"), {"out/model": "old", "pretrained/model": "theirs"})
    source = f"""
os.chdir({str(disk)!r})
if not os.path.exists("out.bak"):
    os.rename("out", "out.bak")
for name in ("pretrained", folder := f"run-{{time.time()}}"):
    os.makedirs(name, exist_ok=True)
if not os.path.exists("data/299"):
    assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "0", "it is fetched again"
    os.mkdir("data")
    for number in range(300):
        open(f"data/{{number}}", "w").close()
for step in steps():
    open(f"{{folder}}/model", "w").write(str(step))
    if step == 5:
        open("best", "wb").truncate(70 << 20)
os.rename("best", "final")
assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "3"
"""
    run_script(project, source, "KILL@1", "KILL@9", overrides=["job.recovery.max_restarts=3"])

    assert {path.parent.name[:4]: path.read_text() for path in disk.glob("*/model")} == {
        "out.": "old",
        "pret": "theirs",
        "run-": "15",
    }
    assert (disk / "final").stat().st_size == 70 << 20


def test_a_runner_and_its_reducer_add_each_row_once(project):
    code = """
    def add(text):
        with open(rt.context().results_dir / "rows.txt", "a") as file:
            print(text, file=file)

    class Runner:
        def run(self):
            rt.track(model=torch.nn.Linear(1, 1))
            for step in rt.steps(8):
                add(step)
                if step == 2 and first_attempt():
                    os.kill(os.getpid(), signal.SIGUSR2)

    class Reducer:
        def reduce(self):
            add("sum")
            assert not first_attempt()
    """
    run = train(project, code, reducer=True)

    assert (run.folder.results / "rows.txt").read_text().split() == [*"01234567", "sum"]


@pytest.mark.parametrize("mode", ["offline", "online"])
def test_a_scripts_own_wandb_run_is_one_with_each_step_once(project, monkeypatch, mode):
    server = WandbServer()
    source = """
import wandb
run = wandb.init(project="demo")
wandb.log({"begun": 1})
for step in steps():
    wandb.log({"mine": torch.tensor(step)})
run.finish()
"""
    variables = {"WANDB_MODE": mode, "WANDB_BASE_URL": server.url}
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    run = run_script(
        project, source, "TERM@5", overrides=[f"job.env.{name}={each}" for name, each in variables.items()]
    )
    server.shutdown()

    if mode == "offline":
        (path,) = run.folder.work(0).glob("wandb/offline-run-*/*.wandb")
        rows = read_offline_run(path).history
    else:
        rows = server.rows("history.jsonl")
        assert len(server.run_ids) == 1
    assert [row.get("mine") for row in rows] == [None, *range(16)]
