"""Training that is resumed on the workers, and the same training unbroken in plain PyTorch."""

import copy
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

import nbdist
from nbdist import Plan

ROWS = 13


@dataclass(frozen=True)
class Setup:
    plan: Plan | None = None
    table: bool = False
    optimizers: int = 1
    clip: bool = False


class Recommender(nn.Module):
    """An embedding or a table, batch statistics, and a parameter with no dims."""

    def __init__(self, table):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(ROWS, 4, dtype=torch.float64)
        self.hidden = nn.Linear(4, 7, bias=False, dtype=torch.float64)
        self.norm = nn.BatchNorm1d(7, dtype=torch.float64)
        self.head = nn.Linear(7, 3, dtype=torch.float64)
        self.gain = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))
        if table:
            rows, self.embed = self.embed.weight, nbdist.DynamicEmbedding(4, dtype=torch.float64)
            self.embed.upsert(torch.arange(ROWS), rows)

    def forward(self, ids):
        return self.head(self.norm(self.hidden(self.embed(ids))).tanh()) * self.gain


def optimize(model, setup):
    embed, *others = (p for _, p in sorted(model.named_parameters()))
    if setup.optimizers == 1:
        groups = [{"params": [embed], "lr": 0.1}, {"params": others}]
        optimizers = [torch.optim.Adagrad(groups, 0.03, initial_accumulator_value=0.1)]
    else:
        optimizers = [torch.optim.Adagrad([embed], 0.1), torch.optim.AdamW(others, 0.01)]
    return optimizers


def schedule(optimizers):
    return [torch.optim.lr_scheduler.LambdaLR(one, lambda n: 9 / (9 + n)) for one in optimizers]


def loss_of(model, step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    ids = torch.randint(ROWS, (8 + rank,), generator=generator).to(model.norm.running_mean.device)
    return nn.functional.cross_entropy(model(ids), ids % 3)


class Training:
    """What a cell builds on a trainer. With ``late``, the schedulers are built after the job."""

    def __init__(self, setup, name="model", resume=True, late=False):
        self.setup, self.model = setup, Recommender(setup.table).to(nbdist.comm.world().device)
        self.optimizers = optimize(self.model, setup)
        self.schedulers = None if late else schedule(self.optimizers)
        self.job = nbdist.distribute(self.model, self.optimizers, setup.plan, name, resume=resume)
        self.schedulers = self.schedulers or schedule(self.optimizers)
        self.first = self.job.step

    def backward(self):
        self.model.zero_grad()
        loss_of(self.model, self.job.step, dist.get_rank()).backward()
        if self.setup.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)

    def train(self, steps):
        for _ in range(steps):
            self.backward()
            for one in (*self.optimizers, *self.schedulers):
                one.step()
        return self

    def result(self):
        """The step, the tensors and the last optimizer's state."""
        return self.job.step, dense(self.job.state_dict()), _state(self.optimizers, self.setup)


def dense(state):
    """A table's rows stand for an embedding's weight."""
    plain = {name: value for name, value in state.items() if not name.startswith("embed.")}
    if "embed.weight" in state:
        plain["embed.weight"] = state.get("embed.rows", state["embed.weight"])
    return plain


def unbroken(setup, steps, trainers=2):
    """DDP's maths in one process: the mean of the gradients, and the first trainer's buffers."""
    model = Recommender(table=False)
    optimizers = optimize(model, setup)
    schedulers = schedule(optimizers)
    for step in range(steps):
        model.zero_grad()
        for rank in reversed(range(trainers)):
            before = copy.deepcopy(dict(model.named_buffers()))
            (loss_of(model, step, rank) / trainers).backward()
            if rank:
                model.load_state_dict(before, strict=False)
        if setup.clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        for one in (*optimizers, *schedulers):
            one.step()
    return steps, dict(model.state_dict()), _state(optimizers, setup)


def _state(optimizers, setup):
    """A table keeps its own, which shows in its rows."""
    saved = optimizers[-1].state_dict()
    state = {key: one for key, one in saved["state"].items() if key or setup.optimizers > 1}
    return state, [group["lr"] for group in saved["param_groups"]]


def check(result, setup, trainers=2, what=""):
    expected = unbroken(setup, result[0], trainers)
    torch.testing.assert_close(
        result, expected, rtol=0, atol=1e-7, check_device=False, msg=lambda text: f"{what}: {text}"
    )
