"""Programs that know nothing of Reprise."""

import json
import shutil

import pytest

from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.errors import BadInput
from rank_runtime.record.entries import Note
from tests.support.faulty import history
from tests.support.user import REPOSITORY, Run
from tests.support.without_prefect import carry_out, prepare, write_files

FINISHED = ("succeeded", "none", "finish")
PREAMBLE = """import json, os, random, signal, subprocess, sys, time
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
"""


def write_script(project, code, script, job="{}"):
    write_files(project, {"tools/train.py": code, "config.yaml": f"job: {job}\nscript: {script}"})
    (project / "tools/train.py").write_text(PREAMBLE + (project / "tools/train.py").read_text())


@pytest.mark.slow
def test_the_example_resumes_from_its_own_checkpoint_to_the_same_bits(project):
    shutil.copytree(REPOSITORY / "examples", project / "examples")
    shutil.copy(project / "examples/plain_script/config.yaml", project)
    clean = carry_out(prepare(project))
    script = project / "examples/plain_script/train.py"
    crash = "    assert (epoch, dist.get_rank(), arguments.resume) != (11, 1, False)\n    points ="
    script.write_text(script.read_text().replace("    points =", crash))
    hurt = carry_out(prepare(project))

    failure = hurt.outcomes()[0].failure
    assert (failure.rank, failure.message) == (1, "AssertionError")
    assert failure.detail.splitlines()[1].startswith(
        f'  File "{hurt.folder.work(0)}/examples/plain_script/train.py"'
    )
    assert hurt.log(attempt=1).startswith(("epoch 10:", "epoch 11:"))
    verdict = compare(Record(clean.folder), Record(hurt.folder))
    assert (verdict.answer, verdict.trained_state, verdict.compared["files"]) == ("identical", "identical", 1)


@pytest.mark.slow
def test_one_that_cannot_resume_starts_over_and_its_old_folder_is_kept(project):
    code = """
    import beside
    with open("progress", "a") as file:
        print(json.dumps([sys.argv, __name__, random.random()]), file=file)
    sys.exit(3 if attempt == 0 else 0)
    """
    write_script(
        project,
        code,
        "{file: tools/train.py, args: [--lr, 3e-4, 1.10, no, 'a b', '${job.seed}']}",
        "{seed: 7}",
    )
    write_files(project, {"tools/beside.py": ""})
    run = carry_out(prepare(project))

    kept = run.folder.work(0).with_name("before-attempt-001")
    expected = [["tools/train.py", "--lr", "3e-4", "1.10", "no", "a b", "7"], "__main__", 0.32383276483316237]
    assert [json.loads((folder / "progress").read_text()) for folder in (kept, run.folder.work(0))] == [
        expected
    ] * 2
    assert any(f"kept in {kept}" in note.text for note in run.ledger.all(Note))


@pytest.mark.slow
def test_one_that_uses_rt_resumes_like_a_runner(project):
    code = """
    import rank_runtime as rt
    state = rt.state(total=0)
    for step in rt.steps(6):
        assert (attempt, step) != (0, 5)
        state.total += step
        rt.log(total=state.total)
    print(rt.context().attempt, state.total)
    """
    write_script(project, code, "{module: tools.train}", "{recovery: {checkpoint_every_steps: 2}}")
    run = carry_out(prepare(project))

    assert run.log(attempt=1) == "1 15\n"
    assert [row["values"]["total"] for row in run.metrics()] == [0, 1, 3, 6, 10, 15]


@pytest.mark.long
def test_on_slurm_it_gets_its_own_signal_once_and_may_requeue_itself(slurm, shell, project):
    code = """
    import torch, torch.distributed as dist
    caught = []
    signal.signal(signal.SIGUSR1, lambda *_: caught.append(1))
    dist.init_process_group("gloo")
    job = os.environ["SLURM_JOB_ID"]
    dist.barrier()
    if attempt == 0:
        rank or subprocess.run(["scancel", "--signal=USR2", job], check=True)
        while not caught:
            time.sleep(0.1)
    dist.barrier()
    names = ["SLURM_PROCID", "SLURM_LOCALID", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "SLURM_NTASKS"]
    with open(f"seen-{rank}", "a") as file:
        print(len(caught), *map(os.environ.get, names), file=file)
    dist.barrier()
    if (attempt, rank) == (1, 0):
        subprocess.run(["scontrol", "requeue", job])
    """
    job = "{scheduler: {mode: slurm, num_nodes: 2}, recovery: {max_restarts: 0}}"
    write_script(project, code, "{file: tools/train.py, signal: sigusr1}", job)
    run = Run(shell.json("run", "config.yaml")["run_dir"])

    assert history(run) == [
        ("interrupted", "none", "requeue"),
        ("interrupted", "requeue", "requeue"),
        FINISHED,
    ]
    assert slurm.job(*run.job_ids())["Restarts"] == "2"
    assert (run.folder.work(0) / "seen-1").read_text().splitlines() == [f"{n} 1 0 0 1 2 2" for n in (1, 0, 0)]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("{file: trian.py}", "script.file=trian.py: there is no such file"),
        ("{module: tools.none}", "there is no such module"),
        ("{args: [a]}", "either `file` or `module`"),
        ("{file: tools/train.py, resume_args: [a]}", "so give that too"),
        ("{file: tools/train.py, arg: [a]}", "Did you mean script.args?"),
        ("{file: tools/train.py, signal: KILL}", "'USR1', 'USR2', 'TERM' or 'INT'"),
    ],
)
def test_bad_scripts(project, script, words):
    write_script(project, "", script)
    with pytest.raises(BadInput) as error:
        prepare(project)
    assert words in str(error.value)


def test_overrides_keep_arguments_as_typed(project):
    write_script(project, "", "{file: tools/train.py, args: []}")
    config = prepare(project, "script.args=[--v,1.10,1_000,True,x]", "script.args.4=2.50").folder.config

    assert config["script"]["args"] == ["--v", "1.10", "1_000", "True", "2.50"]


@pytest.mark.slow
def test_returning_after_a_signal_is_success_only_if_the_script_ignored_it(project):
    code = """
    os.makedirs("saved", exist_ok=True)
    last = open("saved/last", "w")
    last.write(f"attempt {attempt}, {sys.argv[1:]}")
    if attempt < 2:
        caught = []
        before = signal.signal(signal.SIGTERM, lambda *_: caught.append(1)) if attempt == 0 else None
        try:
            os.kill(os.getppid(), signal.SIGTERM)
            while not caught:
                time.sleep(0.1)
            signal.signal(signal.SIGTERM, before)
        except BaseException:
            pass
    else:
        assert attempt == 2
        os.kill(os.getpid(), signal.SIGUSR2)
    """
    write_script(project, code, "{file: tools/train.py, resume_if: saved, resume_args: [-r]}")
    run = carry_out(prepare(project))

    assert [outcome.action for outcome in run.outcomes()] == ["requeue", "requeue", "finish"]
    assert (run.folder.work(0) / "saved/last").read_text() == "attempt 2, ['-r']"
