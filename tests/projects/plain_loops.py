"""Training scripts that know nothing of Reprise, in the shapes that people give them."""

import textwrap

# The faults are counted in the environment, since a variable would be restored with the rest.
HELPERS = """
import argparse, collections, copy, hashlib, itertools, json, os, random, signal, threading, time
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

RANK = int(os.environ.get("RANK", 0))

def fault(*_):
    os.environ["STEPS"] = str(int(os.environ.get("STEPS", 0)) + 1)
    planned = os.environ.get("FAULTS", "").split()[int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):][:1]
    name, _, step = "".join(planned).partition("@")
    if step == os.environ["STEPS"] and RANK == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        for thread in threading.enumerate():
            if thread.name == "reprise-checkpoint":
                thread.join()
        os.kill(os.getpid(), signal.Signals["SIG" + name])
        time.sleep(0.6 * bool(RANK))

register_optimizer_step_post_hook(fault)
torch.set_num_threads(1)
for seed in (random.seed, np.random.seed, torch.manual_seed):
    seed(RANK)

class Points(Dataset):
    def __init__(self, size=28):
        self.points = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
    def __len__(self):
        return len(self.points)
    def __getitem__(self, index):
        return self.points[index] + 0.1 * torch.randn(4) * random.random(), self.points[index].sum(0, True).sin()

def collate(rows):
    columns = []
    for column in zip(*rows):
        columns.append(torch.stack(column))
    return columns

def new_loader(**options):
    return DataLoader(Points(), 4, shuffle=True, collate_fn=collate, **options)

def new_model():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))

def new_pair():
    model = new_model()
    return model, torch.optim.Adam(model.parameters(), 0.01)

def step(model, optimizer, batch):
    loss = F.mse_loss(model(batch[0]), batch[1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()

def report(*things):
    tensors = [t for each in things if isinstance(each, nn.Module) for t in each.state_dict().values()]
    digest = hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest()
    rest = [each for each in things if not isinstance(each, nn.Module)]
    if RANK == 0:
        with open("result.json", "w") as file:
            json.dump([digest, rest, torch.rand(1).item(), random.random()], file)
"""

