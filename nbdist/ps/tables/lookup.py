"""Looks ids up in any number of tables at once, and joins the rows to autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nbdist._torch.tables import inside_ddp
from nbdist.ps.pinned import download, upload
from nbdist.ps.tables.anchor import Local
from nbdist.ps.tables.gradient import RowGradient, sum_rows
from nbdist.ps.tables.hashing import Ints
from nbdist.ps.tables.hosted import batched
from nbdist.ps.tables.storage import as_array, as_dtype, take_rows
from nbdist.ps.tables.table import Fetched


class RowRequest(NamedTuple):
    module: Any
    """A `DynamicEmbedding`."""
    ids: Tensor
    spread: bool
    """Whether the rows are wanted as the ids are arranged, or once for each distinct id."""


Found = tuple[Tensor, Tensor | None]
"""Rows; and unless they are spread, each flattened id's index in them."""


def look_up(requests: Sequence[RowRequest]) -> list[Found]:
    if torch.compiler.is_exporting():
        raise RuntimeError(
            "A DynamicEmbedding can't be exported as a graph. Build an nn.Embedding from its "
            "export() instead."
        )
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_look_up)(requests)
    return _look_up(requests)


def prefetch(requests: Sequence[RowRequest]) -> None:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_prefetch)(requests)
    return _prefetch(requests)


def _prefetch(requests: Sequence[RowRequest]) -> None:
    shared = [one for one in requests if not isinstance(one.module._binding, Local)]
    if not shared or _only_shapes(shared):
        return
    with batched():
        for (module, *_), ids in zip(shared, _on_host(shared), strict=True):
            module._binding.table.prefetch(ids, module.unique, len(shared))


def _look_up(requests: Sequence[RowRequest]) -> list[Found]:
    if _only_shapes(requests):
        return [
            (module._zeros(ids, *(ids.shape if spread else [ids.numel()])), ids.flatten())
            for module, ids, spread in requests
        ]
    bindings = [one.module._bound() for one in requests]
    trained = [torch.is_grad_enabled() and binding.trained for binding in bindings]
    if any(t and isinstance(b, Local) for t, b in zip(trained, bindings, strict=True)):
        _refuse_ddp()
    for binding in bindings:
        binding.before_lookup()
    with batched():
        waits = [
            binding.table.start_fetch(ids, insert=module.training, unique=module.unique)
            for (module, *_), binding, ids in zip(
                requests, bindings, _on_host(requests), strict=True
            )
        ]
    rows: list[Tensor] = []
    indices: list[Tensor | None] = []
    attached: dict[int, tuple[RowRequest, Fetched]] = {}
    for number, (request, binding, wait) in enumerate(zip(requests, bindings, waits, strict=True)):
        fetched = wait()
        values, ids = upload(fetched.rows, binding.device), request.ids
        if request.spread:
            values = take_rows(values, fetched.inverse)
            rows.append(values if ids.ndim == 1 else values.view(*ids.shape, values.shape[1]))
            indices.append(None)
        else:
            rows.append(values)
            indices.append(upload(torch.from_numpy(fetched.inverse), values.device))
        if trained[number]:
            attached[number] = request, Fetched(fetched.keys, rows[-1], fetched.inverse)
    if attached:
        anchors = [bindings[number].anchor for number in attached]
        outputs = _AttachRows.apply(list(attached.values()), *anchors)
        for number, output in zip(attached, outputs, strict=True):
            rows[number] = output
    return list(zip(rows, indices, strict=True))


class _AttachRows(torch.autograd.Function):
    """Joins fetched rows to the anchors in the graph, and hands their gradients to the tables."""

    @staticmethod
    def forward(ctx: Any, found: list[tuple[RowRequest, Fetched]], *anchors: Tensor) -> Any:
        ctx.set_materialize_grads(False)  # rows that the loss does not use are not touched
        ctx.tables = [
            (module, module.unique, fetched.keys, fetched.inverse if spread else None)
            for (module, _, spread), fetched in found
        ]
        return tuple(fetched.rows.detach() for _, fetched in found)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        for (module, distinct, keys, inverse), grad in zip(ctx.tables, grads, strict=True):
            if grad is not None:
                grad = as_dtype(grad, module._binding.table.spec.dtype)
                if inverse is not None:
                    flat = grad if grad.ndim == 2 else grad.reshape(-1, grad.shape[-1])
                    grad = sum_rows(flat, inverse, len(keys))
                module._binding.add(RowGradient(keys, grad, distinct))
        return (None,) * (1 + len(grads))


def as_keys(ids: Any) -> Tensor:
    """``ids`` as int64, or an error if that could change them."""
    if not isinstance(ids, Tensor):
        array = np.asarray(ids)
        if array.dtype.kind not in "iufb":
            raise TypeError(
                "Ids must be integers that fit 64 bits. Turn strings into keys with "
                "nbdist.hash_strings(strings)."
            )
        ids = torch.from_numpy(array.copy() if array.size else array.astype(np.int64))
    if ids.dtype == torch.int64:
        return ids
    if ids.dtype == torch.uint64:
        return ids.view(torch.int64)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        if not ids.numel():  # torch.tensor([]) is float32.
            return ids.long()
        raise TypeError(
            f"Ids must be integers, not {ids.dtype}. Keep them as int64 from the start: a float "
            "can't tell large ids apart, so .long() may be too late."
        )
    return ids.long()


def flat_keys(keys: Tensor) -> Ints:
    return as_array(keys).ravel()


def _on_host(requests: Sequence[RowRequest]) -> list[Ints]:
    """The host waits once for all ids that are on a GPU."""
    return [flat_keys(ids) for ids in download(*(one.ids for one in requests))]


def _only_shapes(requests: Sequence[RowRequest]) -> bool:
    """Whether the ids are meta or fake tensors."""
    return any(
        ids.is_meta if type(ids) is Tensor else ids.untyped_storage().device.type == "meta"
        for _, ids, _ in requests
    )


def _refuse_ddp() -> None:
    if inside_ddp():
        raise RuntimeError(
            "DistributedDataParallel would give each trainer a DynamicEmbedding of its own. "
            "Use nbdist.distribute(model, optimizer), which shares one table between them."
        )
