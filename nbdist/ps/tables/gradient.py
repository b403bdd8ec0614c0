"""Gradients of some rows, and how they add up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbdist.ps.pinned import upload
from nbdist.ps.tables import kernels
from nbdist.ps.tables.hashing import Ints, deduplicate
from nbdist.ps.tables.storage import as_array, fits_kernels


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
    if len(parts) > 1:
        parts = [part for part in parts if len(part.keys)] or parts[:1]
    if len(parts) == 1 and parts[0].distinct:
        return parts[0]
    whole = joined(parts)
    keys, inverse = deduplicate(whole.keys)
    return RowGradient(keys, sum_rows(whole.values, inverse, len(keys)), True)


def sum_rows(values: Tensor, targets: Ints, count: int) -> Tensor:
    """``count`` rows, where row i is the sum of the ``values`` whose target is i."""
    if fits_kernels(values):
        return torch.from_numpy(kernels.sum_rows(as_array(values), targets, count))
    index = upload(torch.from_numpy(targets), values.device)
    return values.new_zeros(count, values.shape[1]).index_add_(0, index, values)
