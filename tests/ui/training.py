"""A small job for the widgets to look at. It runs on the workers."""

import time
from collections import OrderedDict

import torch
from torch import nn

import nbdist

ODD_NAME = "<b>x</b>"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 16), nn.Linear(16, 8)
        self.blocks = nn.Sequential(
            *(nn.Sequential(OrderedDict(fc=nn.Linear(8, 8))) for _ in range(3))
        )
        self.register_parameter(ODD_NAME, nn.Parameter(torch.ones(8)))

    def forward(self, x):
        return self.blocks(self.fc2(self.fc1(x).relu())) * getattr(self, ODD_NAME)


def build():
    torch.manual_seed(0)
    model = Net().double()
    return model, torch.optim.AdamW(model.parameters(), lr=1e-3)


def loss_at(model, step, rank):
    generator = torch.Generator().manual_seed(2 * step + rank)
    x = torch.randn(4, 8, generator=generator, dtype=torch.float64)
    return (model(x) - x.flip(1)).square().mean()


def start(plan=None):
    global model, optimizer, job
    model, optimizer = build()
    job = nbdist.distribute(model, optimizer, plan)
    train(2)


def train(steps, pause=0.0):
    for _ in range(steps):
        loss = loss_at(model, job.step, torch.distributed.get_rank())
        job.log(loss=loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(pause)


def any_trainer(flag):
    """Whether ``flag`` is true on any trainer, so that all leave a loop together."""
    torch.distributed.all_reduce(votes := torch.tensor(float(flag)))
    return bool(votes)


def unedited_losses(steps):
    """What plain PyTorch gets from both trainers' batches, in one process."""
    model, optimizer = build()
    losses = []
    for step in range(steps):
        loss = (loss_at(model, step, 0) + loss_at(model, step, 1)) / 2
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
