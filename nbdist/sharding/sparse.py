"""Average the gradient of a replicated ``nn.Embedding(sparse=True)``."""

import torch

from nbdist import comm
from nbdist.sharding.store import Slot
from nbdist.traffic import Label


@torch.no_grad()
def average_sparse(slot: Slot) -> None:
    """*Together.* The result is sparse, unless a dense use made some trainer's gradient dense."""
    param, grad = slot.param, slot.param.grad
    group = comm.group(range(len(comm.world().workers.trainers)), "sparse")
    if group.size == 1:
        return
    if grad is None:
        ids = torch.empty(0, dtype=torch.int64, device=param.device)
        rows = param.new_empty(0, *param.shape[1:])
    else:
        coalesced = grad.coalesce() if grad.is_sparse else grad.to_sparse(1)
        ids, rows = coalesced.indices()[0], coalesced.values()
    note = len(ids), grad is not None and not grad.is_sparse
    counts, dense = zip(*group.share_object(note, f"reducing {slot.name}"), strict=True)
    joined = []
    for own, width in (ids, 1), (rows.to(slot.reduce_dtype), param.shape[1:].numel()):
        sizes = [count * width for count in counts]
        flat = own.new_empty(sum(sizes))
        tensors = ((slot.name, tuple(size * own.itemsize for size in sizes)),)
        label = Label("gradient", "backward", tensors)
        group.all_gather(flat, own.reshape(-1), sizes, label).wait()
        joined.append(flat.view(sum(counts), *own.shape[1:]))
    mean = torch.sparse_coo_tensor(
        joined[0][None], joined[1].to(slot.dtype) / group.size, param.shape, check_invariants=False
    ).coalesce()
    param.grad = mean.to_dense() if any(dense) else mean
