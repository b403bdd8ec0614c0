"""`Job.join` against DDP's."""

import copy
import gc
import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import nbdist
from nbdist import Plan
from tests.job.plans import PLANS
from tests.job.test_optimizers import TP
from tests.job.twins import Twins, batch
from tests.sharding import towers
from tests.sharding.towers import Tower, rows, small_buckets
from tests.support.cases import mostly_slow
from tests.tables import reference

EVERY_PLAN = PLANS | {"split": TP}


def loss_of(call, number):
    """Always the same branch: a joined DDP repeats its last report of which tensors were used."""
    ids, _ = batch(number)
    return nn.functional.cross_entropy(call(ids, True), ids[:, 0])


def epoch(twins, batches, step, first=0):
    """Each side runs its own number of batches, and gives their losses."""

    def run(side):
        with twins.job.join() if side is twins.ours else side.call.join():
            return [step(side, first + number) for number in range(batches[dist.get_rank()])]

    twins.both(run)
    twins.close(twins.job.state_dict(), twins.reference.model.state_dict())


def follow(twins, leader):
    """DDP leaves behind the optimizers of trainers that joined early. The last one's counts."""
    for follower in (*twins.reference.optimizers, *twins.reference.schedulers):
        state = [copy.deepcopy(follower.state_dict())]
        dist.broadcast_object_list(state, leader)
        follower.load_state_dict(state[0])
    twins.check()
    twins.both(lambda side: [one.get_last_lr() for one in side.schedulers])


def clipped(side, number):
    side.model.zero_grad()
    loss = loss_of(side.call, number)
    loss.backward()
    nn.utils.clip_grad_norm_(side.model.parameters(), 0.5)
    for optimizer, scheduler in zip(side.optimizers, side.schedulers, strict=True):
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        side.model.fc1.weight.clamp_(-0.3, 0.3)
    return loss


def two(model):
    matrices = [model.fc1.weight, model.embed.weight]
    rest = [p for p in model.parameters() if not any(p is q for q in matrices)]
    return [optim.Adafactor(matrices), optim.AdamW(rest, 0.01)]


@pytest.mark.parametrize("name", mostly_slow(EVERY_PLAN, lambda name: name != "served"))
def test_uneven_epochs(cluster, name):
    def run():
        twins = Twins(EVERY_PLAN[name], optimize=two)
        for first, batches in (0, (1, 4)), (4, (2, 0)), (6, (1, 1)):
            epoch(twins, batches, clipped, first)
            follow(twins, batches.index(max(batches)))
        twins.train(1, clipped)
        twins.check()
        return twins.job.step

    assert set(cluster.call(run).values()) == {8}


@pytest.mark.parametrize(
    "name, skips", mostly_slow(itertools.product(PLANS, [False, True]), lambda c: c[0] == "mixed")
)
def test_a_trainer_joins_in_the_middle_of_an_accumulation(cluster, name, skips):
    def step(side, number):
        with side.no_sync() if skips and number % 2 == 0 else nullcontext():
            loss = loss_of(side.call, number)
            loss.backward()
        if number % 2:
            side.optimizer.step()
            side.optimizer.zero_grad()
        return loss

    cluster.call(lambda: epoch(Twins(PLANS[name]), (3, 6), step))


@pytest.mark.slow
def test_three_trainers_join_one_by_one_with_many_buckets(clusters):
    def step(side, number):
        loss = side.call(rows(side.model, number)).square().mean()
        loss.backward()
        nn.utils.clip_grad_value_(side.model.parameters(), 0.1)
        side.optimizer.step()
        side.optimizer.zero_grad(set_to_none=False)
        return loss

    def run():
        with small_buckets():
            epoch(Twins(towers.plan("sharded"), Tower, towers.sgd), (3, 5, 2), step)

    clusters(3, 0).call(run)


