"""Gather parameters that are sharded on data axes: a bucket at a time, and one bucket ahead."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nbdist import comm
from nbdist.sharding import buckets, coordinator
from nbdist.sharding.flat import FlatLayout, data_axes, tile_shape
from nbdist.sharding.store import Slot

if TYPE_CHECKING:
    from nbdist.sharding.mesh_store import MeshStore


@dataclass
class _Arrival:
    work: comm.Work
    flat: Tensor


@dataclass
class _Forecast:
    """Expects a pass to need buckets in the order in which the one before it did."""

    previous: list[tuple[int, str]] = field(default_factory=list)
    current: list[tuple[int, str]] = field(default_factory=list)
    on_course: bool = False

    def restart(self) -> None:
        self.previous, self.current, self.on_course = self.current, [], True

    def after(self, need: tuple[int, str]) -> list[tuple[int, str]]:
        position = len(self.current)
        self.current.append(need)
        self.on_course &= self.previous[position : position + 1] == [need]
        return self.previous[position + 1 : position + 2] if self.on_course else []


def gathered_bytes(slot: Slot, store: MeshStore) -> int:
    """The size of rank 0's tile, by which all trainers fill the same buckets."""
    return prod(tile_shape(slot, store.mesh, 0)) * slot.info.itemsize


class Gatherer:
    """Keeps the last `buckets.WINDOW` buckets that were used, until the next step."""

    def __init__(self, store: MeshStore) -> None:
        self._store = store
        mesh = store.mesh
        slots = [slot for slot in store.slots if data_axes(slot, mesh)]
        self.limit = buckets.sharded_bucket(sum(gathered_bytes(slot, store) for slot in slots))
        runs = buckets.fill(
            slots,
            key=lambda slot: (data_axes(slot, mesh), slot.info.dtype, slot.param.device.type),
            size=lambda slot: gathered_bytes(slot, store),
            limit=lambda slot, first: self.limit,
        )
        self._buckets = [FlatLayout(run, mesh, store.rank, "gather") for run in runs]
        self._labels = [
            {phase: bucket.label("parameter", phase) for phase in ("forward", "backward", "other")}
            for bucket in self._buckets
        ]
        self._home = {slot: index for index, run in enumerate(runs) for slot in run}
        self._arriving: dict[int, _Arrival] = {}
        self._window: dict[int, dict[Slot, Tensor]] = {}
        self._forecasts = {True: _Forecast(), False: _Forecast()}
        self._forecast = self._forecasts[True]
        self.owners: dict[int, Slot] = {}
        """The slot of each tile in the window, by the address of its memory."""

    @property
    def evicts(self) -> bool:
        return len(self._buckets) > buckets.WINDOW

    def covers(self, slot: Slot) -> bool:
        return slot in self._home

    def start_pass(self) -> None:
        self._forecast = self._forecasts[torch.is_grad_enabled()]
        self._forecast.restart()

    def state(self) -> object:
        """All that decides when this trainer next asks for a gather."""
        return list(self._window), list(self._arriving), self._forecast.previous

    def start_afresh(self) -> None:
        self.clear()
        self._forecast.previous = []

    def tile(self, slot: Slot) -> Tensor:
        index = self._home[slot]
        tiles = self._window.pop(index, None)
        if tiles is None:
            with torch.inference_mode(False), torch.no_grad():
                tiles = self._fetch(index, slot)
        self._window[index] = tiles
        return tiles[slot]

    def serve(self, request: coordinator.Request) -> None:
        self._store.job.unsharded.write_back(quick=True)
        for index, phase in request.args:
            bucket = self._buckets[index]
            shards = [self._store.shards[slot].value.reshape(-1) for slot in bucket.slots]
            own = shards[0] if len(shards) == 1 else torch.cat(shards)
            flat = own.new_empty(sum(bucket.sizes))
            work = bucket.group.all_gather(flat, own, bucket.sizes, self._labels[index][phase])
            if request.mine:
                self._arriving[index] = _Arrival(work, flat)
            else:
                work.wait()

    def forget(self, slot: Slot) -> None:
        """The slot's shard is about to change."""
        if (index := self._home.get(slot)) is not None:
            self._evict(index)

    def clear(self) -> None:
        for index in [*self._window, *self._arriving]:
            self._evict(index)

    def _fetch(self, index: int, slot: Slot) -> dict[Slot, Tensor]:
        job = self._store.job
        job.unsharded.write_back(quick=True)
        while len(self._window) >= buckets.WINDOW:
            self._evict(next(iter(self._window)))
        job.unsharded.sweep()
        phase = job.forward.phase
        need = (index, phase or "other")
        wanted = [need, *(self._forecast.after(need) if phase else ())]
        for stray in self._arriving.keys() - {index for index, _ in wanted}:
            self._evict(stray)
        if missing := [w for w in wanted if w[0] not in self._arriving | self._window]:
            what = f"gathering {slot.name}"
            coordinator.ask(
                job.uid, "gather", *missing, priority=coordinator.Priority.VALUE, what=what
            )
        arrival, bucket = self._arriving.pop(index), self._buckets[index]
        arrival.work.wait()
        tiles = dict(zip(bucket.slots, bucket.unpack(arrival.flat), strict=True))
        self.owners.update((tile.data_ptr(), s) for s, tile in tiles.items() if tile.numel())
        return tiles

    def _evict(self, index: int) -> None:
        if (arrival := self._arriving.pop(index, None)) is not None:
            arrival.work.wait()  # it reads the shards
        for tile in self._window.pop(index, {}).values():
            self.owners.pop(tile.data_ptr(), None)
