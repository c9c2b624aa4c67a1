"""Runners that time parts of Reprise from inside a rank."""

import json
import os
import threading
import time
from itertools import pairwise
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import rank_runtime as rt
from examples.language_model.model import ByteTransformer, bits_per_byte
from rank_runtime.capture.state.leaves import memory_of
from rank_runtime.capture.state.reachable import Reachable
from rank_runtime.capture.state.walk import Scope

NUM_ROUNDS = 5
STEPS_A_ROUND = 10_000


def report(**figures: list[float]) -> None:
    if rt.context().rank == 0:
        (rt.context().results_dir / "figures.json").write_text(json.dumps(figures))


class EmptySteps:
    """Measures Reprise's CPU time per step, on empty steps with the example's model tracked."""

    def run(self) -> None:
        model = ByteTransformer(context=32, width=64, num_layers=2, dropout=0.1)
        optimizer, ddp = torch.optim.AdamW(model.parameters()), rt.data_parallel(model)
        example_s = []
        for _ in range(50):
            began = time.process_time()
            loss = bits_per_byte(ddp, torch.randint(256, (16, 33)))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            example_s.append(time.process_time() - began)
        rt.track(model=model, optimizer=optimizer)
        dist.barrier()
        marks = []
        for step in rt.steps(NUM_ROUNDS * STEPS_A_ROUND + 1):
            if step % STEPS_A_ROUND == 0:
                marks.append(time.process_time())
            rt.log(loss=loss)
        report(
            ours=[(end - start) / STEPS_A_ROUND for start, end in pairwise(marks)],
            example=example_s[10:],
        )


class Endless:
    """Runs short steps until it is stopped."""

    def run(self) -> None:
        rt.track(model=torch.nn.Linear(64, 64))
        for _ in rt.steps(10**9):
            time.sleep(0.01)


def gigabyte_model() -> torch.nn.Module:
    """Return a model of 2**30 bytes that is the same on every rank."""
    return torch.nn.ParameterList(torch.nn.Parameter(torch.randn(2**22)) for _ in range(64))


class LargeState:
    """Times 0.1 s steps in a bare loop and in `rt.steps`, with a gigabyte of state tracked."""

    def run(self) -> None:
        def step() -> None:
            end = time.thread_time() + 0.1
            while time.thread_time() < end:
                pass

        rt.track(model=gigabyte_model())
        began = time.perf_counter()
        for _ in range(210):
            step()
        bare_s, began = time.perf_counter() - began, time.perf_counter()
        for _ in rt.steps(210):
            step()
        loop_s = time.perf_counter() - began
        report(bare=[bare_s], loop=[loop_s], loop_ended_at=[time.time()])


class SharedState:
    """Measures the memory that checkpoints add over all ranks, not counting what is mapped from files."""

    def run(self) -> None:
        def in_use() -> int:
            processes = [psutil.Process(pid) for pid in pids]
            return sum(each.memory_info().rss - each.memory_info().shared for each in processes)

        def keep_sampling() -> None:
            while True:
                samples.append(in_use())
                time.sleep(0.02)

        rt.track(model=gigabyte_model())
        everyone = [torch.tensor(0) for _ in range(dist.get_world_size())]
        dist.all_gather(everyone, torch.tensor(os.getpid()))
        pids = list(map(int, everyone))
        samples = [in_use()]
        if dist.get_rank() == 0:
            threading.Thread(target=keep_sampling, daemon=True).start()
        for _ in rt.steps(12):
            time.sleep(0.1)
        report(more_bytes=[max(samples) - samples[0]])
        dist.barrier()


class LargeCheckpoints:
    """Times the stall for a checkpoint of a gigabyte, and a plain `torch.save` of the same model."""

    def run(self) -> None:
        model = gigabyte_model()
        rt.track(model=model)
        checkpoints = Path(rt.context().config.job.metadata.checkpoint_dir).parent
        every = rt.context().config.job.recovery.checkpoint_every_steps
        stalls, saves, step_ended = [], [], 0.0
        for step in rt.steps(every * NUM_ROUNDS + 1):
            if step and step % every == 0:
                stalls.append(time.perf_counter() - step_ended)
                while not (checkpoints / f"step-{step:09}").exists():
                    time.sleep(0.05)
                began = time.perf_counter()
                torch.save(model.state_dict(), "plain.pt")
                saves.append(time.perf_counter() - began)
                Path("plain.pt").unlink()
            time.sleep(0.3)
            step_ended = time.perf_counter()
        report(ours=stalls, peer=saves)


class Paths(torch.utils.data.Dataset):
    def __init__(self) -> None:
        self.paths = [f"/data/images/{number % 1000}/{number}.jpg" for number in range(10**6)]


class LargeWalk:
    """Times the walk of one checkpoint."""

    def run(self) -> None:
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(1000)))
        roots = {"model": model, "data": Paths()}
        elsewhere = {memory_of(each): name for name, each in model.state_dict().items()}
        reachable = Reachable(lambda: roots, Scope(os.getcwd()))
        reachable.mark_start(elsewhere)
        times = []
        for _ in range(NUM_ROUNDS):
            began = time.perf_counter()
            reachable.save(elsewhere).stored()
            times.append(time.perf_counter() - began)
        report(ours=times)
