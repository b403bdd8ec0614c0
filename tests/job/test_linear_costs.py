"""The work for each tensor does not grow with their number. Calls are counted, not timed."""

import cProfile
import pstats

import pytest
import torch
from torch import nn

import nbdist
from nbdist import Plan


def read_state_dict(model, optimizer):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def hold_every_weight(model, optimizer):
    return [param.detach() for param in model.parameters()]


def first_step(model, optimizer):
    model(torch.ones(4, device=nbdist.comm.world().device)).sum().backward()
    optimizer.step()


SPLIT = Plan(mesh={"tp": 2}, place={"*": ("tp", None)})


@pytest.mark.parametrize(
    ("plan", "action"),
    [(SPLIT, read_state_dict), (SPLIT, hold_every_weight), (Plan(place={"*": "ps"}), first_step)],
)
def test_eight_times_the_tensors_take_eight_times_the_calls(cluster, plan, action):
    def count(layers):
        model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(layers)))
        optimizer = torch.optim.SGD(model.to(nbdist.comm.world().device).parameters())
        nbdist.distribute(model, optimizer, plan)
        with cProfile.Profile() as profile:
            action(model, optimizer)
        stats = pstats.Stats(profile).stats.items()
        return sum(
            calls for (file, *_), (_, calls, *_) in stats if "nbdist" in file and "comm" not in file
        )

    few, many = (cluster.call(count, layers)["trainer0"] for layers in (40, 320))
    assert 4 < many / few < 10
