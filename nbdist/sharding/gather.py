"""All-gather buckets of parameters, and keep them until they are freed. The scheduler says when."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nbdist import comm
from nbdist._torch import autograd
from nbdist.sharding.buckets import Buckets
from nbdist.sharding.flat import FlatLayout
from nbdist.sharding.precision import CastOf, FrozenCasts, overwritten
from nbdist.sharding.reshard import LocalShard, Resharder, own_copy, part_of
from nbdist.sharding.schedule import to_free
from nbdist.sharding.store import Slot
from nbdist.sharding.streams import CopyStreams
from nbdist.sharding.unsharded import UnshardedCache
from nbdist.traffic import Label


@dataclass
class _AllGather:
    """A gather that has been launched, and the tensors that it is to fill."""

    tensors: dict[Slot, Tensor]
    work: comm.Work | None = None
    flat: Tensor | None = None
    sources: Sequence[Tensor] = ()
    """Held for the side stream that reads them."""


class Gatherer:
    def __init__(
        self,
        buckets: Buckets,
        shards: Mapping[Slot, LocalShard],
        rank: int,
        unsharded: UnshardedCache,
    ) -> None:
        self.buckets, self._shards, self._rank, self._unsharded = buckets, shards, rank, unsharded
        self._slots = {slot.name: slot for slot in shards}
        self.window: dict[int, dict[Slot, Tensor]] = {}
        """The gathered buckets, the least recently used first."""
        self.owners: dict[int, tuple[Slot, Tensor]] = {}
        """Each tensor in the window and its slot, by the address of its memory."""
        self._launched: dict[int, _AllGather] = {}
        self._layouts: dict[int, FlatLayout] = {}
        self._labels: dict[tuple[int, str], Label] = {}
        self.streams = CopyStreams()
        self.casts = FrozenCasts()

    def launch(self, bucket: int, phase: str) -> None:
        slots = [self._slots[name] for name in self.buckets.gathers[bucket]]
        if phase == "other":  # code may hold a copy of every tensor before this one
            self._unsharded.write_back_some([*slots, *map(CastOf, slots)])
        else:
            self._unsharded.write_back(quick=True)
        with torch.inference_mode(False), torch.no_grad():
            if self.buckets.is_whole(bucket):
                shard, cast = self._shards[slots[0]], self.buckets.is_cast(bucket)
                own = self.casts.cast(slots[0], shard.value) if cast else shard.value
                whole = Resharder.gathering(slots[0], shard, phase).copy(own, "parameter")
                self._launched[bucket] = _AllGather({slots[0]: whole})
            else:
                self._launched[bucket] = self._all_gather(bucket, slots, phase)

    def wait(self, bucket: int) -> None:
        """Make a launched or gathered bucket the most recently used of the window."""
        if bucket in self._launched:
            self.free(bucket)
            self.window[bucket] = tensors = self._finish(bucket)
            self.owners.update((t.data_ptr(), (s, t)) for s, t in tensors.items() if t.numel())
        elif bucket in self.window:
            self.window[bucket] = self.window.pop(bucket)

    def fetch(self, bucket: int, phase: str) -> None:
        """Gather a bucket that no schedule has foreseen."""
        for old in to_free(self.window):
            self.free(old)
        self.launch(bucket, phase)
        self.wait(bucket)

    def serve(self, bucket: int, phase: str) -> None:
        """Take part in a gather that only other trainers need."""
        self.launch(bucket, phase)
        self._finish(bucket)

    def free(self, bucket: int) -> None:
        if bucket in self.window:
            for address in list(map(Tensor.data_ptr, self.window.pop(bucket).values())):
                self.owners.pop(address, None)
            self._unsharded.sweep_now_and_then()

    def free_all(self) -> None:
        self.window.clear()
        self.owners.clear()

    def write(self, slot: Slot, whole: Tensor) -> None:
        """Set a slot's value, as every trainer does. Gathered copies change, and stay in place."""
        self.write_shard(slot, whole)
        for bucket, tensors in self.window.items():
            if slot in tensors:
                self._replace(bucket, slot, whole)

    def write_shard(self, slot: Slot, whole: Tensor) -> None:
        """Through ``.data``, since a program may have saved the shard after this same write."""
        self.streams.join(whole.device)  # a prefetch may be reading it
        part = part_of(whole, slot.layout, self.buckets.mesh, self._rank)
        value = self._shards[slot].value.data
        value.copy_(overwritten(slot, value, part))
        self.casts.forget(slot)

    def overlaid(self, bucket: int, slot: Slot, whole: Tensor) -> Tensor:
        """A copy of as much of ``whole`` as ``bucket``, which is in the window, gathers."""
        mesh = self.buckets.mesh
        axes = () if self.buckets.is_whole(bucket) else mesh.model
        with torch.inference_mode(False):
            old = self.window[bucket][slot]
            part = part_of(whole, slot.layout.only(axes), mesh, self._rank)
            return own_copy(overwritten(slot, old, part)).to(old.dtype)

    def _all_gather(self, bucket: int, slots: list[Slot], phase: str) -> _AllGather:
        cast = slots[0].param_dtype if self.buckets.is_cast(bucket) else None
        dtype = cast or slots[0].dtype
        if bucket not in self._layouts:
            if not slots[0].layout.holds(self.buckets.mesh, self._rank):
                return _AllGather({slot: self._shards[slot].value.to(dtype) for slot in slots})
            self._layouts[bucket] = FlatLayout(slots, self.buckets.mesh, self._rank, "gather")
        layout = self._layouts[bucket]
        if (bucket, phase) not in self._labels:
            self._labels[bucket, phase] = layout.label("parameter", phase, dtype)
        values = (self._source(slot) if cast else self._shards[slot].value for slot in slots)
        shards = [value.reshape(-1) for value in values]
        flat = shards[0].new_empty(sum(layout.sizes), dtype=dtype)
        own = flat.split(layout.sizes)[layout.group.rank]
        # Each tile has memory of its own: code that keeps one must not keep the whole bucket.
        tiles = list(map(flat.view if layout.in_place else flat.new_empty, layout.shapes))
        with self.streams.fork(flat.device):
            if cast:
                autograd.foreach_copy_(own.split([len(shard) for shard in shards]), shards)
            else:
                torch.cat(shards, out=own)
            work = layout.group.all_gather(flat, own, layout.sizes, self._labels[bucket, phase])
        return _AllGather(dict(zip(slots, tiles, strict=True)), work, flat, shards)

    def _source(self, slot: Slot) -> Tensor:
        """What a cast gather copies in. The copy itself casts a shard that trains."""
        value = self._shards[slot].value
        with autograd.unintercepted():
            return value if slot.param.requires_grad else self.casts.cast(slot, value)

    def _finish(self, bucket: int) -> dict[Slot, Tensor]:
        gather = self._launched.pop(bucket)
        if gather.work is not None and gather.flat is not None:
            layout, device = self._layouts[bucket], gather.flat.device
            with torch.inference_mode(False), torch.no_grad(), self.streams.resume(device):
                gather.work.wait()
                if not layout.in_place:
                    layout.copy_out(gather.flat, list(gather.tensors.values()))
            self.streams.join(device)
        return gather.tensors

    def _replace(self, bucket: int, slot: Slot, whole: Tensor) -> None:
        tensor = self.overlaid(bucket, slot, whole)
        self.owners.pop(self.window[bucket][slot].data_ptr(), None)
        self.window[bucket][slot] = tensor
        if tensor.numel():
            self.owners[tensor.data_ptr()] = slot, tensor