@pytest.mark.parametrize("fused", mostly_slow([False, True], bool))
def test_a_gradient_scaler_skips_a_step_while_a_trainer_has_joined(cluster, fused):
    def step(side, number):
        if not number:  # the twin's comes later: of two, nothing says which is the job's
            side.scaler = torch.amp.GradScaler(side.model.gain.device.type, 16.0)
        side.scaler.scale(loss_of(side.call, number) * (torch.inf if number == 1 else 1)).backward()
        side.scaler.step(side.optimizer)
        side.scaler.update()
        side.optimizer.zero_grad()

    def optimize(model):
        return optim.SGD(model.parameters(), 0.05, momentum=0.9, fused=fused)

    def run():
        plan = PLANS["mixed"].replace(run={"fc1": "ps0"})
        twins = Twins(plan, optimize=optimize, dtype=torch.float32)
        gc.collect()
        epoch(twins, (1, 4), step)
        return twins.ours.scaler.get_scale()

    assert set(cluster.call(run).values()) == {8}


def test_two_jobs_in_one_loop_and_a_table(cluster):
    def loss_of_words(call, number):
        return reference.loss_of(call(reference.batch(10 * number + dist.get_rank(), 5)))

    def run():
        twins, numbers = Twins(PLANS["sharded"]), range(3 - 2 * dist.get_rank())
        table = nbdist.DynamicEmbedding(reference.DIM, dtype=torch.float64)
        table.upsert(reference.KEYS, reference.start_rows())
        sgd = optim.SGD(table.parameters(), 0.1)
        words = nbdist.distribute(table, sgd, name="words")
        dense = nn.parallel.DistributedDataParallel(reference.Dense(sparse=False))
        dense_sgd = optim.SGD(dense.parameters(), 0.1)

        def step(model, optimizer, number):
            loss_of_words(model, number).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        with twins.job.join(), words.join():
            for number in numbers:
                clipped(twins.ours, number)
                step(table, sgd, number)
        with twins.reference.call.join():
            for number in numbers:
                clipped(twins.reference, number)
        with dense.join():
            for number in numbers:
                step(dense, dense_sgd, number)
        twins.close(twins.job.state_dict(), twins.reference.model.state_dict())
        with torch.no_grad():
            twins.close(table(reference.KEYS), dense.module.weight)

    cluster.call(run)


def test_a_gradient_that_a_model_axis_has_mixed_is_not_dropped(cluster):
    def run():
        job = Twins(TP).job
        with job.join():
            for number in range(1 + dist.get_rank()):
                with nullcontext() if number else job.no_sync():
                    loss_of(job.model, number).backward()

    with pytest.raises(nbdist.WorkerError, match="last backward outside no_sync"):
        cluster.call(run)


UNEVEN = """
from tests.job.test_join import Twins, clipped
twins = Twins(None)
job, count = twins.job, 0
job.autosave(folder, every=2, resume=False)
with job.join():
    while count < 1 or (rank == 1 and not stop):
        clipped(twins.ours, count)
        count += 1
"""
COMPARE = """
with twins.reference.call.join():
    for number in range(count):
        clipped(twins.reference, number)
twins.close(job.state_dict(), twins.reference.model.state_dict())
assert job.load(folder).step == job.step > 1
"""


def test_edits_and_saves_while_a_trainer_has_joined(cluster, tmp_path):
    cluster.push(stop=False, folder=tmp_path)
    run = cluster.run(UNEVEN, background=True)
    for name in "sharded", "served", "mixed":
        cluster.at_boundary(lambda: None)
        cluster.apply(PLANS[name])
    assert not run.done
    cluster.push(stop=True)
    run.wait(60)
    cluster.run(COMPARE)


def test_a_failure_inside_leaves_the_job_usable(cluster):
    loop = """
with twins.job.join():
    for number in range({}):
        assert number < 2, "the third batch"
        clipped(twins.ours, number)
"""
    cluster.run("from tests.job.test_join import PLANS, Twins, clipped")
    cluster.run("twins = Twins(PLANS['mixed'])")
    with pytest.raises(nbdist.WorkerError, match="the third batch"):
        cluster.run(loop.format("1 + 2 * rank"))
    cluster.run(loop.format("2 - rank"))
    report = "twins.job.step, [one.tolist() for one in twins.job.state_dict().values()]"
    first, second = cluster.gather(report).values()
    assert first == second and first[0] == 4


def test_asynchronous_trainers_only_wait_for_each_other(cluster):
    def run():
        job = Twins(Plan(place={"*": "ps0"}, ps_mode="async")).job
        with job.join():
            for number in range(1 + dist.get_rank()):
                loss_of(job.model, number).backward()
                job.optimizer.step()
        return job.step

    assert list(cluster.call(run).values()) == [1, 2]
