"""Runners that time the checkpoints of a gigabyte."""

import mmap
import os
import signal
import statistics
import threading
import time
from pathlib import Path

import psutil
import torch
import torch.distributed.checkpoint as dcp
from inside import gigabyte_model, report

import rank_runtime as rt

NUM_ROUNDS = 5


def _checkpoints() -> Path:
    return Path(rt.context().config.job.metadata.checkpoint_dir).parent


class WholeCost:
    """Each round has a checkpoint of Reprise's and, half a round later, one of `async_save`."""

    def run(self) -> None:
        model, square = gigabyte_model(), torch.rand(256, 256)
        rt.track(model=model)
        half = rt.context().config.job.recovery.checkpoint_every_steps // 2
        times, saving, began = [], None, time.perf_counter()
        for step in rt.steps(2 * half * (NUM_ROUNDS + 1)):
            if step % half == 0:
                assert not saving or saving.done(), "a write outlasts half a round"
            if step % (2 * half) == half and step > half:
                saving = dcp.async_save(model.state_dict(), checkpoint_id=f"peer-{step // half % 4}")
            for _ in range(100):
                square @ square
            times.append(time.perf_counter() - began)
            began = time.perf_counter()
        usual = statistics.median(times[: 2 * half])
        # A fingerprint comes before each step that is a power of two.
        extra = [each - usual if step & (step - 1) else 0 for step, each in enumerate(times)]
        costs = [sum(extra[first : first + half]) for first in range(2 * half, len(times), half)]
        report(ours=costs[::2], peer=costs[1::2])


class Signalled:
    """Each attempt times two writes of as many bytes, and then the way from a signal to the commit."""

    def run(self) -> None:
        model, attempt, peaks = gigabyte_model(), rt.context().attempt, []
        rt.track(model=model)
        notes = Path(os.environ["TIMELINE"])

        def in_use() -> int:
            memory = psutil.Process().memory_info()
            return int(memory.rss - memory.shared)

        def sample() -> None:
            while not is_restored.wait(0.005):
                peaks.append(in_use())

        before, is_restored = in_use(), threading.Event()
        threading.Thread(target=sample).start()
        for number, step in enumerate(rt.steps(10**6)):
            is_restored.set()
            if attempt == NUM_ROUNDS:
                rt.stop()
            elif number > 4 and all(each & (each - 1) for each in range(step, step + 4)):
                self._write_and_signal(step, notes, (max(peaks) - before) / 2**30)

    def _write_and_signal(self, step: int, notes: Path, more: float) -> None:
        if vars(self).setdefault("step", step) != step:
            return
        plain, block = _checkpoints().parents[1] / "plain.bin", mmap.mmap(-1, 64 << 20)
        block.write(os.urandom(len(block)))
        disk_s = []
        for flag in (0, os.O_DIRECT):
            began = time.perf_counter()
            with open(os.open(plain, os.O_WRONLY | os.O_CREAT | flag), "wb", buffering=0) as output:
                for _ in range(16):
                    output.write(block)
                os.fsync(output.fileno())
            disk_s.append(time.perf_counter() - began)
            plain.unlink()
            os.sync()
        with notes.open("a") as file:
            print(step + 1, time.time(), *disk_s, more, file=file)
        os.kill(os.getpid(), signal.SIGUSR2)
