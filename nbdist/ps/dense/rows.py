"""Look up a sparse embedding on its servers, moving only the rows that the batch touches."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nbdist._torch import autograd
from nbdist.ps.dense.block import HostedBlock
from nbdist.ps.dense.tensor import ServedTensor
from nbdist.ps.pinned import upload
from nbdist.ps.route import ask

_SIGNATURES = {one: inspect.signature(one) for one in (F.embedding, F.embedding_bag)}


class _Rows(torch.autograd.Function):
    """The rows ``ids`` of a parameter. Their gradient reaches it as a sparse one, coalesced."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, rows: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        ctx.ids, ctx.shape, ctx.padding = ids, param.shape, padding
        return rows.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        ids = ctx.ids
        if (at := ctx.padding) is not None:
            ids, grad = (torch.cat([one[:at], one[at + 1 :]]) for one in (ids, grad))
        whole = torch.sparse_coo_tensor(
            upload(ids[None], grad.device),
            grad,
            ctx.shape,
            is_coalesced=True,
            check_invariants=False,
        )
        return whole, None, None, None


def look_up(
    served: ServedTensor, dtype: torch.dtype | None, func: Any, args: Any, kwargs: Any
) -> Any:
    """``func`` on the touched rows alone, in ``dtype``; NotImplemented where that would differ."""
    if func not in _SIGNATURES:
        return NotImplemented
    given = _SIGNATURES[func].bind(*args, **kwargs).arguments
    param, ids = served.slot.param, given["input"]
    if (
        given["weight"] is not param
        or not given.get("sparse")
        or given.get("max_norm") is not None
        or given.get("scale_grad_by_freq")
        or given.get("mode") == "max"
        or ids.dtype not in (torch.int32, torch.int64)
        or ids.is_nested
    ):
        return NotImplemented
    unique, inverse = torch.unique(ids.cpu().long(), return_inverse=True)
    rows = upload(_pull(served, unique, dtype), served.device)
    if (padding := given.get("padding_idx")) is not None:
        found = (unique == padding % served.shape[0]).nonzero()
        given["padding_idx"] = padding = int(found) if len(found) else None
    with autograd.unintercepted():
        rows = _Rows.apply(param, rows, unique, padding)
    # Every one of these rows is touched, so their dense gradient is the coalesced sparse one.
    positions = upload(inverse.to(ids.dtype), ids.device)
    return func(**{**given, "input": positions, "weight": rows, "sparse": False})


def _pull(served: ServedTensor, ids: Tensor, dtype: torch.dtype | None) -> Tensor:
    """The rows of ``ids``, which are sorted. Every block is asked, to count its staleness."""
    size = served.shape[0]
    for end in ids[[0, -1]].tolist() if len(ids) else ():
        if not 0 <= end < size:
            raise IndexError(f"Index {end} is out of range: {served.slot.name} has {size} rows.")
    starts = torch.searchsorted(ids, ids.new_tensor([block.start for block in served.blocks[1:]]))
    requests = []
    for part, own in zip(served.parts, ids.tensor_split(starts.tolist()), strict=True):
        part.record("other", "forward", own.nbytes, outgoing=True)
        requests.append((part, HostedBlock.rows, own - part.block.start, dtype))
    return torch.cat([answer.result("parameter", "forward") for answer in ask(requests)])
