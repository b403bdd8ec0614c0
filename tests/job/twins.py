"""Train one model under nbdist and its twin under DDP, on the workers, and compare them."""

import copy
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import nbdist


class Net(nn.Module):
    """Odd sizes, attention, batch statistics, and tied, frozen, unused and rarely used weights."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)
        self.fc1 = nn.Linear(6, 5)
        self.norm = nn.BatchNorm1d(5)
        self.rare = nn.Linear(5, 5)
        self.frozen = nn.Linear(5, 6).requires_grad_(False)
        self.unused = nn.Linear(3, 1)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, branch=False):
        x = self.embed(ids)
        x = self.attention(x, x, x, need_weights=False)[0].mean(1)
        x = self.norm(self.fc1(x)).tanh()
        if branch:
            x = self.rare(x)
        return self.head(self.frozen(x)) * self.gain


def adamw(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    others = [p for p in model.parameters() if p.dim() <= 1]
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0, "lr": 0.02}]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)


def batch(number):
    """Trainers differ in rows, in length and in the branch that they take."""
    rank = dist.get_rank()
    generator = torch.Generator().manual_seed(1000 * number + rank)
    ids = torch.randint(11, (4 + rank, 3 + (number + rank) % 2), generator=generator)
    return ids.to(nbdist.comm.world().device), (number + rank) % 5 == 0


def loss_of(call, number):
    ids, branch = batch(number)
    return F.cross_entropy(call(ids, branch), ids[:, 0])


class Side:
    def __init__(self, model, optimizer, call, no_sync, schedule=True):
        self.model, self.optimizer, self.call, self.no_sync = model, optimizer, call, no_sync
        self.optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
        if schedule:
            self.schedulers = [torch.optim.lr_scheduler.StepLR(o, 3, 0.7) for o in self.optimizers]
            self.scheduler = self.schedulers[0]


def ordinary_step(side, number):
    loss = loss_of(side.call, number)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(side.model.parameters(), 0.5)
    side.optimizer.step()
    side.scheduler.step()
    side.optimizer.zero_grad()
    return loss, norm


def accumulating_step(side, number):
    for part in range(3):
        with side.no_sync() if part == 0 else nullcontext():
            loss = loss_of(side.call, 3 * number + part)
            loss.backward()
    side.optimizer.step()
    side.optimizer.zero_grad(set_to_none=number % 2 == 0)
    return (loss,)


class Twins:
    def __init__(
        self, plan, build=Net, optimize=adamw, dtype=torch.float64, schedule=True, **options
    ):
        torch.manual_seed(dist.get_rank())  # both must start from trainer0's weights
        model = build().to(nbdist.comm.world().device, dtype)
        twin = copy.deepcopy(model)
        ddp = DistributedDataParallel(twin, find_unused_parameters=True)
        self.reference = Side(twin, optimize(twin), ddp, ddp.no_sync, schedule)
        optimizer = optimize(model)
        self.job = nbdist.distribute(model, optimizer, plan, **options)
        self.ours = Side(model, optimizer, model, self.job.no_sync, schedule)
        self.tolerance = 1e-7 if dtype == torch.float64 else 1e-5
        self.number = 0

    def both(self, action):
        """Run ``action`` on each side, and compare what it returns."""
        self.close(action(self.ours), action(self.reference))

    def train(self, steps, step=ordinary_step):
        for _ in range(steps):
            self.both(lambda side: step(side, self.number))
            self.number += 1

    def check(self):
        self.close(self.job.state_dict(), self.reference.model.state_dict())
        self.both(lambda side: [one.state_dict()["state"] for one in side.optimizers])

    def close(self, ours, theirs):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=self.tolerance, check_device=False)
