"""Trainers serve a peer's gathers while they wait for it in a collective of the user's."""

import time

import pytest
import torch
import torch.distributed as dist

import nbdist
from tests.job.twins import Twins
from tests.sharding import towers
from tests.sharding.towers import Tower, rows, sgd, small_buckets


def step(side, number, order=None, between=lambda loss: None):
    loss = side.call(rows(side.model, number), order).square().mean()
    between(loss)
    loss.backward()
    side.optimizer.step()
    side.optimizer.zero_grad()
    return loss


def send_to_each():
    for peer in range(1, dist.get_world_size()):
        if dist.get_rank() in (0, peer):
            (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), peer - dist.get_rank())


@pytest.mark.parametrize("size", [(2, 1), pytest.param((3, 0), marks=pytest.mark.slow)])
def test_one_trainer_saves_before_a_collective(clusters, size):
    def run():
        with small_buckets():
            twins = Twins(towers.plan("sharded"), Tower, sgd)
            ours, theirs = twins.ours, twins.reference
            for wait in dist.barrier, lambda: dist.broadcast_object_list([1]), send_to_each:
                twins.train(2, step)
                if dist.get_rank() == 0:
                    twins.close(ours.model.state_dict(), theirs.model.state_dict())
                    twins.both(lambda side: side.optimizer.state_dict()["state"])
                wait()
            twins.train(2, step)
            twins.check()

    clusters(*size).call(run)


def test_a_new_layer_is_served_from_a_collective_before_backward(cluster):
    def uneven(side, number):
        order = [0, 1, 4] if number >= 3 and dist.get_rank() == number % 2 else [0, 1, 2]
        return step(side, number, order, lambda loss: dist.all_reduce(loss.detach().cpu().clone()))

    cluster.call(towers.match_ddp_when_sharded, 6, uneven)


@pytest.mark.parametrize("name", ["sharded", "split"])
def test_validation_with_unequal_numbers_of_batches(cluster, name):
    @torch.no_grad()
    def validate(side):
        numbers = range(1 + 2 * dist.get_rank())
        total = sum(side.model(rows(side.model, number)).sum() for number in numbers)
        dist.all_reduce(total)
        return total.item()

    def run():
        with small_buckets():
            twins = Twins(towers.plan(name), Tower, sgd)
            for _ in range(2):
                twins.train(1, step)
                twins.both(validate)
            twins.check()

    cluster.call(run)


def test_a_slow_trainer_makes_nobody_leave_a_collective(cluster):
    def run():
        with small_buckets():
            job, counts = towers.distributed("sharded", 3), []
            for pause in 0, 0, 0.06, 0.06:
                before = nbdist.comm.exchanges()
                time.sleep(pause * dist.get_rank())
                loss = job.model(rows(job.model, 0)).sum()
                time.sleep(pause * (1 - dist.get_rank()))
                dist.all_reduce(torch.ones(1))
                loss.backward()
                job.optimizer.step()
                counts.append(nbdist.comm.exchanges() - before)
            return counts[1:]

    assert list(cluster.call(run).values()) == [[3, 3, 3]] * 2


def test_a_wait_that_cannot_serve_names_the_remedy(cluster):
    def run():
        job = towers.distributed("sharded", 1)
        if dist.get_rank() == 0:
            job.state_dict()
        with nbdist.comm.waiting("a wait of its own", ["trainer0"]):
            while not nbdist.comm.aborted():
                time.sleep(0.01)

    with pytest.raises(Exception, match=r"(?s)Deadlock.*job\.gathered\(\)"):
        cluster.call(run)
