"""Arrays with one entry per row, which grow with the table."""

import mmap
import sys
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nbdist.ps.pinned import upload
from nbdist.ps.tables import kernels
from nbdist.ps.tables.hashing import Ints

_HUGE_PAGE = 2 << 20


def grown(array: NDArray[Any], length: int) -> NDArray[Any]:
    """``array``, padded with zeros to at least ``length``."""
    if len(array) >= length:
        return array
    longer = np.zeros(length, array.dtype)
    longer[: len(array)] = array
    return longer


def fits_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64)


def as_array(tensor: Tensor) -> NDArray[Any]:
    """A contiguous tensor's own memory, or a copy of another."""
    force = not tensor.is_cpu or tensor.requires_grad or tensor.is_neg()  # it triples the time
    return np.ascontiguousarray(tensor.numpy(force=force))


def as_dtype(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """``tensor.to(dtype=dtype)``, which takes microseconds even when it has nothing to do."""
    return tensor if dtype is None or dtype is tensor.dtype else tensor.to(dtype)


def take_rows(rows: Tensor, places: Ints) -> Tensor:
    if fits_kernels(rows):
        return torch.from_numpy(kernels.take(as_array(rows), places))
    return rows.index_select(0, upload(torch.from_numpy(places), rows.device))


class Matrix:
    """A (capacity, dim) tensor: a table's rows, or one optimizer slot of each.

    On Linux a large one is a memory mapping that grows in place, so growing neither copies it nor
    needs room for two, and spare capacity costs nothing. Huge pages keep random access as fast in
    a table of gigabytes as in a small one.
    """

    def __init__(self, dim: int, dtype: torch.dtype, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.data = torch.empty(0, dim, dtype=dtype, device=device)
        self._mapping: mmap.mmap | None = None

    @cached_property
    def array(self) -> NDArray[Any] | None:
        """The same memory, if the kernels can work on it."""
        return self.data.numpy() if fits_kernels(self.data) else None

    def reserve(self, capacity: int) -> None:
        """Make room for ``capacity`` rows. The new ones hold anything."""
        if capacity <= len(self.data):
            return
        vars(self).pop("array", None)
        size = capacity * self.data.shape[1] * self.data.itemsize
        with torch.inference_mode(False):
            if self.data.is_cpu and sys.platform == "linux" and size >= _HUGE_PAGE:
                self._remap(capacity, -(-size // _HUGE_PAGE) * _HUGE_PAGE)
            else:
                larger = self.data.new_empty(capacity, self.data.shape[1])
                larger[: len(self.data)] = self.data
                self.data = larger

    def _remap(self, capacity: int, size: int) -> None:
        if self._mapping is not None:
            length, self.data = len(self.data), self.data.new_empty(0, self.data.shape[1])
            try:
                self._mapping.resize(size)
                length = capacity
                return
            except BufferError:  # Something, such as a traceback, still holds a view: copy.
                pass
            finally:
                self.data = self._view(self._mapping, length)
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError, AttributeError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        larger = self._view(mapping, capacity)
        larger[: len(self.data)] = self.data
        self.data, self._mapping = larger, mapping

    def _view(self, mapping: mmap.mmap, length: int) -> Tensor:
        # Through NumPy, which unlike torch.frombuffer stops the mapping from moving under a view.
        flat = torch.from_numpy(np.frombuffer(mapping, np.uint8)).view(self.data.dtype)
        return flat[: length * self.data.shape[1]].view(length, self.data.shape[1])

    def get(self, places: Ints) -> Tensor:
        if self.array is None:
            return take_rows(self.data, places)
        return torch.from_numpy(kernels.take(self.array, places))

    def put(self, places: Ints, values: Tensor) -> None:
        """Overwrite distinct rows."""
        values = values.to(self.data)
        if not self.data.is_cpu:
            self.data.index_copy_(0, upload(torch.from_numpy(places), self.data.device), values)
        elif len(places):  # NumPy copies a row at a time, over twice as fast as index_copy_.
            _records(self.data).put(places, _records(values.contiguous()))


def _records(matrix: Tensor) -> NDArray[np.void]:
    flat = matrix.view(-1).view(torch.uint8).numpy()
    return flat.view(f"V{matrix.shape[1] * matrix.itemsize}")
