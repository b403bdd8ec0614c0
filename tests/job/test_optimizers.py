"""Several optimizers, optimizers that need whole tensors, and steps that were wrapped."""

import copy
import functools

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

import nbdist
from nbdist import Plan, PlanError
from tests.job.plans import PLANS
from tests.job.twins import Net, Twins, loss_of

TP = Plan(mesh={"tp": 2}, place={"fc1.weight": ("tp", None), "frozen.weight": (None, "tp")})
EVERY_PLAN = [*PLANS.values(), TP]


class Preconditioned(optim.Optimizer):
    """Like Shampoo: a list of matrices, a count in its group, and it overwrites gradients."""

    calls = 0

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                type(self).calls += 1
                rows = p.grad.reshape(len(p), -1) if p.dim() else p.grad.reshape(1, 1)
                (gram,) = self.state[p].setdefault("grams", [torch.eye(len(rows)).to(p)])
                gram.add_(rows @ rows.T)
                p.grad.copy_((gram @ rows / gram.norm()).reshape(p.shape))
                p.sub_(p.grad, alpha=group["lr"] / group["count"])


def three(model):
    """Muon rounds to bfloat16, so it gets a matrix whose gradient no plan sums in another order."""
    first, second = [model.attention.in_proj_weight], [model.fc1.weight, model.embed.weight]
    second += [model.rare.weight, model.rare.bias, model.unused.weight]
    rest = [p for p in model.parameters() if not any(p is q for q in first + second)]
    return [optim.Muon(first, 0.02), optim.Adafactor(second, 0.02), optim.AdamW(rest, 0.01)]


def step_all(side, number):
    loss = loss_of(side.call, number)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(side.model.parameters(), 0.5)
    for optimizer, scheduler in zip(side.optimizers, side.schedulers, strict=True):
        optimizer.step()
        scheduler.step()
    side.model.zero_grad()
    return loss, norm


def test_three_optimizers_through_every_plan_and_a_checkpoint(cluster, tmp_path):
    def run():
        twins = Twins(PLANS["sharded"], optimize=three)
        job = twins.job
        job.autosave(tmp_path / "auto", every=2)
        for plan in EVERY_PLAN:
            job.apply(plan)
            twins.train(2, step_all)
            twins.check()
        assert job.step == 10
        job.save(tmp_path / "last")
        resumed = Twins(PLANS["sharded"], optimize=three, name="resumed")
        assert resumed.job.load(tmp_path / "auto").step == 10
        resumed.job.load(tmp_path / "last")
        resumed.reference = twins.reference
        resumed.both(lambda side: dict(side.model.named_parameters()))
        resumed.both(lambda side: [one.state_dict()["state"] for one in side.optimizers])
        job.close()
        twins.both(lambda side: [dict(o.state_dict()["state"]) for o in side.optimizers])
        model = Net().double()
        lone = nbdist.distribute(model, optim.AdamW(model.parameters()))
        with pytest.raises(nbdist.CheckpointError, match="Muon and Adafactor and AdamW"):
            lone.load(tmp_path / "last")

    cluster.call(run)


def test_a_step_ends_when_all_have_stepped(cluster):
    def run():
        twins = Twins(PLANS["mixed"], optimize=three)
        counts = []
        # A repeat, then what GradScaler does when the first one's gradients overflow.
        for number, order in enumerate(["01", "0", "2", "12", "012", "012"]):

            def step(side, number=number, order=order):
                loss_of(side.call, number).backward()
                for position in order:
                    side.optimizers[int(position)].step()
                    counts.extend([twins.job.step] * (side is twins.ours))
                side.model.zero_grad()

            twins.both(step)
        twins.check()
        assert counts[:6] == [0, 0, 0, 1, 1, 1] and counts[-3] == counts[-2] == counts[-1] - 1

    cluster.call(run)


def test_each_sharded_tensor_is_updated_once(cluster):
    def step(side, number):
        loss_of(side.call, 0).backward()
        before = Preconditioned.calls
        side.optimizer.step()
        side.updates = Preconditioned.calls - before
        grads = [p.grad.clone() for p in side.model.parameters() if p.grad is not None]
        side.optimizer.zero_grad()
        return grads

    def optimize(model):
        return Preconditioned([p for p in model.parameters() if p.dim() == 2])

    def run():
        twins = Twins(PLANS["sharded"], optimize=optimize)
        twins.train(3, step)
        twins.check()
        return twins.ours.updates, twins.reference.updates

    (first, whole), (second, _) = cluster.call(run).values()
    assert first and second and first + second == whole


