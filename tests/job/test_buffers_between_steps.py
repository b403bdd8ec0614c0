"""A forward that trains starts from trainer0's buffers, also if code has set them since."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import nbdist
from nbdist import Plan
from tests.job.twins import Twins


class Shifted(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("shift", torch.zeros(4))

    def forward(self, x):
        return super().forward(x + self.shift)


def own_values(model, value):
    model.shift.add_(value + dist.get_rank())


def own_tensors(model, value):
    model.shift = model.shift + value + dist.get_rank()


def alike_through_data(model, value):
    model.shift.data.fill_(value)


def broadcast(model, value):
    if dist.get_rank() == 0:
        model.shift.fill_(value)
    dist.broadcast(model.shift, 0)


def train(change, plan=None):
    def step(side, number):
        loss = side.call(torch.ones_like(side.model.shift)).square().mean()
        loss.backward()
        side.optimizer.step()
        side.optimizer.zero_grad()
        change(side.model, number + 1)
        return loss.item()

    twins = Twins(plan, Shifted)
    for side in twins.ours, twins.reference:
        side.losses = [step(side, number) for number in range(4)]
    twins.both(lambda side: (side.losses, list(side.model.parameters())))


def test_buffers_that_all_trainers_set_match_ddp(cluster):
    for change in own_values, own_tensors, alike_through_data, broadcast:
        for plan in None, Plan(place={"weight": ("dp", None)}):
            cluster.call(train, change, plan)


@pytest.mark.parametrize(("rank", "through_data"), [(0, False), (1, False), (0, True), (1, True)])
def test_a_buffer_that_one_trainer_sets_is_refused(cluster, rank, through_data):
    def change(model, value):
        if dist.get_rank() == rank:
            (model.shift.data if through_data else model.shift).fill_(value)

    with pytest.raises(nbdist.WorkerError, match=r"buffer shift was set.*on every trainer"):
        cluster.call(train, change)
