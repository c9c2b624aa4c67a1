"""A program behaves under Reprise as it does under `python`."""

import json
import subprocess
import sys

import pytest
from torch.utils.data import DataLoader

from prefect_reprise.cli.app import main
from rank_runtime.errors import BadInput
from rank_runtime.loop.batches import Epochs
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

PREAMBLE = "import json, multiprocessing, os, signal, subprocess, sys, time\n"


def run_script(project, code, *overrides, expect="succeeded"):
    write_files(project, {"train.py": code})
    (project / "train.py").write_text(PREAMBLE + (project / "train.py").read_text())
    return carry_out(prepare_script(project, *overrides), expect)


@pytest.mark.slow
def test_its_globals_and_a_spawned_child(project):
    code = """
    def double(number):
        return 2 * number

    if __name__ == "__main__":
        print(sys.argv, os.path.relpath(__file__), os.path.isabs(__file__), __spec__, __package__, sorted(dir()))
        print(sys.modules["__main__"].double is double, os.path.relpath(sys.path[0]))
        os.chdir("/")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(double, [21]))
    """
    run = run_script(project, code)

    assert run.log() == subprocess.check_output([sys.executable, "train.py"], cwd=project, text=True)


@pytest.mark.slow
def test_its_children_end_when_it_terminates_them(project):
    code = """
    def end_a_program(**options):
        child = subprocess.Popen(["sleep", "600"], **options)
        child.terminate()
        print(child.wait(60), flush=True)

    def with_a_handler(ready):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        ready.set()
        while True:
            time.sleep(0.1)

    end_a_program(preexec_fn=os.setsid)
    worker = multiprocessing.Process(target=end_a_program)
    worker.start(), worker.join()

    started, is_started = os.pipe()
    if (pid := os.fork()) == 0:
        os.execvp("sleep", ["sleep", "600"])
    os.close(is_started), os.read(started, 1), os.kill(pid, signal.SIGTERM)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)

    worker = multiprocessing.Process(target=with_a_handler, args=[ready := multiprocessing.Event()])
    worker.start(), ready.wait(), worker.terminate(), worker.join()
    print(worker.exitcode)
    """
    assert run_script(project, code).log().split() == ["-15", "-15", "-15", "7"]


@pytest.mark.slow
def test_a_handler_for_another_signal_does_not_turn_its_end_into_a_save(project):
    code = """
    signal.signal(signal.SIGINT, lambda *_: None)
    arrived, wakeup = os.pipe2(0)
    os.set_blocking(wakeup, False), signal.set_wakeup_fd(wakeup)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getppid(), signal.SIGUSR2)
        os.read(arrived, 1)
    """
    run = run_script(project, code)

    assert [outcome.action for outcome in run.outcomes()] == ["finish"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reads", "actions"), [(False, ["requeue"] * 2 + ["fail"]), (True, ["requeue"] * 4 + ["finish"])]
)
def test_one_that_names_a_signal_goes_on_only_if_it_resumes(project, reads, actions):
    code = f"""
    count = int(open("count.txt").read()) if {reads} and os.path.exists("count.txt") else 0
    with open("count.txt", "w") as file:
        file.write(str(count + 1))
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
    if count < 4:
        os.kill(os.getppid(), signal.SIGUSR2)
        while True:
            time.sleep(0.1)
    """
    run = run_script(project, code, "script.signal=USR1", expect="succeeded" if reads else "failed")

    assert [outcome.action for outcome in run.outcomes()] == actions
    assert ("it has written no checkpoint" in warnings_of(run)) is not reads


def test_a_loaders_subclass_gives_its_own_batches():
    class Scaled(DataLoader):
        def __iter__(self):
            return (10 * each for each in super().__iter__())

    def read(num_taken):
        epochs, found = Epochs(Scaled(range(3), batch_size=None), 1, rank=0), []
        with epochs.resumed({"seed": 0, "epoch": 0, "num_taken": num_taken}):
            while epochs.has_next():
                found.append(epochs.take()[1])
        return found

    assert (read(0), read(2)) == ([0, 10, 20], [20])


@pytest.mark.slow
def test_an_exception_under_hydra_main_is_the_headline(project):
    code = """
    import hydra

    @hydra.main(version_base=None)
    def main(_config):
        raise ValueError("planted")

    main()
    """
    failure = run_script(project, code, "job.recovery.max_restarts=0", expect="failed").outcomes()[0].failure

    assert failure.message == "ValueError: planted"
    assert failure.detail.splitlines()[1].endswith("in main")


