"""PyTorch's own DDP, FSDP2 and tensor parallelism give the CPU's results, and trip no check."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from tests.simulated_gpus.activity import recording


def ddp(model, backend="nccl", **options):
    return DistributedDataParallel(model, process_group=dist.new_group(backend=backend), **options)


def fsdp(model, shape=(2,), offload=False):
    from torch.distributed import fsdp

    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    policy = fsdp.CPUOffloadPolicy() if offload else fsdp.OffloadPolicy()
    for module in model[0], model[2], model:
        fsdp.fully_shard(module, mesh=mesh, offload_policy=policy)
    return model


def tensor_parallel(model):
    from torch.distributed.tensor import Shard, parallel

    plan = {
        "0": parallel.ColwiseParallel(input_layouts=Shard(0)),
        "2": parallel.RowwiseParallel(output_layouts=Shard(0)),
    }
    return parallel.parallelize_module(model, init_device_mesh("cuda", (2,)), plan)


# How to wrap a model, and a collective that must then go through NCCL.
WRAPPERS = {
    "DDP": (ddp, "all_reduce"),
    "DDP, finding unused": (lambda model: ddp(model, find_unused_parameters=True), "all_reduce"),
    "DDP, bucket views": (lambda model: ddp(model, gradient_as_bucket_view=True), "all_reduce"),
    "DDP on gloo": (lambda model: ddp(model, "gloo"), None),
    "FSDP2": (fsdp, "reduce_scatter"),
    "FSDP2, hybrid": (lambda model: fsdp(model, (2, 1)), "all_reduce"),
    "FSDP2, offloaded": (lambda model: fsdp(model, offload=True), "reduce_scatter"),
    "tensor parallel": (tensor_parallel, "all_gather"),
}


def train(model, batches, scale=1.0):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for x in batches:
        (model(x).square().mean() * scale).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return model(batches[0]).cpu()


@pytest.mark.parametrize("name", WRAPPERS)
def test_training_matches_one_cpu_process(on_ranks, name):
    def run(rank):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3)).double()
        batches = torch.randn(3, 2, 4, 5, dtype=torch.float64)  # step, rank, row
        wrap, collective = WRAPPERS[name]
        scale = 0.5 if name == "tensor parallel" else 1  # it adds the ranks' gradients
        with recording() as did:
            found = train(wrap(copy.deepcopy(model).cuda()), batches[:, rank].cuda(), scale)
        torch.testing.assert_close(found, train(model, batches)[rank])
        names = {one.name for one in did.collectives}
        assert collective in names if collective else not names

    on_ranks(run)
