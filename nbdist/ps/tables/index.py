"""A hash index from int64 keys to places in a shard's arrays, probed a whole batch at a time."""

import numpy as np

from nbdist.ps.tables.hashing import Ints, mix
from nbdist.ps.tables.storage import grown

MAX_PLACES = 2**31 - 1

_EMPTY, _REMOVED = -1, -2
_BATCH = 1 << 17


class KeyIndex:
    """Open addressing with triangular probing, at most half full.

    Each round of a probe handles every key that is still unresolved, so a batch takes about a
    dozen rounds of NumPy calls. A key keeps its place until it is removed; freed places are handed
    out again before new ones.
    """

    def __init__(self) -> None:
        self.keys = np.zeros(16, np.int64)
        self.live = np.zeros(16, np.bool_)
        self.size = 0
        self.end = 0
        """One more than the highest place ever used."""
        self._free = np.zeros(0, np.int32)  # A stack; its height is end - size.
        self._buckets = np.full(32, _EMPTY, np.int32)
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
        self._claim(self._buckets, keys, places)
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
        self._buckets[buckets], self.live[places] = _REMOVED, False
        self.size -= len(places)
        return len(places)

    def _probe(self, keys: Ints) -> tuple[Ints, Ints]:
        buckets = _home(keys, len(self._buckets))
        places = self._buckets.take(buckets).astype(np.int64)
        pending = np.flatnonzero(self._taken_by_other(places, keys))
        stride = 0
        while len(pending):
            stride += 1
            buckets[pending] = tried = (buckets[pending] + stride) & (len(self._buckets) - 1)
            places[pending] = found = self._buckets.take(tried)
            pending = pending[self._taken_by_other(found, keys[pending])]
        return buckets, places

    def _taken_by_other(self, places: np.ndarray, keys: Ints) -> np.ndarray:
        return (places == _REMOVED) | ((places >= 0) & (self.keys.take(places) != keys))

    @staticmethod
    def _claim(table: np.ndarray, keys: Ints, places: Ints) -> None:
        buckets = _home(keys, len(table))
        stride = 0
        while len(places):
            vacant = table.take(buckets) < 0
            table[buckets[vacant]] = places[vacant]  # Of several that want a bucket, one wins.
            lost = table.take(buckets) != places
            stride += 1
            buckets, places = (buckets[lost] + stride) & (len(table) - 1), places[lost]

    def _rebuild(self, size: int) -> None:
        """Drop the marks of removed keys, and leave the index at most 3/8 full."""
        table = np.full(max(32, 1 << (size * 8 // 3).bit_length()), _EMPTY, np.int32)
        for start in range(0, self.end, _BATCH):
            places = start + np.flatnonzero(self.live[start : start + _BATCH])
            self._claim(table, self.keys[places], places)
        self._buckets, self._filled = table, self.size


def _home(keys: Ints, buckets: int) -> Ints:
    return (mix(keys) >> np.uint64(65 - buckets.bit_length())).view(np.int64)
