"""A model axis never computes a trainer's own gradient. What would need that one raises."""

import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import nbdist
from nbdist import Plan
from tests.job.twins import Twins
from tests.sharding.towers import small_buckets

SPLIT = {"0.weight": ("tp", None)}
PLAN = Plan(mesh={"tp": 2}, place=SPLIT | {"4.weight": "ps0"})


def build():
    layers = nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), nn.LayerNorm(4), nn.Linear(4, 2)
    return nn.Sequential(*layers)


def loss_of(side, number=0):
    generator = torch.Generator().manual_seed(10 * number + torch.distributed.get_rank())
    x = torch.randn(3, 4, generator=generator).to(side.model[3].weight)
    return side.call(x).square().mean()


def accumulate(side, number):
    """The first microbatch is thrown away."""
    for part in range(4):
        with side.no_sync() if part < 3 else nullcontext():
            loss_of(side, 4 * number + part).backward()
        if not part:
            side.optimizer.zero_grad(set_to_none=number == 0)
    grads = [p.grad.clone() for p in side.model.parameters()]
    side.optimizer.step()
    side.optimizer.zero_grad(set_to_none=False)
    return grads


def test_reading_one_raises_and_accumulating_goes_on(cluster):
    def run():
        twins = Twins(PLAN, build)
        model = twins.ours.model
        with twins.job.no_sync():
            loss_of(twins.ours).backward()
        for name in "3.weight", "4.weight":
            with pytest.raises(RuntimeError, match=f"{name}.grad can't be read.*outside no_sync"):
                model.get_parameter(name).grad.sum()
        model.zero_grad()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Your code keeps")
            twins.train(2, accumulate)
        twins.check()
        kept = model[3].weight.grad.data
        with pytest.warns(UserWarning, match=r"view of 3.weight.grad"), twins.job.no_sync():
            loss_of(twins.ours).backward()
        del kept

    cluster.call(run)


@pytest.mark.slow
def test_they_are_reduced_along_a_data_axis_in_backward(clusters):
    def run():
        with small_buckets(40), warnings.catch_warnings():
            warnings.filterwarnings("error", "Your code keeps")
            twins = Twins(Plan(mesh={"dp": 2, "tp": 2}, place=SPLIT), build)
            twins.train(3, accumulate)
            twins.check()

    clusters(4, 3).call(run)


def hook_reads_a_later_layer(model):
    model[3].register_full_backward_pre_hook(lambda *_: print(model[4].bias.grad))


def node_is_hooked(model, layer):
    model.node = torch.autograd.graph.get_gradient_edge(model[layer].weight).node
    model.node.register_prehook(lambda grads: None)


@pytest.mark.parametrize(
    ("before", "between", "message"),
    [
        (hook_reads_a_later_layer, None, r"4.bias.grad can't be read"),
        (lambda model: node_is_hooked(model, 3), None, "AccumulateGrad node of 3.weight"),
        (None, lambda model: node_is_hooked(model, 3), "AccumulateGrad node of 3.weight"),
        (None, lambda model: model[3].bias.register_hook(abs), "3.bias was given a gradient hook"),
        (None, lambda model: model[4].weight.register_hook(abs), "4.weight was given a gradient"),
    ],
)
def test_a_hook_that_would_miss_its_own_gradient_raises(cluster, before, between, message):
    def run():
        side = Twins(PLAN, build).ours
        loss_of(side).backward()
        side.optimizer.zero_grad()
        if before:
            before(side.model)
        loss = loss_of(side)
        if between:
            between(side.model)
        loss.backward()

    with pytest.raises(nbdist.WorkerError, match=message):
        cluster.call(run)
