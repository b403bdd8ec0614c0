"""`RemoteModule` and a plan's ``run=``."""

import copy
import os
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbdist
from nbdist import Plan, ps
from nbdist.ps import server
from tests.job.twins import Twins, accumulating_step
from tests.ps.support import using


@dataclass
class Features:
    hidden: torch.Tensor
    best: torch.Tensor
    pid: int


class Tower(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.fc, self.norm = nn.Linear(3, width), nn.BatchNorm1d(width)
        self.drop, self.temperature = nn.Dropout(0.0), 1.0

    def forward(self, x, *, shift=0.0):
        if shift is None:
            raise ValueError("no shift")
        hidden = self.drop(self.norm(self.fc(x.relu_()))) / self.temperature + shift
        return Features(hidden, hidden.argmax(1), os.getpid())


class Outer(nn.Module):
    def __init__(self, home="ps0"):
        super().__init__()
        self.first, self.tower = nn.Linear(3, 3), nbdist.RemoteModule(home, Tower)

    def forward(self, x):
        return self.tower(self.first(x)).hidden


@pytest.mark.parametrize("transport", ["shm", "p2p"])
def test_run_matches_ddp_and_moves_live(cluster, transport):
    def run():
        twins = Twins(Plan(run={"attention": "ps0", "norm": "trainer1", "rare": "ps0"}))
        twins.train(4)
        twins.job.apply(Plan(run={"attention": "trainer0", "frozen": "ps0"}, place={"fc1.*": "ps"}))
        twins.train(2, accumulating_step)
        twins.job.apply(None)
        twins.train(1)
        twins.check()
        assert "forward" not in vars(twins.ours.model.attention)

    before = cluster.call(lambda: set(server.hosted()), on="ps0")["ps0"]
    with using(cluster, transport):
        cluster.call(run)
    assert cluster.call(lambda: set(server.hosted()), on="ps0")["ps0"] <= before


def test_a_remote_module_lives_and_computes_where_it_is_put(cluster):
    cluster.push(Outer=Outer)
    cluster.run(
        "model = Outer()\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "job = nbdist.distribute(model, optimizer)\n"
        "model(torch.ones(5, 3)).sum().backward(); optimizer.step()"
    )
    cluster.reset_traffic()
    cluster.run("model(torch.randn(5, 3)).square().sum().backward(); optimizer.step()")
    traffic = cluster.traffic()
    assert traffic.total(kind="activation", src="trainer1", dst="ps0") == 4 * 5 * (3 + 4)
    assert traffic.total(kind="activation", src="ps0", dst="trainer1") == 5 * (4 * (3 + 4) + 8)
    assert traffic.total(kind="gradient", dst="ps0") == 0
    assert traffic.total(kind="parameter", src="ps0") == 0

    where = "model.tower(torch.ones(2, 3)).pid"
    assert set(cluster.gather(where).values()) == {cluster.pids["ps0"]}
    cluster.apply(Plan(run={"tower": "trainer1"}))
    assert set(cluster.gather(where).values()) == {cluster.pids["trainer1"]}

    cluster.run("model.eval();")
    pulled = cluster.pull("model")
    assert pulled.tower(torch.ones(2, 3)).pid == os.getpid()
    assert list(pulled.tower.state_dict()) == list(Tower().state_dict())
    expected = cluster.gather("model(torch.ones(2, 3)).detach()")["trainer0"]
    torch.testing.assert_close(pulled(torch.ones(2, 3)), expected)


def pair(distributed):
    """A model with a remote tower, and its local twin."""
    torch.manual_seed(0)
    model = Outer()
    twin = copy.deepcopy(model)
    twin.tower.__class__ = Tower
    optimizers = [torch.optim.SGD(one.parameters(), 0.1) for one in (model, twin)]
    if distributed:
        nbdist.distribute(model, optimizers[0])
    return (model, twin), optimizers


@pytest.mark.parametrize("distributed", [False, True])
def test_it_behaves_as_the_local_module_does(cluster, distributed):
    def use(model, optimizer, x):
        found, tower = [], model.tower
        start = getattr(tower, "forward_async", None)
        calls = [start(model.first(x), shift=s) for s in (0.0, 1.0)] if start else None
        outs = (
            [c.wait() for c in calls] if calls else [tower(model.first(x), shift=s) for s in (0, 1)]
        )
        loss = sum(out.hidden.sin().sum() for out in outs)
        found += [outs[0].best, *torch.autograd.grad(loss, x, retain_graph=True)]
        assert tower.fc.weight.grad is None
        found += torch.autograd.grad(loss, tower.norm.bias, retain_graph=True)
        loss.backward(inputs=[tower.fc.weight], retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        found.append(tower.fc.weight.grad.clone())
        optimizer.step()
        optimizer.zero_grad()

        tower.temperature = 2.0
        tower.fc.weight.register_hook(lambda grad: grad * 3)
        checkpoint(lambda x: model(x).cos(), x, use_reentrant=False).sum().backward()
        optimizer.step()
        with torch.no_grad():
            tower.fc.bias.add_(1.0)
            found.append(model.eval()(x))
        with torch.autocast("cpu", torch.bfloat16):
            assert model(x).dtype == torch.bfloat16
        return found, dict(tower.named_parameters())

    def run():
        models, optimizers = pair(distributed)
        x = torch.randn(6, 3, requires_grad=True)
        ours, theirs = (use(*side, x) for side in zip(models, optimizers, strict=True))
        torch.testing.assert_close(ours, theirs)

    cluster.call(run)


def test_what_cannot_work_says_why(cluster):
    def run():
        (model, _), _ = pair(distributed=True)
        with pytest.raises(ps.RemoteError, match=r'(?s)ValueError on ps0.*ValueError\("no shift'):
            model.tower(torch.ones(2, 3), shift=None)
        model.tower.drop.p = 0.5
        with pytest.raises(ps.RemoteError, match="checkpoint inside"):
            checkpoint(lambda x: model(x).cos().sum(), torch.eye(3), use_reentrant=False).backward()
        with pytest.raises(nbdist.PlanError, match="no worker ps7"):
            nbdist.RemoteModule("ps7", Tower)
        with pytest.raises(TypeError, match="already built"):
            nbdist.RemoteModule("ps0", Tower())
        model.first.file = os.scandir()
        with pytest.raises(nbdist.PlanError, match="first can't be sent to ps0"):
            nbdist.job.apply_plan("model", Plan(run={"first": "ps0"}))

    cluster.call(run)


def test_the_host_frees_graphs_that_are_never_used(cluster):
    def run():
        (model, _), _ = pair(distributed=True)
        for _ in range(30):
            model(torch.ones(2, 3))

    def graphs():
        return [len(one._graphs) for key, one in server.hosted().items() if "module" in key]

    cluster.call(run)
    counts = cluster.call(graphs, on="ps0")["ps0"]
    assert counts and max(counts) <= 2
