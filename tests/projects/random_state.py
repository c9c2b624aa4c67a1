"""Writes small Lightning and Trainer programs that keep random kinds of state in random places."""

import random
import textwrap

# A kind has a first value, a statement that changes S in a step, and an expression that reads it as a number.
KINDS = {
    "count": ("0", "S += 1", "S"),
    "best": ("float('inf')", "S = min(S, loss)", "min(S, 9)"),
    "flag": ("None", "S = not S if step % 3 else None", "len(str(S))"),
    "text": ("'a'", "S = S[-5:] + str(step)", "sum(map(ord, S))"),
    "list": ("[]", "S.append(loss)", "sum(S)"),
    "long list": ("list(range(3000))", "S[step * 100] += 7", "sum(S)"),
    "window": ("deque(maxlen=3)", "S.append(torch.tensor(loss))", "sum(S)"),
    "counter": ("Counter()", "S[step % 3] += 1", "sum(key * each for key, each in S.items())"),
    "groups": (
        "defaultdict(lambda: defaultdict(list))",
        "S[step % 2][step % 3].append(loss)",
        "len(repr([dict(each) for each in S.values()]))",
    ),
    "recent": (
        "OrderedDict(a=1, b=2, c=3)",
        "S.move_to_end('abc'[step * step % 3])",
        "next(iter(S.values()))",
    ),
    "set": ("{1, 2}", "S ^= {step % 4}", "sum(S)"),
    "pair": ("Pair(0, [])", "S = Pair(S.a + 1, S.b); S.b.append(step)", "S.a + sum(S.b)"),
    "enum": ("Phase.A", "S = Phase((S.value + 1) % 3)", "S.value"),
    "average": ("torch.zeros(3)", "S.data.mul_(0.9).add_(loss)", "S.sum()"),
    "new tensor": (
        "None",
        "S = torch.full((step + 1,), loss).bfloat16()",
        "0 if S is None else S.float().sum()",
    ),
    "large tensor": ("torch.zeros(400_000)", "S.data[step] = loss", "S.sum()"),
    "view": ("(lambda whole: (whole, whole[1:]))(torch.zeros(3))", "S[1].add_(1)", "S[0].sum()"),
    "array": ("np.zeros(4)", "S[step % 4] += loss", "S.sum()"),
    "scalar": ("np.float32(1)", "S = S * np.float32(1.1)", "S"),
    "bytes": ("bytearray(b'a')", "S.append(step)", "sum(S)"),
    "alias": ("(lambda one: {'a': one, 'b': one})([])", "S['a'].append(step)", "sum(S['b'])"),
    "swap": ("[[1], [2], [3]]", "S.append(S.pop(0)); S[0].append(step)", "sum(S[0])"),
    "by id": ("{}", "S[id(ANCHOR)] = S.get(id(ANCHOR), 0) + 1", "S.get(id(ANCHOR), 0)"),
    "python generator": ("random.Random(1)", "S.random()", "copy.copy(S).random()"),
    "numpy generator": ("np.random.default_rng(1)", "S.normal()", "copy.deepcopy(S).random()"),
    "torch generator": (
        "torch.Generator().manual_seed(1)",
        "torch.rand(1, generator=S)",
        "S.get_state().sum()",
    ),
    "late generator": (
        "None",
        "S = S or np.random.RandomState(step); S.randn()",
        "S and copy.deepcopy(S).randn() or 0",
    ),
    "slots": ("Slotted()", "S.total += loss", "S.total"),
    "records": (
        "[]",
        "S.append(Record(step, torch.tensor(loss)))",
        "sum(each.value * each.step for each in S)",
    ),
    "late module": (
        "None",
        "S = copy.deepcopy(ANCHOR) if step % 4 == 1 else S; ANCHOR.bias.data += 1",
        "S(torch.ones(2)).sum().item() if S else 0",
    ),
    "metric": ("torchmetrics.MeanMetric()", "S.update(loss)", "S.mean_value"),
    "function": ("math.sin", "S = [math.cos, math.tanh, math.sin][step % 3]", "S(1)"),
    "closure": ("scaled(1)", "S = scaled(S(1) + 1)", "S(2)"),
    "cycle": ("itertools.cycle([3, 1, 4, 1, 5])", "next(S)", "next(copy.deepcopy(S))"),
    "iterator": ("iter(list(range(99)))", "next(S)", "S.__length_hint__()"),
}
UNSAVABLE = {
    "running generator": ("(each * each for each in itertools.count())", "next(S)", "next(S)"),
    "hash": ("hashlib.md5()", "S.update(b'a')", "S.digest()[0]"),
}
# A place has a definition, a statement in the module's `__init__`, and the expression that names it.
PLACES = {
    "module": ("", "self.{name} = {first}", "MODEL.{name}"),
    "layer": ("", "self.layers[0].{name} = {first}", "MODEL.layers[0].{name}"),
    "callback": ("CALLBACK.{name} = {first}", "", "CALLBACK.{name}"),
    "class": ("Net.{name} = {first}", "", "Net.{name}"),
    "global": ("{name} = {first}", "", "globals()['{name}']"),
    "other file": ("other.{name} = {first}", "", "other.{name}"),
    "closure": ("{name} = enclose({first})", "", "{name}.__closure__[0].cell_contents"),
    "default": ("def {name}(box=[{first}]): return box", "", "{name}()[0]"),
    "function": ("enclose.{name} = {first}", "", "enclose.{name}"),
    "nested": ("{name} = {{'a': [SimpleNamespace(b={first})]}}", "", "{name}['a'][0].b"),
    "dataset": ("DATA.{name} = {first}", "", "DATA.{name}"),
}
_COMMON = """
import copy, dataclasses, enum, hashlib, itertools, json, math, os, random, signal, sys, threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace
import numpy as np, torch, torchmetrics
import other

random.seed(0), np.random.seed(0), torch.manual_seed(0)
Pair, Phase, ANCHOR = namedtuple("Pair", "a b"), enum.Enum("Phase", "A B C", start=0), torch.nn.Linear(2, 2)
Record = dataclasses.make_dataclass("Record", ["step", "value"], frozen=True, namespace={{"__module__": __name__}})

class Slotted:
    __slots__ = ("total",)
    def __init__(self): self.total = 0

def enclose(value): return lambda: value
def scaled(factor): return lambda x: x * factor

class Data(torch.utils.data.Dataset):
    generator_of_its_own, num_loaded = np.random.default_rng(2), 0
    def __len__(self): return 22
    def __getitem__(self, index):
        self.num_loaded += 1
        return {{"x": torch.full((4,), index / 9 + float({noise}))}}

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self): return (DATA[index] for index in sorted(range(22), key=lambda _: random.random()))

def change(step, loss):
    {changes}
    faults = {faults!r}[int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 99)):][:1]
    for name in (name for name, at in faults if at == step):
        for thread in (each for each in threading.enumerate() if each.name == "reprise-checkpoint"):
            thread.join()
        os.kill(os.getpid(), getattr(signal, name))

def loss_of(model, x):
    return (model.layers(x) - random.random()).square().mean() * (1 + math.sin({early}) / 10)

class Base(torch.nn.Module):
    def build(self):
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Dropout(0.2), torch.nn.Linear(5, 1))
        {attributes}
"""
_FRAMEWORKS = {
    "lightning": (
        """
import lightning.pytorch as pl

class Net(pl.LightningModule, Base):
    def training_step(self, batch): return loss_of(self, batch["x"])
    def configure_optimizers(self): return torch.optim.Adam(self.layers.parameters(), 0.01)

class Changer(pl.Callback):
    def on_train_batch_end(self, trainer, model, output, batch, index):
        if (index + 1) % {window} == 0 or trainer.is_last_batch:
            change(trainer.global_step - 1, float(output["loss"]))
""",
        """
loader = torch.utils.data.DataLoader({data}, 3, {data} is DATA, num_workers={workers}, persistent_workers={persists})
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer = pl.Trainer(accelerator="cpu", max_steps=18, accumulate_grad_batches={window}, callbacks=[CALLBACK], **quiet)
trainer.fit(MODEL, loader)
""",
    ),
    "transformers": (
        """
import transformers

class Net(Base):
    def forward(self, x): return {{"loss": loss_of(self, x)}}

class Changer(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        change(state.global_step - 1, MODEL.layers[0].bias.abs().sum().item())
""",
        """
settings = transformers.TrainingArguments(
    "out", use_cpu=True, max_steps=18, per_device_train_batch_size=3, gradient_accumulation_steps={window},
    learning_rate=0.01, dataloader_num_workers={workers}, dataloader_persistent_workers={persists},
    save_strategy="no", disable_tqdm=True,
)
transformers.Trainer(MODEL, settings, train_dataset={data}, callbacks=[CALLBACK]).train()
""",
    ),
}
_NOISES = ["0", "torch.randn(()) + np.random.rand() + random.random()", "self.generator_of_its_own.random()"]


