"""Small models, each with one trainer's batch, and a real run to compare a prediction with."""

from collections import Counter
from contextlib import contextmanager
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbdist
from nbdist.sharding import buckets
from tests.job.twins import Net


class Stack(nn.Module):
    """Residual blocks between tied embeddings."""

    def __init__(self, checkpointed=False):
        super().__init__()
        self.embed = nn.Embedding(13, 8)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 10), nn.GELU(), nn.Linear(10, 8))
            for _ in range(3)
        )
        self.head = nn.Linear(8, 13, bias=False)
        self.head.weight = self.embed.weight
        self.checkpointed = checkpointed

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x))
        return self.head(x)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        return grad * gain, (grad * x).sum(0)


class Awkward(nn.Module):
    """Layers that run out of order and twice, a view that is held, and a custom Function."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(7, 7) for _ in range(4))
        self.gain = nn.Parameter(torch.ones(7))

    def forward(self, x):
        held = self.c.weight.t()
        x = self.b(self.d(self.a(x @ held))).tanh()
        x = F.linear(self.a(Scale.apply(x, self.gain)), self.c.weight)
        return self.d(x) @ held


def cnn():
    return nn.Sequential(
        nn.Conv2d(2, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 4, 3), nn.Flatten(),
        nn.Linear(16, 5),
    )  # fmt: skip


def encoder():
    layer = nn.TransformerEncoderLayer(8, 4, 12, 0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def mlp(*widths):
    pairs = pairwise(widths)
    return nn.Sequential(*[one for a, b in pairs for one in (nn.Linear(a, b), nn.ReLU())][:-1])


def ids(count, *shape):
    return torch.randint(count, shape, generator=torch.Generator().manual_seed(0))


MODELS = {
    "mlp": lambda: (mlp(6, 10, 7, 9, 3), (torch.ones(3, 6),)),
    "cnn": lambda: (cnn(), (torch.randn(2, 2, 6, 6),)),
    "stack": lambda: (Stack(), (ids(13, 2, 5),)),
    "checkpointed": lambda: (Stack(checkpointed=True), (ids(13, 2, 5),)),
    "encoder": lambda: (encoder(), (torch.randn(2, 3, 8),)),
    "awkward": lambda: (Awkward(), (torch.randn(3, 7),)),
    "net": lambda: (Net().double(), (ids(11, 4, 3),)),
}
OPTIMIZERS = {
    "adamw": lambda params: torch.optim.AdamW(params),
    "sgd": lambda params: torch.optim.SGD(params, 0.01),
    "momentum": lambda params: torch.optim.SGD(params, 0.01, momentum=0.9),
    "adagrad": lambda params: torch.optim.Adagrad(params),
}


@contextmanager
def bucket_limit(size):
    """Small buckets make small models outgrow the window, as large ones do."""
    usual = buckets.sharded_bucket
    buckets.sharded_bucket = usual if size is None else lambda total: size
    try:
        yield
    finally:
        buckets.sharded_bucket = usual


class Clicks(nn.Module):
    """A sparse embedding, two dynamic tables, and a tower to run elsewhere."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 4, sparse=True)
        self.users = nbdist.DynamicEmbedding(4, evict="lfu")
        self.tags = nbdist.DynamicEmbeddingBag(4, unique=False)
        self.tower = mlp(4, 6, 2)

    def forward(self, ids):
        return self.tower(self.words(ids) + self.users(ids * 1001) + self.tags(ids)[:, None])


def train(build, optimize, plan, steps, limit=None, autocast=False):
    """On the trainers. It stops after a further backward, so that the gradients are there."""
    with bucket_limit(limit), torch.autocast("cpu", enabled=autocast, cache_enabled=False):
        model, example = build()
        job = nbdist.distribute(model, optimize(model.parameters()), plan, example=example)
        for step in range(steps + 1):
            model.zero_grad()
            output = model(*example)
            (output if torch.is_tensor(output) else output[0]).float().square().mean().backward()
            for one in job.optimizers if step < steps else ():
                one.step()


def differences(predicted, measured):
    """For each tensor, phase, kind and op, the first pair of workers on which the two differ."""
    columns = "tensor", "phase", "kind", "op", "src", "dst"
    ours, theirs, found = Counter(predicted.by(*columns)), Counter(measured.by(*columns)), {}
    assert theirs, "the job moved nothing"
    for key in sorted(ours | theirs):
        if ours[key] != theirs[key]:
            found.setdefault(key[:4], f"{key}: predicted {ours[key]}, measured {theirs[key]}")
    return list(found.values())


def held(traffic):
    kinds = "parameter", "gradient", "optimizer"
    return +Counter({(d, kind): row[kind] for d, row in traffic.memory.items() for kind in kinds})


def measure_and_predict(cluster, build, optimize, plan, limit=None, autocast=False, steps=3):
    """The third step as the meter saw it, and its explanation."""
    # The meter also counts the plain models that earlier tests have left.
    cluster.run("from nbdist.compat import optimizer_hooks; optimizer_hooks.progress().clear()")
    cluster.reset_traffic()
    cluster.call(train, build, optimize, plan, steps, limit, autocast)
    model, example = build()
    trainers = len(cluster.trainers)
    with bucket_limit(limit), torch.autocast("cpu", enabled=autocast):
        found = nbdist.explain(
            model, plan, example, optimize(model.parameters()), len(cluster.names) - trainers,
            workers=trainers,
        )  # fmt: skip
        found.traffic  # noqa: B018 (it is worked out on first use, which must be in here)
    return cluster.traffic(), found
