import json
import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest

from rank_runtime.record.entries import Note
from rank_runtime.record.files import read_json
from tests.support.faulty import Trial
from tests.support.user import Run, Shell
from tests.support.waiting import free_ports, wait_for
from tests.support.wandb_server import WandbServer

ONE_RANK = ["job.scheduler.num_nodes=1", "job.scheduler.ranks_per_node=1"]


def states(report):
    return {check["name"]: check["state"] for check in report["checks"]}


@pytest.mark.long
def test_from_an_empty_folder_to_a_nightly_run_on_nodes_that_are_other_hosts(
    distant_cluster, project, tmp_path, monkeypatch
):
    cluster, login = distant_cluster
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    homes = {"REPRISE_HOME": str(tmp_path / "home"), "PREFECT_HOME": str(tmp_path / "prefect")}
    shell = Shell(project, cluster.env | homes, host=login)
    assert shell.json("init")["kept"] == []
    (project / "trainer.py").write_text(
        (project / "trainer.py")
        .read_text()
        .replace(
            "        if ctx.rank == 0:",
            f"        while not __import__('os').path.exists('{tmp_path}/go'): __import__('time').sleep(0.2)\n"
            "        if ctx.rank == 0:",
        )
    )
    assert shell.json("init")["written"] == []
    try:
        found = states(shell.json("doctor", "train.yaml"))
        assert shell.json("up")["deployments"] == ["bisect/nightly", "reproduce/nightly", "train/nightly"]
        two_nodes = json.dumps(["job.scheduler.num_nodes=2"])
        shell.call("prefect", "deployment", "run", "train/nightly", "-p", f"overrides={two_nodes}")
        run = Run.appearing_in(project / "runs")
        scheduler = wait_for(
            lambda: run.folder.dask_connection_file.exists() and read_json(run.folder.dask_connection_file),
            "Dask",
        )
        assert "127.0.0.1" not in scheduler["scheduler"]
        port = scheduler["scheduler"].rpartition(":")[2]

        def peers():
            listing = subprocess.check_output(
                [*login.enter, "ss", "-Htn", "state", "established", f"sport = :{port}"]
            )
            return {line.split()[-1].rpartition(b":")[0] for line in listing.splitlines()}

        wait_for(lambda: len(peers()) == 2, "the flow's client and a worker on another host")
        (tmp_path / "go").touch()
        wait_for(lambda: not run.flows(), "the flow to end")
    finally:
        shell.reprise("down")

    assert {name for name, state in found.items() if state != "ok"} == {"partition", "bucket", "W&B"}
    assert {
        "partition",
        "request",
        "shared folder",
        "interpreter",
        "way to Dask",
    } < found.keys()
    assert (run.ledger.run_state(), run.ledger.get(Note, "route")) == ("succeeded", None)
    assert run.metrics(rank=1)[-1]["values"]["val_loss"] < 0.05


def test_doctor_names_each_fault_with_its_fix(slurm, shell, s3):
    trial, nobody = Trial(shell), f"http://127.0.0.1:{free_ports(1)[0]}"
    faults = [
        "+reducer._target_=trainer.Reducer",
        "job.scheduler.reducer.slurm.cpus_per_task=64",
        "job.scheduler.rank_prefix=[env,PYTHONHOME=/nowhere]",
        # The probe then finds nobody where the Dask scheduler would listen.
        f"""job.scheduler.slurm.setup=['sed -i -E "/.port.:/s/[0-9]+/{free_ports(1)[0]}/" asked.json']""",
        *("job.store.url=s3://no-such-bucket", f"job.store.credentials={s3.credentials}"),
        *("job.wandb.mode=online", f"job.wandb.base_url={nobody}", "job.wandb.timeout_s=10"),
    ]
    report = shell.json("doctor", "config.yaml", *trial.overrides, *faults, code=1)

    assert {name: state for name, state in states(report).items() if state != "ok"} == {
        **dict.fromkeys(["reducer's request", "interpreter", "bucket", "W&B"], "failed"),
        "way to Dask": "warning",
        "partition": "skipped",
    }
    assert all(check["fix"] for check in report["checks"] if check["state"] not in ("ok", "skipped"))
    assert (slurm.queue(), list((trial.project / "runs").iterdir())) == ({}, [])


def test_doctor_finds_a_folder_that_the_nodes_do_not_share(slurm, shell, s3):
    trial = Trial(shell)
    trial.wrap("sbatch", 'sed -i "s|^cd |cd /not-mounted|" "$2"; exec "$REAL" "$@"')
    store = s3.overrides()
    with WandbServer() as server:
        online = ["job.wandb.mode=online", f"job.wandb.base_url={server.url}", "job.wandb.timeout_s=120"]
        found = states(trial.shell.with_(WANDB_API_KEY="k" * 40).json("doctor", *store, *online, code=1))
        server.shutdown()

    assert (found["shared folder"], found["bucket"], found["W&B"]) == ("failed", "ok", "ok")
    assert not s3.listing(store[0].partition("=")[2])


def test_a_terminal_gets_a_live_table_and_no_chatter(shell):
    trial, (ours, theirs) = Trial(shell), pty.openpty()
    trial.crawl()
    words = ["run", "config.yaml", *trial.overrides, *ONE_RANK, "job.scheduler.mode=local"]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "140"}
    command = subprocess.Popen(
        [*shell.prefix, shell.bin_folder / "reprise", *words],
        cwd=shell.cwd,
        env=env,
        stdout=theirs,
        stderr=theirs,
    )
    os.close(theirs)
    shown = ""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while piece := terminal.read(4096):
            shown += piece.decode(errors="replace")
            if re.search(r"running.*#\.+ 1\d/60", shown):
                trial.hurry()

    run_id = Run.appearing_in(trial.project / "runs").root.name
    assert command.wait() == 0
    assert re.search(r"running.*#\.+ 1\d/60", shown)
    assert re.search(r"60/60 +loss \d", shown)
    assert "Goodput" in shown
    assert shown.endswith(f"Repeat it with: reprise rerun {run_id}\r\n")
    assert not re.search(r"INFO|Task run|distributed\.", shown)
