"""With servers, the host waits for the GPU for each bucket, and never for each tensor."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import nbdist
from nbdist import Plan
from nbdist.plan import Device
from nbdist.ps.route import BUCKET_BYTES
from tests.gpu.syncs import host_syncs
from tests.job.twins import Twins
from tests.ps.support import using
from tests.simulated_gpus.activity import SIMULATED

WIDTH = 256


def layers(depth):
    """Four parameters and three buffers a layer, and a little over half a MiB."""
    blocks = (
        nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), nn.PReLU())
        for _ in range(depth)
    )
    return nn.Sequential(*blocks)


def buckets(depth):
    return math.ceil(sum(8 * p.numel() for p in layers(depth).parameters()) / BUCKET_BYTES)


def uses_nccl(cluster):
    return cluster.pull("nbdist.comm.world().backend(True)") == "nccl"


def for_buffers(cluster):
    """Without NCCL, the broadcast of each of the buffers' two dtypes goes through the host."""
    return 0 if uses_nccl(cluster) else 2


def random_rows(number):
    generator = torch.Generator().manual_seed(100 * number + dist.get_rank())
    rows = torch.randn(16, WIDTH, generator=generator, dtype=torch.float64)
    return rows.to(nbdist.comm.world().device)


def clipped_step(side, inputs):
    loss = F.softplus(side.call(inputs)).mean()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(side.model.parameters(), 0.01)
    side.optimizer.step()
    side.optimizer.zero_grad()
    return loss, norm


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)


@contextlib.contextmanager
def watching_the_server(cluster):
    """Gives a list that holds, once the block has ended, the server's own syncs."""
    cluster.run(
        "from tests.gpu.syncs import host_syncs; watch = host_syncs(); syncs = watch.__enter__()",
        on="ps0",
    )
    syncs = []
    try:
        yield syncs
    finally:
        cluster.run("_ = watch.__exit__(None, None, None)", on="ps0")
    syncs += cluster.gather("syncs", on="ps0")["ps0"]


def steady_step(cluster, plan, build, batch=random_rows, like_ddp=True):
    """Each trainer's syncs in a third step, and the server's."""

    def warm_up():
        twins = nbdist.steady_twins = Twins(plan, build, sgd)
        for number in range(2):
            if like_ddp:
                twins.both(lambda side: clipped_step(side, batch(number)))  # noqa: B023
            else:
                clipped_step(twins.ours, batch(number))

    def measure():
        twins, inputs = nbdist.steady_twins, batch(2)
        with host_syncs() as syncs:
            twins.last = clipped_step(twins.ours, inputs)
            twins.job.log(loss=twins.last[0])
        return syncs

    def compare():
        twins = vars(nbdist).pop("steady_twins")
        if like_ddp:
            twins.close(twins.last, clipped_step(twins.reference, batch(2)))
            twins.check()

    cluster.call(warm_up)
    with watching_the_server(cluster) as of_server:
        of_trainers = cluster.call(measure)
    cluster.call(compare)
    return of_trainers.values(), of_server


@pytest.mark.parametrize(
    ("depth", "on_gpu", "transport"),
    [(2, False, "p2p"), (2, True, "shm"), (20, False, "shm"), (20, True, "p2p"), (2, True, "tcp")],
)
def test_a_step_syncs_at_most_twice_a_bucket(real_gpus, depth, on_gpu, transport):
    plan = Plan(place={"*": f"ps0/{real_gpus.devices['ps0'] if on_gpu else 'cpu'}"})
    with using(real_gpus, transport):
        of_trainers, of_server = steady_step(real_gpus, plan, lambda: layers(depth))
    for syncs in of_trainers:
        assert 1 <= len(syncs) <= buckets(depth) + 1 + for_buffers(real_gpus), syncs
    # For each trainer, one for each bucket that it pulls and one for the norms.
    most = len(of_trainers) * (buckets(depth) + 1) if on_gpu else 0
    assert on_gpu <= len(of_server) <= most, of_server


@pytest.mark.parametrize("mode", ["async", "geo"])
def test_the_other_modes_keep_the_bound(real_gpus, mode):
    plan = Plan(place={"*": "ps0/cpu"}, ps_mode=mode, geo_steps=1)
    of_trainers, _ = steady_step(real_gpus, plan, lambda: layers(20), like_ddp=False)
    for syncs in of_trainers:
        assert 1 <= len(syncs) <= buckets(20) + 2, syncs


def test_a_remote_module_does_not_sync_for_each_buffer(real_gpus):
    plan = Plan(run={"0": f"ps0/{real_gpus.devices['ps0']}"})
    of_trainers, of_server = steady_step(real_gpus, plan, lambda: nn.Sequential(layers(6)))
    for syncs in of_trainers:
        assert 1 <= len(syncs) <= 4 + for_buffers(real_gpus), syncs
    assert 1 <= len(of_server) <= 4 * len(of_trainers), of_server


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_table_syncs_once_for_its_ids_and_once_for_its_gradient(real_gpus, on_gpu):
    def ids(number):
        return torch.arange(number, 9 + dist.get_rank(), device=nbdist.comm.world().device)

    def warm_up_and_measure():
        model = nbdist.DynamicEmbedding(4).to(nbdist.comm.world().device)
        optimizer = torch.optim.Adagrad(model.parameters())
        nbdist.distribute(model, optimizer, plan)
        for number in range(3):
            keys = ids(number)
            with host_syncs() as syncs:
                model(keys).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        return syncs

    plan = Plan(place={"*": f"ps0/{real_gpus.devices['ps0'] if on_gpu else 'cpu'}"})
    for syncs in real_gpus.call(warm_up_and_measure).values():
        assert len(syncs) == 2, syncs


@pytest.mark.skipif(SIMULATED, reason="The simulator has no sparse tensors.")
def test_a_sparse_embedding_matches_ddp(gpus):
    def step(side, number):
        ids = torch.tensor([0, 1, 1, 0, number + dist.get_rank()])
        loss = side.call(ids.to(nbdist.comm.world().device)).sin().sum()
        loss.backward()
        side.optimizer.step()
        side.optimizer.zero_grad()
        return loss

    def run():
        plan = Plan(place={"*": "ps0/cpu"})
        twins = Twins(plan, lambda: nn.Embedding(9, 4, padding_idx=1, sparse=True), plain_sgd)
        dense = twins.reference.model
        dense.sparse = False  # NCCL has no sparse all-reduce
        twins.reference.call = nn.parallel.DistributedDataParallel(dense)
        twins.train(3, step)
        twins.check()

    def plain_sgd(model):
        return torch.optim.SGD(model.parameters(), 0.1)

    gpus.call(run)


def test_a_trainer_serves_while_its_own_stream_waits_for_the_caller(real_gpus):
    if not uses_nccl(real_gpus):
        pytest.skip("Without NCCL, a collective blocks the host and no stream.")

    class Doubler:
        def double(self, tensor):
            return 2 * tensor.to(nbdist.comm.world().device)

    def run():
        here = nbdist.comm.world()
        total, group = torch.ones(1, device=here.device), nbdist.comm.group(here.trainers, "test")
        dist.all_reduce(total)  # connects
        if here.rank != 0:
            dist.all_reduce(total)
        group.share(b"", "the others have launched")
        if here.rank == 0:
            handle = nbdist.ps.host(Device("trainer1"), "doubler", Doubler)
            assert handle.call("double", torch.ones(1)).result().item() == 2
            handle.close()
            dist.all_reduce(total)
        return total.item()

    assert set(real_gpus.call(run).values()) == {len(real_gpus.trainers) ** 2}
