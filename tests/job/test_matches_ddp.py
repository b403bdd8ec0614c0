"""Every placement gives DDP's losses, weights, buffers and optimizer state."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nbdist import Plan
from tests.job.plans import PLANS, ZERO
from tests.job.twins import Net, Twins, accumulating_step, loss_of

every_plan = pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)


@every_plan
def test_adamw_with_scheduler_and_clipping(cluster, plan):
    def run():
        twins = Twins(plan)
        twins.train(20)
        twins.check()
        return twins.job.step

    assert cluster.call(run) == {"trainer0": 20, "trainer1": 20}


@every_plan
def test_float32_losses_and_first_gradients(cluster, plan):
    def gradients(side):
        loss_of(side.call, 0).backward()
        grads = {n: p.grad.clone() for n, p in side.model.named_parameters() if p.grad is not None}
        side.optimizer.zero_grad()
        return grads

    def run():
        twins = Twins(plan, dtype=torch.float32)
        twins.both(gradients)
        twins.train(20, accumulating_step)  # compares each step's loss
        return twins.job.step

    assert cluster.call(run) == {"trainer0": 20, "trainer1": 20}


@every_plan
def test_accumulation(cluster, plan):
    def run():
        twins = Twins(plan)
        twins.train(6, accumulating_step)
        twins.check()

    cluster.call(run)


@every_plan
def test_l2_term_outside_forward(cluster, plan):
    def step(side, number):
        model = side.model
        used = [model.embed.weight, model.attention.out_proj.weight, model.fc1.bias]
        loss = loss_of(side.call, number) + 0.1 * sum(p.square().sum() for p in used)
        loss.backward()
        side.optimizer.step()
        side.optimizer.zero_grad()
        return loss

    def run():
        twins = Twins(plan)
        twins.train(20, step)
        twins.check()

    cluster.call(run)


@every_plan
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_with_an_inf_on_one_shard(cluster, plan, fused):
    def poison(grad):
        grad = grad.clone()
        grad[-1, -1] = torch.inf
        return grad

    def step(side, number):
        weight = side.model.attention.out_proj.weight
        overflow = number == 2 and torch.distributed.get_rank() == 0
        handle = weight.register_hook(poison if overflow else lambda grad: None)
        loss = loss_of(side.call, number)
        side.scaler.scale(loss).backward()
        handle.remove()
        if number % 2:
            side.scaler.unscale_(side.optimizer)
            nn.utils.clip_grad_norm_(side.model.parameters(), 0.5)
        side.scaler.step(side.optimizer)
        side.scaler.update()
        side.optimizer.zero_grad()
        return loss, side.scaler.get_scale()

    def run():
        def optimize(model):
            return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, fused=fused)

        twins = Twins(plan, optimize=optimize, dtype=torch.float32)
        for side in twins.ours, twins.reference:
            side.scaler = torch.amp.GradScaler(side.model.gain.device.type, init_scale=64.0)
        twins.train(6, step)
        twins.check()
        return twins.ours.scaler.get_scale()

    assert set(cluster.call(run).values()) == {32.0}


@every_plan
def test_edits_of_weights_and_gradients_take_effect(cluster, plan):
    def step(side, number):
        model = side.model
        loss = loss_of(side.call, number)
        loss.backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.05)
        model.embed.weight.grad[3] = 0
        model.attention.out_proj.weight.grad /= 3
        model.attention.in_proj_weight.grad.data.view(-1)[::2].neg_()
        model.attention.out_proj.bias.grad = torch.ones_like(model.attention.out_proj.bias)
        largest = nn.utils.clip_grad_norm_(model.parameters(), 0.5, torch.inf)
        side.optimizer.step()
        model.zero_grad()
        with torch.no_grad():
            model.embed.weight[0].fill_(number)
            model.attention.out_proj.weight.mul_(0.9)
        for data in [p.data for p in model.parameters()]:
            data.clamp_(-1, 1)
        model.rare.weight.data = model.rare.weight.data * 0.5
        if number == 2:
            model.load_state_dict({k: v.flip(0) if v.dim() else v for k, v in saved.items()})
        return loss, largest

    torch.manual_seed(7)
    saved = Net().double().state_dict()

    def run():
        twins = Twins(plan)
        twins.train(5, step)
        twins.check()

    cluster.call(run)


def test_a_gradient_kept_past_zero_grad_is_not_overwritten(cluster):
    def step(side, number):
        loss_of(side.call, number).backward()
        if number % 2:
            side.kept.append(side.model.fc1.weight.grad)
        side.optimizer.step()
        side.optimizer.zero_grad()
        return side.kept

    def run():
        twins = Twins(None)
        twins.ours.kept, twins.reference.kept = [], []
        twins.train(10, step)

    cluster.call(run)


def test_moves_in_mid_run(cluster):
    def run():
        twins = Twins(None)
        for name in "sharded", "served", "mixed", "sharded", "replicated", "served", "replicated":
            twins.train(3)
            twins.job.apply(PLANS[name])
            twins.check()
        twins.train(2)
        twins.check()

    cluster.call(run)


def test_pending_gradients_move_with_their_tensor(cluster):
    def run():
        twins = Twins(None)
        for name in "sharded", "served", "mixed", "replicated", "served", "sharded", "replicated":
            twins.both(lambda side: loss_of(side.call, 50).backward())
            twins.job.apply(PLANS[name])
            twins.train(1)
        twins.check()

    cluster.call(run)


@pytest.mark.parametrize("seed", range(4))
def test_random_data_meshes_pins_and_edits(clusters, seed):
    def draw(rng):
        mesh = rng.choice([{"dp": 4}, {"a": 2, "b": 2}, {"a": 1, "b": 4}])
        place = {}
        for name, param in Net().named_parameters():
            dims = [[] for _ in param.shape]
            for axis in rng.sample(list(mesh), len(mesh)) if dims else ():
                if rng.random() < 0.6:
                    rng.choice(dims).append(axis)
            spec = tuple(tuple(axes) or None for axes in dims) or "replicate"
            place[name] = rng.choice([spec, spec, spec, f"ps{rng.randrange(3)}"])
        return Plan(mesh=mesh, data=tuple(mesh), place=place)

    rng = random.Random(seed)
    plans = [draw(rng) for _ in range(3)]

    def run():
        twins = Twins(plans[0])
        for plan in plans[1:]:
            twins.train(2)
            twins.train(1, accumulating_step)
            twins.job.apply(plan)
        twins.train(1)
        twins.check()

    clusters(4, 3).call(run)


class Wide(nn.Module):
    """Several buckets, used in an order that differs between trainers and between steps."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(601, 601) for _ in range(5))
        self.reentrant = reentrant

    def forward(self, x, order):
        for index in order:
            layer = self.layers[index]
            if self.reentrant is None or index % 2:
                x = layer(x).tanh()
            else:
                x = checkpoint(layer, x, use_reentrant=self.reentrant).tanh()
        return x


