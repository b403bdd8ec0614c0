"""Async and geo mode, against their definitions worked out in plain PyTorch."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import nbdist
from nbdist import Plan
from tests.job.twins import Twins
from tests.ps.support import using


class Counter(nn.Module):
    """Under SGD with lr 1, a step adds ``amount`` to every element."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(400, 200, dtype=torch.float64))

    def forward(self, amount):
        seen = self.w.detach()
        assert seen.min() == seen.max(), "a pull saw half an update"
        return -amount * self.w.sum()


def count(steps, pause=0.0, **options):
    model, rank = Counter(), dist.get_rank()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    job = nbdist.distribute(model, optimizer, Plan(place={"w": "ps0"}, ps_mode="async", **options))
    for _ in range(steps[rank]):
        loss = model(1000.0**rank)
        time.sleep(pause * (rank == 0))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    return job.state_dict()["w"].unique().tolist(), job.staleness().get("w", {})


@pytest.mark.parametrize("transport", ["shm", "p2p"])
def test_async_applies_every_push_exactly_once(clusters, transport):
    steps = [200, 200, 200, 0] if transport == "shm" else [30, 5, 17, 1]
    with using(cluster := clusters(4, 3), transport):
        results = cluster.call(count, steps).values()
    for own, (values, staleness) in zip(steps, results, strict=True):
        assert values == [sum(n * 1000.0**rank for rank, n in enumerate(steps))]
        assert sum(staleness.values()) == own


@pytest.mark.parametrize("bound", [None, 0, 2])
def test_staleness_is_recorded_and_bounded(clusters, bound):
    steps = [3, 20, 20, 10]
    results = clusters(4, 3).call(count, steps, 0.15, ps_staleness=bound).values()
    assert [sum(staleness.values()) for _, staleness in results] == steps
    worst = max(max(staleness) for _, staleness in results)
    assert worst > 2 if bound is None else worst <= bound


def test_a_bound_is_refused_while_trainers_must_step_together(cluster):
    def run():
        model = nn.Linear(2, 2)
        plan = Plan(place={"weight": "ps"}, ps_mode="async", ps_staleness=1)
        with pytest.raises(nbdist.PlanError, match="bias is not on a server"):
            nbdist.distribute(model, torch.optim.SGD(model.parameters(), 0.1), plan)

    cluster.call(run)


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)).double()


class Learner:
    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.Adam(model.parameters(), 0.05)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)

    def step(self, rank, number):
        x = torch.randn(5, 4, generator=torch.Generator().manual_seed(10 * number + rank)).double()
        self.optimizer.zero_grad()
        F.mse_loss(self.model(x), x[:, :1]).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)
        self.optimizer.step()
        self.scheduler.step()


def test_async_steps_taken_in_turn_equal_one_optimizers(cluster):
    def run():
        ours, reference = Learner(small()), Learner(small())
        plan = Plan(place={"*": "ps"}, ps_mode="async")
        job = nbdist.distribute(ours.model, ours.optimizer, plan)
        for number in range(6):
            if number % 2 == dist.get_rank():
                ours.step(0, number)
            else:
                ours.scheduler.step()
            reference.step(0, number)
            dist.barrier()
        torch.testing.assert_close(job.state_dict(), reference.model.state_dict())

    cluster.call(run)


def test_geo_adds_each_trainers_progress_over_their_number(clusters):
    def run():
        ours, twins = Learner(small()), [Learner(small()) for _ in range(4)]
        plan = Plan(place={"*": "ps"}, ps_mode="geo", geo_steps=3, ps_min_block=2)
        job, shared = nbdist.distribute(ours.model, ours.optimizer, plan), small().state_dict()
        for number in range(6):
            ours.step(dist.get_rank(), number)
            for rank, twin in enumerate(twins):
                twin.step(rank, number)
            if number % 3 == 2:
                states = [twin.model.state_dict() for twin in twins]
                shared = {k: v + sum(s[k] - v for s in states) / 4 for k, v in shared.items()}
                for twin in twins:
                    twin.model.load_state_dict(shared)
            dist.barrier()
            expected = twins[dist.get_rank()].model.state_dict()
            torch.testing.assert_close(ours.model.state_dict(), expected)
            dist.barrier()
        job.close()
        states = [one.optimizer.state_dict()["state"] for one in (ours, twins[0])]
        torch.testing.assert_close(*states)

    clusters(4, 3).call(run)


def test_passing_through_other_modes_loses_nothing(cluster):
    def run():
        plan = Plan(place={"*": "ps"})
        twins = Twins(plan)
        twins.train(2)
        twins.both(lambda side: side.call(torch.arange(6).view(2, 3)).square().sum().backward())
        for mode in "async", "geo", "sync", "geo", "async", "sync":
            twins.job.apply(plan.replace(ps_mode=mode))
        twins.train(2)
        twins.check()

    cluster.call(run)


@pytest.mark.parametrize("mode", ["async", "geo"])
def test_replicas_beside_served_tensors_stay_equal_under_clipping(cluster, mode):
    def run():
        ours = Learner(small())
        nbdist.distribute(ours.model, ours.optimizer, Plan(place={"0.*": "ps"}, ps_mode=mode))
        for number in range(4):
            ours.step(dist.get_rank(), number)
        return ours.model[2].weight.tolist()

    first, second = cluster.call(run).values()
    assert first == second != small()[2].weight.tolist()


LOOP = """
model, steps = Counter(), 0
optimizer = torch.optim.SGD(model.parameters(), 1.0)
job = nbdist.distribute(model, optimizer, nbdist.Plan(place={"w": "ps"}, ps_mode="async"))
"""


def test_modes_switch_while_the_loop_runs(cluster):
    cluster.push(Counter=Counter)
    cluster.run(LOOP)
    loop = "while True:\n    model(2.0).backward(); optimizer.step(); optimizer.zero_grad()"
    run = cluster.run(loop, background=True)
    plan, totals = cluster.plan(), []
    for mode in "geo", "sync", "async":
        time.sleep(0.1)
        cluster.apply(plan.replace(ps_mode=mode))
        assert cluster.plan().ps_mode == mode
        totals.append(cluster.pull("model").w.unique().item())
    run.interrupt()
    run.wait()
    assert 0 < totals[0] < totals[1] < totals[2]


def learn_digits(mode, x, y):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 160)
    job = nbdist.distribute(model, optimizer, Plan(place={"*": "ps"}, ps_mode=mode))
    torch.manual_seed(dist.get_rank())
    for rows in torch.randint(1400, (160, 128)):
        F.cross_entropy(model(x[rows]), y[rows], label_smoothing=0.1).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    dist.barrier()
    trained = copy.deepcopy(model)
    trained.load_state_dict(job.state_dict())
    return (trained(x[1400:]).argmax(1) == y[1400:]).float().mean().item()


@pytest.mark.parametrize("mode", ["sync", "async", "geo"])
def test_every_mode_learns_digits(cluster, mode):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    scores = cluster.call(learn_digits, mode, x[order].float() / 16 - 0.3, y[order])
    assert min(scores.values()) >= 0.95
