"""How recently and how often each row was used, and which rows therefore go first.

A row's *score* is (last use, key), or (uses, last use, key) under "lfu", compared as a tuple. No
two rows tie, and nothing in a score depends on the shard, so one *cutoff* holds for all shards.
"""

from collections.abc import Sequence

import numpy as np

from nbdist.ps.tables import kernels
from nbdist.ps.tables.hashing import Ints
from nbdist.ps.tables.index import KeyIndex
from nbdist.ps.tables.storage import grown

Cutoff = tuple[int, ...]


def kth_lowest(columns: Sequence[Ints], k: int) -> Cutoff:
    """The ``k``-th lowest score, counted from 1, in linear time."""
    cutoff = []
    rest = list(columns)
    while rest:
        column = rest.pop(0)
        value = np.partition(column, k - 1)[k - 1]
        k -= int(np.count_nonzero(column < value))
        tied = np.flatnonzero(column == value)
        rest = [other[tied] for other in rest]
        cutoff.append(int(value))
    return tuple(cutoff)


def at_most(columns: Sequence[Ints], cutoff: Cutoff) -> np.ndarray:
    """Which scores are at or below the cutoff."""
    mask = columns[-1] <= cutoff[-1]
    for column, value in zip(columns[-2::-1], cutoff[-2::-1], strict=True):
        mask = (column < value) | ((column == value) & mask)
    return mask


class Scores:
    """The scores of one shard.

    A full table evicts at every step, so scanning it each time would dominate. A *pool* holds all
    rows at or below some bound, enough for many evictions. Use only raises a score, so the pool
    stays complete as long as new rows join it.
    """

    def __init__(self, index: KeyIndex, count_uses: bool) -> None:
        self._index = index
        self.last_used = np.zeros(0, np.int64)
        self.uses = np.zeros(0, np.int64) if count_uses else None
        self._bound: Cutoff | None = None
        self._pool = np.zeros(0, np.int64)
        self._newcomers: list[Ints] = []

    @property
    def nbytes(self) -> int:
        return self.last_used.nbytes * (1 if self.uses is None else 2) + self._pool.nbytes

    def reserve(self, capacity: int) -> None:
        self.last_used = grown(self.last_used, capacity)
        if self.uses is not None:
            self.uses = grown(self.uses, capacity)

    def set(self, places: Ints, last_used: Ints | int, uses: Ints | int) -> None:
        self.last_used[places] = last_used
        if self.uses is not None:
            self.uses[places] = uses
        if len(self._newcomers) > 1024:  # Nobody is evicting any more.
            self._bound, self._newcomers = None, []
        if self._bound is not None:
            self._newcomers.append(places[at_most(self.columns(places), self._bound)])

    def touch(self, places: Ints, time: int, uses: Ints | int) -> None:
        kernels.touch(self.last_used, places, time)
        if self.uses is not None:
            np.add.at(self.uses, places, uses)

    def columns(self, places: Ints) -> list[Ints]:
        arrays = (self.uses, self.last_used, self._index.keys)
        return [array.take(places) for array in arrays if array is not None]

    def lowest(self, k: int) -> Ints:
        """The places of the ``k`` lowest scores, or of all if there are fewer."""
        k = min(k, self._index.size)
        if k == 0:
            return np.zeros(0, np.int64)
        if self._bound is not None:
            self._pool = self.below(self._bound)
        if self._bound is None or len(self._pool) < k:
            places = np.flatnonzero(self._index.live)
            columns = self.columns(places)
            self._bound = kth_lowest(columns, min(len(places), max(8 * k, len(places) // 256)))
            self._pool, self._newcomers = places[at_most(columns, self._bound)], []
        columns = self.columns(self._pool)
        return self._pool[at_most(columns, kth_lowest(columns, k))]

    def below(self, cutoff: Cutoff) -> Ints:
        """The places of the scores at or below ``cutoff``."""
        if self._bound is None or cutoff > self._bound:
            places = np.flatnonzero(self._index.live)
        else:
            if any(len(places) for places in self._newcomers):
                merged = np.sort(np.concatenate([self._pool, *self._newcomers]))
                self._pool = merged[np.diff(merged, prepend=-1) > 0]
            self._newcomers = []
            places = self._pool[self._index.live.take(self._pool)]
        return places[at_most(self.columns(places), cutoff)]