_SCRIPTS = {
    "while at module level with a batch drawn ahead": """
        model, optimizer = new_pair()
        scaler, data, log = torch.amp.GradScaler("cpu"), Points().points, open("log.txt", "w")
        def get_batch():
            x = data[torch.randint(28, (4,))]
            return x, x.sum(1, True)
        X, Y = get_batch()
        iteration, best = 0, 1e9
        while True:
            for group in optimizer.param_groups:
                group["lr"] = 0.01 / (1 + iteration)
            for micro in range(2):
                with torch.autocast("cpu"):
                    logits = model(X)
                    loss = F.mse_loss(logits, Y) / 2
                X, Y = get_batch()
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            print(iteration, loss.item(), file=log)
            if loss.item() < best:
                best = loss.item()
                torch.save(model.state_dict(), "best.pt")
            iteration += 1
            if iteration == 30:
                break
        log.close()
        report(model, best)
    """,
    "two functions, a logging generator, meters and patience": """
        class Meters:
            def __init__(self):
                self.values = collections.defaultdict(lambda: collections.deque(maxlen=3))
            def log_every(self, items):
                index = 0
                for item in items:
                    yield item
                    print(index, self.values["loss"][-1])
                    index += 1
        def train_one_epoch(model, optimizer, loader, ema):
            meters, total = Meters(), 0
            for index, batch in enumerate(meters.log_every(loader)):
                total += (loss := step(model, optimizer, batch)) * index
                meters.values["loss"].append(loss)
                for mine, its in zip(ema.parameters(), model.parameters()):
                    mine.data.lerp_(its.data, 0.1)
            return total + sum(meters.values["loss"])
        def main():
            model, optimizer = new_pair()
            os.makedirs("out")
            ema, loader, held_out = copy.deepcopy(model), new_loader(num_workers=2), new_loader()
            scheduler, best, waited = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), 1e9, 0
            for epoch in range(4):
                total = train_one_epoch(model, optimizer, loader, ema)
                scheduler.step()
                score = sum(ema(x).sum().item() for x, _ in held_out)
                best, waited = (score, 0) if score < best else (best, waited + 1)
                with open("out/log.txt", "a") as file:
                    print(epoch, total, score, file=file)
            report(model, ema, best, waited)
        main()
    """,
    "a method, tqdm and persistent workers": """
        class Trainer:
            def __init__(self):
                self.model, self.optimizer = new_pair()
                self.loader, self.epoch, self.losses = new_loader(num_workers=1, persistent_workers=True), 0, []
            def fit(self):
                while self.epoch < 4:
                    self.epoch += 1
                    for batch in (bar := tqdm(self.loader)):
                        self.losses.append(step(self.model, self.optimizer, batch) * self.epoch)
                        bar.set_description(str(self.losses[-1]))
        (trainer := Trainer()).fit()
        report(trainer.model, trainer.losses)
    """,
    "next on an iterator that is made again": """
        (model, optimizer), loader = new_pair(), new_loader()
        batches = iter(loader)
        for _ in range(30):
            try:
                batch = next(batches)
            except StopIteration:
                batches = iter(loader)
                batch = next(batches)
            step(model, optimizer, batch)
        report(model)
    """,
    "next on generators": """
        def cycle(loader):
            while True:
                for batch in loader:
                    yield batch
        def weights():
            position = 0
            while True:
                for each in torch.rand(5):
                    position += 1
                    yield each.item() + position / 100
        def main():
            model, optimizer = new_pair()
            batches, factors = cycle(new_loader(num_workers=1)), weights()
            for _ in tqdm(range(30)):
                x, y = next(batches)
                step(model, optimizer, (x * next(factors), y))
            report(model)
        main()
    """,
    "two optimizers and a critic's loop": """
        (maker, making), (critic, judging) = new_pair(), new_pair()
        for epoch in range(2):
            for x, y in new_loader():
                made = maker(x)
                for _ in range(2):
                    step(critic, judging, (x, made.detach() + torch.randn(4, 1)))
                making.zero_grad()
                (made * critic(x).detach()).mean().backward()
                for each in [making]:
                    each.step()
        report(maker, critic)
    """,
    "a replay buffer and an environment": """
        class World:
            def __init__(self):
                self.random, self.place = np.random.default_rng(0), np.zeros(4, "f")
            def step(self, action):
                self.place = 0.9 * self.place + self.random.normal(size=4).astype("f") * action
                return self.place, float(self.place.sum())
        (model, optimizer), world, replay = new_pair(), World(), collections.deque(maxlen=50)
        target = copy.deepcopy(model)
        for time_step in range(130):
            replay.append(world.step(random.choice([-1, 1])))
            if time_step > 100 and time_step % 2:
                for _ in range(2):
                    places, rewards = zip(*random.sample(replay, 4))
                    x = torch.tensor(np.array(places))
                    step(model, optimizer, (x, torch.tensor(rewards)[:, None] + target(x).detach()))
            if time_step % 7 == 0:
                target.load_state_dict(model.state_dict())
        report(model, target)
    """,
    "a loader and an optimizer for each epoch": """
        model = new_model()
        for epoch in range(4):
            data = torch.utils.data.TensorDataset(torch.randn(28, 4), torch.randn(28, 1))
            optimizer = torch.optim.Adam(model.parameters(), 0.01 * random.random())
            os.mkdir(f"epoch{epoch}")
            before = open(f"epoch{epoch - 1}/loss.txt").read() if epoch else ""
            for batch in DataLoader(data, 4, shuffle=True):
                loss = step(model, optimizer, batch)
            with open(f"epoch{epoch}/loss.txt", "w") as file:
                print(before, loss, file=file)
        report(model)
    """,
    "one training after another": """
        def train(model, epochs):
            optimizer, best = torch.optim.Adam(model.parameters(), 0.01), None
            for epoch in range(epochs):
                for batch in new_loader():
                    loss = step(model, optimizer, batch)
                best = copy.deepcopy(model.state_dict())
            model.load_state_dict(best)
            return loss
        first = train(model := new_model(), 1)
        torch.save(model.state_dict(), "first.pt")
        os.mkdir("second")
        (other := new_model()).load_state_dict(torch.load("first.pt"))
        report(model, other, first, train(other, 3))
    """,
    "a training for each seed": """
        def train(seed):
            torch.manual_seed(seed)
            model, optimizer = new_pair()
            for batch in itertools.islice(new_loader(), 6):
                loss = step(model, optimizer, batch)
            return loss
        results = {}
        for seed in range(4):
            results[seed] = train(seed)
        report(results)
    """,
    "an early return": """
        def train(model, optimizer):
            count = 0
            for epoch in itertools.count():
                order = np.random.permutation(28)
                for first in range(0, 28, 4):
                    x = Points().points[order[first : first + 4]]
                    step(model, optimizer, (x, x[:, :1]))
                    if (count := count + 1) == 30:
                        return
        train(*(pair := new_pair()))
        report(pair[0])
    """,
    "its own resume": """
        (model, optimizer), loader, first = new_pair(), new_loader(), 0
        if os.path.exists("last.pt"):
            weights, first = torch.load("last.pt")
            model.load_state_dict(weights)
        for epoch in range(first, 4):
            for batch in loader:
                step(model, optimizer, batch)
            torch.save((model.state_dict(), epoch + 1), "last.pt")
        report(model)
    """,
    "weights that are updated by hand": """
        weights = torch.zeros(4, 1, requires_grad=True)
        for x, y in itertools.islice(itertools.cycle(new_loader()), 30):
            F.mse_loss(x @ weights, y).backward()
            with torch.no_grad():
                weights -= 0.1 * weights.grad
            weights.grad = None
            fault()
        report(weights.tolist())
    """,
    "clients that a generator of its own draws": """
        def local(model, loader):
            optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.5)
            for batch in loader:
                step(model, optimizer, batch)
            return model.state_dict()
        server, rng, seen = new_model(), np.random.RandomState(0), []
        parts = [torch.utils.data.Subset(Points(200), range(20 * i, 20 * i + 20)) for i in range(9)]
        loaders = [DataLoader(each, 4, shuffle=True) for each in parts]
        for round in range(3):
            weights = []
            for client in rng.choice(9, 3, replace=False):
                seen.append(int(client))
                weights.append(local(copy.deepcopy(server), loaders[client]))
            server.load_state_dict({k: sum(w[k] for w in weights) / 3 for k in weights[0]})
        report(server, seen)
    """,
    "an enumerate that starts at the step": """
        class Trainer:
            def fit(self):
                (self.model, self.optimizer), self.step, loader, self.log = new_pair(), 0, new_loader(), []
                for epoch in range(4):
                    for number, batch in enumerate(loader, self.step + 1):
                        step(self.model, self.optimizer, batch)
                        self.step = number
        (trainer := Trainer()).fit()
        report(trainer.model, trainer.step)
    """,
    "a shuffled list in chunks": """
        (model, optimizer), X, order = new_pair(), Points().points, list(range(28))
        for epoch in range(4):
            random.shuffle(order)
            batches = [order[i : i + 4] for i in range(0, 28, 4)]
            for idx in batches:
                step(model, optimizer, (X[idx], X[idx, :1]))
        report(model)
    """,
    "a list of loaders that grows": """
        model, optimizer = new_pair()
        tests, table = [], []
        for task in range(4):
            tests.append(DataLoader(Points(8 + 4 * task), 4))
            for batch in new_loader():
                step(model, optimizer, batch)
            model.eval()
            table.append([sum(model(x).sum().item() for x, _ in each) for each in tests])
            model.train()
        report(model, table)
    """,
    "a state_dict that shares the weights": """
        (model, optimizer), loader, best = new_pair(), new_loader(), None
        for epoch in range(4):
            for batch in loader:
                step(model, optimizer, batch)
            if epoch < 2:
                best = model.state_dict()
        model.load_state_dict(best)
        report(model)
    """,
    "an attribute of a parameter": """
        (model, optimizer), loader = new_pair(), new_loader()
        for p in model.parameters():
            p.average = p.detach().clone()
        for epoch in range(4):
            for batch in loader:
                step(model, optimizer, batch)
                for p in model.parameters():
                    p.average.lerp_(p.detach(), 0.1)
        for p in model.parameters():
            p.data.copy_(p.average)
        report(model)
    """,
    "a hook that is removed": """
        (model, optimizer), loader, norms = new_pair(), new_loader(), []
        handle = model[0].register_forward_hook(lambda m, i, o: norms.append(o.norm().item()))
        for epoch in range(4):
            for batch in loader:
                step(model, optimizer, batch)
            if epoch == 0:
                handle.remove()
        report(model, len(norms))
    """,
    "a progress bar's count": """
        (model, optimizer), loader = new_pair(), new_loader()
        with tqdm(total=30) as bar:
            while bar.n < 30:
                step(model, optimizer, next(iter(loader)))
                bar.update(1)
        report(model)
    """,
    "another optimizer from the second epoch on": """
        (model, optimizer), loader = new_pair(), new_loader()
        for epoch in range(5):
            if epoch == 1:
                optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
            for batch in loader:
                step(model, optimizer, batch)
        report(model)
    """,
    "a log handler for each fold": """
        import logging
        logger = logging.getLogger("mine")
        logger.setLevel(logging.INFO)
        for fold in range(3):
            logger.addHandler(handler := logging.FileHandler(f"fold{fold}.txt"))
            model, optimizer = new_pair()
            for batch in new_loader():
                loss = step(model, optimizer, batch)
            logger.info("fold %d", fold)
            logger.removeHandler(handler)
    """,
    "a slice of a generator for each epoch": """
        def stream(X):
            while True:
                order = torch.randperm(28)
                for i in range(0, 20, 4):
                    yield X[order[i : i + 4]]
        (model, optimizer), batches = new_pair(), stream(Points().points)
        for epoch in range(4):
            for x in itertools.islice(batches, 7):
                step(model, optimizer, (x, x[:, :1]))
        report(model)
    """,
    "a loader that holds its iterator": """
        class Repeat:
            def __init__(self, sampler):
                self.sampler = sampler
            def __iter__(self):
                while True:
                    yield from iter(self.sampler)
        class InfiniteLoader(DataLoader):
            def __init__(self, *a, **k):
                super().__init__(*a, **k)
                object.__setattr__(self, "batch_sampler", Repeat(self.batch_sampler))
                self.iterator = super().__iter__()
            def __len__(self):
                return len(self.batch_sampler.sampler)
            def __iter__(self):
                for _ in range(len(self)):
                    yield next(self.iterator)
        (model, optimizer), loader = new_pair(), InfiniteLoader(Points(), 4, shuffle=True)
        for epoch in range(4):
            for batch in loader:
                step(model, optimizer, batch)
        report(model)
    """,
    "a CSV writer": """
        import csv, logging
        logging.basicConfig(filename="log.txt", level=logging.INFO, format="%(message)s")
        (model, optimizer), loader = new_pair(), new_loader()
        with open("rows.txt", "w") as file:
            writer = csv.writer(file)
            for epoch in range(4):
                logging.info("epoch %d", epoch)
                for batch in loader:
                    writer.writerow([epoch, step(model, optimizer, batch)])
        report(model)
    """,
    "a bare except": """
        def train_epoch():
            for batch in loader:
                step(model, optimizer, batch)
        (model, optimizer), loader = new_pair(), new_loader()
        for epoch in range(4):
            try:
                train_epoch()
            except:
                print("failed")
                break
        report(model)
    """,
    "accelerate": """
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer = new_pair()
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 0.9**count)
        model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, new_loader(), scheduler)
        for epoch in range(8):
            for x, y in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(F.mse_loss(model(x), y))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            accelerator.log({"last_epoch": epoch})
        report(model)
    """,
    "torch.compile": """
        from torch._dynamo.utils import counters
        def losses(outputs, y):
            total = 0
            for power in range(1, 3):
                total = total + torch.abs(outputs - y).pow(power).mean()
            return total
        model, optimizer = new_pair()
        compiled = torch.compile(model, backend="aot_eager")
        loss_of = torch.compile(losses, backend="eager", fullgraph=True)
        for epoch in range(4):
            for x, y in new_loader():
                loss_of(compiled(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
        report(model, len(counters["graph_break"]))
    """,
}
_DDP = """
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(new_model(), bucket_cap_mb=1e-4)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    sampler = torch.utils.data.DistributedSampler(range(28))
    loader = DataLoader(Points(), 2, sampler=sampler)
    for epoch in range(6):
        sampler.set_epoch(epoch)
        for batch in loader:
            step(model, optimizer, batch)
        if RANK == 0:
            probe, probing = new_pair()
            for batch in new_loader():
                step(probe, probing, batch)
    report(model)
    torch.distributed.destroy_process_group()
"""


def script(source):
    return f"from helpers import *\n{textwrap.dedent(source)}"


SCRIPTS = {name: script(source) for name, source in _SCRIPTS.items()}
DDP = script(_DDP)
