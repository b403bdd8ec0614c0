"""Runs on the workers: train a model under a plan, beside plain PyTorch, and compare."""

import copy
import warnings
from collections import Counter

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import nbdist
from nbdist import comm, spmd
from nbdist.traffic import flows

ROWS, COLUMNS = ("tp", None), (None, "tp")


def randn(number, *shape):
    generator = torch.Generator().manual_seed(1000 * number + dist.get_rank())
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(comm.world().device)


def randint(number, high, *shape):
    generator = torch.Generator().manual_seed(1000 * number + dist.get_rank())
    return torch.randint(high, shape, generator=generator).to(comm.world().device)


def close(ours, theirs, tolerance=1e-7):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance, check_device=False)


class Pair:
    """``loss(call, number)`` gives the loss of a step. The reference is DDP."""

    def __init__(self, build, place, loss, mesh=None, dtype=torch.float64, ddp=True, **options):
        torch.manual_seed(0)
        self.model = build().to(comm.world().device, dtype)
        self.twin = copy.deepcopy(self.model)
        self.ddp = DistributedDataParallel(self.twin, find_unused_parameters=True) if ddp else None
        self.optimizers = [torch.optim.AdamW(m.parameters(), 3e-3) for m in (self.model, self.twin)]
        plan = place
        if isinstance(place, dict):
            plan = nbdist.Plan(mesh=mesh or {"tp": dist.get_world_size()}, place=place)
        self.job = nbdist.distribute(self.model, self.optimizers[0], plan, **options)
        self.loss, self.number = loss, 0
        self.tolerance = 1e-7 if dtype == torch.float64 else 1e-5

    @property
    def executor(self):
        return self.job.model_axes.executor

    @property
    def completion(self):
        return self.job.mover.target.completion

    def train(self, steps=2):
        for _ in range(steps):
            losses = []
            for call, optimizer in zip((self.model, self.ddp), self.optimizers, strict=True):
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", spmd.FallbackWarning)
                    loss = self.loss(call or self.twin, self.number)
                    loss.backward()
                if call is None:
                    self.average()
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.detach())
            close(*losses, 1e-7 if loss.dtype == torch.float64 else 1e-5)
            self.number += 1
        if self.tolerance == 1e-7:
            close(self.job.state_dict(), self.twin.state_dict())
        return self

    def average(self):
        """What DDP does, for the models that it refuses."""
        for parameter in self.twin.parameters():
            used = torch.tensor(float(parameter.grad is not None))
            dist.all_reduce(used)
            if used:
                grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                dist.all_reduce(grad)
                parameter.grad = grad / dist.get_world_size()

    def fallbacks(self):
        return [(one.module, one.op) for one in self.executor.fallbacks]

    def specs(self):
        return {name: one.spec for name, one in self.completion.layouts.items() if one.axes}

    def predicted(self):
        """The bytes that this trainer should receive in a step, along the model axes."""
        total, me = Counter(), comm.world().name
        for op, members, label in self.completion.collectives(dist.get_rank()):
            names = [f"trainer{rank}" for rank in members]
            if op == "send":
                sent = [(name, names[0], me, size) for name, size in label.tensors]
            else:
                sent = [flow[:4] for flow in flows(op, names, label)]
            for tensor, src, dst, size in sent:
                if dst == me:
                    total[label.phase, label.kind, tensor, op, src, dst] += size
        return total


def measured(cluster):
    total = Counter()
    for one in cluster.traffic().records:
        if one.phase in ("forward", "backward") and one.kind != "other":
            total[one.phase, one.kind, one.tensor, one.op, one.src, one.dst] += one.bytes
    return total
