"""One shard as its callers see it, in this process or on a server."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbdist.ps.pinned import upload
from nbdist.ps.tables.gradient import RowGradient, summed
from nbdist.ps.tables.rows import Rows, Version
from nbdist.ps.tables.rules import RowOptimizer
from nbdist.ps.tables.scores import Cutoff
from nbdist.ps.tables.spec import Spec, TableProgress
from nbdist.ps.tables.storage import as_array, as_dtype

Reply = tuple[Sequence[Tensor], Any]
"""Tensors, and a little plain data."""

Stream = tuple[int, int]
"""Whose gradients add up: (generation, trainer), where trainer -1 is all of them together."""

Terms = tuple[tuple[tuple[int, int], float], ...]
"""A gradient as a weighted sum of pushes, each named by (backward pass, rewrite)."""

_NOTHING: Reply = ((), None)


class ShardStatus(NamedTuple):
    size: int
    end: int
    progress: TableProgress


class TableShard:
    """Each call is atomic, and none waits for another trainer.

    A push is never changed once staged. Trainers say which weighted sum of pushes they mean when
    they ask for a norm or commit, so clipping and ``zero_grad`` need no message, and a trainer
    that runs ahead can't disturb one that is still reading.
    """

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self.rows = Rows(spec, device, TableProgress())
        self._lock = threading.Lock()
        self._staged: dict[Stream, dict[tuple[int, int], dict[int, RowGradient]]] = {}
        self._committed: dict[Stream, int] = {}
        self._evictions: dict[Hashable, set[int]] = {}
        self._incoming: dict[Hashable, Rows] = {}

    def handle(self, method: str, tensors: Sequence[Tensor], options: dict[str, Any]) -> Reply:
        with self._lock:
            reply: Reply | None = getattr(self, method)(*tensors, **options)
        return reply or _NOTHING

    # Rows

    def status(self) -> Reply:
        return (), ShardStatus(self.rows.index.size, self.rows.index.end, self.rows.progress)

    def peek(self, keys: Tensor, *, dtype: torch.dtype | None = None) -> Reply:
        return (as_dtype(self.rows.peek(as_array(keys)), dtype),), self.rows.version

    def lookup(
        self,
        keys: Tensor,
        uses: Tensor | None = None,
        *,
        tick: int,
        dtype: torch.dtype | None = None,
    ) -> Reply:
        places = self.rows.use(as_array(keys), tick, 1 if uses is None else as_array(uses))
        return (as_dtype(self.rows.values.get(places), dtype),), None

    def refresh(
        self,
        keys: Tensor,
        uses: Tensor | None = None,
        *,
        tick: int | None,
        since: Version,
        dtype: torch.dtype | None = None,
    ) -> Reply:
        """A `lookup`, or with no ``tick`` a `peek`, for a caller that has the rows as of ``since``.

        It gives only the rows that have changed, and their positions.
        """
        wanted = as_array(keys)
        changed = self.rows.changed(wanted, since)
        if tick is None:
            rows = self.rows.peek(wanted[changed])
        else:
            places = self.rows.use(wanted, tick, 1 if uses is None else as_array(uses))
            rows = self.rows.values.get(places[changed])
        return (as_dtype(rows, dtype), torch.from_numpy(changed)), None

    def size_with(self, keys: Tensor) -> Reply:
        index = self.rows.index
        return (), index.size + int(np.count_nonzero(index.find(as_array(keys)) < 0))

    def upsert(self, keys: Tensor, rows: Tensor, *, tick: int) -> None:
        self.rows.upsert(as_array(keys), rows, tick)

    def remove(self, keys: Tensor) -> None:
        self.rows.remove(as_array(keys))

    # Eviction

    def lowest(self, *, k: int) -> Reply:
        scores = self.rows.scores
        return [torch.from_numpy(c) for c in scores.columns(scores.lowest(k))], self.rows.index.size

    def size_above(self, *, cutoff: Cutoff) -> Reply:
        return (), self.rows.index.size - len(self.rows.scores.below(cutoff))

    def evict(self, *, cutoff: Cutoff | None, call: Hashable, trainer: int) -> None:
        """Evict, unless another trainer made this ``call`` and may have looked rows up since."""
        callers = self._evictions.pop(call, set())
        repeated = bool(callers) and trainer not in callers
        if call is not None:
            self._evictions[call] = (callers if repeated else set()) | {trainer}
        if len(self._evictions) > 256:
            del self._evictions[next(iter(self._evictions))]
        if cutoff is not None and not repeated:
            self.rows.remove(self.rows.index.keys[self.rows.scores.below(cutoff)])

    # Gradients

    def push(
        self,
        keys: Tensor,
        values: Tensor,
        *,
        distinct: bool,
        stream: Stream,
        name: tuple[int, int],
        source: int,
        oldest: int,
    ) -> None:
        """Stage a gradient, and forget those of backward passes before ``oldest``."""
        for past in [other for other in self._staged if other[0] < stream[0]]:
            del self._staged[past]
        pushes = self._staged.setdefault(stream, {})
        for stale in [other for other in pushes if other[0] < oldest]:
            del pushes[stale]
        values = as_dtype(upload(values, self.rows.device), self.rows.spec.dtype)
        gradient = RowGradient(as_array(keys), values, distinct)
        pushes.setdefault(name, {})[source] = gradient

    def norm(self, *, stream: Stream, terms: Terms, order: float) -> Reply:
        gradient, scale = self._total(stream, terms)
        if not len(gradient.keys):
            return (), 0.0
        norm = torch.linalg.vector_norm(gradient.values, order, dtype=torch.float64)
        return (), norm.item() * abs(scale)

    def gradient(self, *, stream: Stream, terms: Terms) -> Reply:
        gradient, scale = self._total(stream, terms)
        return (torch.from_numpy(gradient.keys), gradient.values * scale), None

    def commit(self, *, stream: Stream, terms: Terms, rule: RowOptimizer, number: int) -> None:
        """Apply a gradient. Of the trainers that share a stream, the first to commit decides."""
        if number > self._committed.get(stream, -1):
            gradient, scale = self._total(stream, terms)
            self._update(gradient, scale, rule)
            self._committed[stream] = number

    def has_committed(self, *, stream: Stream, number: int) -> Reply:
        return (), self._committed.get(stream, -1) >= number

    def update(self, keys: Tensor, values: Tensor, *, scale: float, rule: RowOptimizer) -> None:
        """Apply the gradient of distinct keys at once, as a local table does."""
        self._update(RowGradient(as_array(keys), values, True), scale, rule)

    def _update(self, gradient: RowGradient, scale: float, rule: RowOptimizer) -> None:
        self.rows.update(gradient.keys, gradient.values, scale, rule)
        self._evictions.clear()

    def _total(self, stream: Stream, terms: Terms) -> tuple[RowGradient, float]:
        parts = []
        for name, weight in terms:
            if sources := self._staged.get(stream, {}).get(name):
                total = summed([sources[source] for source in sorted(sources)])
                self._staged[stream][name] = {-1: total}
                parts.append((total, weight))
        if len(parts) == 1:
            return parts[0]
        spec = self.rows.spec
        nothing = RowGradient.empty(spec.dim, spec.dtype, self.rows.device)
        return summed([nothing, *(part.scaled(weight) for part, weight in parts)]), 1.0

    # Copying a table: new contents are built beside the old, and then take their place at once.

    def dump(self, *, start: int, stop: int, slots: bool) -> Reply:
        chunk = self.rows.dump(start, stop, slots)
        return list(chunk.values()), tuple(chunk)

    def map_rows(self, *, function: Callable[..., Any], args: Sequence[Any]) -> Reply:
        """Run ``function(rows, *args)`` where the rows are, while nothing changes them."""
        return (), function(self.rows, *args)

    def receive(
        self, *tensors: Tensor, names: Sequence[str], token: Hashable, progress: TableProgress
    ) -> None:
        if token not in self._incoming:
            self._incoming[token] = Rows(self.rows.spec, self.rows.device, progress)
        chunk = dict(zip(names, tensors, strict=True))
        self._incoming[token].load({n: t if t.ndim == 2 else t.cpu() for n, t in chunk.items()})

    def install(self, *, token: Hashable, progress: TableProgress) -> None:
        empty = Rows(self.rows.spec, self.rows.device, progress)
        self.rows = self._incoming.pop(token, empty)
        self._evictions.clear()

    def discard(self, *, token: Hashable) -> None:
        self._incoming.pop(token, None)
