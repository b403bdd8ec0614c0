"""The contents of one shard: keys, rows, optimizer slots and scores, which come and go together."""

import secrets
from collections import deque

import numpy as np
import psutil
import torch
from torch import Tensor

from nbdist.ps.pinned import upload
from nbdist.ps.tables.hashing import Ints, deduplicate, initial_rows
from nbdist.ps.tables.index import MAX_PLACES, KeyIndex
from nbdist.ps.tables.rules import RowOptimizer
from nbdist.ps.tables.scores import Scores
from nbdist.ps.tables.spec import Chunk, Spec, TableFullError, TableProgress
from nbdist.ps.tables.storage import Matrix

Version = tuple[int, int]
"""Which `Rows`, and after how many writes."""

_TICK_BITS = 30
_WRITES_KEPT = 8
_REMEDY = "Set max_rows, call restrict(n), or spread the table over more servers."


class Rows:
    """Rows and slots are on ``device``; the index and the scores are always on the host.

    A *tick* counts a trainer's lookups since its last step. With the era it dates a use, the same
    on every shard and whichever trainer's request arrives first.
    """

    def __init__(self, spec: Spec, device: torch.device, progress: TableProgress) -> None:
        self.spec, self.device, self.progress = spec, device, progress
        self.index = KeyIndex()
        self.scores = Scores(self.index, spec.counts_uses)
        self.values = Matrix(spec.dim, spec.dtype, device)
        self.slots = {name: Matrix(spec.dim, spec.dtype, device) for name in progress.slots}
        self._capacity = 0
        # Keys and their places, until a row is removed: an update often has the lookup's keys.
        self._last_use: tuple[Ints, Ints] | None = None
        self._id, self._writes = secrets.randbits(62), 0
        self._written: deque[Ints] = deque(maxlen=_WRITES_KEPT)

    @property
    def version(self) -> Version:
        return self._id, self._writes

    def changed(self, keys: Ints, since: Version) -> Ints:
        """The positions in ``keys`` of the rows that may have changed."""
        writes = self._writes - since[1]
        if since[0] != self._id or writes > len(self._written):
            return np.arange(len(keys))
        recent = list(self._written)[len(self._written) - writes :]
        distinct, inverse = deduplicate(np.concatenate([keys, *recent]))
        is_written = np.zeros(len(distinct), np.bool_)
        is_written[inverse[len(keys) :]] = True
        return np.flatnonzero(is_written[inverse[: len(keys)]])

    def memory(self) -> dict[str, int]:
        """Bytes by kind. Freed rows count: they are kept for reuse."""
        matrix = self.index.end * self.spec.dim * self.spec.dtype.itemsize
        bookkeeping = self.index.nbytes + self.scores.nbytes
        return {"parameter": matrix + bookkeeping, "optimizer": matrix * len(self.slots)}

    def peek(self, keys: Ints) -> Tensor:
        """The rows of ``keys``, or what they would start as, changing nothing."""
        places = self.index.find(keys)
        missing = np.flatnonzero(places < 0)
        if len(missing) == len(keys):
            return self._initial(keys)
        rows = self.values.get(np.maximum(places, 0))
        if len(missing):
            rows[self._on_device(missing)] = self._initial(keys[missing])
        return rows

    def use(self, keys: Ints, tick: int, uses: Ints | int) -> Ints:
        """The places of ``keys``, which are inserted where they are new, and scored."""
        places = self._ensure(keys, tick)
        self.scores.touch(places, self._time(tick), uses)
        self._last_use = keys.copy(), places
        return places

    def upsert(self, keys: Ints, rows: Tensor, tick: int) -> None:
        """Set distinct rows. Those that exist keep their slots and their count of uses."""
        self._note_write(keys)
        places = self.index.find(keys)
        missing = places < 0
        places[missing] = self._add(keys[missing], tick)
        self.values.put(places, rows)
        self.scores.touch(places, self._time(tick), 0)

    def remove(self, keys: Ints) -> None:
        self._last_use = None
        self._note_write(keys)
        self.index.remove(keys)

    def update(self, keys: Ints, grad: Tensor, scale: float, rule: RowOptimizer) -> None:
        """One optimizer step. A row that was dropped since its lookup starts afresh."""
        self._prepare(rule)
        steps = self.progress.steps + 1
        if len(keys):
            last = self._last_use
            if last is not None and last[0].tobytes() == keys.tobytes():
                places = last[1]
            else:
                places = self._ensure(keys, 0)
            self._note_write(keys)
            rule.apply(self.values, self.slots, places, upload(grad, self.device), scale, steps)
        self.progress = self.progress.stepped()

    def dump(self, start: int, stop: int, slots: bool) -> Chunk:
        """Whatever is stored at places ``start`` to ``stop``."""
        places = start + np.flatnonzero(self.index.live[start:stop])
        arrays = {"keys": self.index.keys, "last_used": self.scores.last_used}
        if self.scores.uses is not None:
            arrays["uses"] = self.scores.uses
        chunk = {name: torch.from_numpy(array.take(places)) for name, array in arrays.items()}
        chunk["rows"] = self.values.get(places)
        if slots:
            chunk |= {f"slots.{name}": slot.get(places) for name, slot in self.slots.items()}
        return chunk

    def load(self, chunk: Chunk) -> None:
        """Take in another table's `dump`."""
        keys = chunk["keys"].numpy()
        places = self.index.find(keys)
        missing = places < 0
        self._reserve(int(missing.sum()))
        places[missing] = self.index.add(keys[missing])
        uses = chunk["uses"].numpy() if "uses" in chunk else 0
        self.scores.set(places, chunk["last_used"].numpy(), uses)
        self.values.put(places, chunk["rows"])
        for name, slot in self.slots.items():
            slot.put(places, chunk[f"slots.{name}"])

    def _note_write(self, keys: Ints) -> None:
        self._writes += 1
        self._written.append(keys.copy())

    def _ensure(self, keys: Ints, tick: int) -> Ints:
        places = self.index.find(keys)
        missing = (places < 0).nonzero()[0]
        if len(missing):
            new, inverse = deduplicate(keys[missing])
            rows = self._initial(new)
            added = self._add(new, tick)
            self.values.put(added, rows)
            places[missing] = added[inverse]
        return places

    def _add(self, keys: Ints, tick: int) -> Ints:
        self._reserve(len(keys))
        places = self.index.add(keys)
        self.scores.set(places, self._time(tick), 0)
        for name, slot in self.slots.items():
            start = self.progress.accumulator if name == "sum" else 0
            slot.data.index_fill_(0, self._on_device(places), start)
        return places

    def _reserve(self, more: int) -> None:
        needed = self.index.size + more
        if needed <= self._capacity:
            return
        if needed > MAX_PLACES:
            raise TableFullError(f"A shard holds at most {MAX_PLACES:,} rows. {_REMEDY}")
        capacity = min(max(needed, self._capacity * 5 // 4, 64), MAX_PLACES)
        self._allocate([self.values, *self.slots.values()], capacity)
        self.index.reserve(capacity)
        self.scores.reserve(capacity)
        self._capacity = capacity

    def _allocate(self, matrices: list[Matrix], capacity: int) -> None:
        row = self.spec.dim * self.spec.dtype.itemsize
        size = sum(capacity - len(matrix.data) for matrix in matrices) * row
        try:
            # The kernel grants any mapping, and kills the process later: look before growing.
            if self.device.type == "cpu" and size > psutil.virtual_memory().available:
                raise MemoryError
            for matrix in matrices:
                matrix.reserve(capacity)
        except (MemoryError, OSError, torch.OutOfMemoryError) as error:
            raise TableFullError(
                f"A table shard with {self.index.size:,} rows needs {size / 2**20:,.1f} MiB more "
                f"memory than {self.device} can give. {_REMEDY}"
            ) from error

    def _prepare(self, rule: RowOptimizer) -> None:
        """Make the slots that ``rule`` needs. Another kind of optimizer starts from nothing."""
        same = rule.family == self.progress.family
        if same and self.slots.keys() >= rule.slots.keys():
            return
        kept = self.slots if same else {}
        spec = self.spec
        new = {n: Matrix(spec.dim, spec.dtype, self.device) for n in rule.slots if n not in kept}
        self._allocate(list(new.values()), self._capacity)
        for name, slot in new.items():
            slot.data[: self.index.end] = rule.slots[name]
        self.slots = kept | new
        steps = self.progress.steps if same else 0
        self.progress = TableProgress(
            steps, self.progress.era, rule.family, tuple(self.slots), rule.accumulator
        )

    def _time(self, tick: int) -> int:
        return self.progress.era << _TICK_BITS | min(tick, (1 << _TICK_BITS) - 1)

    def _initial(self, keys: Ints) -> Tensor:
        spec = self.spec
        rows = initial_rows(keys, spec.dim, spec.seed, spec.init_std)
        return upload(rows.to(spec.dtype), self.device)

    def _on_device(self, places: Ints) -> Tensor:
        return upload(torch.from_numpy(places), self.device)
