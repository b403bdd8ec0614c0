"""What a step costs on GPUs: host syncs, exchanges, device ops and memory."""

import copy

import pytest
import torch
from torch import nn

import nbdist
from nbdist import comm
from tests.gpu.syncs import host_syncs
from tests.job.twins import Twins
from tests.sharding import towers
from tests.sharding.towers import Tower, exchanges, rows, sgd, small_buckets
from tests.simulated_gpus.activity import needs_simulator, recording

pytestmark = pytest.mark.parametrize("running", ["nccl"], indirect=True)
DEPTHS = 4, 12


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-3)


@pytest.mark.parametrize(
    "name, most", [("replicated", 4), ("sharded", 4), ("split and sharded", 6)]
)
@pytest.mark.parametrize("depth", DEPTHS)
def test_a_steady_step_makes_few_exchanges_and_no_host_sync(real_gpus, name, most, depth):
    def run():
        with small_buckets():
            job = towers.distributed(name, depth, optimize=adamw)
            x = rows(job.model, 0)
            for _ in range(3):
                with host_syncs() as syncs:
                    count = exchanges(lambda: towers.step(job, x))
            return syncs, count

    for syncs, count in real_gpus.call(run).values():
        assert syncs == [] and count <= most
    assert len(real_gpus.logs()["loss"][1]) == 3


def test_a_learning_rate_on_the_gpu_follows_trainer0_s_without_a_sync(real_gpus):
    def run():
        def optimize(model):
            lr = torch.tensor(0.01 * (1 + comm.world().rank), device=comm.world().device)
            return torch.optim.SGD(model.parameters(), lr, fused=True)

        job = towers.distributed("replicated", 2, optimize=optimize)
        x = rows(job.model, 0)
        for _ in range(2):
            with host_syncs() as syncs:
                towers.step(job, x)
        return syncs, job.model.up[0].weight.tolist()

    results = list(real_gpus.call(run).values())
    assert all(result == ([], results[0][1]) for result in results)


@needs_simulator
@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("width", [256, 255], ids=["even", "uneven"])
def test_zero3_launches_few_more_device_ops_than_the_plain_model(real_gpus, depth, width):
    def run():
        layer = nn.TransformerEncoderLayer(width, 1, 2 * width, 0.0, batch_first=True)
        plain = nn.Sequential(*(copy.deepcopy(layer) for _ in range(depth))).to(comm.world().device)
        sharded, launches = copy.deepcopy(plain), []
        x = torch.randn(1, 2, width, device=comm.world().device)
        for model in plain, sharded:
            optimizer = adamw(model)
            if model is sharded:
                nbdist.distribute(model, optimizer, nbdist.presets.zero3(model))
            for _ in range(2):
                with recording() as did:
                    model(x).square().mean().backward()
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
            launches.append(did.launches)
        return launches

    for plain, sharded in real_gpus.call(run).values():
        assert sharded.total() <= 1.5 * plain.total(), sharded - plain


def extra_memory():
    """What a step needs beyond what lasts. Plain SGD keeps no state."""
    job = nbdist.job.find("model")
    x = rows(job.model, 0)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    towers.step(job, x)
    return torch.cuda.max_memory_allocated() - before


def test_zero3_s_first_step_needs_no_more_memory_than_later_ones(real_gpus):
    def start():
        with small_buckets(1 << 18):
            job = towers.distributed("sharded", 12, 128, lambda m: torch.optim.SGD(m.parameters()))
            assert len(job.mesh_store.buckets.gathers) >= 12
        return extra_memory(), extra_memory(), extra_memory()

    def fail():
        job = nbdist.job.find("model")
        if comm.world().rank == 0:
            hook = job.model.up[5].register_forward_hook(lambda *_: (hook.remove(), 1 / 0))
        towers.step(job, rows(job.model, 0))

    steps = real_gpus.call(start)
    with pytest.raises(nbdist.WorkerError, match="ZeroDivisionError"):
        real_gpus.call(fail)

    def resume():
        with small_buckets(1 << 18):
            return extra_memory()

    whole = sum(param.nbytes for param in Tower(12, 128).parameters())
    for name, recovered in real_gpus.call(resume).items():
        first, _, steady = steps[name]
        assert max(first, recovered) <= 1.15 * steady
        assert steady < whole * (1 / len(steps) + 0.5)


@pytest.mark.parametrize("name", ["partly sharded", "split and sharded"])
def test_trainers_that_branch_launch_collectives_in_one_order(real_gpus, name):
    """The simulator raises if they don't, and real NCCL may hang."""

    def run():
        with small_buckets():
            twins = Twins(towers.plan(name), Tower, sgd)
            twins.train(10, lambda side, n: towers.wayward_step(side, n, 0, "split" not in name))
            twins.check()

    real_gpus.call(run)


@needs_simulator
def test_distribute_broadcasts_replicas(real_gpus):
    def run():
        with recording() as did:
            towers.distributed("replicated", 3)
        return {collective.name for collective in did.collectives}

    assert all(names == {"broadcast"} for names in real_gpus.call(run).values())
