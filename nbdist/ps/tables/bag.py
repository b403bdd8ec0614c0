"""`DynamicEmbeddingBag`: lookups that are summed or averaged."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from nbdist.ps.pinned import upload
from nbdist.ps.tables.embedding import DynamicEmbedding
from nbdist.ps.tables.lookup import RowRequest, as_keys


class DynamicEmbeddingBag(DynamicEmbedding):
    """A `DynamicEmbedding` that reduces bags of ids, as `torch.nn.EmbeddingBag` does.

    Args:
        dim: The width of a row.
        mode: ``"sum"`` or ``"mean"``. With weights, a mean divides by their sum.
        include_last_offset: Whether ``offsets`` ends with the number of ids.
        options: As for `DynamicEmbedding`.
    """

    def __init__(
        self,
        dim: int,
        mode: Literal["sum", "mean"] = "mean",
        *,
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean"):
            raise ValueError(f'mode must be "sum" or "mean", not {mode!r}.')
        super().__init__(dim, **options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """One row per bag; an empty bag gives zeros.

        Bags are the runs of 1-D ``ids`` that start at ``offsets``, or else lie along the last dim.
        """
        request, reduce = self._begin(ids, offsets, per_sample_weights)
        return reduce(*self._lookup(request.ids, spread=False))

    def _begin(
        self, ids: Any, offsets: Tensor | None = None, weights: Tensor | None = None
    ) -> tuple[RowRequest, Callable[..., Tensor]]:
        ids = as_keys(ids)
        if weights is not None and weights.shape != ids.shape:
            raise ValueError(
                f"per_sample_weights has shape {tuple(weights.shape)}, but the ids have "
                f"{tuple(ids.shape)}. Give one weight per id."
            )
        reduce = partial(self._reduce, *self._bags(ids, offsets), weights)
        return RowRequest(self, ids, False), reduce

    def _reduce(
        self,
        starts: Tensor,
        shape: tuple[int, ...],
        weights: Tensor | None,
        rows: Tensor,
        inverse: Tensor,
    ) -> Tensor:
        starts = upload(starts, rows.device)
        if weights is None:
            return F.embedding_bag(inverse, rows, starts, mode=self.mode).view(*shape, self.dim)
        weights = weights.to(rows).flatten()
        bags = F.embedding_bag(inverse, rows, starts, mode="sum", per_sample_weights=weights)
        if self.mode == "mean":
            each = torch.arange(len(weights), device=rows.device)
            totals = F.embedding_bag(each, weights[:, None], starts, mode="sum")
            bags = bags / totals.masked_fill(totals == 0, 1)
        return bags.view(*shape, self.dim)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _nbdist_abstract(
        self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if offsets is None:
            return self._zeros(ids, *ids.shape[:-1])
        return self._zeros(ids, len(offsets) - self.include_last_offset)

    def _bags(self, ids: Tensor, offsets: Tensor | None) -> tuple[Tensor, tuple[int, ...]]:
        """Where each bag starts in the flattened ids, and how the bags are arranged."""
        if (offsets is None) != (ids.ndim > 1) or ids.ndim == 0:
            raise ValueError(
                f"Give 1-D ids with offsets, or ids with a bag along their last dim and no offsets."
                f" These ids have shape {tuple(ids.shape)}."
            )
        if offsets is None:
            shape = tuple(ids.shape[:-1])
            return torch.arange(math.prod(shape), device=ids.device) * ids.shape[-1], shape
        offsets = torch.as_tensor(offsets)
        if offsets.ndim != 1 or (offsets.is_floating_point() and len(offsets)):
            raise ValueError("offsets must be a 1-D tensor of integers.")
        offsets = offsets.long()
        starts = offsets[:-1] if self.include_last_offset else offsets
        if offsets.untyped_storage().device.type != "meta":
            edges = offsets.cpu()
            edges = torch.cat(
                [edges, edges.new_tensor([] if self.include_last_offset else [len(ids)])]
            )
            if not len(edges) or edges[0] != 0 or edges[-1] != len(ids) or (edges.diff() < 0).any():
                last = "end at" if self.include_last_offset else "stay within"
                raise ValueError(
                    f"offsets must start at 0, never fall, and {last} the {len(ids)} ids."
                )
        return starts, (len(starts),)
