"""Average the gradients of parameters on the mesh, in buckets that overlap backward.

A gradient comes in one of two ways. Eager code gives a whole one for this trainer's *own* rows. A
compiled program gives a tile that is *joined*: summed over the model group already. Own gradients
are averaged over the model axes; then all are averaged over the data axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nbdist import comm
from nbdist.sharding import buckets
from nbdist.sharding.flat import FlatLayout, data_axes, layout_of, tile_shape
from nbdist.sharding.gather import gathered_bytes
from nbdist.sharding.reshard import cut
from nbdist.sharding.sparse import average_sparse
from nbdist.sharding.store import Slot
from nbdist.traffic import Label

if TYPE_CHECKING:
    from nbdist.sharding.mesh_store import MeshStore


def mask_of(slots: Sequence[Slot]) -> int:
    return sum(1 << slot.index for slot in slots)


def accumulate(grads: dict[Slot, Tensor], slot: Slot, grad: Tensor) -> None:
    grads[slot] = grads[slot].add_(grad) if slot in grads else grad


@dataclass
class _Flight:
    work: comm.Work | None
    result: Tensor


class _Bucket:
    """Reduce-scatters along the data axes that shard its slots, and all-reduces along the rest."""

    def __init__(self, slots: Sequence[Slot], store: MeshStore) -> None:
        mesh = store.mesh
        sharded = data_axes(slots[0], mesh)
        self.slots, self.mask = slots, mask_of(slots)
        self.plain = store.is_plain(slots[0])
        self.pieces = FlatLayout(slots, mesh, store.rank, "gradient") if sharded else None
        rest = [axis for axis in mesh.data if axis not in sharded]
        self.replicas = comm.group(mesh.peers(store.rank, rest), "gradient")
        self.shapes = [tile_shape(slot, mesh, store.rank) for slot in slots]
        self.scatter_label = self.pieces.label("gradient", "backward") if self.pieces else None
        local = [store.local(slot) for slot in slots]
        self.local_shapes = [tensor.shape for tensor in local]
        self.counts = [tensor.numel() for tensor in local]
        sizes = tuple((slot.name, t.nbytes) for slot, t in zip(slots, local, strict=True))
        self.label = Label("gradient", "backward", sizes)


class Reducer:
    """The gradients of one mesh store between backward and their reduction."""

    def __init__(self, store: MeshStore) -> None:
        self._store = store
        mesh = store.mesh
        self._replicas = mesh.count(mesh.data)
        self._model = comm.group(mesh.peers(store.rank, mesh.model), "gradient")
        self._sparse = [slot for slot in store.slots if slot.info.kind == "sparse"]
        self._dense = mask_of([slot for slot in store.slots if slot.info.kind != "sparse"])
        self.pending: dict[Slot, Tensor] = {}
        """Tiles of sharded slots, not yet averaged over the data axes."""
        self.own: dict[Slot, Tensor] = {}
        """Whole gradients of sharded slots, not yet averaged over the model axes."""
        self._order: dict[Slot, None] = {}
        self._seen = 0
        self._buckets: list[_Bucket] = []
        self._flights: list[_Flight | None] = []
        self._ready = self._late = self._own = 0
        self._fill([slot for slot in reversed(store.slots) if slot.param.requires_grad])

    def add_own(self, slot: Slot, grad: Tensor | None, sync: bool) -> None:
        """``grad`` is None for a replicated slot, whose gradient is in its ``.grad``."""
        if self._model.size == 1:
            if grad is not None:
                accumulate(self.pending, slot, grad.to_dense())
            self._arrive(slot, sync)
            return
        if grad is not None:
            accumulate(self.own, slot, grad.to_dense())
        self._own |= 1 << slot.index

    def add_joined(self, slot: Slot, grad: Tensor, sync: bool) -> None:
        grad = grad.div_(self._model.size)
        if not self._store.is_plain(slot):
            accumulate(self.pending, slot, grad)
        else:
            param = slot.param
            param.grad = grad if param.grad is None else grad.add_(param.grad)
        self._arrive(slot, sync)

    def report(self) -> list[int]:
        """What the other trainers must know to finish this backward in the same way."""
        return [len(self._flights), self._late, self._own]

    def finish(self, used: int, reports: Sequence[Sequence[int]]) -> None:
        """*Together.* Reduce the slots that any trainer used."""
        started = late = own = 0
        for report in reports:
            started, late, own = max(started, report[0]), late | report[1], own | report[2]
        self._average_own(own & self._dense)
        for bucket in self._buckets[len(self._flights) :]:
            self._flights.append(self._launch(bucket) if bucket.mask & used else None)
        for index, (bucket, flight) in enumerate(zip(self._buckets, self._flights, strict=True)):
            if flight is None:
                continue
            if index < started and bucket.mask & (late | own):
                # Some trainer sent this bucket before all of its gradient had come.
                self._land(bucket, flight, 0 if bucket.plain else used)
                flight = self._launch(bucket)
            self._land(bucket, flight, used)
        for slot in self._sparse:
            if used >> slot.index & 1:
                average_sparse(slot)
        self._flights, self._ready, self._late, self._own = [], 0, 0, 0
        if used & self._dense & ~self._seen:
            self._learn(used)

    def drop_flights(self) -> None:
        """A backward raised: forget the buckets that it had sent."""
        for flight in self._flights:
            if flight is not None and flight.work is not None:
                flight.work.wait()
        self._flights, self._ready, self._late = [], 0, 0

    def _fill(self, expected: Sequence[Slot]) -> None:
        """Put the slots expected in backward first, and keep the others out of their buckets."""
        store, known = self._store, set(expected)
        slots = [*expected, *(slot for slot in store.slots if slot not in known)]

        def key(slot: Slot) -> tuple[object, ...]:
            kind = store.is_plain(slot), slot.info.dtype, slot.param.device.type
            return slot in known, data_axes(slot, store.mesh), *kind

        def limit(slot: Slot, first: bool) -> int:
            if data_axes(slot, store.mesh):
                return store.gatherer.limit
            return buckets.MIB if first else buckets.REPLICATED_BUCKET

        dense = (slot for slot in slots if slot.info.kind != "sparse")
        runs = buckets.fill(dense, key, lambda slot: gathered_bytes(slot, store), limit)
        self._buckets = [_Bucket(run, store) for run in runs]

    def _learn(self, used: int) -> None:
        """Refill the buckets in the order in which trainer0's backward produces gradients."""
        self._seen |= used
        mine = [slot.index for slot in self._order]
        orders = self._store.movers.share_object(mine, "ordering gradient buckets")
        position = {index: place for place, index in enumerate(orders[0])}
        seen = [slot for slot in self._store.slots if self._seen >> slot.index & 1]
        self._fill(sorted(seen, key=lambda slot: position.get(slot.index, len(position))))

    def _arrive(self, slot: Slot, sync: bool) -> None:
        if not sync or self._replicas == 1:
            return
        bit = 1 << slot.index
        self._late |= self._ready & bit
        self._ready |= bit
        self._order[slot] = None
        while len(self._flights) < len(self._buckets):
            bucket = self._buckets[len(self._flights)]
            group = bucket.pieces.group if bucket.pieces else bucket.replicas
            # NCCL's first call waits for peers, which may still need this trainer for a gather.
            if bucket.mask & ~self._ready or group.blocks(self._store.local(bucket.slots[0])):
                break
            self._release_inputs()
            self._flights.append(self._launch(bucket))

    def _release_inputs(self) -> None:
        """Free the whole gradients of buckets that have gone. Waiting here could deadlock."""
        for flight in self._flights:
            if flight is not None and flight.work is not None and flight.work.done():
                flight.work.wait()
                flight.work = None

    @torch.no_grad()
    def _launch(self, bucket: _Bucket) -> _Flight:
        if self._replicas == 1:
            return _Flight(None, torch.empty(0))
        grads = []
        for slot, shape in zip(bucket.slots, bucket.shapes, strict=True):
            grad = slot.param.grad if bucket.plain else self.pending.pop(slot, None)
            grads.append(self._store.local(slot).new_zeros(shape) if grad is None else grad)
        if bucket.pieces is None:
            flat = _flatten(grads).div_(self._replicas)
            return _Flight(bucket.replicas.all_reduce(flat, bucket.label), flat)
        flat, pieces = bucket.pieces.pack(grads).div_(self._replicas), bucket.pieces
        own = flat.new_empty(sum(bucket.counts))
        return _Flight(
            pieces.group.reduce_scatter(own, flat, pieces.sizes, bucket.scatter_label), own
        )

    @torch.no_grad()
    def _land(self, bucket: _Bucket, flight: _Flight, used: int) -> None:
        if self._replicas == 1:
            for slot in bucket.slots:
                if slot in self.pending:
                    self._store.add_reduced(slot, self.pending.pop(slot))
            return
        if flight.work is not None:
            flight.work.wait()
        if bucket.pieces is not None and bucket.replicas.size > 1:
            bucket.replicas.all_reduce(flight.result, bucket.label).wait()
        parts = flight.result.split(bucket.counts)
        for slot, part, shape in zip(bucket.slots, parts, bucket.local_shapes, strict=True):
            if not used >> slot.index & 1:
                continue
            if bucket.plain:
                _set_grad(slot, part.view(shape))
            else:
                self._store.add_reduced(slot, part.view(shape))

    @torch.no_grad()
    def _average_own(self, mask: int) -> None:
        if not mask:
            return
        store, mesh = self._store, self._store.mesh
        runs = buckets.fill(
            (slot for slot in store.slots if mask >> slot.index & 1),
            key=lambda slot: (slot.info.dtype, slot.param.device.type),
            size=lambda slot: slot.param.numel() * slot.info.itemsize,
            limit=lambda slot, first: buckets.REPLICATED_BUCKET,
        )
        for run in runs:
            grads = []
            for slot in run:
                grad = slot.param.grad if store.is_plain(slot) else self.own.pop(slot, None)
                grads.append(store.local(slot).new_zeros(slot.info.shape) if grad is None else grad)
            flat = _flatten(grads).div_(self._model.size)
            sizes = [grad.numel() for grad in grads]
            tensors = tuple((s.name, n * s.info.itemsize) for s, n in zip(run, sizes, strict=True))
            self._model.all_reduce(flat, Label("gradient", "backward", tensors)).wait()
            for slot, part in zip(run, flat.split(sizes), strict=True):
                whole = part.view(slot.info.shape)
                if store.is_plain(slot):
                    _set_grad(slot, whole)
                else:
                    tile = layout_of(slot).only(mesh.model).ranges(whole.shape, mesh, store.rank)
                    accumulate(self.pending, slot, cut(whole, tile).contiguous().clone())


def _flatten(grads: Sequence[Tensor]) -> Tensor:
    return torch.cat([(g.to_dense() if g.is_sparse else g).reshape(-1) for g in grads])


def _set_grad(slot: Slot, grad: Tensor) -> None:
    """Fused optimizers need a gradient with its parameter's strides."""
    param = slot.param
    param.grad = grad if param.is_contiguous() else torch.empty_like(param).copy_(grad)
