"""Seeded random models, meshes, pins, batches and live edits, against plain PyTorch."""

import random
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn

import nbdist
from tests.spmd.harness import Pair, measured, randn
from tests.support.cases import mostly_slow

MESHES = {
    3: [{"tp": 3}, {"dp": 3}],
    4: [{"tp": 4}, {"dp": 4}, {"dp": 2, "tp": 2}, {"tp": 2, "dp": 2}, {"a": 2, "b": 2}],
}

STAGED = {
    3: [{"pp": 3}],
    4: [{"pp": 4}, {"dp": 2, "pp": 2}, {"pp": 2, "dp": 2}, {"pp": 2, "tp": 2}, {"tp": 2, "pp": 2}],
}


class Gated(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)

    def forward(self, x):
        value, gate = self.up(x).chunk(2, -1)
        return x + self.down(value * gate.sigmoid())


class Convolved(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(width, hidden, 3, padding=1), nn.BatchNorm1d(hidden)
        self.back = nn.Conv1d(hidden, width, 1)

    def forward(self, x):
        return self.back(self.norm(self.conv(x.mT)).tanh()).mT


class Centred(nn.Module):
    """Mixes the rows of a batch, which joining batches must not change."""

    def __init__(self, width, hidden):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(width))

    def forward(self, x):
        return (x - x.mean(0) + x.flip(0) / 3) * self.gain * x.square().mean().add(1).rsqrt()


BLOCKS = [
    Gated,
    Convolved,
    Centred,
    lambda w, h: nn.Sequential(nn.Linear(w, h), nn.GELU(), nn.Linear(h, w)),
    lambda w, h: nn.LayerNorm(w),
    lambda w, h: nn.TransformerEncoderLayer(w, w // 2, h, 0.0, "gelu", batch_first=h % 2 == 0),
]


def draw_spec(draws, ndim, axes):
    dims = [[] for _ in range(ndim)]
    for axis in axes:
        if draws.random() < 0.75:
            draws.choice(dims).append(axis)
    return tuple(tuple(dim) or None for dim in dims)


def draw_plan(draws, model, data_axes, staged=False):
    meshes = (STAGED if staged else MESHES)[dist.get_world_size()]
    mesh = draws.choice([m for m in meshes if data_axes or "dp" not in m])
    axes = sorted((axis for axis in mesh if axis != "pp"), key=lambda axis: axis == "dp")
    place = {
        name: draw_spec(draws, parameter.ndim, axes)
        for name, parameter in model.named_parameters()
        if draws.random() < 0.25
    }
    for name, _ in model.named_children():
        if draws.random() < 0.25:
            edge = draws.choice(["input", "output"])
            place[f"{name}:{edge}"] = draw_spec(draws, 3, [a for a in axes if a != "dp"])
    if not staged:
        return nbdist.Plan(mesh=mesh, place=place)
    blocks = [name for name, _ in model.named_children()]
    return nbdist.Plan(
        mesh=mesh,
        place=place,
        stages=sorted(draws.sample(blocks[1:], mesh["pp"] - 1)),
        microbatches=draws.randint(1, 12),
        recompute=[name for name in blocks if draws.random() < 0.25],
    )


def draw_pair(seed, data_axes, ragged, staged=False):
    draws = random.Random(seed)
    width = draws.choice([4, 6])
    count = draws.randint(1, 3) + 3 * staged
    blocks = [(draws.choice(BLOCKS), draws.randint(2, 7)) for _ in range(count)]

    def build():
        return nn.Sequential(*(block(width, hidden) for block, hidden in blocks))

    def loss(call, number):
        own = random.Random(seed + number + dist.get_rank() * (ragged and number % 2))
        x = randn(number, own.randint(1, 3), own.randint(2, 4), width)
        return (call(x) - x.roll(1, -1)).square().mean()

    return Pair(build, draw_plan(draws, build(), data_axes, staged), loss), draws


def train(seed, staged=False):
    pair, draws = draw_pair(seed, data_axes=True, ragged=True, staged=staged)
    for _ in range(3):
        pair.train(2)
        pair.job.apply(draw_plan(draws, pair.twin, True, staged and draws.random() < 0.75))


@pytest.mark.parametrize("seed", mostly_slow(range(9), lambda seed: seed < 4))
def test_any_plan_and_edit_matches_the_reference(clusters, seed):
    (clusters(4, 3) if seed % 3 else clusters(3, 0)).call(train, seed)


@pytest.mark.parametrize("seed", mostly_slow(range(200, 206), lambda seed: seed == 200))
def test_any_stages_and_edit_match_the_reference(clusters, seed):
    (clusters(4, 3) if seed % 3 else clusters(3, 0)).call(train, seed, True)


def one_step(seed):
    pair, _ = draw_pair(seed, data_axes=False, ragged=False)
    pair.loss(pair.model, 0).backward()
    return pair.predicted()


@pytest.mark.parametrize("seed", range(100, 106))
def test_predicted_bytes_equal_measured_bytes(clusters, seed):
    cluster = clusters(4, 3)
    cluster.reset_traffic()
    predicted = +sum(cluster.call(one_step, seed).values(), Counter())
    assert measured(cluster) == predicted
