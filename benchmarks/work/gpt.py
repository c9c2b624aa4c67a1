"""Runners that train a GPT on random tokens, in bf16 with fused AdamW."""

import json
import resource
import threading
import time
from pathlib import Path

import torch
from gpt_model import Gpt

import rank_runtime as rt
from rank_runtime.capture.fingerprints.tensors import start_fingerprints
from rank_runtime.capture.trees import leaves


class _Training:
    def __init__(self, model: dict[str, int], num_steps: int) -> None:
        self.num_steps, self.device = num_steps, rt.context().device
        with self.device:
            self.model = Gpt(**model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        rt.track(model=self.model, optimizer=self.optimizer)
        for _ in range(5):
            self.step()

    def step(self) -> torch.Tensor:
        with torch.autocast(self.device.type, torch.bfloat16):
            loss = self.model()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def now(self) -> float:
        """Once the GPU has caught up."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def tensors(self) -> dict[str, torch.Tensor]:
        found = leaves([self.model.state_dict(), self.optimizer.state_dict()])
        return {path: leaf for path, leaf in found.items() if isinstance(leaf, torch.Tensor)}

    def report(self, **figures: object) -> None:
        (rt.context().results_dir / "figures.json").write_text(json.dumps(figures))


class Overhead(_Training):
    def run(self) -> None:
        began = self.now()
        for _ in range(self.num_steps):
            self.step()
        bare_s, bare_bytes, began = self.now() - began, _peak_bytes(), self.now()
        for step in rt.steps(self.num_steps):
            rt.log(loss=self.step())
            if step == self.num_steps - 1:
                loop_s = self.now() - began
        began = self.now()
        start_fingerprints(self.tensors())()
        fingerprint_s = self.now() - began
        # Two more fingerprints follow the last step, and the final checkpoint, which is left out, lies between them.
        ours_s = loop_s + 2 * fingerprint_s
        self.report(
            bare_s=bare_s, ours_s=ours_s, fingerprint_s=fingerprint_s, more_bytes=_peak_bytes() - bare_bytes
        )


class Checkpoints(_Training):
    def run(self) -> None:
        job = rt.context().config.job
        every, folder = job.recovery.checkpoint_every_steps, Path(job.metadata.checkpoint_dir).parent
        stalls, step_ended = [], 0.0
        for step in rt.steps(self.num_steps):
            if step and step % every == 0:
                stalls.append(self.now() - step_ended)
                for thread in threading.enumerate():  # A real interval is longer than a write.
                    if thread.name == "reprise-checkpoint":
                        thread.join()
                assert (folder / f"step-{step:09}").exists(), "the temporary folder needs 32 GB"
            self.step()
            step_ended = self.now()
        self.report(ours=stalls, peer=self._pinned_copies())

    def _pinned_copies(self) -> list[float]:
        tensors = self.tensors().values()
        buffers = [torch.empty_like(each, device="cpu", pin_memory=each.is_cuda) for each in tensors]
        times = []
        for _ in range(3):
            began = self.now()
            for buffer, tensor in zip(buffers, tensors, strict=True):
                buffer.copy_(tensor, non_blocking=True)
            times.append(self.now() - began)
        return times


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
