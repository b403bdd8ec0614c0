"""Gradients of some rows, and how they add up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nbdist.ps.pinned import upload
from nbdist.ps.tables.hashing import Ints, deduplicate


class RowGradient(NamedTuple):
    """One row of ``values`` per key. Unless ``distinct``, the rows of a repeated key add up."""

    keys: Ints
    values: Tensor
    distinct: bool

    @classmethod
    def empty(cls, dim: int, dtype: torch.dtype, device: torch.device) -> "RowGradient":
        return cls(np.zeros(0, np.int64), torch.zeros(0, dim, dtype=dtype, device=device), True)

    def scaled(self, factor: float) -> "RowGradient":
        return self if factor == 1 else self._replace(values=self.values * factor)

    def sorted(self) -> "RowGradient":
        order = np.argsort(self.keys, kind="stable")
        values = self.values.index_select(0, upload(torch.from_numpy(order), self.values.device))
        return RowGradient(self.keys[order], values, self.distinct)


def joined(parts: Sequence[RowGradient]) -> RowGradient:
    """The parts end to end."""
    if len(parts) == 1:
        return parts[0]
    keys = np.concatenate([part.keys for part in parts])
    return RowGradient(keys, torch.cat([part.values for part in parts]), False)


def summed(parts: Sequence[RowGradient]) -> RowGradient:
    """One row per key. May be one of the parts itself."""
    parts = [part for part in parts if len(part.keys)] or parts[:1]
    if len(parts) == 1 and parts[0].distinct:
        return parts[0]
    whole = joined(parts)
    keys, inverse = deduplicate(whole.keys)
    return RowGradient(keys, sum_rows(whole.values, inverse, len(keys)), True)


def sum_rows(values: Tensor, targets: Ints, count: int) -> Tensor:
    """``count`` rows, where row i is the sum of the ``values`` whose target is i."""
    if values.is_cpu and values.dtype == torch.float32 and 0 < count <= 1 << 16:
        # A radix sort and PyTorch's fused bag kernel take half the time of index_add_.
        order = torch.from_numpy(np.argsort(targets.astype(np.uint16), kind="stable"))
        sizes = np.bincount(targets, minlength=count)
        starts = torch.from_numpy(sizes.cumsum() - sizes)
        return F.embedding_bag(order, values.contiguous(), starts, mode="sum")
    index = upload(torch.from_numpy(targets), values.device)
    return values.new_zeros(count, values.shape[1]).index_add_(0, index, values)
