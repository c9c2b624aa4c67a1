"""What Reprise takes of a login node while nobody looks."""

import time
from collections.abc import Iterator
from contextlib import suppress

import psutil

from benchmarks.lab import Lab
from benchmarks.rows import Row
from tests.support.prefect_api import PrefectApi
from tests.support.user import Run
from tests.support.waiting import wait_for

_NIGHT_H = 8


def _processes(home: str) -> list[psutil.Process]:
    found = ((each, each.info["environ"] or {}) for each in psutil.process_iter(["environ"]))
    return [each for each, env in found if env.get("REPRISE_HOME") == home and "SLURM_JOB_ID" not in env]


def _use(home: str) -> tuple[float, float]:
    """Return the CPU seconds so far, those of ended children included, and the MB of memory, shared pages once."""
    cpu_s = memory = 0.0
    for each in _processes(home):
        with suppress(psutil.Error):
            cpu_s, memory = cpu_s + sum(each.cpu_times()[:4]), memory + each.memory_full_info().pss
    return cpu_s, memory / 2**20


def _watch(home: str, seconds: float) -> tuple[float, float]:
    """Return the share of a core, and the memory at the end."""
    before = _use(home)[0]
    time.sleep(seconds)
    return (_use(home)[0] - before) / seconds, _use(home)[1]


def login_node(lab: Lab) -> Iterator[Row]:
    shell = lab.project("short.Night")
    home = str(shell.cwd.with_name("home"))
    shell = shell.with_(REPRISE_HOME=home, PREFECT_HOME=f"{home}-prefect", REPRISE_SLEEP_AFTER_S="20")
    shell.reprise("init")
    try:
        api = PrefectApi(shell.json("up"))
        wait_for(lambda: len(_processes(home)) == 2, "the server to end", every_s=1)
        asleep, least = _watch(home, 60)
        before, began = _use(home)[0], time.monotonic()
        api.trigger(config="config.yaml")
        waking_s = time.monotonic() - began
        (run := Run.appearing_in(shell.cwd / "runs")).wait_for_step(1)
        time.sleep(300)  # By then the flow has slowed its looks.
        start_s, (training, most) = _use(home)[0] - before, _watch(home, 240)
        shell.reprise("cancel", run.root)
    finally:
        shell.reprise("down")
    day_s = start_s + 3600 * (_NIGHT_H * training + (24 - _NIGHT_H) * asleep)
    yield Row("asleep: CPU", "% of a core", [100 * asleep])
    yield Row("asleep: memory", "MB", [least])
    yield Row("the first answer after that", "s", [waking_s])
    yield Row("while a nightly trains: CPU", "% of a core", [100 * training])
    yield Row("while a nightly trains: memory", "MB", [most])
    yield Row(f"a day with a nightly of {_NIGHT_H} hours, from those", "CPU-minutes", [day_s / 60])
