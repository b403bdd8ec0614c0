"""Sync mode against DDP, on one to three servers and over both transports."""

from itertools import product
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nbdist import Plan, comm
from nbdist.ps import route
from nbdist.ps.transports.shared import SharedMemory
from tests.job.twins import Twins, accumulating_step, adamw, ordinary_step
from tests.ps.support import using
from tests.support.cases import mostly_slow


def two_groups(cls, **options):
    def optimize(model):
        params = list(model.parameters())
        return cls([{"params": params[::2]}, {"params": params[1::2], "lr": 0.02}], **options)

    return optimize


class Lion(torch.optim.Optimizer):
    """Counts steps in an attribute, keeps a list in its state, and assigns to ``.data``."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.boost = 1.0

    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                mean = state.get("mean", torch.zeros_like(p)).lerp(p.grad, 0.3)
                state["mean"] = mean
                p.data = p.data - self.boost * group["lr"] * (100 * mean).tanh()
        self.boost *= 0.9


OPTIMIZERS = {
    "sgd": two_groups(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "adamw": adamw,
    "adagrad": two_groups(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.1),
    "custom": two_groups(Lion, lr=0.01),
}
SPREAD = {"ps_min_block": 4, "place": {"*": "ps"}}
PLANS = {
    1: Plan(place={"*": "ps2"}),
    2: Plan(place={"*": "ps0", "attention.*": "ps1"}),
    3: Plan(**SPREAD),
}


def train(plan, optimizer="adamw", steps=5, step=ordinary_step, **options):
    twins = Twins(plan, optimize=OPTIMIZERS[optimizer], **options)
    twins.train(steps, step)
    twins.check()


GRID = [*product(PLANS, ["sgd", "adamw", "adagrad"], ["shm", "p2p"]), (3, "adamw", "tcp")]
QUICK = {(1, "sgd", "p2p"), (2, "adagrad", "shm"), (3, "adamw", "shm"), (3, "adamw", "p2p")}


@pytest.mark.parametrize(
    ("servers", "optimizer", "transport"), mostly_slow(GRID, QUICK.__contains__)
)
def test_matches_ddp(clusters, servers, optimizer, transport):
    with using(cluster := clusters(4, 3), transport):
        cluster.call(train, PLANS[servers], optimizer)


def test_a_user_defined_optimizer_runs_on_blocks(clusters):
    clusters(4, 3).call(train, PLANS[3], "custom")


def test_accumulation_with_and_without_no_sync(clusters):
    clusters(4, 3).call(train, PLANS[3], step=accumulating_step, steps=4)


def test_a_trainer_serves_beside_servers_shards_and_replicas(cluster):
    place = {"embed.*": "trainer1/cpu", "attention.*": "ps", "fc1.weight": ("dp", None)}
    cluster.call(train, Plan(place=place))


def test_blocks_move_with_their_state_and_gradient(clusters):
    def run():
        twins = Twins(PLANS[3])
        for plan in PLANS[2], Plan(place={"*": "rank:1"}), None, PLANS[3]:
            twins.train(2)
            twins.both(lambda side: accumulate(side, twins.number))
            twins.job.apply(plan)
        twins.train(1)
        twins.job.close()
        twins.close(twins.ours.model.state_dict(), twins.reference.model.state_dict())

    def accumulate(side, number):
        ids = torch.arange(number, number + 6, device=comm.world().device)
        side.call(ids.view(2, 3) % 11).square().sum().backward()

    clusters(4, 3).call(run)


def wide():
    """Its first weight is large enough to be read in the server's own memory."""
    return nn.Sequential(nn.Linear(300, 200), nn.Tanh(), nn.Linear(200, 3))


def wide_step(side, number):
    generator = torch.Generator().manual_seed(10 * number + torch.distributed.get_rank())
    x = torch.randn(4, 300, generator=generator).to(comm.world().device, side.model[0].weight.dtype)
    loss = F.mse_loss(side.call(x), x[:, :3])
    loss.backward()
    side.optimizer.step()
    side.optimizer.zero_grad()
    return loss


@pytest.mark.parametrize("transport", ["shm", "p2p"])
def test_writes_by_every_trainer_take_effect_once(cluster, transport):
    def edit(side, number):
        side.call(
            torch.ones(2, 300, dtype=torch.float64, device=comm.world().device)
        ).sum().backward()
        side.model[2].weight.grad.add_(1.0)
        with torch.no_grad():
            side.model[0].weight.mul_(0.5)
        side.optimizer.load_state_dict(side.optimizer.state_dict())
        return wide_step(side, number), side.model[0].weight.sum()

    def run():
        twins = Twins(Plan(place={"*": "ps"}), wide)
        twins.train(3, edit)
        twins.check()

    with using(cluster, transport):
        cluster.call(run)


def test_a_graph_from_before_the_step_is_refused(cluster):
    def run():
        twins = Twins(Plan(place={"*": "ps"}), wide)
        x = torch.ones(1, 300, dtype=torch.float64, device=comm.world().device, requires_grad=True)
        old = twins.ours.model[0](x).sum()
        twins.train(1, wide_step)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            old.backward()

    cluster.call(run)


def test_bfloat16(cluster):
    def run():
        twins = Twins(Plan(place={"*": "ps"}), wide, OPTIMIZERS["sgd"], torch.bfloat16)
        twins.tolerance = 1e-2
        twins.train(3, wide_step)
        twins.check()

    cluster.call(run)


class Branches(nn.ModuleList):
    """Each weight is large enough to be copied on another thread. Two fill a bucket of the test."""

    def __init__(self):
        super().__init__(nn.Linear(200, 200 + n % 2) for n in range(5))

    def forward(self, x, used):
        return sum(self[n](x).tanh().sum() for n in used)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_buckets_follow_a_backward_that_changes(cluster, transport):
    every = range(5)
    passes = [every, every, (0, 1, 3, 4), (4,), (2, 1, 0, 3, 4), every, every, every]

    def step(side, number):
        generator = torch.Generator().manual_seed(10 * number + torch.distributed.get_rank())
        x = torch.randn(2, 200, generator=generator).to(comm.world().device, torch.float64)
        side.call(x, passes[number]).backward()
        side.optimizer.step()
        side.optimizer.zero_grad()

    def run():
        twins = Twins(Plan(place={"*": "ps0/cpu"}), Branches, OPTIMIZERS["sgd"])
        with mock.patch.object(route, "BUCKET_BYTES", 600_000):
            twins.train(len(passes) - 1, step)
            with mock.patch.object(
                SharedMemory, "_copy", autospec=True, side_effect=SharedMemory._copy
            ) as copying:
                twins.train(1, step)
        twins.check()
        assert not copying.called or comm.world().device.type == "cuda"

    with using(cluster, transport):
        cluster.call(run)
