"""What a remote module does beside returning a result reaches its caller, and the other way."""

import random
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
        if act is drawing:
            self.generators = [torch.Generator(), random.Random(0)]
            self.generators += np.random.default_rng(0), np.random.RandomState(0)
        if act is large:
            self.array, self.tensor = np.zeros(1 << 18), torch.zeros(1 << 19)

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
        out = body(given := self.first(x)) + body(x)
        if body.act is reduced_later:
            dist.all_reduce(given.detach())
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


def drawing(body, hidden):
    first, second, third, fourth = body.generators
    return hidden * torch.rand(5, generator=first).to(hidden) + sum(
        one.random() for one in (second, third, fourth)
    )


def large(body, hidden):
    body.array[-1] += 0.5
    return hidden * float(body.array[-2:].sum()) + body.tensor[-1].item()


def reduced_later(body, hidden):
    """`Net` gives its input to a collective, before backward."""


ACTS = [auxiliary, summed, recurrent, listed, conditioned, configured, assigned, decayed]
ACTS += [drawing, large, reduced_later]


@pytest.mark.parametrize("home", ["ps0", "trainer1"])
def test_side_effects_match_ddp(cluster, home):
    def step(side, number):
        generator = torch.Generator().manual_seed(10 * number + dist.get_rank())
        x = torch.randn(3, 4, generator=generator).double().to(nbdist.comm.world().device)
        side.model.body.config.scale[0] = number + 1
        body = side.model.body
        if body.act is large:
            body.array[-2] = body.tensor.data[-1] = number
        if body.act is drawing and number == 1:
            body.generators[0].manual_seed(dist.get_rank())
            for one in body.generators[1:]:
                one.random()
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


SCALE, SETTINGS, CALLS = 1.0, {"shift": 0}, []


class Tuned(nn.Linear):
    power = 1

    def forward(self, x):
        return shifted(super().forward(x) * SCALE) ** self.power


def shifted(x):
    return x + SETTINGS["shift"]


def counted(body, hidden):
    CALLS.append(1)


IMPORTED = """
from tests.ps import test_remote_effects as library
class Reading(torch.nn.Linear):
    def forward(self, x):
        return x * library.SCALE
model = torch.nn.ModuleList([library.Tuned(2, 2), Reading(2, 2)]).to(device)
nbdist.distribute(model, None, nbdist.Plan(run={"0": "ps0", "1": "ps0"}))
x = torch.ones(2, device=device)
"""


@pytest.mark.parametrize(
    ("layer", "name", "values"),
    [
        (0, "SCALE", (2.0, 1.0)),
        (1, "SCALE", (2.0, 1.0)),
        (0, "SETTINGS['shift']", (1, 0)),
        (0, "Tuned.power", (2, 1)),
    ],
)
def test_an_imported_variable_must_be_equal_on_the_host(cluster, layer, name, values):
    cluster.run(IMPORTED + f"before = model[{layer}](x)")
    change, undo = (f"library.{name} = {value}" for value in values)
    try:
        cluster.run(change)
        with pytest.raises(nbdist.WorkerError, match=rf"{layer} reads \S+{name[:5]}.*Set it there"):
            cluster.run(f"model[{layer}](x)")
        cluster.run(f"from tests.ps import test_remote_effects as library; {change}", on="ps0")
        cluster.run(f"assert not torch.equal(before, model[{layer}](x))")
    finally:
        cluster.run(f"from tests.ps import test_remote_effects as library; {undo}", on="*")


def test_changes_that_would_stay_on_the_host_are_refused(cluster):
    def ticking(body, hidden):
        body.config.ticks.append(1)

    def run(act, message):
        model = Net(act).to(device := nbdist.comm.world().device)
        model.body.config.ticks = bytearray()
        nbdist.distribute(model, None, Plan(run={"body": "ps0"}))
        with pytest.raises(ps.RemoteError, match=message):
            model(torch.ones(1, 4, device=device))

    cluster.call(run, counted, r"\S+CALLS")
    cluster.call(run, ticking, "a bytearray that has changed in place.*Assign a new one")
    cluster.run("from tests.ps.test_remote_effects import CALLS; CALLS.clear()", on="*")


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
