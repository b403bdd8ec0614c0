"""Average the gradients of parameters on the mesh, a bucket at a time. The scheduler says when.

A gradient comes in one of two ways. Eager code gives a whole one for this trainer's *own* rows. A
partitioned program gives a tile that is *joined*: summed over the model group already. Own
gradients are averaged over the model axes; then all are averaged over the data axes.

Each stage that holds a tied parameter has only its *part* of the joined gradient, until backward
ends and they add those up. Trainers off a parameter's stages go through the same steps with an
empty gradient, and send nothing.
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from nbdist import comm
from nbdist._torch import autograd, tensors
from nbdist.plan import PP
from nbdist.sharding.buckets import Buckets
from nbdist.sharding.flat import FlatLayout, tile_shape
from nbdist.sharding.reshard import LocalShard, own_copy, part_of
from nbdist.sharding.sparse import average_sparse
from nbdist.sharding.store import Slot
from nbdist.sharding.streams import CopyStreams
from nbdist.traffic import Label

_KEPT_BUCKETS = 1024
_WORTH_A_CALL = 1 << 16  # elements


class _Bucket:
    """Reduce-scatters along the data axes that shard its slots, and all-reduces along the rest."""

    def __init__(self, slots: Sequence[Slot], buckets: Buckets, rank: int) -> None:
        mesh, sharded = buckets.mesh, buckets.data_axes[slots[0].name]
        self.slots, self.names = slots, frozenset(slot.name for slot in slots)
        held = slots[0].layout.holds(mesh, rank)
        self.layout = FlatLayout(slots, mesh, rank, "gradient") if held and sharded else None
        rest = [axis for axis in mesh.data if held and axis not in sharded]
        self.replicas = comm.group(mesh.peers(rank, rest), "gradient")
        self.shapes = [tile_shape(slot, mesh, rank) for slot in slots]
        self.dtype = slots[0].reduce_dtype
        self.scatter_label = (
            self.layout.label("gradient", "backward", self.dtype) if self.layout else None
        )
        self.local_shapes = [s.layout.local_shape(s.info.shape, mesh, rank) for s in slots]
        self.counts = list(map(prod, self.local_shapes))
        self.label = _label(slots, self.counts)


@dataclass
class _Reduction:
    number: int
    bucket: _Bucket
    result: Tensor
    work: comm.Work | None
    consumed: bool = False
    """Whether it holds the only copy of some of this trainer's gradients."""


class Leftovers(NamedTuple):
    """What the other trainers must know to finish a backward in the same way."""

    launched: int
    unsent: list[str]
    """Gradients that are in none of those reductions, or have grown since."""
    own: list[str]
    """Gradients that are still to be averaged over the model axes."""
    discarded: int
    """The reductions below this number belong to a backward that raised."""
    parts: list[str]
    """Gradients that are still to be summed over the stages that share their parameter."""


