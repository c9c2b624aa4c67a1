"""Each element follows its entry in $PLAN, which no record knows of: where to differ, and when to be cut off."""

import argparse
import json
import os
import pickle
import signal
import time
from pathlib import Path

import numpy as np
import torch

import rank_runtime as rt

NUM_STEPS = 9


class Statistics:
    def __init__(self):
        self.state = {"mean": np.zeros(50), "count": 0, "names": ["a"] * 40}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def flip_a_bit(values, index):
    bits = values.detach().numpy() if isinstance(values, torch.Tensor) else values
    bits.reshape(-1).view(np.uint8)[index % bits.size * bits.itemsize] ^= 1


class Trainer:
    def run(self):
        ctx = rt.context()
        self.plan = plan = json.loads(os.environ.get("PLAN", "{}")).get(str(ctx.element), {})
        model = torch.nn.ModuleDict({"body": torch.nn.Linear(4, 4), "time_embed": torch.nn.Linear(4, 4)})
        optimizer = torch.optim.Adam(model.body.parameters())
        statistics, generator = Statistics(), torch.Generator().manual_seed(1)
        rt.track(model=model, optimizer=optimizer, statistics=statistics, generator=generator)
        state = rt.state(best=1.0, average=torch.ones(5), losses=[0.5] * 40, saved_to=str(ctx.results_dir))
        changes = {
            "weight": lambda: flip_a_bit(model.time_embed.weight, plan["index"]),
            "array": lambda: flip_a_bit(statistics.state["mean"], plan["index"]),
            "count": lambda: statistics.state.update(count=1),
            "names": lambda: statistics.state["names"].insert(plan["index"] % 40, "b"),
            "rate": lambda: optimizer.param_groups[0].update(eps=1.0000001e-8),
            "generator": lambda: torch.rand(1, generator=generator),
            "global generator": np.random.rand,
            "plain value": lambda: setattr(state, "best", np.nextafter(1.0, 2).item()),
            "tensor in rt.state": lambda: flip_a_bit(state.average, plan["index"]),
            "list": lambda: state.losses.insert(plan["index"] % 40, state.losses.pop() + 1e-16),
        }
        for step in rt.steps(NUM_STEPS):
            if step == plan.get("cut_at") and ctx.attempt == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            loss = model.body(torch.randn(2, 4)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            here = plan.get("place") if step == plan.get("step") else None
            changes.get(here, lambda: None)()
            rt.log(loss=loss.item() + 1e-15 * (here == "metric"), step_time=time.time())
            rt.log(note=f"{ctx.results_dir}{'!' * (here == 'text')}")
        self.write_files(ctx)

    def values(self, place):
        values = torch.arange(1.0, 20.0)
        if self.plan.get("place") == place:
            flip_a_bit(values, self.plan["index"])
        return values

    def write_files(self, ctx):
        results = ctx.results_dir / f"of-{ctx.element}"
        dated = Path(time.strftime("outputs/%Y-%m-%d/%H-%M-%S"))
        for folder in (results, dated):
            folder.mkdir(parents=True, exist_ok=True)
        arguments = argparse.Namespace(out=str(results), lr=self.values("argument").tolist())
        torch.save({"args": arguments, "w": self.values("beside objects")}, results / "full.pt")
        torch.save({"time_embed": self.values("result")}, results / "runtime.pt")
        torch.save(self.values("own checkpoint"), Path(ctx.config.job.metadata.checkpoint_dir, "last.pt"))
        (dated / "out.json").write_text(json.dumps([str(dated.absolute()), self.values("json").tolist()]))
        Path("out.pkl").write_bytes(pickle.dumps([os.getcwd(), self.values("pickle").numpy()]))
        Path("out.csv").write_text(",".join(map(repr, self.values("csv").tolist())))
        if self.plan.get("place") == "extra file":
            Path("extra").write_text("!")
