"""Reusable buffers, each holding the tensors of one message end to end.

The receiver gets views, not copies. A buffer's first byte says whether any of them is still alive,
so one in shared memory is given back without a message.
"""

import os
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor

from nbdist.ps.wire import DTYPES, Spec

ALIGNMENT = 64
_IDLE_SECONDS = 5.0
_LOOKS = 16


def lay_out(specs: Sequence[Spec]) -> tuple[list[int], int]:
    """Each tensor's offset in a buffer, and the buffer's size."""
    offsets, end = [], ALIGNMENT
    for spec in specs:
        offsets.append(end)
        end += -(-size_of(spec) // ALIGNMENT) * ALIGNMENT
    return offsets, end


def size_of(spec: Spec) -> int:
    return prod(spec[1]) * DTYPES[spec[0]].itemsize


def view(memory: np.ndarray, spec: Spec, offset: int) -> Tensor:
    """A tensor with a storage of its own, which keeps ``memory`` alive."""
    dtype, shape = DTYPES[spec[0]], spec[1]
    if not (count := prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)
    return flat if len(shape) == 1 else flat.view(shape)


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def lease(memory: np.ndarray, specs: Sequence[Spec], offsets: Sequence[int]) -> list[Tensor]:
    """The tensors in a busy buffer, which becomes free when they have all died."""
    return lease_revocably(memory, specs, offsets)[0]


def lease_revocably(
    memory: np.ndarray, specs: Sequence[Spec], offsets: Sequence[int]
) -> tuple[list[Tensor], Callable[[], object]]:
    """As `lease`, with a function that leaves it to another to free the buffer."""
    held = memory[:]
    freeing = weakref.finalize(held, _give_back, memory, os.getpid())
    freeing.atexit = False  # type: ignore[misc]
    tensors = [view(held, spec, offset) for spec, offset in zip(specs, offsets, strict=True)]
    return tensors, freeing.detach


def _give_back(memory: np.ndarray, pid: int) -> None:
    if pid == os.getpid():  # a forked child's copies of the tensors don't count
        memory[0] = 0


def private(size: int) -> np.ndarray:
    return torch.empty(size, dtype=torch.uint8, device="cpu").numpy()


@dataclass(eq=False)
class Buffer:
    memory: np.ndarray
    number: int
    used: float = 0.0


class Pool:
    """Buffers by size. Those that have lain idle for some seconds are dropped."""

    def __init__(self, allocate: Callable[[int], Buffer]) -> None:
        self._allocate = allocate
        self._by_size: dict[int, list[Buffer]] = {}
        self._swept = time.monotonic()
        self._cursors: dict[int, int] = {}

    def take(self, size: int) -> Buffer:
        """A buffer of at least ``size`` bytes, marked as busy."""
        grain = max(1 << size.bit_length() - 3, 4096)
        size = -(-size // grain) * grain
        now = time.monotonic()
        if now - self._swept > _IDLE_SECONDS:
            self.trim(now - _IDLE_SECONDS)
        buffer = self._find_free(size)
        if buffer is None:
            buffer = self._allocate(size)
            self._by_size.setdefault(size, []).append(buffer)
        buffer.memory[0], buffer.used = 1, now
        return buffer

    def _find_free(self, size: int) -> Buffer | None:
        """The first few, and then a few of the rest in turn: thousands may be busy at once."""
        buffers = self._by_size.get(size, [])
        for buffer in buffers[:_LOOKS]:
            if not buffer.memory[0]:
                return buffer
        for _ in range(min(_LOOKS, len(buffers) - _LOOKS)):
            self._cursors[size] = cursor = (self._cursors.get(size, 0) + 1) % len(buffers)
            if not buffers[cursor].memory[0]:
                return buffers[cursor]
        return None

    def trim(self, before: float = float("inf")) -> None:
        self._swept = time.monotonic()
        self._by_size = {
            size: kept
            for size, buffers in list(self._by_size.items())
            if (kept := [one for one in buffers if one.memory[0] or one.used > before])
        }