@pytest.mark.slow
def test_a_runner_logs_shows_a_bar_and_tracks_an_optimizer_with_a_list_from_its_config(project):
    source = """
    import logging, tqdm

    class Runner:
        def __init__(self, optimizer):
            self.model = torch.nn.Linear(2, 1)
            self.optimizer = optimizer(self.model.parameters())

        def run(self):
            logging.getLogger("mine").info("from a logger")
            logging.info("from the module")
            rt.track(model=self.model, optimizer=self.optimizer)
            for step in tqdm.tqdm(rt.steps(3)):
                self.model(torch.randn(2)).sum().backward()
                self.optimizer.step()
    """
    run = train(
        project, source, "+runner.optimizer={_target_:torch.optim.Rprop,_partial_:true,etas:[0.5,1.2]}"
    )

    assert [words for words in ("from a logger", "from the module", "3/3") if words not in run.log()] == []
    assert verdict_on(carry_out(prepare_rerun(run, interrupt_at=0))).answer == "identical"


@pytest.mark.slow
@pytest.mark.parametrize("run_dir", ["runs", "../elsewhere"])
def test_git_answers_for_the_snapshot(project, run_dir):
    def git(*arguments):
        author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *author, *arguments], cwd=project, text=True)

    questions = [
        "rev-parse HEAD",
        "rev-parse --abbrev-ref HEAD",
        "describe --tags --dirty",
        "diff --name-only HEAD",
    ]
    write_files(
        project, {"train.py": f"import os\nfor each in {questions}: os.system('git ' + each)", "notes": "a"}
    )
    git("init", "-q", "-b", "topic/x"), git("add", "."), git("commit", "-qm", "first"), git("tag", "v1")
    (project / "notes").write_text("edited")
    answers = "".join(git(*each.split()) for each in questions)
    run = prepare_script(project, f"job.run_dir={run_dir}")
    git("commit", "-qam", "second"), git("checkout", "-qb", "other")

    assert carry_out(run).log() == carry_out(prepare_rerun(run)).log() == answers
    assert not run.folder.work(0).exists()


@pytest.mark.slow
def test_a_plain_script_has_none_of_torchruns_variables_and_can_still_use_rt(project):
    code = """
    print([name for name in os.environ if "RANK" in name or "WORLD" in name or "MASTER" in name])
    import rank_runtime as rt
    print(rt.context().world_size)
    """
    assert run_script(project, code, "script.plain=true").log() == "[]\n1\n"
    with pytest.raises(BadInput, match="it is for one rank, not 2"):
        prepare_script(project, "script.plain=true", "job.scheduler.ranks_per_node=2")


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        ("source other/bin/activate", True),
        ("conda activate ml", True),
        (f". {sys.prefix}/bin/activate", False),
    ],
)
def test_a_setup_line_that_activates_another_environment_is_warned_of(project, line, warns):
    write_files(project, {"train.py": ""})
    run = prepare_script(project, f"job.scheduler.slurm.setup=['{line}']")

    assert ("job.scheduler.environment" in warnings_of(run)) is warns


TYPED = [
    "--lr",
    "3e-4",
    "${HOME}",
    r"\${x}",
    "a b",
    "???",
    "--json",
    "--help",
    "--",
    "job.seed=1",
    "",
    "1.10",
]


@pytest.mark.slow
def test_a_script_needs_no_config_and_gets_its_arguments_as_typed(shell, project):
    write_files(project, {"train.py": "import json, sys\nprint(json.dumps(sys.argv[1:]))"})
    said = shell.reprise("run", "train.py", "job.seed=3", "--json", "--", *TYPED)
    run = Run(json.loads(said.stdout)["run_dir"])

    assert json.loads(run.log()) == json.loads(carry_out(prepare_rerun(run)).log()) == TYPED
    assert (run.folder.config["job"]["seed"], run.folder.facts.job_path) == (3, "project/default/train")


@pytest.mark.parametrize(
    ("config", "path", "expected"),
    [
        ("script: {file: train.py, args: --a 1}", ("script", "args"), ["--a", "1", "job.seed=5"]),
        ("runner: {_target_: train.Runner}", ("job", "seed"), 5),
    ],
)
def test_after_a_config_they_join_its_arguments_and_a_runner_takes_them_as_overrides(
    project, monkeypatch, capsys, config, path, expected
):
    write_files(project, {"train.py": "", "config.yaml": config})
    monkeypatch.chdir(project)

    assert main(["run", "config.yaml", "--dry-run", "--json", "--", "job.seed=5"]) == 0
    assert json.loads(capsys.readouterr().out)["elements"][0]["config"][path[0]][path[1]] == expected


def test_a_library_that_starts_anew_inside_a_fork_sees_the_ranks_variables(project, tmp_path):
    """LLVM's OpenMP does that, and would otherwise take every core."""
    library = """
        import os
        seen = []
        os.register_at_fork(after_in_child=lambda: seen.append(os.environ.get("OMP_NUM_THREADS")))
    """
    script = """
        import openmp, torch
        assert (openmp.seen[-1], torch.get_num_threads()) == ("1", 1), openmp.seen
    """
    write_files(tmp_path / "installed", {"openmp.py": library})
    write_files(project, {"train.py": script})
    overrides = f"job.env.PYTHONPATH={tmp_path}/installed", "job.scheduler.preload=[openmp]"

    assert carry_out(prepare_script(project, *overrides)).ledger.run_state() == "succeeded"
