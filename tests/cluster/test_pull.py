"""DTensors are joined from each trainer's own shards."""

import pytest
import torch

import nbdist

MAKE = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
whole = torch.arange(15.0).view(3, 5)
ways = [Replicate(), Shard(0), Shard(1)]
tensors = [distribute_tensor(whole, mesh, [a, b]) for a in ways for b in ways]
tensors.append(distribute_tensor(whole, mesh["tp"], [Shard(1)]))
terms = DTensor.from_local(torch.tensor([rank + 1.0]), mesh, [Partial(), Partial()])
torch.manual_seed(0)
model = parallelize_module(torch.nn.Linear(3, 10), mesh["tp"], ColwiseParallel())
fully_shard(model, mesh=mesh["dp"])
"""


def test_every_layout_is_joined_without_a_collective(clusters):
    cluster = clusters(4, 3)
    cluster.run(MAKE)
    cluster.reset_traffic()
    for source in (0, 3):
        for tensor in cluster.pull("tensors", on=source):
            assert type(tensor) is torch.Tensor
            assert tensor.equal(torch.arange(15.0).view(3, 5))
    assert cluster.pull("terms").item() == 1 + 2 + 3 + 4

    torch.manual_seed(0)
    reference, model, x = torch.nn.Linear(3, 10), cluster.pull("model"), torch.ones(3)
    assert type(model) is torch.nn.Linear
    assert model(x).equal(reference(x))
    assert model.state_dict().keys() == reference.state_dict().keys()
    assert cluster.traffic().total() == 0

    with pytest.raises(nbdist.WorkerError, match="Use pull"):
        cluster.gather("tensors")
    with pytest.raises(nbdist.cluster.ClusterError, match="not all of them were found"):
        cluster.pull("tensors[4] if rank < 3 else None")


@pytest.mark.parametrize("rows", [(1, 3), (3, 1), (4, 0)])
@pytest.mark.parametrize("known", ["", ", shape=(4,), stride=(1,)"])
def test_irregular_shards_are_refused(cluster, rows, known):
    cluster.run(
        "from torch.distributed.tensor import DTensor, Shard, init_device_mesh\n"
        f"mesh, local = init_device_mesh('cpu', (2,)), torch.ones({rows}[rank])\n"
        f"value = DTensor.from_local(local, mesh, [Shard(0)]{known})"
    )
    with pytest.raises(nbdist.cluster.ClusterError, match=rf"`value`.*\({rows[0]},\).*to_local"):
        cluster.pull("value")
