"""Replay a trace against the job's window of gathered buckets, to count the gathers of a step.

This follows `nbdist.sharding.gather`, `unsharded` and `saved`. Prefetching is left
out: in a steady step it changes when a bucket is gathered, and never how often.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from nbdist.plan import Layout, Mesh, ParamInfo
from nbdist.planner import shards
from nbdist.planner.trace import Event
from nbdist.planner.work_share import WorkShare
from nbdist.sharding import buckets


@dataclass
class Gathers:
    buckets: list[tuple[ParamInfo, ...]]
    sizes: list[int]
    """The gathered bytes of each bucket."""
    fetches: Counter[tuple[int, str]] = field(default_factory=Counter)
    """How often each bucket is gathered in each phase."""
    wholes: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How often eager code has a tensor that a model axis cuts put together, in each phase."""

    @property
    def window(self) -> int:
        """The most gathered bytes that a trainer holds, with the bucket that is on its way."""
        return sum(sorted(self.sizes)[-buckets.WINDOW - 1 :])


def as_recorded(
    events: Sequence[Event], recorded: Collection[str], share: WorkShare
) -> Iterator[Event]:
    """The events as a program for model axes has them.

    Each fetches a tile once, and as late as it can: attention reads all its weights in one call,
    and a program takes those of the output projection only once it has used the others.
    """
    reads, waiting = Counter[tuple[str, str]](), []
    for event in events:
        if event.name in recorded and event.what == "read":
            if (event.name, event.phase, reads[event.name, event.phase]) in share.fetches:
                waiting.append(event)
            reads[event.name, event.phase] += 1
            continue
        due = len(waiting)
        if event.what == "save":
            layer = event.name.rpartition(".")[0]
            own = (i for i, one in enumerate(waiting) if one.name.rpartition(".")[0] == layer)
            due = max(own, default=-1) + 1
        yield from waiting[:due]
        del waiting[:due]
        if event.name not in share.copied:
            yield event
    yield from waiting


def replay(
    events: Sequence[Event],
    params: Sequence[ParamInfo],
    layouts: Mapping[str, Layout],
    mesh: Mesh,
    recorded: Collection[str],
) -> Gathers:
    """``recorded`` names the parameters that are read as tiles; eager code reads the others."""
    cuts = {name: shards.cutting(layout, mesh) for name, layout in layouts.items()}
    size = {
        info.name: shards.tile_elements(layouts[info.name], info.shape, mesh) * info.itemsize
        for info in params
        if info.name in cuts and cuts[info.name][0]
    }
    limit = buckets.sharded_bucket(sum(size.values()))
    runs = buckets.fill(
        (info for info in params if info.name in size),
        key=lambda info: (cuts[info.name][0], info.dtype),
        size=lambda info: size[info.name],
        limit=lambda info, first: limit,
    )
    result = Gathers(runs, [sum(size[info.name] for info in run) for run in runs])
    whole = {name for name, cut in cuts.items() if cut[1] and name not in recorded}
    trainer = _Trainer(result, whole, recorded)
    for event in events:
        if event.name in size or event.name in whole:
            getattr(trainer, event.what)(event)
    return result


class _Trainer:
    """A *copy* is one gathering of a bucket or a whole tensor. Copies are numbered."""

    def __init__(self, result: Gathers, whole: set[str], recorded: Collection[str]) -> None:
        self._result, self._whole, self._recorded = result, whole, recorded
        self._home = {info.name: i for i, run in enumerate(result.buckets) for info in run}
        self._evicts = len(result.buckets) > buckets.WINDOW
        self._copies = 0
        self._window: dict[int, int] = {}
        self._loans: dict[str, int] = {}
        self._last: dict[str, int] = {}
        self._kept: dict[int, str] = {}  # what autograd holds on to, by ticket

    def read(self, event: Event) -> None:
        name = event.name
        if name in self._recorded:
            self._last[name] = self._tile(event)
            return
        if name not in self._loans:
            self._loans[name] = self._assemble(event) if name in self._whole else self._tile(event)
        self._last[name] = self._loans[name]

    def save(self, event: Event) -> None:
        if not (self._evicts and self._last.get(event.name) in self._window.values()):
            self._kept[event.ticket] = event.name

    def unpack(self, event: Event) -> None:
        if self._kept.pop(event.ticket, None) is None:
            self._tile(event)

    def _tile(self, event: Event) -> int:
        bucket = self._home[event.name]
        copy = self._window.pop(bucket, None)
        if copy is None:
            while len(self._window) >= buckets.WINDOW:
                del self._window[next(iter(self._window))]
            copy = self._new_copy(event)
            self._result.fetches[bucket, event.phase] += 1
        self._window[bucket] = copy
        return copy

    def _assemble(self, event: Event) -> int:
        self._result.wholes[event.name, event.phase] += 1
        return self._new_copy(event)

    def _new_copy(self, event: Event) -> int:
        """Each gather first ends the loans that nothing holds."""
        held, live = event.held | set(self._kept.values()), self._window.values()
        self._loans = {n: copy for n, copy in self._loans.items() if n in held or copy in live}
        self._copies += 1
        return self._copies
