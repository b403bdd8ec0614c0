"""A steady step does not negotiate, and one that departs from its schedule is still right."""

import pytest
import torch
import torch.distributed as dist

import nbdist
from tests.job.twins import Twins
from tests.sharding import towers
from tests.sharding.towers import Tower, exchanges, rows, sgd, small_buckets

MOST = {"replicated": 4, "sharded": 4, "partly sharded": 4, "split": 6, "split and sharded": 6}


@pytest.mark.parametrize("name", MOST)
def test_the_exchanges_of_a_steady_step(clusters, name):
    def count(depth):
        with small_buckets():
            job = towers.distributed(name, depth)
            return [exchanges(lambda: towers.step(job, rows(job.model, 0))) for _ in range(3)][1:]

    cluster = clusters(4, 3)
    shallow, deep = cluster.call(count, 3), cluster.call(count, 9)
    assert shallow == deep and max(map(max, deep.values())) <= MOST[name]


def test_trainers_that_skip_different_layers_do_not_negotiate(cluster):
    def count():
        with small_buckets():
            job = towers.distributed("sharded", 6)

            def step(number):
                skipped = (number + 3 * dist.get_rank()) % 6
                towers.step(job, rows(job.model, 0), [i for i in range(6) if i != skipped])

            return [exchanges(lambda n=number: step(n)) for number in range(8)][1:]

    assert cluster.call(count)["trainer0"] == [4] * 7


def test_evaluation_makes_one_exchange_for_each_forward(cluster):
    @torch.no_grad()
    def count():
        with small_buckets():
            model = towers.distributed("sharded", 6).model
            return [exchanges(lambda: model(rows(model, 0))) for _ in range(5)][2:]

    assert cluster.call(count)["trainer0"] == [1, 1, 1]


def test_skipped_layers_are_launched_before_the_loop_s_own_collective(cluster):
    def step(side, number):
        order = range(2 if number > 1 and dist.get_rank() else 6)
        loss = side.call(rows(side.model, number), order).square().mean()
        dist.all_reduce(total := loss.detach().clone())
        loss.backward()
        side.optimizer.step()
        side.optimizer.zero_grad()
        return total

    cluster.call(towers.match_ddp_when_sharded, 4, step)


@pytest.mark.parametrize("name", MOST)
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(s, marks=pytest.mark.slow) for s in (2, 3))])
def test_random_departures_match_ddp(clusters, name, seed):
    def run():
        with small_buckets():
            twins = Twins(towers.plan(name), Tower, sgd)
            alone = "split" not in name
            twins.train(14, lambda side, n: towers.wayward_step(side, n, seed, alone))
            twins.check()

    (clusters(4, 3) if seed % 2 else clusters(2, 1)).call(run)


def test_a_write_in_forward_outlives_a_peer_s_early_gather(cluster):
    """Trainer1 plays all of the schedule before its write, and trainer0 uses those gathers."""

    def step(side, number):
        order = [3, 2, 1, 0, 5] if number == 2 and dist.get_rank() else range(6)
        loss = side.call(rows(side.model, number), order, 0).square().mean()
        loss.backward()
        side.optimizer.step()
        side.optimizer.zero_grad()
        return loss

    cluster.call(towers.match_ddp_when_sharded, 4, step)


def test_a_backward_that_one_trainer_alone_retries_is_refused(cluster):
    def run():
        with small_buckets():
            job = towers.distributed("sharded", 6)
            towers.step(job, rows(job.model, 0))
            x = rows(job.model, 0).requires_grad_()
            if dist.get_rank():
                x.register_hook(lambda grad: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    job.model(x * 2).sum().backward()
            towers.step(job, rows(job.model, 0))

    with pytest.raises(nbdist.WorkerError, match=r"backward\(\) raised on another trainer"):
        cluster.call(run)


@pytest.mark.parametrize("first, second", [("replicated", "sharded"), ("sharded", "split")])
def test_a_move_agrees_a_fixed_number_of_times(cluster, first, second):
    def count(depth):
        job = towers.distributed(first, depth)
        towers.step(job, rows(job.model, 0))
        job.model(rows(job.model, 0)).sum().backward()
        return exchanges(lambda: job.apply(towers.plan(second)))

    assert cluster.call(count, 2) == cluster.call(count, 7)