class Reducer:
    """The gradients of one mesh store between backward and their reduction."""

    def __init__(
        self, buckets: Buckets, slots: Iterable[Slot], shards: Mapping[Slot, LocalShard], rank: int
    ) -> None:
        self._buckets, self._shards, self._rank = buckets, shards, rank
        self._slots = {slot.name: slot for slot in slots}
        mesh = buckets.mesh
        self._replicas = mesh.count(mesh.data)
        self._model = comm.group(mesh.peers(rank, mesh.model), "gradient")
        self._share = torch.tensor(1 / self._model.size, dtype=torch.float64, device="cpu")
        """A Python number would be wrapped in a new tensor at each use."""
        self.pending: dict[Slot, Tensor] = {}
        """Tiles of sharded slots, not yet averaged over the data axes."""
        self.own: dict[Slot, Tensor] = {}
        """Whole gradients of sharded slots, not yet averaged over the model axes."""
        self.in_backward = False
        """Whether a backward that reduces has produced a gradient, and is not finished."""
        self.ready: dict[str, None] = {}
        """The gradients that it has produced since they were last sent, in order."""
        self._unsent: dict[str, None] = {}
        self._own: set[str] = set()
        self._parts: set[str] = set()
        self._built: dict[tuple[str, ...], _Bucket] = {}
        self._reductions: list[_Reduction] = []
        self._scattering: list[tuple[_Reduction, list[Tensor]]] = []
        self._buffers: dict[_Bucket, Tensor] = {}
        self._launched = self._discarded = 0
        self.streams = CopyStreams()

    def add_own(self, slot: Slot, grad: Tensor | None, sync: bool) -> bool:
        """``grad`` is None if it is in the slot's ``.grad``. Returns whether it is ready now."""
        if grad is not None:
            _accumulate(self.pending if self._model.size == 1 else self.own, slot, grad.to_dense())
        if self._model.size == 1:
            return self._arrive(slot, sync)
        self._own.add(slot.name)
        return False

    def add_joined(self, slot: Slot, grad: Tensor, sync: bool) -> bool:
        grad = grad.mul_(self._share)
        if slot in self._shards:
            _accumulate(self.pending, slot, grad)
            if slot.name in self._buckets.ties:
                self._parts.add(slot.name)
                return False
        else:
            old = slot.param.grad
            with autograd.unintercepted():  # it may be a `JoinedGradient`
                slot.param.grad = (
                    grad if old is None else grad.add_(old) if old.is_sparse else old.add_(grad)
                )
        return self._arrive(slot, sync)

    def has_sent(self, slot: Slot) -> bool:
        """Whether part of the slot's gradient is in a reduction that has not been handed over."""
        return any(one.consumed and slot.name in one.bucket.names for one in self._reductions)

    def shared_grads(self, grads: Sequence[Tensor]) -> set[int]:
        """The storages of these ``.grad`` tensors that other code holds too."""
        bases = (autograd.base(grad) for grad in grads)
        ours = {id(one): one for one in (*grads, *self._buffers.values())}
        ours |= {id(base): base for base in bases if hasattr(base, "_nbdist_bucket")}
        expected = Counter(tensors.storage_users(one)[0] for one in ours.values())
        return {key for key, users in map(tensors.storage_users, grads) if users > expected[key]}

    def is_ready(self, names: tuple[str, ...]) -> bool:
        return len(self.ready) >= len(names) and self._bucket(names).names <= self.ready.keys()

    @torch.no_grad()
    def launch(self, names: tuple[str, ...]) -> None:
        """Send what this trainer has. Outside backward that is zeros: ``.grad`` may yet change."""
        bucket = self._bucket(names)
        plain = bucket.slots[0] not in self._shards
        grads: list[Tensor | None] = [None] * len(names)
        if self.in_backward:
            grads = [s.param.grad if plain else self.pending.pop(s, None) for s in bucket.slots]
            for name in names:
                self.ready.pop(name, None)
                self._unsent.pop(name, None)
        elif plain:
            self._unsent.update(dict.fromkeys(names))
        consumed = not plain and any(grad is not None for grad in grads)
        if not self._buckets.holds_all_grads:
            self._finish_scattering()
        with torch.inference_mode(False):
            tiles = _or_zeros(grads, bucket.slots, bucket.shapes)
            if bucket.layout is None:
                flat = _flatten(tiles, self._replicas, bucket.dtype, self._buffer(bucket))
                work = bucket.replicas.all_reduce(flat, bucket.label)
                reduction = _Reduction(self._launched, bucket, flat, work, consumed)
            else:
                reduction = self._reduce_scatter(bucket, bucket.layout, tiles, consumed)
        self._reductions.append(reduction)
        self._launched += 1

    def leftovers(self) -> Leftovers:
        """This trainer's gradients are final, so every later launch takes all that it has."""
        self.in_backward = True
        own, parts = sorted(self._own), sorted(self._parts)
        return Leftovers(self._launched, list(self._unsent), own, self._discarded, parts)

    @torch.no_grad()
    def finish(self, used: int, reports: Sequence[Leftovers]) -> None:
        """*Together.* Reduce the rest of the slots that any trainer used, and hand all over."""
        self._drop(max(report.discarded for report in reports))
        own = {name for report in reports for name in report.own}
        slots = [slot for slot in self._slots.values() if used >> slot.index & 1]
        averaged = [slot for slot in slots if slot.name in own and slot.info.kind != "sparse"]
        parts = {name for report in reports for name in report.parts}
        summed = [slot for slot in slots if slot.name in parts] if parts else []
        self._sum_parts(summed)
        self._average_own(averaged)
        latest = {name: one.number for one in self._reductions for name in one.bucket.names}
        unsent = dict.fromkeys(
            name for one in reports for name in one.unsent if latest.get(name, -1) < one.launched
        )
        unsent.update(dict.fromkeys(slot.name for slot in (*summed, *averaged)))
        due = (name for name in unsent if used >> self._slots[name].index & 1)
        for names in self._buckets.reductions(due):
            self.launch(names)
        self._finish_scattering()
        for reduction in self._reductions:
            if reduction.bucket.layout is not None and reduction.bucket.replicas.size > 1:
                bucket = reduction.bucket
                reduction.work = bucket.replicas.all_reduce(reduction.result, bucket.label)
        sent = {reduction.bucket for reduction in self._reductions}
        self._buffers = {bucket: flat for bucket, flat in self._buffers.items() if bucket in sent}
        while self._reductions:
            self._hand_over(self._reductions.pop(0), used)
        if self._replicas == 1:
            mesh = self._buckets.mesh
            for slot in slots if mesh.staged else ():
                if slot not in self.pending and not slot.layout.holds(mesh, self._rank):
                    self.pending[slot] = self._shards[slot].value.new_empty(0)
            self._add_to_shards(self.pending)
            self.pending.clear()
        for slot in slots:
            if slot.info.kind == "sparse":
                average_sparse(slot)
        self.in_backward, self.ready, self._unsent, self._own = False, {}, {}, set()
        self._parts = set()

    def discard(self) -> None:
        """Forget the reductions so far: their backward raised, or never came."""
        self._finish_scattering()
        for reduction in self._reductions:
            self._unsent.update(dict.fromkeys(slot.name for slot in reduction.bucket.slots))
        self._reductions, self._discarded = [], self._launched
        self.in_backward, self.ready = False, {}

    def _drop(self, discarded: int) -> None:
        if any(one.consumed and one.number < discarded for one in self._reductions):
            raise RuntimeError(
                "backward() raised on another trainer, whose loop went on, after part of its "
                "gradient had been sent. Let the error end the loop, or skip the batch on all."
            )
        self._reductions = [one for one in self._reductions if one.number >= discarded]

    def _arrive(self, slot: Slot, sync: bool) -> bool:
        if self._replicas == 1 or slot.info.kind == "sparse":
            return False
        name = slot.info.name
        self._unsent[name] = None
        if sync:
            self.in_backward, self.ready[name] = True, None
        return sync

    def _bucket(self, names: tuple[str, ...]) -> _Bucket:
        if (bucket := self._built.get(names)) is None:
            if len(self._built) >= _KEPT_BUCKETS:
                self._built.clear()
            slots = [self._slots[name] for name in names]
            bucket = self._built[names] = _Bucket(slots, self._buckets, self._rank)
        return bucket

    def _buffer(self, bucket: _Bucket) -> Tensor | None:
        """The CPU has no caching allocator, and would fault in every page of a new flat buffer.

        So the last one is used again, unless a gradient or a collective still holds it.
        """
        param = bucket.slots[0].param
        if not param.is_cpu:
            return None
        if bucket not in self._buffers or autograd.is_aliased(self._buffers[bucket]):
            self._buffers[bucket] = param.new_empty(sum(bucket.counts), dtype=bucket.dtype)
        return self._buffers[bucket].detach()

    def _reduce_scatter(
        self, bucket: _Bucket, layout: FlatLayout, tiles: list[Tensor], consumed: bool
    ) -> _Reduction:
        if layout.in_place:
            flat = tiles.pop().reshape(-1).to(bucket.dtype)
        else:
            flat = tiles[0].new_empty(sum(layout.sizes), dtype=bucket.dtype)
            tiles = [tile.contiguous() for tile in tiles]  # or the side stream would allocate
        own = flat.new_empty(sum(bucket.counts))
        with self.streams.fork(flat.device):
            if not layout.in_place:
                layout.copy_in(tiles, flat)
            flat.div_(self._replicas)
            work = layout.group.reduce_scatter(own, flat, layout.sizes, bucket.scatter_label)
        reduction = _Reduction(self._launched, bucket, own, work, consumed)
        self._scattering.append((reduction, [flat, *tiles] if flat.is_cuda else []))
        return reduction

    def _finish_scattering(self) -> None:
        """Free the whole gradients of the last reduce-scatter, so that only one is ever held.

        On a GPU it is the stream that waits, so the host may run ahead and reuse the memory.
        """
        while self._scattering:
            reduction = self._scattering[0][0]
            device = reduction.result.device
            assert reduction.work is not None
            with self.streams.resume(device):
                reduction.work.wait()
            self.streams.join(device)
            reduction.work = None
            del self._scattering[0]

    def _hand_over(self, reduction: _Reduction, used: int) -> None:
        if reduction.work is not None:
            reduction.work.wait()
        bucket, grads = reduction.bucket, {}
        flat = reduction.result.to(bucket.slots[0].dtype)
        vars(flat)["_nbdist_bucket"] = True
        parts = flat.split(bucket.counts)
        for slot, part, shape in zip(bucket.slots, parts, bucket.local_shapes, strict=True):
            if used >> slot.index & 1:
                grads[slot] = part if len(shape) == 1 else part.view(shape)
        if bucket.slots[0] in self._shards:
            self._add_to_shards(grads)
        else:
            _set_grads(grads)

    def _add_to_shards(self, grads: Mapping[Slot, Tensor]) -> None:
        sums, terms = [], []
        for slot, grad in grads.items():
            shard = self._shards[slot]
            if shard.grad is None:
                shard.grad = grad
            else:
                sums.append(shard.grad)
                terms.append(grad)
        if sums:
            autograd.foreach_add_(sums, terms)

    def _sum_parts(self, slots: Sequence[Slot]) -> None:
        mesh, rank, sums = self._buckets.mesh, self._rank, []
        for slot in slots:
            own = self.pending.get(slot)
            (part,) = _or_zeros([own], [slot], [tile_shape(slot, mesh, rank)])
            self.pending[slot] = part
            if slot.layout.holds(mesh, rank):
                line = mesh.peers(rank, (PP,))
                group = comm.group([line[stage] for stage in slot.layout.stages], "gradient")
                part = part.to(slot.reduce_dtype)
                sums.append((slot, part, group.all_reduce(part, _label([slot], [part.numel()]))))
        for slot, part, work in sums:
            work.wait()
            self.pending[slot] = part.to(slot.dtype)

    def _average_own(self, slots: Sequence[Slot]) -> None:
        mesh = self._buckets.mesh
        for names in self._buckets.averages(slot.name for slot in slots):
            run = [self._slots[name] for name in names]
            grads = [self.own.pop(s, None) if s in self._shards else s.param.grad for s in run]
            shapes = [slot.info.shape for slot in run]
            counts = list(map(prod, shapes))
            flat = _flatten(_or_zeros(grads, run, shapes), self._model.size, run[0].reduce_dtype)
            self._model.all_reduce(flat, _label(run, counts)).wait()
            for slot, part in zip(run, flat.to(run[0].dtype).split(counts), strict=True):
                whole = part.view(slot.info.shape)
                if slot in self._shards:
                    tile = part_of(whole, slot.layout.only(mesh.model), mesh, self._rank)
                    _accumulate(self.pending, slot, own_copy(tile))
                else:
                    _set_grads({slot: whole})


