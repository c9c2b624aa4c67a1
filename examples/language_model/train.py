"""Train a byte-level language model on Python's own manual, one learning rate per element."""

import json
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch

import rank_runtime as rt
from examples.language_model.model import ByteTransformer, bits_per_byte


def load_text() -> tuple[torch.Tensor, torch.Tensor]:
    """The text to train on, and the last twentieth, which is held out."""
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    text = torch.tensor(list("\n\n".join(paragraphs).encode()))
    cut = len(text) * 19 // 20
    return text[:cut], text[cut:]


@dataclass
class Trainer:
    model: dict
    learning_rates: list[float]
    num_steps: int
    batch_size: int

    def run(self) -> None:
        ctx = rt.context()
        model = ByteTransformer(**self.model).to(ctx.device)
        lr = self.learning_rates[ctx.element % len(self.learning_rates)]
        optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
        ddp = rt.data_parallel(model)
        windows = load_text()[0].unfold(0, self.model["context"] + 1, 1)
        torch.manual_seed(ctx.rank_seed)
        rt.track(model=model, optimizer=optimizer)

        for step in rt.steps(self.num_steps):
            batch = windows[torch.randint(len(windows), (self.batch_size,))].to(ctx.device)
            loss = bits_per_byte(ddp, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rt.log(loss=loss, lr=lr)
            if step % 25 == 0:
                print(f"step {step}: {loss.item():.2f} bits per byte")

        if ctx.rank == 0:
            torch.save(model.state_dict(), ctx.results_dir / f"model-{ctx.element}.pt")


class HeldOutReport:
    def reduce(self) -> None:
        ctx = rt.context()
        if ctx.rank != 0:
            return
        runner = ctx.config.runner
        model = ByteTransformer(**runner.model).eval()
        windows = load_text()[1].unfold(0, runner.model.context + 1, runner.model.context)
        scores = []
        for element in ctx.elements:
            model.load_state_dict(torch.load(ctx.results_dir / f"model-{element}.pt", map_location="cpu"))
            with torch.no_grad():
                bits = bits_per_byte(model, windows).item()
            rate = runner.learning_rates[element % len(runner.learning_rates)]
            scores.append({"element": element, "learning_rate": rate, "bits_per_byte": bits})
            print(f"element {element} (lr {rate}): {bits:.2f} held-out bits per byte")
        rt.log(held_out_bits=min(score["bits_per_byte"] for score in scores))
        (ctx.results_dir / "held_out.json").write_text(json.dumps(scores, indent=1))
