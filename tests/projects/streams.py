"""`train.py LOOP DATA WORKERS [STEP...]`: training on a stream, with a preemption after each so many steps."""

import json
import os
import random
import signal
import sys
import tempfile
import threading

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

LOOP, DATA, WORKERS = sys.argv[1], sys.argv[2], int(sys.argv[3])
LENGTH, EPOCHS = int(os.environ.get("LENGTH", 600)), 2
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def sample(number):
    os.write(int(os.environ["NOTES"]), b".")
    return {"x": torch.tensor([number / LENGTH, random.random(), torch.rand(()).item() * (not WORKERS)])}


class Numbers(IterableDataset):
    """The last worker's share is the shortest."""

    position, epoch = 0, 0

    def __iter__(self):
        info = get_worker_info()
        own = range(LENGTH) if not info else range(info.id, LENGTH if info.id == 0 else LENGTH // 3, WORKERS)
        while self.position < len(own):
            self.position += 1
            yield sample(own[self.position - 1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Incomplete(Numbers):
    """Its state leaves out a sample that it has read ahead."""

    def __iter__(self):
        held = None
        for each in super().__iter__():
            if held:
                yield held
            held = each


class Indexed(Dataset):
    __getitem__ = staticmethod(sample)

    def __len__(self):
        return LENGTH


def rows(shards):
    for shard in shards:
        yield from ({"number": each} for each in range(shard, LENGTH, 6))


def new_dataset():
    if DATA.startswith("hf"):
        import datasets

        stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": list(range(6))})
        stream = stream.shuffle(seed=1, buffer_size=4) if "shuffled" in DATA else stream
        return stream.map(lambda row: sample(row["number"]), remove_columns=["number"])
    if DATA == "incomplete":
        return Incomplete()
    return Indexed() if "indexed" in DATA else Numbers()


def new_loader():
    if "torchdata" in DATA:
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(new_dataset(), 2, shuffle="indexed" in DATA or None, num_workers=WORKERS)
    return DataLoader(new_dataset(), 2, num_workers=WORKERS)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(3, 1))

    def forward(self, x):
        os.environ["STEPS"] = str(int(os.environ.get("STEPS", 0)) + 1)
        if [os.environ["STEPS"]] == sys.argv[4:][ATTEMPT:][:1]:
            os.kill(os.getpid(), signal.SIGTERM)
            threading.Event().wait(0.6 * (os.environ["WORLD_SIZE"] != "1"))
        return {"loss": (self.layers(x) - x.sum(1, True)).square().mean()}


def plain():
    loader, optimizer = new_loader(), torch.optim.SGD(model.parameters(), 0.001)
    for _ in range(EPOCHS):
        for batch in loader:
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()


def rt():
    runtime, optimizer = __import__("rank_runtime"), torch.optim.SGD(model.parameters(), 0.001)
    runtime.track(model=model, optimizer=optimizer)
    for _, _, batch in runtime.batches(new_loader(), EPOCHS):
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


def lightning():
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

    (module := Module()).net = model
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(accelerator="cpu", max_epochs=EPOCHS, **quiet).fit(module, new_loader())


def trainer():
    from transformers import Trainer, TrainingArguments

    options = {"save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}
    num_steps = LENGTH // int(os.environ.get("WORLD_SIZE", 1))
    settings = TrainingArguments(
        "out",
        per_device_train_batch_size=2,
        use_cpu=True,
        max_steps=num_steps,
        dataloader_num_workers=WORKERS,
        learning_rate=0.001,
        **options,
    )
    Trainer(model, settings, train_dataset=new_dataset()).train()


if __name__ == "__main__":
    notes = os.open(tempfile.gettempdir(), os.O_TMPFILE | os.O_WRONLY | os.O_APPEND)
    os.environ["NOTES"] = str(notes)
    random.seed(0)
    torch.manual_seed(0)
    model = Net()
    try:
        globals()[LOOP]()
    finally:
        print(f"samples made: {os.fstat(notes).st_size}, steps: {os.environ.get('STEPS')}")
    with open("result.json", "w") as file:
        json.dump([each.tolist() for each in model.parameters()], file)
