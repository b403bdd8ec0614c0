"""What a remote module does beside returning a result reaches its caller, and the other way."""

import threading
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import nbdist
from nbdist import Plan, ps
from tests.job.twins import Twins


class Body(nn.Module):
    """``act(self, hidden)`` runs between its two layers."""

    def __init__(self, act):
        super().__init__()
        self.a, self.b, self.act = nn.Linear(4, 5), nn.Linear(5, 4), act
        self.aux, self.kept, self.config = 0.0, [], types.SimpleNamespace(scale=np.ones(1))

    def forward(self, x):
        hidden = self.a(x)
        changed = self.act(self, hidden) if self.act else None
        return self.b(hidden if changed is None else changed)


class Net(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.first, self.body = nn.Linear(4, 4), Body(act)

    def forward(self, x):
        body = self.body
        if body.act is conditioned:
            body.b.condition = self.first(x).sum()
        out = body(self.first(x)) + body(x)
        loss = out.square().mean() + body.aux + sum(one.square().mean() for one in body.kept)
        body.kept.clear()
        if body.act in (summed, recurrent):
            body.aux = 0.0
        return loss


def auxiliary(body, hidden):
    body.aux = hidden.square().mean()


def summed(body, hidden):
    body.aux += hidden.square().mean()


def recurrent(body, hidden):
    body.aux = (hidden * (1 + body.aux)).tanh().mean()


def listed(body, hidden):
    body.kept.append(hidden)


def conditioned(body, hidden):
    return hidden * body.b.condition


def configured(body, hidden):
    body.lock = threading.Lock()
    return hidden * float(body.config.scale[0]) * (1 + dist.get_rank() / dist.get_world_size())


def assigned(body, hidden):
    body.b.weight.data = torch.renorm(body.b.weight.data, 2, 0, 0.3)


def decayed(body, hidden):
    body.b.weight.data.mul_(0.9)
    body.b.bias.view(-1).data.add_(0.1)


ACTS = [auxiliary, summed, recurrent, listed, conditioned, configured, assigned, decayed]


@pytest.mark.parametrize("home", ["ps0", "trainer1"])
def test_side_effects_match_ddp(cluster, home):
    def step(side, number):
        generator = torch.Generator().manual_seed(10 * number + dist.get_rank())
        x = torch.randn(3, 4, generator=generator).double().to(nbdist.comm.world().device)
        side.model.body.config.scale[0] = number + 1
        loss = side.call(x)
        loss.backward()
        side.optimizer.step()
        side.optimizer.zero_grad()
        return loss

    def run(act):
        print(act.__name__)
        twins = Twins(Plan(run={"body": home}), lambda: Net(act))
        twins.train(3, step)
        twins.check()

    for act in ACTS:
        cluster.call(run, act)


CELL = """
found, grads, calls, SCALE = {}, [], 0, 1.0
class Scaled(torch.nn.Linear):
    offset = 0.0
    def forward(self, x):
        global calls
        calls += 1
        print("in forward", calls)
        return super().forward(x) * 0 + SCALE * (rank + 1) + self.offset
model = torch.nn.Sequential(torch.nn.Sequential(Scaled(2, 1))).to(device)
model[0][0].register_forward_hook(lambda module, args, out: found.update(out=out))
model[0][0].register_full_backward_hook(lambda module, _, out: grads.append(out[0].item()))
job = nbdist.distribute(model, None, nbdist.Plan(run={"0": "trainer1"}))
x, method = torch.ones(2, device=device, requires_grad=True), Scaled.forward
"""


def test_code_from_a_cell_shares_the_callers_globals_and_output(cluster, capsys):
    cluster.run(CELL + "model(x);")
    assert "in forward 1" in capsys.readouterr().out
    cluster.run("SCALE, Scaled.offset = 10.0, 0.5; y = model(x); (3 * y + found['out']).backward()")
    assert cluster.gather("y.item(), calls, grads, Scaled.forward is method") == {
        "trainer0": (10.5, 2, [3.0], True),
        "trainer1": (20.5, 2, [3.0], True),
    }
    cluster.run("import threading; SCALE = threading.Lock()")
    with pytest.raises(nbdist.WorkerError, match=r"uses SCALE of Scaled.forward.*can't be pickled"):
        cluster.run("model(x)")


class Caching(nn.Linear):
    def forward(self, x, cache):
        self.weight.data.mul_(0.5)
        cache.append(super().forward(x.relu_()))
        return cache


def test_arguments_are_changed_in_place_and_overlapping_calls_build_on_each_other(cluster):
    def run():
        torch.manual_seed(0)
        device = nbdist.comm.world().device
        model = nn.ModuleList([Caching(2, 2), nn.Sequential(weight_norm(nn.Linear(2, 2)))])
        start, x = model.to(device)[0].weight.detach().clone(), torch.tensor([-1.0, 2.0]).to(device)
        normed = model[1](x)
        job = nbdist.distribute(model, None, Plan(run={"0": "ps0", "1": "ps0"}))
        torch.testing.assert_close(model[1](x), normed)
        caches = [], []
        calls = [model[0].forward_async(x, cache) for cache in caches]
        assert calls[1].wait() is caches[1] and calls[0].wait() is caches[0]
        assert x.tolist() == [0, 2]
        torch.testing.assert_close(caches[1][0], x @ start.t() / 4 + model[0].bias)
        torch.testing.assert_close(job.state_dict()["0.weight"], start.cpu() / 4)

    cluster.call(run)


def averaged(body, hidden):
    print("averaging")
    if dist.is_initialized():
        dist.all_reduce(hidden.detach())


@pytest.mark.parametrize("home", ["ps0", "trainer1"])
def test_a_collective_inside_is_refused(cluster, home):
    def run():
        model = Net(averaged).to(device := nbdist.comm.world().device)
        nbdist.distribute(model, None, Plan(run={"body": home}))
        with pytest.raises(ps.RemoteError, match=r"(?s)body uses torch.distributed.*averaging"):
            model(torch.ones(1, 4, device=device))
        dist.all_reduce(total := torch.ones((), device=device))
        assert total == 2

    cluster.call(run)