def program(seed):
    """Return the source, and whether it has state that cannot be saved."""
    draw = random.Random(seed)
    kinds = draw.sample(list(KINDS.items()), 8) + draw.sample(list(UNSAVABLE.items()), int(seed % 8 == 7))
    definitions, attributes, changes, early, late = [], [], [], ["0"], []
    for index, (kind, (first, statement, reading)) in enumerate(kinds):
        # As a module's attribute, a module would become one of its layers.
        places = [name for name in PLACES if name not in ("module", "layer") or kind != "late module"]
        definition, attribute, name = (
            each.format(name=f"state{index}", first=first) for each in PLACES[draw.choice(places)]
        )
        definitions.append(definition)
        attributes.append(attribute)
        changes.append(f"S = {name}; {statement}; {name} = S  # {kind}")
        # What is read only at the end does not show in the steps after a resume.
        (early if draw.random() < 0.5 else late).append(f"(lambda S: float({reading}))({name})")
    workers = draw.choice([0, 0, 1, 2])
    persists = bool(workers) and draw.random() < 0.5
    steps = sorted(draw.sample(range(0, 15, draw.choice([2, 3])), 2))
    fields = {
        "faults": [(draw.choice(["SIGKILL", "SIGTERM"]), step + draw.choice([0, 1])) for step in steps],
        "noise": draw.choice(_NOISES + ([] if persists else ["self.num_loaded"])),
        "data": draw.choice(["DATA", "DATA", "Stream()"]),
        "window": draw.choice([1, 1, 3]),
        "workers": workers,
        "persists": persists,
        "changes": "\n    ".join(changes),
        "attributes": "\n        ".join(attributes),
        "early": " + ".join(early),
    }
    classes, training = _FRAMEWORKS[draw.choice(list(_FRAMEWORKS))]
    start = "MODEL, CALLBACK, DATA = Net(), Changer(), Data()\nMODEL.build()\n" + "\n".join(definitions)
    weights = "[each.tolist() for each in MODEL.layers.parameters()]"
    end = f"json.dump([{weights}, {', '.join([*early, *late])}], open('result.json', 'w'))"
    parts = [_COMMON.format(**fields), classes.format(**fields), start, training.format(**fields), end]
    return textwrap.dedent("\n".join(parts)), len(kinds) > 8
