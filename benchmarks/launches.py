"""Whole commands on Slurm."""

import os
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.lab import Lab, in_turn, seconds
from benchmarks.rows import Row
from tests.support.user import Run, Shell, finish
from tests.support.waiting import free_ports


def _timeline(shell: Shell) -> list[list[str]]:
    return [line.split() for line in Path(shell.env["TIMELINE"]).read_text().splitlines()]


def long_sweep(lab: Lab) -> Iterator[Row]:
    def timed(num_files: int) -> tuple[float, Run]:
        shell = lab.project(num_array_jobs=1000, max_parallel=2)
        for number in range(num_files):
            (folder := shell.cwd / f"package{number // 500}/part{number // 20}").mkdir(
                parents=True, exist_ok=True
            )
            (folder / f"asset{number}.txt").write_text(os.urandom(20_000).hex())
        shell.reprise("run", "config.yaml")
        run = Run.appearing_in(shell.cwd / "runs")
        assert len(_timeline(shell)) == 1000
        return time.time(), run

    began, (ended, run) = time.time(), timed(0)
    peer = lab.project()
    peer_s = seconds(lambda: peer.call("python", "submit.py", 128, 1)) * 1000 / 128
    yield Row("1,000 short elements", "s", [ended - began], "submitit, from 128 jobs", [peer_s])
    left = sum(len(folders) + len(files) for _, folders, files in os.walk(run.root))
    yield Row("1,000 short elements: files and folders that each leaves", "", [left / 1000])
    large_ended, large = timed(5000)
    ratio = (large_ended - large.folder.facts.created) / (ended - run.folder.facts.created)
    yield Row("the same with 5,000 files of 200 MB, from the snapshot on", "times as long", [ratio])


def two_nodes(lab: Lab) -> Iterator[Row]:
    def timed(*command: object) -> float:
        shell = lab.project(num_array_jobs=32, num_nodes=2, max_parallel=2)
        elapsed = seconds(lambda: shell.call(*command))
        assert len(_timeline(shell)) == 64
        return elapsed

    ours, peer = timed("reprise", "run", "config.yaml"), timed("python", "submit.py", 32, 2)
    yield Row("32 short elements of 2 nodes", "s", [ours], "submitit", [peer])


def packing(lab: Lab) -> Iterator[Row]:
    def timed(**scheduler: int) -> float:
        shell = lab.project("short.Waiting", num_array_jobs=4, **scheduler)
        return seconds(lambda: shell.reprise("run", "config.yaml"))

    ours, peer = in_turn(lambda: timed(elements_per_job=4), lambda: timed(max_parallel=1), 1)
    yield Row("4 elements that wait for 90 s, in one job", "s", ours, "one after another", peer)


def hydra_sweep(lab: Lab) -> Iterator[Row]:
    def timed(launcher: str) -> float:
        shell = lab.project()
        keys = [f"hydra/launcher={launcher}", "hydra.launcher.array_parallelism=2", "+number=range(64)"]
        elapsed = seconds(lambda: shell.call("python", "app.py", "-m", *keys))
        assert len(_timeline(shell)) == 64
        return elapsed

    ours, peer = in_turn(lambda: timed("reprise"), lambda: timed("submitit_slurm"), 3)
    yield Row("64 short Hydra jobs", "s", ours, "hydra-submitit-launcher", peer)


def first_step(lab: Lab) -> Iterator[Row]:
    def timed(*command: object) -> float:
        shell = lab.project()
        began = time.time()
        shell.call(*command)
        return float(_timeline(shell)[0][0]) - began

    ours, peer = in_turn(
        lambda: timed("reprise", "run", "config.yaml"), lambda: timed("python", "submit.py", 1, 1), 5
    )
    yield Row("command to first step", "s", ours, "submitit", peer)


def restart(lab: Lab) -> Iterator[Row]:
    def gaps(shell: Shell) -> list[float]:
        times = [float(at) for _, at in _timeline(shell)]
        return [step - kill for kill, step in zip(times[1::2], times[2::2], strict=True)]

    ours = lab.project("killed.ForReprise", ranks_per_node=2)
    ours.reprise(
        "run", "config.yaml", "job.recovery.max_restarts=5", "job.recovery.checkpoint_every_steps=10"
    )
    peer = lab.project()
    options = [
        "--nproc-per-node=2",
        "--max-restarts=5",
        "--master-addr=127.0.0.1",
        f"--master-port={free_ports(1)[0]}",
    ]
    peer.call("torchrun", *options, "killed.py", under=["srun", "--cpus-per-task=2"])
    yield Row("SIGKILL to the next step", "s", gaps(ours), "torchrun", gaps(peer))


def scaling(lab: Lab) -> Iterator[Row]:
    for num_elements in (100, 1000):
        shell = lab.project(num_array_jobs=num_elements, max_parallel=2)
        counter = shell.cwd.with_name("squeue")
        counter.write_text(f'#!/bin/sh\necho "$@" >> "$0.calls"\nexec {shutil.which("squeue")} "$@"\n')
        counter.chmod(0o755)
        began, peak = time.perf_counter(), 0
        command = shell.with_(PATH=f"{counter.parent}:{os.environ['PATH']}").start(
            "reprise", "run", "config.yaml", "--json"
        )
        run = Run.appearing_in(shell.cwd / "runs")
        with ThreadPoolExecutor() as pool:
            ending = pool.submit(finish, command)
            while not wait([ending], timeout=0.5).done:
                with suppress(psutil.Error):
                    peak = max([peak, *(flow.memory_info().rss for flow in run.flows())])
        elapsed = time.perf_counter() - began
        ending.result()
        num_calls = len(counter.with_suffix(".calls").read_text().splitlines())
        yield Row(f"{num_elements:,} elements: time", "s", [elapsed])
        yield Row(f"{num_elements:,} elements: the flow's memory", "MB", [peak / 2**20])
        yield Row(f"{num_elements:,} elements: `squeue` calls", "a second", [num_calls / elapsed])
