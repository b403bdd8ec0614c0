"""A training loop in which the last trainer is late, in a phase of the test's choice."""

import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

import nbdist

DELAY = 0.15
own = SimpleNamespace(phase=None)


def sleep():
    time.sleep(DELAY)


def delay(phase):
    if own.phase == phase and dist.get_rank() == dist.get_world_size() - 1:
        own.delay()


class Late(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        delay("forward")
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        delay("backward")
        return grad


def build(kind):
    own.device = nbdist.comm.world().device
    own.model = model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)).to(own.device)
    if kind == "ddp":
        own.model = nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    own.optimizer = torch.optim.SGD(model.parameters(), 0.01)
    plans = {
        "replicated": None,
        "zero3": nbdist.presets.zero3(model),
        "tp": nbdist.Plan(mesh={"tp": dist.get_world_size()}, place={"2.weight": (None, "tp")}),
        "served": nbdist.Plan(place={"*": "ps"}),
    }
    if kind in plans:
        nbdist.distribute(model, own.optimizer, plans[kind])
    train(1)


def train(steps, phase=None, how=sleep):
    own.phase, own.delay = phase, how
    for _ in range(steps):
        delay("data")
        Late.apply(own.model(torch.ones(4, 8, device=own.device))).square().mean().backward()
        delay("update")
        own.optimizer.step()
        own.optimizer.zero_grad()
