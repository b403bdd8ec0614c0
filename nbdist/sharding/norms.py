"""The norms of sharded gradients, in a few fused calls and one all-reduce, with no host sync."""

import math
from collections.abc import Mapping
from functools import lru_cache

import torch
from torch import Tensor

from nbdist import comm
from nbdist._torch import autograd
from nbdist.plan import Layout, Mesh
from nbdist.sharding.reshard import movers
from nbdist.sharding.store import Slot


def sharded_norms(
    grads: Mapping[Slot, Tensor | None], mesh: Mesh, order: float
) -> dict[Slot, Tensor]:
    """*Together.* The norm of each whole gradient in float64, from this trainer's shards."""
    device, rank = comm.world().device, movers().rank
    batches: dict[tuple[torch.dtype, torch.device], dict[Slot, Tensor]] = {}
    for slot, grad in grads.items():
        if grad is not None and grad.numel() and _counts(slot.layout, mesh, rank):
            batches.setdefault((grad.dtype, grad.device), {})[slot] = grad
    own: dict[Slot, Tensor] = {}
    for (dtype, _), batch in batches.items():
        wide = torch.promote_types(dtype, torch.float32)
        parts = torch.stack(autograd.foreach_norm(list(batch.values()), order, dtype=wide))
        own.update(zip(batch, parts.to(device, torch.float64).unbind(), strict=True))
    zero = torch.zeros((), dtype=torch.float64, device=device)
    norms = torch.stack([own.get(slot, zero) for slot in grads])
    if math.isinf(order):
        norms = norms.nan_to_num(math.inf, math.inf)  # a maximum may lose NaN
        movers().all_reduce(norms, None, op="max").wait()
    else:
        movers().all_reduce(norms.pow_(order), None).wait()
        norms.pow_(1 / order)
    return dict(zip(grads, norms.unbind(), strict=True))


@lru_cache(maxsize=1024)
def _counts(layout: Layout, mesh: Mesh, rank: int) -> bool:
    """Of the trainers that hold the same shard, only the first counts it."""
    replicas = [axis for axis in mesh.sizes if axis not in layout.axes]
    return mesh.index(rank, replicas) == mesh.index(layout.holders(mesh)[0], replicas)
