"""A whole table, as one trainer sees it: routes keys to shards, and decides what is global."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbdist.ps.pinned import upload
from nbdist.ps.tables.hashing import Ints, deduplicate, owners
from nbdist.ps.tables.links import LocalLink, ShardLink, Wait
from nbdist.ps.tables.scores import Cutoff, at_most, kth_lowest
from nbdist.ps.tables.shard import Reply, ShardStatus, TableShard
from nbdist.ps.tables.spec import Chunk, Spec, TableFullError, TableProgress
from nbdist.ps.wire import Method

_CHUNK_BYTES = 8 << 20
_LOOKUPS_PER_TRIM = 256


class Fetched(NamedTuple):
    """The ids that were asked for are ``keys[inverse]``."""

    keys: Ints
    rows: Tensor
    inverse: Ints


class _Routed(NamedTuple):
    """Keys that are grouped by shard, between ``bounds``."""

    keys: Ints
    inverse: Ints
    bounds: list[int]


class _Prefetched(NamedTuple):
    asked: tuple[bool, bytes]
    routed: _Routed
    waits: list[Wait]


class ShardedTable:
    """No method is collective: any trainer may call it alone, or all may make the same call."""

    def __init__(self, spec: Spec, links: Sequence[ShardLink], trainer: int = 0) -> None:
        self.spec, self.links, self.trainer = spec, tuple(links), trainer
        self.tick = 0
        """This trainer's lookups and upserts since its last step."""
        self.prefetched: list[_Prefetched] = []
        self.param_dtype: torch.dtype | None = None
        """In which a job's passes fetch rows, if that is not the stored dtype."""
        self.reduce_dtype = spec.dtype
        self.casting = False
        """Whether the next fetch is in a pass."""
        self._trim_due = False

    @classmethod
    def local(cls, spec: Spec, device: torch.device) -> "ShardedTable":
        return cls(spec, [LocalLink(spec, device)])

    # Messages

    def stepped(self) -> None:
        """A step was sent. Evicting takes round trips, so it waits for the table's next use."""
        self.tick, self._trim_due = 0, self._bound is not None

    def catch_up(self) -> None:
        """Do the last step's evictions, if they are still due."""
        if self._trim_due:
            self._trim_due = False
            try:
                self.trim()
            except BaseException:
                self._trim_due = True
                raise

    def ask_all(self, method: Method, **options: Any) -> list[Reply]:
        return [wait() for wait in self.call_all(method, **options)]

    def call_all(self, method: Method, **options: Any) -> list[Wait]:
        self.catch_up()
        return [link.call(method, **options) for link in self.links]

    def scatter(self, method: Method, keys: Ints, *columns: Tensor, **options: Any) -> list[Reply]:
        """`start_scatter`, and the replies."""
        return [wait() for wait in self.start_scatter(method, keys, *columns, **options)]

    def start_scatter(
        self,
        method: Method,
        keys: Ints,
        *columns: Tensor,
        everywhere: bool = False,
        wanted: bool = True,
        **options: Any,
    ) -> list[Wait]:
        """Send each shard its keys and their part of each column. Replies come if ``wanted``."""
        self.catch_up()
        order, bounds = self._by_shard(keys)
        if order is not None:
            keys, index = keys[order], torch.from_numpy(order)
            columns = tuple(c.index_select(0, upload(index, c.device)) for c in columns)
        parts = self._cut(bounds, (torch.from_numpy(keys), *columns), everywhere)
        if wanted:
            return [link.call(method, *part, **options) for link, part in parts]
        for link, part in parts:
            link.post(method, *part, **options)
        return []

    def _by_shard(self, keys: Ints) -> tuple[Ints | None, list[int]]:
        """The order that groups the keys by shard, None if they are so, and the groups' bounds."""
        if len(self.links) == 1:
            return None, [0, len(keys)]
        shards = owners(keys, len(self.links))
        bounds = [0, *np.bincount(shards, minlength=len(self.links)).cumsum().tolist()]
        grouped = not (shards[1:] < shards[:-1]).any()
        return None if grouped else np.argsort(shards, kind="stable"), bounds

    def _cut(
        self, bounds: list[int], tensors: Sequence[Tensor], everywhere: bool = False
    ) -> list[tuple[ShardLink, Sequence[Tensor]]]:
        if len(self.links) == 1:
            return [(self.links[0], tensors)] if bounds[1] or everywhere else []
        return [
            (link, tensors if stop - start == bounds[-1] else [t[start:stop] for t in tensors])
            for link, (start, stop) in zip(self.links, pairwise(bounds), strict=True)
            if start < stop or everywhere
        ]

    # Rows

    def fetch(self, ids: Ints, *, insert: bool, unique: bool) -> Fetched:
        return self.start_fetch(ids, insert=insert, unique=unique)()

    def start_fetch(self, ids: Ints, *, insert: bool, unique: bool) -> Callable[[], Fetched]:
        self.catch_up()
        dtype = self.param_dtype if self.casting else None
        early = self._take_prefetched(ids, unique) if dtype is self.param_dtype else None
        keys, inverse, bounds = early.routed if early else self._route(ids, unique)
        tensors, options = [torch.from_numpy(keys)], {}
        if insert:
            if self.spec.max_rows is not None:
                self._admit(keys if unique else deduplicate(keys)[0])
            self.tick += 1
            options["tick"] = self.tick
            if unique and self.spec.counts_uses:
                tensors.append(torch.from_numpy(np.bincount(inverse).astype(np.int64, copy=False)))
            if self.tick % _LOOKUPS_PER_TRIM == 0:  # No step may ever come.
                self._trim_due = self._bound is not None
        parts = self._cut(bounds, tensors)
        if early is None:
            method = TableShard.lookup if insert else TableShard.peek
            waits = [link.call(method, *part, dtype=dtype, **options) for link, part in parts]
        else:
            waits = [
                _refresh(link, part, wait(), options.get("tick"), dtype)
                for (link, part), wait in zip(parts, early.waits, strict=True)
            ]
        return lambda: Fetched(keys, self._join([wait()[0][0] for wait in waits], dtype), inverse)

    def prefetch(self, ids: Ints, unique: bool, features: int) -> None:
        """Peek now, which changes nothing. A fetch of the same ids then only refreshes the rows.

        Two batches may be under way, each of at most ``features`` lookups in this table.
        """
        while len(self.prefetched) >= 2 * features:
            for wait in self.prefetched.pop(0).waits:
                wait()  # so that its bytes are metered
        routed = self._route(ids, unique)
        parts = self._cut(routed.bounds, [torch.from_numpy(routed.keys)])
        waits = [link.call(TableShard.peek, *part, dtype=self.param_dtype) for link, part in parts]
        self.prefetched.append(_Prefetched((unique, ids.tobytes()), routed, waits))

    def _take_prefetched(self, ids: Ints, unique: bool) -> "_Prefetched | None":
        for number, early in enumerate(self.prefetched):
            if early.asked == (unique, ids.tobytes()):
                return self.prefetched.pop(number)
        return None

    def _route(self, ids: Ints, unique: bool) -> "_Routed":
        keys, inverse = deduplicate(ids) if unique else (ids.copy(), np.arange(len(ids)))
        order, bounds = self._by_shard(keys)
        if order is not None:
            position = np.empty_like(order)
            position[order] = np.arange(len(order))
            keys, inverse = keys[order], position[inverse]
        return _Routed(keys, inverse, bounds)

    def upsert(self, keys: Ints, rows: Tensor) -> None:
        self.catch_up()
        distinct, first = np.unique(keys[::-1], return_index=True)
        last = torch.from_numpy(len(keys) - 1 - first).to(rows.device)
        self._admit(distinct)
        self.tick += 1
        for start in range(0, len(distinct), self._chunk_rows):
            part = slice(start, start + self._chunk_rows)
            values = rows.index_select(0, last[part]).to(self.spec.dtype)
            self.scatter(TableShard.upsert, distinct[part], values, tick=self.tick)
        self.trim(once=False)

    def remove(self, keys: Ints) -> None:
        self.scatter(TableShard.remove, deduplicate(keys)[0])

    def statuses(self) -> list[ShardStatus]:
        return [status for _, status in self.ask_all(TableShard.status)]

    def sizes(self) -> list[int]:
        """Rows per shard, without those that `max_rows` is about to evict."""
        cutoff = self._cutoff(self._bound)
        if cutoff is None:
            return [status.size for status in self.statuses()]
        return [size for _, size in self.ask_all(TableShard.size_above, cutoff=cutoff)]

    def export(self) -> tuple[Tensor, Tensor]:
        """The keys that `sizes` counts, ascending, and their rows, on the CPU."""
        cutoff = self._cutoff(self._bound)
        whole = self.whole(slots=False)[1]
        if cutoff is None:
            return whole["keys"], whole["rows"]
        scores = [whole[name].numpy() for name in ("uses", "last_used", "keys") if name in whole]
        kept = torch.from_numpy(~at_most(scores, cutoff))
        return whole["keys"][kept], whole["rows"][kept]

    def _join(self, parts: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
        if not parts:
            return torch.empty(0, self.spec.dim, dtype=dtype or self.spec.dtype, device="cpu")
        return parts[0] if len(parts) == 1 else torch.cat([p.to(parts[0].device) for p in parts])

    # Eviction

    @property
    def _bound(self) -> int | None:
        return self.spec.max_rows if self.spec.evict else None

    def restrict(self, n: int, *, once: bool = True) -> None:
        """Keep the best ``n`` rows. With ``once``, all trainers' calls here count as one."""
        call = (self.tick, n) if once else None
        self.ask_all(TableShard.evict, cutoff=self._cutoff(n), call=call, trainer=self.trainer)

    def trim(self, *, once: bool = True) -> None:
        """Enforce ``max_rows``."""
        if self._bound is not None:
            self.restrict(self._bound, once=once)

    def _cutoff(self, n: int | None) -> Cutoff | None:
        """The highest score that is not among the best ``n``."""
        if n is None or (excess := sum(status.size for status in self.statuses()) - n) <= 0:
            return None
        replies = self.ask_all(TableShard.lowest, k=excess)
        # Another trainer may have evicted from some of the shards meanwhile.
        excess = min(excess, sum(size for _, size in replies) - n)
        if excess <= 0:
            return None
        columns = zip(*(tensors for tensors, _ in replies), strict=True)
        return kth_lowest([np.concatenate([t.cpu().numpy() for t in c]) for c in columns], excess)

    def _admit(self, distinct: Ints) -> None:
        limit = self.spec.max_rows
        if limit is None:
            return
        if len(distinct) > limit:
            raise TableFullError(
                f"One call uses {len(distinct):,} distinct keys, but the table has "
                f"max_rows={limit:,}. Raise max_rows, or use smaller batches."
            )
        if self.spec.evict is None:
            replies = self.scatter(TableShard.size_with, distinct, everywhere=True)
            if (size := sum(size for _, size in replies)) > limit:
                raise TableFullError(
                    f"The table would grow to {size:,} rows, past max_rows={limit:,}. Raise "
                    'max_rows, call restrict(n) or remove(keys), or build it with evict="lru".'
                )

    # Copying

    @property
    def _chunk_rows(self) -> int:
        return max(1, _CHUNK_BYTES // (self.spec.dim * self.spec.dtype.itemsize + 16))

    def progress(self) -> TableProgress:
        return max((status.progress for status in self.statuses()), key=lambda p: p.era)

    def chunks(self, part: int = 0, parts: int = 1, *, slots: bool = True) -> Iterator[Chunk]:
        """Part ``part`` of ``parts`` of the table, a few megabytes at a time."""
        length = max(1, self._chunk_rows // (1 + slots * len(self.progress().slots)))
        spans = [
            (link, start)
            for link, status in zip(self.links, self.statuses(), strict=True)
            for start in range(0, status.end, length)
        ]
        for link, start in spans[part::parts]:
            tensors, names = link.call(
                TableShard.dump, start=start, stop=start + length, slots=slots
            )()
            yield dict(zip(names, tensors, strict=True))

    def whole(self, *, slots: bool = True) -> tuple[TableProgress, Chunk]:
        """Everything, on the CPU and in the order of the keys."""
        progress = self.progress() if slots else TableProgress()
        names = progress.columns(self.spec)
        parts: dict[str, list[Tensor]] = {name: [] for name in names}
        for chunk in self.chunks(slots=slots):
            for name in names:
                parts[name].append(chunk[name].cpu())
        keys = np.concatenate([np.zeros(0, np.int64), *(part.numpy() for part in parts["keys"])])
        order = torch.from_numpy(np.unique(keys, return_index=True)[1])
        whole = {}
        for name in names:
            empty = self._join([]) if name == "rows" or name.startswith("slots.") else order[:0]
            whole[name] = torch.cat([empty, *parts.pop(name)]).index_select(0, order)
        return progress, whole

    def receive(self, token: Hashable, progress: TableProgress, chunks: Iterable[Chunk]) -> None:
        """Add to the contents that `install` will put in force. Trainers may share the work."""
        progress = _restored(progress)
        for chunk in chunks:
            names = [name for name in progress.columns(self.spec) if name in chunk]
            for start in range(0, len(chunk["keys"]), self._chunk_rows):
                keys, *columns = (chunk[name][start : start + self._chunk_rows] for name in names)
                options: dict[str, Any] = {"names": names, "token": token, "progress": progress}
                self.scatter(
                    TableShard.receive, keys.cpu().contiguous().numpy(), *columns, **options
                )

    def install(self, token: Hashable, progress: TableProgress) -> None:
        self.ask_all(TableShard.install, token=token, progress=_restored(progress))
        self.tick = 0

    def restore(self, progress: TableProgress, chunks: Iterable[Chunk]) -> None:
        """Replace the contents. If that fails, the old ones stay."""
        token = ("restore", self.trainer)
        self.ask_all(TableShard.discard, token=token)
        self.receive(token, progress, chunks)
        self.install(token, progress)


def _refresh(
    link: ShardLink,
    asked: Sequence[Tensor],
    early: Reply,
    tick: int | None,
    dtype: torch.dtype | None,
) -> Wait:
    """Ask for what has changed since the rows of ``early``, and lay it over them."""
    (rows,), version = early
    wait = link.call(TableShard.refresh, *asked, tick=tick, since=version, dtype=dtype)

    def patched() -> Reply:
        (changed, positions), _ = wait()
        return (rows.index_copy(0, positions.to(rows.device), changed),), None

    return patched


def _restored(progress: TableProgress) -> TableProgress:
    """Ticks start again after a restore, so the era moves on to keep later uses later."""
    return replace(progress, era=progress.era + 1)