def _accumulate(grads: dict[Slot, Tensor], slot: Slot, grad: Tensor) -> None:
    grads[slot] = grads[slot].add_(grad) if slot in grads else grad


def _or_zeros(
    grads: Sequence[Tensor | None], slots: Sequence[Slot], shapes: Sequence[Sequence[int]]
) -> list[Tensor]:
    given = zip(grads, slots, shapes, strict=True)
    return [s.param.new_zeros(shape, dtype=s.dtype) if g is None else g for g, s, shape in given]


def _flatten(
    grads: Sequence[Tensor], divisor: int, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """Large gradients are divided as they are copied, which saves a pass through memory."""
    with autograd.unintercepted():
        parts = [(g.to_dense() if g.is_sparse else g).reshape(-1) for g in grads]
    counts = [part.numel() for part in parts]
    out = parts[0].new_empty(sum(counts), dtype=dtype) if out is None else out
    if parts[0].dtype is not dtype:
        autograd.foreach_copy_(out.split(counts), parts)
    elif out.numel() < _WORTH_A_CALL * len(parts):
        torch.cat(parts, out=out)
    else:
        for part, place in zip(parts, out.split(counts), strict=True):
            torch.div(part, divisor, out=place)
        return out
    return out.div_(divisor)


def _label(slots: Sequence[Slot], counts: Sequence[int]) -> Label:
    sizes = tuple((s.name, n * s.reduce_dtype.itemsize) for s, n in zip(slots, counts, strict=True))
    return Label("gradient", "backward", sizes)


def _set_grads(grads: Mapping[Slot, Tensor]) -> None:
    """DDP copies into ``.grad``. Replacing that saves the copy, if no code could tell.

    Fused optimizers need a gradient with its parameter's strides.
    """
    targets, sources = [], []
    for slot, grad in grads.items():
        param = slot.param
        old = param.grad
        if old is None or old.is_sparse:
            param.grad = grad if param.is_contiguous() else torch.empty_like(param).copy_(grad)
            continue
        if old.is_contiguous() and not autograd.is_aliased(old):
            held = weakref.ref(old)
            param.grad = old = grad
            if (old := held()) is None:
                continue
            param.grad = old
        targets.append(old)
        sources.append(grad)
    if targets:
        autograd.foreach_copy_(targets, sources)
