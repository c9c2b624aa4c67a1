"""`rt.data_parallel` on three ranks, where the order of a sum shows. One run serves all the tests."""

import pytest

from tests.support.without_prefect import train

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("data parallel")]

CODE = """
import copy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

class Model(torch.nn.Module):
    def __init__(self, reentrant=0, skips=False, spare=False, sparse=False):
        super().__init__()
        self.table = torch.nn.Embedding(9, 5, sparse=sparse)
        self.first, self.middle, self.last = (torch.nn.Linear(*shape) for shape in [(5, 37), (37, 37), (37, 1)])
        self.spare = torch.nn.Linear(2, 2) if spare else None
        self.reentrant, self.skips = reentrant, skips

    def forward(self, step):
        hidden = self.first(torch.randn(4, 5) + self.table(torch.randint(9, (4,))))
        hidden = checkpoint(torch.tanh, hidden, use_reentrant=True) if self.reentrant else hidden.tanh()
        if not (self.skips and (step + dist.get_rank()) % 4 == 1):
            for _ in range(self.reentrant):
                hidden = checkpoint(self.middle, hidden, use_reentrant=True)
            hidden = hidden if self.reentrant else self.middle(hidden)
        return {"loss": self.last(hidden).square().mean()}

CASES = {
    "default": ({}, {}),
    "unused": ({"skips": True, "spare": True}, {}),
    "reentrant": ({"reentrant": 1}, {}),
    "reentrant, unused": ({"reentrant": 1, "skips": True, "spare": True}, {}),
    "no search": ({"reentrant": 1}, {"find_unused_parameters": False}),
    "small buckets": ({}, {"find_unused_parameters": False, "bucket_cap_mb": 0.001, "gradient_as_bucket_view": True}),
    "static": ({"reentrant": 2, "spare": True}, {"static_graph": True}),
    "static, sparse": ({"sparse": True}, {"static_graph": True}),
    "hook": ({}, {"find_unused_parameters": False}),
    "compiled": ({"reentrant": 1}, {}),
    "accumulating": ({"reentrant": 1}, {}),
    "stock": ({}, {}),
}

class Runner:
    def run(self):
        ctx, cases = rt.context(), {}
        for name, (traits, options) in CASES.items():
            torch.manual_seed(0)
            model = Model(**traits)
            ddp = DistributedDataParallel(model) if name == "stock" else rt.data_parallel(model, **options)
            assert isinstance(ddp, DistributedDataParallel)
            if name == "hook":
                ddp.register_comm_hook(None, fp16_compress_hook)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.05, weight_decay=0 if "sparse" in name else 0.1)
            rt.track(**{name: model})
            cases[name] = model, torch.compile(ddp, backend="eager") if name == "compiled" else ddp, optimizer
        for step in rt.steps(8):
            if (ctx.element, ctx.attempt, step) == (1, 0, 5):
                die_once_saved()
            for name, (model, ddp, optimizer) in cases.items():
                torch.manual_seed(ctx.rank_seed + step)
                if name == "accumulating":
                    with ddp.no_sync():
                        ddp(step)["loss"].backward()
                ddp(step)["loss"].backward()
                gradients = [each.grad.to_dense().flatten() for each in model.parameters() if each.grad is not None]
                rt.log({name: hash(tuple(torch.cat(gradients).tolist()))})
                optimizer.step()
                optimizer.zero_grad()
        uneven = copy.deepcopy(rt.data_parallel(Model(), find_unused_parameters=False))
        with uneven.join():
            for step in range(2 + ctx.rank):
                uneven(step)["loss"].backward()
        report(**{name: {key: value.flatten().tolist() for key, value in model.state_dict().items()}
                  for name, (model, _, _) in cases.items()})
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    job = {"scheduler": {"num_array_jobs": 2, "max_parallel": 1}, "recovery": {"checkpoint_every_steps": 4}}
    return train(tmp_path_factory.mktemp("project"), CODE, ranks=3, **job)


def test_resume_is_exact_with_every_option_and_with_the_stock_ddp(run):
    pairs = zip(run.metrics(element=0), run.metrics(element=1), strict=True)

    assert run.heartbeat(element=1).first_step == 4
    assert {name for unbroken, resumed in pairs if unbroken != resumed for name in resumed["values"]} == set()
    assert run.metrics(rank=0) == run.metrics(rank=2)


def test_the_gradients_are_ddps(run):
    weights = run.result("0-0.json")

    assert weights["default"] == weights["reentrant"] == weights["no search"] == weights["compiled"]
    for name in ("default", "small buckets"):
        for key, values in weights["stock"].items():
            assert weights[name][key] == pytest.approx(values, abs=1e-5)
    assert weights["unused"] == weights["reentrant, unused"]
    assert weights["unused"]["spare.weight"] == weights["static"]["spare.weight"]


def test_nothing_is_printed(run):
    """Torch warns about `find_unused_parameters` if a model uses all its parameters, as the first one here does."""
    for element, attempt in [(0, 0), (1, 1)]:
        assert [run.log(rank, element, attempt) for rank in range(3)] == [""] * 3
