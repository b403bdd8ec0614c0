"""Models and loops that reach their parameters by unusual routes."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parametrizations

import nbdist
from nbdist import Plan
from tests.job.plans import ZERO
from tests.job.twins import Twins

every_plan = pytest.mark.parametrize(
    "plan", [Plan(place=ZERO), Plan(place={"*": "ps0"})], ids=["sharded", "served"]
)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, -x.T @ grad


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.rnn = nn.LSTM(3, 5, batch_first=True)
        self.normed = parametrizations.weight_norm(nn.Linear(5, 5))
        self.spectral = parametrizations.spectral_norm(nn.Linear(5, 5))
        self.custom_weight = nn.Parameter(torch.randn(5, 5))
        self.clipped = nn.Linear(5, 2)

    def forward(self, x):
        x = self.rnn(self.conv(x).flatten(2).mT)[0][:, -1]
        x = Product.apply(self.spectral(self.normed(x)), self.custom_weight)
        self.clipped.weight.data.clamp_(-0.3, 0.3)
        return self.clipped(x)


def rows(model, number, *shape):
    like = next(model.parameters())
    generator = torch.Generator().manual_seed(10 * number + dist.get_rank())
    return torch.randn(3, *shape, generator=generator).to(like.device, like.dtype)


def finish(side, loss):
    loss.backward()
    side.optimizer.step()
    side.optimizer.zero_grad()
    return loss


@every_plan
def test_recurrent_parametrised_and_custom_layers(cluster, plan):
    def step(side, number):
        return finish(side, side.call(rows(side.model, number, 2, 3, 3)).square().sum())

    def run():
        twins = Twins(plan, Odd)
        twins.train(4, step)
        twins.check()

    cluster.call(run)


def mlp():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4))


@every_plan
def test_gradient_penalty_and_autograd_grad(cluster, plan):
    def step(side, number):
        x = rows(side.model, number, 4).requires_grad_()
        probe = torch.autograd.grad(side.model(x).sum(), list(side.model.parameters()))
        y = side.call(x).square().sum()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        return finish(side, y + slope.square().sum()), probe

    def run():
        twins = Twins(plan, mlp)
        twins.train(3, step)
        twins.check()

    cluster.call(run)


@every_plan
def test_two_jobs_in_one_graph(cluster, plan):
    def step(first, second, number):
        loss = second.call(first.call(rows(first.model, number, 4))).square().sum()
        loss.backward()
        for side in second, first:
            side.optimizer.step()
            side.optimizer.zero_grad()

    def run():
        first, second = Twins(plan, mlp, name="first"), Twins(plan, mlp, name="second")
        for number in range(3):
            step(first.ours, second.ours, number)
            step(first.reference, second.reference, number)
        first.check()
        second.check()

    cluster.call(run)


@every_plan
def test_a_moving_average_of_the_weights(cluster, plan):
    def step(side, number):
        finish(side, side.call(rows(side.model, number, 4)).square().sum())
        side.average.update_parameters(side.model)
        return side.average.module.state_dict()

    def run():
        twins = Twins(plan, mlp)
        for side in twins.ours, twins.reference:
            update = torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
            side.average = torch.optim.swa_utils.AveragedModel(side.model, multi_avg_fn=update)
        twins.train(3, step)

    cluster.call(run)


@every_plan
def test_a_group_added_later(cluster, plan):
    def run():
        twins = Twins(plan, mlp, lambda model: torch.optim.Adam(model[0].parameters(), 0.1))
        for side in twins.ours, twins.reference:
            finish(side, side.call(rows(side.model, 0, 4)).sum())
            side.optimizer.add_param_group({"params": side.model[2].parameters(), "lr": 0.2})
        twins.train(2, lambda side, n: finish(side, side.call(rows(side.model, n, 4)).sum()))
        twins.check()

    cluster.call(run)


@every_plan
def test_a_backward_that_raised_and_was_caught(cluster, plan):
    def step(side, number):
        if side.call is side.model:
            x = rows(side.model, 9, 4).requires_grad_()
            x.register_hook(lambda grad: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                side.model(x * 2).sum().backward()
            side.optimizer.zero_grad()
        return finish(side, side.call(rows(side.model, number, 4)).square().sum())

    def run():
        twins = Twins(plan, mlp)
        twins.train(3, step)
        twins.check()

    cluster.call(run)


def test_backward_after_a_move_is_refused(cluster):
    def run():
        model = mlp()
        job = nbdist.distribute(model, None)
        loss = model(rows(model, 0, 4)).sum()
        job.apply(Plan(place=ZERO))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    cluster.call(run)


def test_gathered_weights_are_freed_without_a_garbage_collection(cluster):
    def run():
        model = nn.Sequential(*(nn.Linear(1100, 1100, bias=False) for _ in range(5)))
        device = nbdist.comm.world().device
        nbdist.distribute(model.to(device), None, Plan(place={"*": ("dp", None)}))
        wholes = []
        for layer in model:
            layer.register_forward_hook(
                lambda layer, *_: wholes.append(StorageWeakRef(layer.weight.data.untyped_storage()))
            )
        gc.disable()
        try:
            loss = model(torch.ones(1, 1100, device=device)).sum()
            alive = [not whole.expired() for whole in wholes]
        finally:
            gc.enable()
        loss.backward()
        return alive

    assert cluster.call(run)["trainer1"] == [False, False, False, True, True]


def test_a_trainer_that_read_alone_rejoins_a_compiled_forward(clusters):
    def read_alone(side, number):
        if dist.get_rank() == 0:
            side.kept = side.model[0].weight.detach(), side.model[2].bias.detach()
        return finish(side, side.call(rows(side.model, number, 4)).square().sum())

    def run():
        plan = Plan(mesh={"dp": 2, "tp": 2}, place={"0.weight": ("tp", "dp"), "2.bias": ("dp",)})
        twins = Twins(plan, mlp)
        twins.train(3, read_alone)
        twins.check()

    clusters(4, 3).call(run)


def test_autograd_grad_under_a_model_axis_points_to_gathered(cluster):
    def run():
        twins = Twins(Plan(mesh={"tp": 2}, place={"0.weight": ("tp", None)}), mlp)

        def gradients(side):
            loss = side.model(rows(side.model, 0, 4)).sum()
            return torch.autograd.grad(loss, list(side.model.parameters()), allow_unused=True)

        with pytest.raises(RuntimeError, match=r"0.weight alone.*job.gathered"):
            gradients(twins.ours)
        with twins.job.gathered():
            twins.both(gradients)

    cluster.call(run)


def plain_step(side, number):
    return finish(side, side.call(rows(side.model, number, 4)).square().sum())


@every_plan
def test_changes_through_the_data_of_a_view(cluster, plan):
    def step(side, number):
        side.model[0].weight[1].data.zero_()
        side.model.state_dict()["2.weight"].data.neg_()
        return plain_step(side, number)

    def run():
        twins = Twins(plan, mlp)
        twins.train(3, step)
        twins.check()

    cluster.call(run)


@every_plan
def test_clearing_the_optimizer_state(cluster, plan):
    def run():
        twins = Twins(plan, mlp)
        for then in plan, None:
            twins.train(2, plain_step)
            for side in twins.ours, twins.reference:
                side.optimizer.state.clear()
            if then is None:
                twins.job.apply(None)
            twins.train(2, plain_step)
            twins.check()

    cluster.call(run)


def test_a_buffer_set_through_its_data_is_kept(cluster):
    def step(side, number):
        side.model[1].running_mean.data.fill_(number)
        return plain_step(side, number), list(side.model.buffers())

    def run():
        twins = Twins(None, lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        twins.train(3, step)

    cluster.call(run)


def test_a_lone_reader_gets_what_all_have_changed(cluster):
    def run():
        model = nn.Sequential(*(nn.Linear(1100, 1100, bias=False) for _ in range(3)))
        nbdist.distribute(model, None, Plan(place={"*": ("dp", None)}))
        with torch.no_grad():
            model[0].weight.fill_(2)
            if dist.get_rank() == 0:
                return [float(layer.weight.min()) for layer in (*model[1:], model[0])][-1]

    assert cluster.call(run)["trainer0"] == 2


def test_weights_that_are_cast_long_before_their_use(cluster):
    class Precast(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(800, 800, bias=False) for _ in range(6))

        def forward(self, x):
            x = x.float()
            for weight in [layer.weight.float() for layer in self.layers]:
                x = x @ weight
            return x

    def run():
        twins = Twins(
            Plan(place={"*": ("dp", None)}), Precast, lambda m: torch.optim.SGD(m.parameters(), 0.1)
        )
        twins.train(2, lambda side, n: finish(side, side.call(rows(side.model, n, 800)).sum()))
        twins.check()

    cluster.call(run)
