"""A stack of layers that trainers may take in any order, in buckets that are made small."""

import random
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import nn

import nbdist
from nbdist import Plan, comm
from nbdist.sharding import buckets
from tests.job.twins import Twins

WIDTH = 8


class Tower(nn.Module):
    def __init__(self, depth=6, width=WIDTH):
        super().__init__()
        self.up = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(depth))
        self.down = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(depth))
        self.register_buffer("scale", torch.ones(width))

    def named_parameters(self, *args, **kwargs):
        """In the order of their use."""
        pairs = super().named_parameters(*args, **kwargs)
        return iter(sorted(pairs, key=lambda pair: int(pair[0].split(".")[1])))

    def forward(self, x, order=None, meddle=None):
        for index in range(len(self.up)) if order is None else order:
            if index == meddle:
                self.down[-1].weight.data.mul_(0.9)
            x = x + self.down[index](self.up[index](x).tanh()) * self.scale
        return x


def plans(trainers):
    rows = {"*.weight": ("dp", None), "*.bias": ("dp",)}
    mesh = {"dp": trainers // 2, "tp": 2}
    both = {"up.*.weight": (("tp", "dp"), None), "down.*.weight": ("dp", "tp")}
    return {
        "replicated": Plan(),
        "sharded": Plan(place=rows),
        "partly sharded": Plan(place={"up.*.weight": ("dp", None), "down.*.weight": (None, "dp")}),
        "split": Plan(mesh, place={"up.*.weight": ("tp", None)}),
        "split and sharded": Plan(mesh, place=both),
    }


def plan(name):
    return plans(dist.get_world_size())[name]


@contextmanager
def small_buckets(size=1200):
    usual = buckets.sharded_bucket, buckets.MIB, buckets.REPLICATED_BUCKET
    buckets.sharded_bucket, buckets.MIB, buckets.REPLICATED_BUCKET = lambda total: size, size, size
    try:
        yield
    finally:
        buckets.sharded_bucket, buckets.MIB, buckets.REPLICATED_BUCKET = usual


def rows(model, number):
    like = model.up[0].weight
    generator = torch.Generator().manual_seed(100 * number + dist.get_rank())
    return torch.randn(3, like.shape[1], generator=generator).to(like.device, like.dtype)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)


def distributed(name, depth, width=WIDTH, optimize=sgd):
    model = Tower(depth, width).to(comm.world().device)
    return nbdist.distribute(model, optimize(model), plan(name))


def step(job, x, order=None):
    loss = job.model(x, order).square().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(job.model.parameters(), 0.5)
    job.optimizer.step()
    job.optimizer.zero_grad()
    job.log(loss=loss)


def match_ddp_when_sharded(steps, step):
    with small_buckets():
        twins = Twins(plan("sharded"), Tower, sgd)
        twins.train(steps, step)
        twins.check()


def exchanges(action):
    """How many times the trainers block on each other's hosts."""
    before = comm.exchanges()
    action()
    return comm.exchanges() - before


def wayward_step(side, number, seed, alone=True):
    """Mostly the usual step, so that there is a schedule to depart from."""
    shared, own = (
        random.Random(f"{seed} {number}"),
        random.Random(f"{seed} {number} {dist.get_rank()}"),
    )
    model, results = side.model, []
    for part in range(microbatches := shared.choice([1, 1, 1, 2])):
        order = list(range(len(model.up)))
        meddle = 0 if shared.random() < 0.15 else None
        if own.random() < 0.4:
            order = [0, *(i for i in order[1:] if own.random() < 0.7)]
        if own.random() < 0.15:
            order.insert(own.randrange(1, len(order) + 1), own.choice([order[-1], 1, 2]))
        with side.no_sync() if part < microbatches - 1 else nullcontext():
            loss = side.call(rows(model, 2 * number + part), order, meddle).square().mean()
            if alone and own.random() < 0.15:
                results.append(own.choice(model.up).weight.detach().sum())
            loss.backward()
    if alone and own.random() < 0.15:
        results.append(model.up[0].weight.grad.norm())
    side.optimizer.step()
    side.optimizer.zero_grad()
    if shared.random() < 0.2:
        with torch.set_grad_enabled(shared.random() < 0.5):
            results.append(model(rows(model, 999)).detach())
    return loss, results