def wide_step(side, number, autocast=False):
    rng = random.Random(number // 3 * 10 + torch.distributed.get_rank())
    order = rng.choices(range(5), k=4) if number > 2 else range(5)
    like = side.model.layers[0].bias
    x = torch.randn(3, 601, generator=torch.Generator().manual_seed(rng.randrange(99)))
    with torch.autocast(like.device.type, torch.bfloat16, enabled=autocast):
        loss = side.call(x.to(like.device, like.dtype).requires_grad_(), order).square().sum()
    loss.backward()
    side.optimizer.step()
    side.optimizer.zero_grad()
    return loss


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)


@pytest.mark.parametrize("plan", [None, Plan(place=ZERO)], ids=["replicated", "sharded"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_branches_that_differ_between_trainers(cluster, plan, reentrant):
    def run():
        twins = Twins(plan, Wide, sgd)
        twins.ours.model.reentrant = reentrant
        twins.train(9, wide_step)
        twins.check()

    cluster.call(run)


def test_autocast_with_regathered_weights(cluster):
    def run():
        twins = Twins(Plan(place=ZERO), Wide, sgd, torch.float32)
        twins.train(3, lambda side, number: wide_step(side, number, autocast=True))
        twins.check()

    cluster.call(run)


not_on_nccl = pytest.mark.skipif(
    "config.getoption('--backend') == 'nccl'", reason="DDP can't reduce sparse gradients on NCCL"
)


@not_on_nccl
def test_replicated_sparse_embedding(cluster):
    def step(side, number):
        ids = torch.tensor([number, 1, 1, 5 + torch.distributed.get_rank()])
        side.call(ids.to(side.model.weight.device)).square().sum().backward()
        side.optimizer.step()
        side.optimizer.zero_grad()
        return side.model.weight.detach().clone()

    def run():
        def optimize(model):
            return torch.optim.SparseAdam(model.parameters(), 0.1)

        Twins(None, lambda: nn.Embedding(9, 3, sparse=True), optimize).train(4, step)

    cluster.call(run)


@not_on_nccl
def test_sparse_momentum_moves_to_a_server_and_back(cluster):
    def step(side, number):
        ids = torch.tensor([number, 1, 5 + torch.distributed.get_rank()])
        side.call(ids.to(side.model.weight.device)).square().sum().backward()
        side.optimizer.step()
        side.optimizer.zero_grad()
        return side.model.weight.detach().clone()

    def run():
        twins = Twins(None, lambda: nn.Embedding(9, 3, sparse=True), sgd)
        for plan in Plan(place={"weight": "ps0"}), None, None:
            twins.train(1, step)
            twins.job.apply(plan)

    cluster.call(run)


@pytest.mark.parametrize(
    "kind, plan", [(torch.optim.LBFGS, None), (torch.optim.Adagrad, PLANS["mixed"])]
)
def test_step_with_a_closure(cluster, kind, plan):
    def step(side, number):
        def closure():
            side.optimizer.zero_grad()
            loss = loss_of(side.call, 1)
            loss.backward()
            torch.distributed.all_reduce(loss.detach())
            return loss

        return side.optimizer.step(closure)

    def run():
        options = {"max_iter": 3} if kind is torch.optim.LBFGS else {}
        twins = Twins(plan, optimize=lambda model: kind(model.parameters(), 0.1, **options))
        twins.train(3, step)
        twins.close(twins.job.state_dict(), twins.reference.model.state_dict())

    cluster.call(run)
