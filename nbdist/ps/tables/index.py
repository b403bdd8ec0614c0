"""A hash index from int64 keys to places in a shard's arrays."""

import numpy as np

from nbdist.ps.tables import kernels
from nbdist.ps.tables.hashing import Ints
from nbdist.ps.tables.kernels import EMPTY, REMOVED
from nbdist.ps.tables.storage import grown

MAX_PLACES = 2**31 - 1

_BATCH = 1 << 17


class KeyIndex:
    """Open addressing with linear probing, at most half full.

    A key keeps its place until it is removed; freed places are handed out again before new ones.
    """

    def __init__(self) -> None:
        self.keys = np.zeros(16, np.int64)
        self.live = np.zeros(16, np.bool_)
        self.size = 0
        self.end = 0
        """One more than the highest place ever used."""
        self._free = np.zeros(0, np.int32)  # A stack; its height is end - size.
        self._buckets = np.full(32, EMPTY, np.int32)
        self._filled = 0  # At least the number of buckets that are not empty.

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.keys, self.live, self._free, self._buckets))

    def reserve(self, capacity: int) -> None:
        self.keys, self.live = grown(self.keys, capacity), grown(self.live, capacity)

    def find(self, keys: Ints) -> Ints:
        """The place of each key, or -1."""
        return self._probe(keys)[1]

    def add(self, keys: Ints) -> Ints:
        """Give places to distinct keys that have none. The capacity must have been reserved."""
        if 2 * (self._filled + len(keys)) > len(self._buckets):
            self._rebuild(self.size + len(keys))
        height = self.end - self.size
        reused = min(height, len(keys))
        fresh = np.arange(self.end, self.end + len(keys) - reused, dtype=np.int64)
        places = np.concatenate([self._free[height - reused : height], fresh])
        self.keys[places], self.live[places] = keys, True
        kernels.claim(self._buckets, self.keys[places], places)
        self.end += len(fresh)
        self.size += len(keys)
        self._filled += len(keys)
        return places

    def remove(self, keys: Ints) -> int:
        """Free the places of those distinct keys that have one, and count them."""
        buckets, places = self._probe(keys)
        buckets, places = buckets[places >= 0], places[places >= 0]
        height = self.end - self.size
        if height + len(places) > len(self._free):
            self._free = grown(self._free, max(height + len(places), 2 * height))
        self._free[height : height + len(places)] = places
        self._buckets[buckets], self.live[places] = REMOVED, False
        self.size -= len(places)
        return len(places)

    def _probe(self, keys: Ints) -> tuple[Ints, Ints]:
        return kernels.probe(self._buckets, self.keys, np.ascontiguousarray(keys))

    def _rebuild(self, size: int) -> None:
        """Drop the marks of removed keys, and leave the index at most 3/8 full."""
        table = np.full(max(32, 1 << (size * 8 // 3).bit_length()), EMPTY, np.int32)
        for start in range(0, self.end, _BATCH):
            places = start + np.flatnonzero(self.live[start : start + _BATCH])
            kernels.claim(table, self.keys[places], places)
        self._buckets, self._filled = table, self.size
