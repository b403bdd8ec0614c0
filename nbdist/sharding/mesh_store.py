"""The store for parameters on the trainers' mesh: replicated, in shards, or on stages."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nbdist._torch import autograd
from nbdist.plan import Layout, Mesh, Resolved
from nbdist.sharding import coordinator, parameter
from nbdist.sharding.buckets import Buckets
from nbdist.sharding.coordinator import Priority, Request, Service
from nbdist.sharding.gather import Gatherer
from nbdist.sharding.grad_changes import GradChanges
from nbdist.sharding.grad_reads import GradReader
from nbdist.sharding.local_shards import LocalShards
from nbdist.sharding.precision import overwritten
from nbdist.sharding.reduce import Reducer
from nbdist.sharding.reshard import LocalShard, Resharder
from nbdist.sharding.schedule import Action
from nbdist.sharding.scheduler import Collectives
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Content, ContentSpec, Move, Slot, Store, unreadable_grad
from nbdist.sharding.tiles import tiles_of
from nbdist.sharding.unsharded import UnshardedCache
from nbdist.sharding.writes import Kind, PendingWrites

_event = lru_cache(maxsize=1 << 16)(Action)  # finding one is quicker than making it


class MeshStore(Store):
    """A replicated slot is *plain*: the parameter holds its own value, gradient and state."""

    def __init__(self, state: JobState, unsharded: UnshardedCache) -> None:
        super().__init__()
        self._state, self._unsharded = state, unsharded
        self.shards = LocalShards(state)
        self.rank = self.shards.rank
        self._staged: dict[Slot, tuple[LocalShard, bool]] = {}
        self._scheduler, self._lock = coordinator.scheduler(), coordinator.lock()
        self._unscheduled_bytes = self._cast_bytes = 0
        self._gather = Service(state.uid, self._serve_gather, Priority.BUCKET)
        self._reduce = Service(state.uid, self._serve_reduce, Priority.BUCKET)
        self._gather_value = Service(state.uid, self._serve_value, Priority.VALUE)
        self._gather_state = Service(state.uid, self._serve_state, Priority.VALUE)
        self._changes = changes = GradChanges(self.shards)
        self.writes = PendingWrites(lambda: state.slots, self.shards.gathered, self._store, changes)
        self._grads = GradReader(state, self.shards, changes, self.writes.grads)
        self._rebuild()

    @property
    def mesh(self) -> Mesh:
        return self.shards.mesh

    @property
    def lockstep(self) -> bool:
        return bool(self.shards) or any(slot.param.requires_grad for slot in self.slots)

    def is_plain(self, slot: Slot) -> bool:
        return slot not in self.shards

    def local(self, slot: Slot) -> Tensor:
        """What this trainer stores. Off the slot's stages it is empty."""
        return self.shards.value(slot)

    def local_cast(self, slot: Slot) -> Tensor:
        """`local` in the slot's ``param_dtype``."""
        stored = self.shards[slot].value if slot in self.shards else slot.param
        return self.gatherer.casts.cast(slot, stored)

    # Moves

    def keeps(self, slot: Slot, resolved: Resolved) -> bool:
        if resolved.mesh == self.mesh:
            return True
        return self.shards.of(slot).tiles == tiles_of(slot.layout, slot.info.shape, resolved.mesh)

    def specs(self, slots: Sequence[Slot]) -> list[ContentSpec]:
        return self.shards.specs(slots)

    def export(self, slot: Slot, spec: ContentSpec) -> Content | None:
        whole = self.shards.to_one(slot, 0).shard(self.shards.of(slot), spec)
        return Content(whole.value, whole.grad, whole.state) if self.rank == 0 else None

    def stage(self, moves: Sequence[Move], resolved: Resolved) -> None:
        for move in moves:
            assert isinstance(move.placement, Layout)
            shard = self.shards.moved(move, resolved.mesh, from_here=move.source is self)
            self._staged[move.slot] = shard, move.placement.is_replicated(resolved.mesh)

    def abandon(self) -> None:
        self._staged.clear()

    def release(self, slot: Slot) -> None:
        self.shards.pop(slot, None)
        self.writes.drop(slot)

    def adopt(self, slot: Slot) -> None:
        shard, plain = self._staged.pop(slot)
        if plain:
            parameter.fill(slot, shard.value, shard.grad)
            if shard.state and (optimizer := self._state.optimizer_of(slot)):
                optimizer.state[slot.param] = shard.state
        else:
            self.shards[slot] = shard

    def quiesce(self) -> None:
        self._scheduler.leave_pass()
        self.agree_on_writes()
        self.gatherer.free_all()

    def agree_on_writes(self, strict: bool = True) -> None:
        """*Together.* Put all writes in the shards. If ``strict``, raise for those that differ."""
        if self.shards:
            coordinator.together(f"a pause of job {self._state.name!r}")
            self.writes.agree(strict)

    def arrange(self, resolved: Resolved) -> None:
        self.shards.mesh = resolved.mesh
        self._changes.apply()
        self._changes.reset()
        self._rebuild()

    # Values

    def read(self, slot: Slot) -> Tensor:
        if slot not in self.shards:
            return self.local(slot)
        return self._unshard(self.buckets.for_whole(slot.name, cast=False), slot)

    def read_cast(self, slot: Slot) -> Tensor:
        if slot in self.shards:
            return self._unshard(self.buckets.for_whole(slot.name, cast=True), slot)
        self._cast_bytes += self.buckets.nbytes[slot.name]
        if self._cast_bytes > self.buckets.cast_limit:
            self._cast_bytes = 0
            self._unsharded.sweep()
        return self.local_cast(slot)

    def forget_cast(self, slot: Slot) -> None:
        self.gatherer.casts.forget(slot)

    def read_once(self, slot: Slot) -> Tensor:
        stored = self._gather_value.request(slot.index, self.rank, what=f"gathering {slot.name}")
        self._read_alone.add(slot.name)
        written = self.writes.values.get(slot)
        return stored if written is None else stored.copy_(overwritten(slot, stored, written))

    def reread(self, slot: Slot, cast: bool = False) -> None:
        """The schedule lists every use, so that it does not depend on what code holds on to."""
        if slot in self.shards:
            with self._lock:
                bucket = self.buckets.for_whole(slot.name, cast)
                if slot.name in self._read_alone and not self._unsharded.pinned:
                    self._unshard(bucket, slot)
                else:
                    self._scheduler.use(self._use(bucket), needed=False)

    def tile(self, slot: Slot) -> Tensor:
        """The value gathered along the data axes, which a data axis must shard."""
        return self._unshard(self.buckets.tiles[slot.name], slot)

    def is_tile(self, slot: Slot, gathered: Tensor) -> bool:
        """Whether `tile` would gather this again: it is not a whole that a model axis cuts."""
        name, buckets = slot.name, self.buckets
        cut_too = name in buckets.wholes
        return name in buckets.tiles and not (cut_too and gathered.shape == slot.info.shape)

    def write(self, slot: Slot, value: Tensor) -> None:
        if slot not in self.shards:  # through a cast of it
            stored = self.local(slot).data  # a custom Function may have saved the parameter
            stored.copy_(overwritten(slot, stored, value))
            self.forget_cast(slot)
            return
        self.writes.hold("parameter", slot, value)
        if self._state.phase is not None and slot.name not in self.buckets.tiles:
            self.gatherer.write_shard(slot, value.to_dense())  # a program reads such a shard

    def read_state(self, slot: Slot) -> dict[str, Any]:
        return self._gather_state.request(slot.index, what=f"gathering {slot.name}'s state")

    def write_state(self, slot: Slot, state: dict[str, Any]) -> None:
        self.shards.set_state(slot, state)

    # Gradients

    def add_grad(self, slot: Slot, grad: Tensor | None, sync: bool) -> None:
        """``grad`` is None for a plain slot, whose gradient is in its ``.grad``."""
        if self.reducer.add_own(slot, grad, sync):
            self._on_ready(slot)

    def add_joined(self, slot: Slot, grad: Tensor, sync: bool) -> None:
        """Take the gradient of a tile, which a partitioned program has summed over its group.

        Each stage of a tied parameter gives its own part. Off the slot's stages it is empty.
        """
        if self.reducer.add_joined(slot, grad, sync):
            self._on_ready(slot)

    def has_grad(self, slot: Slot) -> bool:
        shard, reducer = self.shards.get(slot), self.reducer
        grad = slot.param.grad if shard is None else shard.grad
        if grad is not None or slot in reducer.pending:
            return True
        if reducer.in_backward and reducer.has_sent(slot):
            return True
        return slot in reducer.own or slot in self.writes.grads

    def read_grad(self, slot: Slot) -> Tensor:
        return self._grads.whole(slot)

    def own_grad(self, slot: Slot) -> Tensor:
        reducer = self.reducer
        joined = slot in reducer.pending and self.mesh.count(self.mesh.model) > 1
        if joined or reducer.has_sent(slot):
            raise unreadable_grad(slot)
        # Copied first: asking plays the rest of the schedule, which may send it.
        unsent = [own[slot].clone() for own in (reducer.pending, reducer.own) if slot in own]
        if unsent and self.shards[slot].grad is None and slot not in self.writes.grads:
            return unsent[0]
        with self._lock:
            whole = self._grads.whole(slot, now=True)
        return whole.add_(unsent[0]) if unsent else whole

    def write_grad(self, slot: Slot, grad: Tensor | None) -> None:
        if grad is not None and autograd.in_backward() and self.reducer.has_sent(slot):
            raise unreadable_grad(slot)
        self.reducer.pending.pop(slot, None)
        self.reducer.own.pop(slot, None)
        if grad is None:
            self.shards[slot].grad = None
            self.writes.clear_grad(slot)
            self._changes.clear(slot)
        else:
            self.writes.hold("gradient", slot, grad)

    def zero_grad(self, slot: Slot) -> None:
        self.write_grad(slot, None)
        self.shards[slot].grad = torch.zeros_like(self.local(slot))

    def scale_grad(self, slot: Slot, factor: Tensor | float) -> None:
        self.scale_grads([slot], factor)

    def scale_grads(self, slots: Sequence[Slot], factor: Tensor | float) -> None:
        pending, own = self.reducer.pending, self.reducer.own
        reduced = slots
        if written := self.writes.grads.keys() & slots if self.writes.grads else None:
            reduced = [slot for slot in slots if slot not in written]
            for slot in written:
                self.writes.scale(slot, factor)
        reduced = [slot for slot in reduced if self.shards[slot].grad is not None]
        self._changes.scale(reduced, factor)
        # Clipping's factor comes from norms that all share. Reading one on a GPU would wait for it.
        if not isinstance(factor, Tensor) or (len(slots) == 1 and factor.is_cpu):
            for slot in reduced:
                self.writes.note_factor(slot, float(factor))
        parts = [part for part in (pending, own) if part]
        if grads := [part[slot] for part in parts for slot in slots if slot in part]:
            autograd.foreach_mul_(grads, factor)

    def grad_norms(self, slots: Sequence[Slot], order: float) -> Tensor:
        return self._grads.norms(slots, order)

    # Steps

    @contextmanager
    def exposed(self, optimizer: Optimizer, wholes: Mapping[Slot, LocalShard]) -> Iterator[None]:
        """See `LocalShards.exposed`."""
        self.writes.flush()
        self._read_alone.clear()
        self.gatherer.free_all()
        with self.shards.exposed(optimizer, wholes):
            yield

    def recover(self) -> None:
        self._join_streams()
        self.writes.clear_grads()
        self._rebuild()
        for slot in self.slots:
            if self.is_plain(slot):
                slot.param.grad = None
            else:
                self.shards[slot].grad = None

    def copy_replicas(self, source: int, frozen_too: bool = True) -> None:
        """*Together.* Make the replicated parameters and their state equal those of ``source``."""
        plain = filter(self.is_plain, self.slots)
        slots = [slot for slot in plain if frozen_too or slot.param.requires_grad]
        self.shards.copy_replicas(slots, source)

    def memory(self) -> dict[tuple[Any, str], int]:
        return self.shards.memory(list(self.slots))

    def close(self) -> None:
        self.slots = []
        self._join_streams()
        self._rebuild()

    def _join_streams(self) -> None:
        self.gatherer.streams.join_all()
        self.reducer.streams.join_all()

    def _rebuild(self) -> None:
        """Drop all that is gathered or under way, and fill buckets for the slots as they are."""
        params = {slot.name: (slot.info, slot.layout) for slot in self.slots}
        with autograd.unintercepted():
            devices = {slot.name: slot.param.device.type for slot in self.slots}
        self.buckets = Buckets(self.mesh, params, devices, self._state.plan)
        self.gatherer = Gatherer(self.buckets, self.shards, self.rank, self._unsharded)
        self._read_alone: set[str] = set()
        """The others have no copy of these, so this trainer's does not spare it their gathers."""
        self.reducer = Reducer(self.buckets, self.slots, self.shards, self.rank)
        self._scheduler.attach(
            self._state.uid, Collectives(self.gatherer, self.reducer, self.writes)
        )

    def _use(self, bucket: int) -> Action:
        return _event("use", self._state.uid, bucket, self._state.phase or "other")

    def _unshard(self, bucket: int, slot: Slot) -> Tensor:
        use = self._use(bucket)
        if use is not self._scheduler.last_use or bucket not in self.gatherer.window:
            with self._lock:
                while not self._scheduler.use(use):
                    what = f"gathering {slot.name}"
                    self._gather.request(bucket, use.phase, what=what, begins=self._kind_of_pass())
        if self.writes.values and (written := self.writes.values.get(slot)) is not None:
            return self.gatherer.overlaid(bucket, slot, written)
        return self.gatherer.window[bucket][slot]

    def _store(self, kind: Kind, slot: Slot, whole: Tensor) -> None:
        if kind == "parameter":
            self.gatherer.write(slot, whole)
        else:
            self.shards[slot].grad = self.shards.copy_part(slot, whole)

    def _on_ready(self, slot: Slot) -> None:
        """With no schedule to free whole gradients, ask to reduce them once they fill a bucket."""
        event = _event("grad", self._state.uid, slot.name)
        plain = self.is_plain(slot)
        scheduled = plain or self._scheduler.expects(event)
        self._scheduler.grad(event, plain)
        if not (scheduled or self.buckets.holds_all_grads):
            self._unscheduled_bytes += self.buckets.nbytes[slot.name]
            if self._unscheduled_bytes >= self.buckets.limit:
                self._reduce.request(what=f"reducing {slot.name}.grad", begins=self._kind_of_pass())

    def _kind_of_pass(self) -> object:
        state = self._state
        if self._scheduler.in_pass or state.phase is None:
            return None
        return state.phase, state.mode

    def _serve_gather(self, request: Request) -> None:
        """Outside a pass all keep the same buckets, so that the same code needs the same gathers.

        Otherwise one trainer would later go on into a collective on GPUs, where it can't serve.
        """
        self._unscheduled_bytes = 0
        bucket, phase = request.args
        idle = self._state.phase is None and not self._scheduler.in_pass
        if idle:
            for held in self._scheduler.reports[request.asker].windows.get(self._state.uid, ()):
                if held in self.gatherer.window:
                    self.gatherer.wait(held)  # so that all free the same one
        (self.gatherer.fetch if request.mine or idle else self.gatherer.serve)(bucket, phase)
        if request.notes is not None:
            if self._read_alone:
                self._read_alone.difference_update(self.buckets.gathers[bucket])
        elif request.mine and phase == "other":
            self._read_alone.update(self.buckets.gathers[bucket])

    def _serve_reduce(self, request: Request) -> None:
        """At this priority the coordinator has launched the reductions that are ready."""
        self._unscheduled_bytes = 0

    @torch.no_grad()
    def _serve_value(self, request: Request) -> Tensor:
        slot, reader = self._state.slots[request.args[0]], request.args[1]
        return self.shards.to_one(slot, reader, "other").copy(self.local(slot), "parameter")

    @torch.no_grad()
    def _serve_state(self, request: Request) -> dict[str, Any]:
        slot = self._state.slots[request.args[0]]
        shard = self.shards[slot]
        return Resharder.gathering(slot, shard, "other").state(shard, *self.specs([slot]))
