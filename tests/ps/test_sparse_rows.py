"""A sparse embedding on servers moves only the rows that are touched."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import nbdist
from nbdist import Plan
from tests.job.twins import Twins

PLAN = Plan(place={"*": "ps"}, ps_min_block=8)


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 4, padding_idx=2, sparse=True)
        self.bags = nn.EmbeddingBag(30, 4, mode="sum", sparse=True)

    def forward(self, ids):
        weights = torch.linspace(1, 2, ids.numel(), dtype=torch.float64).view(ids.shape)
        twice = self.words(ids).sum(1) * self.words(ids[:, 0].int())
        return twice + self.bags(ids, per_sample_weights=weights)


def step(side, number):
    """Ids repeat, and in every other step the last block gets none."""
    generator = torch.Generator().manual_seed(10 * number + dist.get_rank())
    loss = (
        side.call(torch.randint(30 if number % 2 else 8, (5, 3), generator=generator)).sin().sum()
    )
    loss.backward()
    side.optimizer.step()
    side.optimizer.zero_grad()
    return loss


@pytest.mark.parametrize(
    "optimize",
    [
        lambda model: torch.optim.SGD(model.parameters(), 0.05, momentum=0.9),
        lambda model: torch.optim.Adagrad(model.parameters(), 0.1, lr_decay=0.1),
        lambda model: torch.optim.SparseAdam(list(model.parameters()), 0.1),
    ],
    ids=["sgd", "adagrad", "sparse_adam"],
)
def test_matches_ddp(clusters, optimize):
    def run():
        twins = Twins(PLAN, Lookups, optimize)
        twins.train(2, step)
        twins.both(lambda side: side.model.words.weight.register_hook(lambda g: g * 2) and None)
        twins.train(1, step)
        twins.job.apply(Plan(place={"words.*": "ps1", "bags.*": "ps"}, ps_min_block=60))
        twins.train(2, step)
        twins.close(twins.job.state_dict(), twins.reference.model.state_dict())

    clusters(4, 3).call(run)


def test_only_touched_rows_move(cluster):
    def run():
        model = nn.Embedding(10_000, 8, sparse=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        nbdist.distribute(model, optimizer, PLAN)
        with pytest.raises(IndexError, match="weight has 10000 rows"):
            model(torch.tensor([10_000]))
        model(torch.tensor([], dtype=torch.int64)).sum().backward()
        model(torch.tensor([7, 7, 9000, 3])).sum().backward()
        optimizer.step()

    before = cluster.traffic().memory["trainer1/cpu"]
    cluster.reset_traffic()
    cluster.call(run)
    traffic = cluster.traffic()
    assert traffic.total(kind="parameter", src="ps0", dst="trainer1") == 3 * 32
    assert traffic.total(kind="gradient", src="trainer1") == 3 * (32 + 8)
    assert traffic.total(kind="other", src="trainer1") == 3 * 8
    assert traffic.memory["ps0/cpu"]["parameter"] == 10_000 * 32
    assert traffic.memory["trainer1/cpu"].get("parameter", 0) == before.get("parameter", 0)
