"""Moves that involve servers."""

import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import nbdist
from nbdist import Plan, comm
from tests.job.twins import Twins


class Towers(nn.Module):
    """Each tower has a table, a sparse embedding and a dense layer."""

    def __init__(self, count):
        super().__init__()
        self.tables = nn.ModuleList(nbdist.DynamicEmbedding(2) for _ in range(count))
        self.words = nn.ModuleList(nn.Embedding(4, 2, sparse=True) for _ in range(count))
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(count))

    def forward(self, ids):
        towers = zip(self.tables, self.words, self.layers, strict=True)
        return sum(layer(table(ids) + words(ids)).sum() for table, words, layer in towers)


def test_a_move_makes_as_many_exchanges_for_any_number_of_tensors(cluster):
    plans = [
        Plan(place={"*": "ps0"}),
        Plan(place={"*": "trainer1"}, ps_mode="async"),
        Plan(place={"*": "ps0"}, ps_mode="geo"),
        Plan(place={"layers.*.weight": ("dp", None), "tables.*": "trainer0"}),
    ]

    def exchanges(count):
        model, counts = Towers(count), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)  # sparse state too
        job = nbdist.distribute(model, optimizer)
        for plan in plans:
            model(torch.arange(3)).backward()
            optimizer.step()  # and the gradients move too
            with mock.patch.object(
                comm.Group, "share", autospec=True, side_effect=comm.Group.share
            ) as share:
                job.apply(plan)
            counts.append(share.call_count)
        return counts

    few, many = cluster.call(exchanges, 1), cluster.call(exchanges, 5)
    assert few == many and min(few["trainer0"]) > 0


@pytest.mark.parametrize("mode", ["async", "geo"])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_move_out_of_independent_steps_takes_the_mean_gradient(cluster, mode, sparse):
    def step(side, number):
        side.optimizer.step()
        return side.model.state_dict()

    def run():
        twins = Twins(
            Plan(place={"*": "ps0"}, ps_mode=mode),
            lambda: nn.Embedding(6, 2, sparse=sparse),
            lambda model: torch.optim.SGD(model.parameters(), 0.1),
        )
        for side in twins.ours, twins.reference:
            side.call(torch.tensor([0, 1 + dist.get_rank()])).sin().sum().backward()
        twins.job.apply(None)
        assert twins.ours.model.weight.grad.is_sparse == sparse
        twins.train(1, step)

    cluster.call(run)


def test_a_model_with_a_table_can_be_saved_once_its_job_is_closed(cluster):
    def run():
        model, file = Towers(1), io.BytesIO()
        job = nbdist.distribute(model, torch.optim.SGD(model.parameters(), 0.1))
        output = model(torch.arange(3))
        job.close()
        torch.save(model, file)
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        torch.testing.assert_close(loaded(torch.arange(3)), output)

    cluster.call(run)
