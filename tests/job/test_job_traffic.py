"""The meter's totals beside hand calculations, for a 10 by 6 float32 weight."""

import pytest
import torch
from torch import nn

import nbdist
from nbdist import Plan

STEPS, ROW = 3, 6 * 4
WHOLE = 10 * ROW


def measured(cluster, pin):
    def start():
        model = nn.Linear(6, 10, bias=False)
        optimizer = torch.optim.AdamW(model.parameters())
        nbdist.distribute(model, optimizer, Plan(place={"weight": pin}))

    def train():
        job = nbdist.job.find("model")
        for _ in range(STEPS):
            job.model(torch.ones(2, 6)).sum().backward()
            job.optimizer.step()
            job.optimizer.zero_grad()

    cluster.call(start)
    cluster.reset_traffic()
    cluster.call(train)
    return cluster.traffic()


@pytest.mark.parametrize("size", [(2, 1), (3, 0)])
def test_replicated(clusters, size):
    traffic, n = measured(clusters(*size), "replicate"), size[0]
    assert traffic.total() == traffic.total(kind="gradient") == STEPS * 2 * (n - 1) * WHOLE
    assert traffic.total(src="trainer1", step=1) == 2 * (n - 1) * WHOLE // n


def test_sharded_unevenly(clusters):
    traffic = measured(clusters(3, 0), ("dp", None))  # 4, 4 and 2 rows
    assert traffic.total(kind="parameter") == traffic.total(kind="gradient") == STEPS * 2 * WHOLE
    assert traffic.total(kind="parameter", dst="trainer2") == STEPS * 8 * ROW
    assert traffic.total(kind="gradient", src="trainer0") == STEPS * 6 * ROW
    assert traffic.total() == STEPS * 4 * WHOLE


def test_served(cluster):
    traffic = measured(cluster, "ps0/cpu")
    for trainer in "trainer0", "trainer1":
        assert traffic.total(kind="parameter", src="ps0", dst=trainer) == STEPS * WHOLE
        assert traffic.total(kind="gradient", src=trainer, dst="ps0") == STEPS * WHOLE
    assert traffic.total() == STEPS * 4 * WHOLE


def test_a_move_sends_only_the_slices_that_change_owner(cluster):
    measured(cluster, ("dp", None))
    cluster.reset_traffic()
    cluster.apply(Plan(place={"weight": (None, "dp")}))
    traffic = cluster.traffic()
    assert traffic.total(kind="parameter") == WHOLE // 2
    assert traffic.total(kind="optimizer") == 2 * WHOLE // 2
