"""Loops that leave their schedule: they stay right, end, and send little in vain."""

from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import nn

import nbdist
from nbdist import Plan
from tests.job.twins import Twins
from tests.sharding import towers
from tests.sharding.towers import Tower, rows, sgd, small_buckets


@contextmanager
def calls(owner, name):
    made, method = [], getattr(owner, name)
    setattr(owner, name, lambda *args: (made.append(args), method(*args))[1])
    yield made
    delattr(owner, name)


def test_one_trainer_alone_reads_what_a_forward_wrote(cluster):
    @torch.no_grad()
    def evaluate(side):
        side.model(rows(side.model, 0), None, 0)
        side.model(rows(side.model, 0), range(4))

    def run():
        with small_buckets():
            twins = Twins(towers.plan("sharded"), Tower, sgd)
            twins.both(evaluate)
            if not dist.get_rank():
                twins.close(twins.job.state_dict(), twins.reference.model.state_dict())

    cluster.call(run)


def test_a_write_that_only_one_trainer_makes_during_a_replay(cluster):
    def step(side, number):
        for part in range(2):
            loss = side.call(rows(side.model, number)).square().mean()
            if number == 2 and not part:
                order = [5, 3, 1] if dist.get_rank() else []
                with torch.no_grad():
                    side.model(rows(side.model, 0), order)
                side.model.up[0].bias.data = torch.ones_like(side.model.up[0].bias)
            loss.backward()
        side.optimizer.step()
        side.optimizer.zero_grad()
        return loss

    cluster.call(towers.match_ddp_when_sharded, 3, step)


def test_steps_do_not_replay_an_evaluation_that_kept_its_graphs(cluster):
    def run():
        with small_buckets():
            job = towers.distributed("sharded", 3)
            x = rows(job.model, 0)

            def gathers():
                with calls(job.mesh_store.gatherer, "launch") as made:
                    towers.step(job, x)
                return len(made)

            usual = gathers()
            outputs = [job.model(x) for _ in range(12)]
            towers.step(job, outputs[0].detach())
            return usual, gathers()

    usual, after = cluster.call(run)["trainer0"]
    assert after == usual


def test_no_sync_around_backward_alone_sends_no_gradients(cluster):
    def run():
        with small_buckets():
            job = towers.distributed("sharded", 3)
            for _ in range(2):
                with calls(job.mesh_store.reducer, "launch") as made:
                    for part in range(3):
                        loss = job.model(rows(job.model, part)).sum()
                        with job.no_sync() if part < 2 else nullcontext():
                            loss.backward()
                    job.optimizer.step()
            return sorted(name for (names,) in made for name in names), sorted(job.placements)

    sent, names = cluster.call(run)["trainer0"]
    assert sent == names


def test_thawed_gradients_are_not_all_held_whole(cluster):
    def run():
        with small_buckets():
            job = towers.distributed("sharded", 6)
            x, held = rows(job.model, 0).requires_grad_(), []
            job.model.requires_grad_(False).up[0].requires_grad_()
            towers.step(job, x)
            job.model.requires_grad_()
            job.model.up[1].weight.register_hook(
                lambda grad: held.append(len(job.mesh_store.reducer.pending))
            )
            towers.step(job, x)
            return held[0]

    assert cluster.call(run)["trainer0"] <= 6


def test_backward_uses_a_weight_s_conjugate(cluster):
    class Conjugating(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.randn(8, 8).cdouble() * 1j**0.5 for _ in range(4))

        def forward(self, x):
            for weight in self.weights:
                x = x @ weight.mH
            return x.abs().sum()

    def run():
        with small_buckets():
            torch.manual_seed(0)
            model, x = Conjugating(), torch.randn(3, 8, dtype=torch.complex128)
            expected = torch.autograd.grad(model(x), list(model.weights))
            nbdist.distribute(model, sgd(model), Plan(place={"*": ("dp", None)}))
            model(x).backward()
            torch.testing.assert_close([p.grad.clone() for p in model.weights], list(expected))

    cluster.call(run)


def test_a_backward_under_no_sync_launches_the_layers_that_it_skipped(cluster):
    def step(side, number):
        order = [0, 1, 4, 5] if not number or not dist.get_rank() else [4, 5]
        with side.no_sync():
            loss = side.call(rows(side.model, number), order).square().mean()
            loss.backward()
        dist.all_reduce(total := loss.detach().clone())
        side.call(rows(side.model, number)).square().mean().backward()
        side.optimizer.step()
        side.optimizer.zero_grad()
        return total

    cluster.call(towers.match_ddp_when_sharded, 2, step)


def test_a_small_model_s_backward_never_waits_for_a_peer_s_branch(cluster):
    """The hook stands for `SyncBatchNorm`, whose backward waits for all trainers."""

    def run():
        with small_buckets(2600):
            job = towers.distributed("sharded", 2, 12)
            for number in range(3):
                x = rows(job.model, number).requires_grad_()
                x.register_hook(lambda grad: dist.all_reduce(torch.ones_like(grad)))
                with torch.no_grad():
                    job.model(x)  # both buckets are resident from here on
                towers.step(job, x, [0] if dist.get_rank() else [0, 1])
            return job.step

    assert set(cluster.call(run).values()) == {3}
