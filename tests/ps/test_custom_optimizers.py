"""Optimizers that know their parameters, or change their ways, match DDP or are refused."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import nbdist
from nbdist import Plan, PlanError
from nbdist.ps.optimizers import known_by_identity, reach
from tests.job.twins import Twins

SHARDED, SERVED = Plan(place={"*.weight": ("dp", None)}), Plan(place={"*": "ps"}, ps_min_block=4)


class Ruled(optim.Optimizer):
    """``rule(self, group, p, count of steps)`` gives the direction."""

    def __init__(self, params, rule=None, chosen=()):
        super().__init__(params, {"lr": 0.1, "flag": False})
        self.rule, self.chosen, self.ids = rule, set(chosen), set(map(id, chosen))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                count = self.state[p]["count"] = self.state[p].get("count", 0) + 1
                p.sub_(self.rule(self, group, p, count), alpha=group["lr"])


def unit(p):
    return p.grad / p.grad.norm()


def clipped(group, p):
    return p.grad / sum(other.grad.norm() for other in group["params"])


RULES = {
    "marked": lambda o, g, p, n: p.grad * getattr(p, "scale", 1),
    "marked whole": lambda o, g, p, n: unit(p) if hasattr(p, "scale") else p.grad,
    "late": lambda o, g, p, n: unit(p) if n > 10 else p.grad,
    "periodic": lambda o, g, p, n: p.grad if n % 50 else unit(p),
    "late across": lambda o, g, p, n: clipped(g, p) if n > 500 else p.grad,
    "chosen": lambda o, g, p, n: p.grad * (1 + (p in o.chosen)),
    "chosen whole": lambda o, g, p, n: unit(p) if id(p) in o.ids else p.grad,
    "chosen across": lambda o, g, p, n: clipped(g, p) if id(p) in o.ids else p.grad,
    "flagged": lambda o, g, p, n: unit(p) if g["flag"] else p.grad,
}


def build():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def ruled(model, name):
    model[0].weight.scale = 0.1
    return Ruled(model.parameters(), RULES[name], [model[2].weight])


@pytest.mark.parametrize(
    ("name", "expected", "known"),
    [
        ("marked", "element", False),
        ("marked whole", "tensor", False),
        ("late", "tensor", False),
        ("periodic", "tensor", False),
        ("late across", "model", False),
        ("chosen", "element", True),
        ("chosen whole", "tensor", True),
        ("chosen across", "model", True),
    ],
)
def test_the_probe_finds_what_only_some_steps_or_parameters_show(name, expected, known):
    optimizer = ruled(model := build(), name)
    assert reach(optimizer) == expected
    assert known_by_identity(optimizer) == ({id(model[2].weight)} if known else set())
    assert not optimizer.state


def step(side, number):
    generator = torch.Generator().manual_seed(10 * number + dist.get_rank())
    x = torch.randn(3, 4, generator=generator).double().to(nbdist.comm.world().device)
    side.model[0].weight.scale = 1 / (1 + number)
    side.call(x).square().mean().backward()
    side.optimizer.step()
    side.optimizer.zero_grad()


def test_they_match_ddp_on_shards_and_servers(cluster):
    def run(name):
        twins = Twins(SHARDED, build, lambda model: ruled(model, name), schedule=False)
        twins.train(12 if name == "late" else 2, step)
        if name.startswith("chosen"):
            with pytest.raises(PlanError, match=r"Ruled treats 2.weight"):
                twins.job.apply(SERVED)
        else:
            twins.job.apply(SERVED)
        twins.train(2, step)
        twins.check()

    for name in "marked", "marked whole", "late", "chosen", "chosen whole":
        cluster.call(run, name)


@pytest.mark.parametrize("plan", [SHARDED, SERVED])
def test_one_that_is_switched_to_whole_tensors_is_stopped(cluster, plan):
    def run():
        twins = Twins(plan, build, lambda model: ruled(model, "flagged"), schedule=False)
        twins.train(1, step)
        twins.ours.optimizer.param_groups[0]["flag"] = True
        step(twins.ours, 1)
        twins.job.state_dict()

    with pytest.raises(nbdist.WorkerError, match=r"Ruled was element-wise.*norm\(\).* at \d\.\w+"):
        cluster.call(run)


@pytest.mark.parametrize("home", ["ps0", "trainer1"])
def test_an_optimizer_on_a_server_reads_the_trainers_globals(cluster, home):
    cluster.run(f"""
class Shift(torch.optim.Optimizer):
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                p.data.add_(SHIFT)
SHIFT, model = 1.0, torch.nn.Linear(1, 1, device=device)
optimizer, start = Shift(model.parameters(), {{}}), torch.nn.init.zeros_(model.bias)
job, method = nbdist.distribute(model, optimizer, nbdist.Plan(place={{"*": "{home}"}})), Shift.step
for SHIFT in 1.0, 10.0:
    model.bias.sum().backward(); optimizer.step()
""")
    assert set(cluster.gather("model.bias.item(), Shift.step is method").values()) == {(11, True)}