def test_a_factor_with_the_shape_of_a_shard_is_not_taken_for_one(cluster, tmp_path):
    def step(side, number):
        side.call(torch.full((3, 2), number + 1.0).to(side.model.weight)).sin().sum().backward()
        side.optimizer.step()
        side.optimizer.zero_grad()

    def run():
        rows, columns = Plan(place={"weight": ("dp", None)}), Plan(place={"weight": (None, "dp")})
        twins = Twins(rows, lambda: nn.Linear(2, 2), lambda m: optim.Adafactor(m.parameters()))
        optimizer, job = twins.ours.optimizer, twins.job
        for change in (
            lambda: job.apply(columns),
            lambda: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
            lambda: (job.save(tmp_path), job.apply(rows), job.load(tmp_path)),
            lambda: job.apply(Plan(place={"weight": "ps0"})),
        ):
            twins.train(1, step)
            change()
            twins.check()

    cluster.call(run)


STOP_ONCE = """
from nbdist.sharding import coordinator
from tests.job.plans import PLANS
from tests.job.twins import Twins, loss_of
from tests.job.test_optimizers import optim
twins = Twins(PLANS["sharded"], optimize=lambda model: optim.Adafactor(model.parameters()))
def step(side, number):
    loss_of(side.call, number).backward()
    side.optimizer.step()
    side.optimizer.zero_grad()
twins.train(1, step)
together, seen = coordinator.together, []
def stopping(what, note=None):
    notes = together(what, note)
    seen.append(what)
    if len(seen) == last and rank == 1:
        raise RuntimeError("stopped")
    return notes
coordinator.together = stopping
try:
    step(twins.ours, 1)
finally:
    coordinator.together = together
"""


@pytest.mark.parametrize("last", [1, 2, 3, 4])
def test_an_update_on_owners_happens_wholly_or_not_at_all(cluster, last):
    cluster.push(last=last)
    with pytest.raises(nbdist.WorkerError, match="stopped"):
        cluster.run(STOP_ONCE)
    assert set(cluster.gather("twins.job.step").values()) == {1 if last == 1 else 2}
    cluster.run(
        "if last > 1: step(twins.reference, 1)\n"
        "twins.both(lambda side: step(side, 2) or dict(side.model.named_parameters()))"
    )


def test_optimizers_that_do_not_suit_the_model_are_refused(cluster):
    def run():
        model = Net()
        whole, part = optim.SGD(model.parameters()), optim.SGD(model.rare.parameters())
        with pytest.raises(ValueError, match=r"rare\.weight is in optimizers 0 and 1"):
            nbdist.distribute(model, [whole, part])
        with pytest.raises(TypeError, match="list with a StepLR"):
            nbdist.distribute(model, [whole, optim.lr_scheduler.StepLR(whole, 1)])

    cluster.call(run)


def test_wrappers_and_hooks_of_a_step_see_whole_tensors(cluster):
    def clip(optimizer, *_):
        nn.utils.clip_grad_norm_([p for g in optimizer.param_groups for p in g["params"]], 0.1)

    def wrap_instance(optimizer, patch):
        inner = optimizer.step
        optimizer.step = lambda: clip(optimizer) or inner()

    def call_the_class(optimizer, patch):
        optimizer.step = lambda: clip(optimizer) or type(optimizer).step(optimizer)

    def patch_class(optimizer, patch):
        inner = optim.SGD.step
        patch.setattr(optim.SGD, "step", functools.wraps(inner)(lambda o: clip(o) or inner(o)))

    def step(side, number):
        loss_of(side.call, number).backward()
        side.optimizer.step()
        side.optimizer.zero_grad()

    def run():
        for wrap in wrap_instance, call_the_class, patch_class:
            for early in True, False:
                with pytest.MonkeyPatch.context() as patch:

                    def optimize(model, wrap=wrap, early=early, patch=patch):
                        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
                        return (wrap(optimizer, patch) if early else None) or optimizer

                    twins = Twins(PLANS["mixed"], optimize=optimize, schedule=False)
                    for side in () if early else (twins.ours, twins.reference):
                        wrap(side.optimizer, patch)
                    twins.train(2, step)
                    twins.check()
                    assert twins.job.step == 2
        twins = Twins(PLANS["sharded"], optimize=lambda m: optim.SGD(m.parameters(), 0.1))
        with register_optimizer_step_pre_hook(clip):
            twins.train(2, step)
        twins.check()

    def run_hidden():
        model, inner = Net(), optim.SGD.step
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(optim.SGD, "step", lambda o: clip(o) or inner(o))
            with pytest.raises(PlanError, match=r"SGD\.step has been patched"):
                nbdist.distribute(model, optim.SGD(model.parameters()), PLANS["sharded"])

    cluster.call(run)
    cluster.call(run_hidden)


@pytest.mark.slow
def test_a_compiled_step(cluster):
    def step(side, number):
        loss_of(side.call, number).backward()
        side.update()
        side.optimizer.zero_grad()

    def run():
        twins = Twins(PLANS["mixed"], optimize=lambda m: optim.SGD(m.parameters(), 0.1, 0.9))
        twins.ours.update = torch.compile(twins.ours.optimizer.step, backend="eager")
        twins.reference.update = twins.reference.optimizer.step
        twins.train(3, step)
        twins.check()
        return twins.job.step

    assert set(cluster.call(run).values()) == {3}
