"""What one trainer stores of the parameters on the mesh, and how that changes hands."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nbdist._torch import autograd
from nbdist.plan import Layout, Mesh
from nbdist.sharding import coordinator
from nbdist.sharding.reshard import (
    LocalShard,
    Resharder,
    bare,
    is_elementwise,
    movers,
    own_copy,
    part_of,
    spec_of,
    uncut,
)
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Content, ContentSpec, Move, Slot
from nbdist.sharding.tiles import Tiles, tiles_of, whole_on


class LocalShards(dict[Slot, LocalShard]):
    """The shard of each slot that is not plain.

    Off a slot's stages its value is empty, and it has no optimizer state. Its gradient is empty
    too, or None where the holders' is, so that all trainers know which slots have one.
    """

    def __init__(self, state: JobState) -> None:
        self._state = state
        self.rank, self._trainers = movers().rank, movers().size
        self.mesh = Mesh((("dp", self._trainers),), ("dp",))

    def value(self, slot: Slot) -> Tensor:
        if slot in self:
            return self[slot].value
        with autograd.unintercepted():
            return slot.param.detach()

    def of(self, slot: Slot) -> LocalShard:
        """The slot's shard; for a plain slot, a view of the parameter as one."""
        if slot in self:
            return self[slot]
        tiles = self._whole_on([0] if slot.placement is None else range(self._trainers), slot)
        optimizer = self._state.optimizer_of(slot)
        state = optimizer.state.get(slot.param, {}) if optimizer else {}
        return LocalShard(tiles, self.value(slot), slot.param.grad, state)

    def copy_part(self, slot: Slot, whole: Tensor) -> Tensor:
        return own_copy(part_of(whole.to_dense(), slot.layout, self.mesh, self.rank))

    def set_state(self, slot: Slot, whole: dict[str, Any]) -> None:
        shard = self[slot]
        shard.state = {
            key: self.copy_part(slot, entry)
            if is_elementwise(entry, slot.param)
            else uncut(entry, shard.value.shape)
            for key, entry in whole.items()
            if shard.tiles[self.rank] is not None
        }

    def memory(self, slots: Iterable[Slot]) -> dict[tuple[Any, str], int]:
        held: dict[tuple[Any, str], int] = {}
        for shard in map(self.of, slots):
            tensors = [("parameter", shard.value), ("gradient", shard.grad)]
            tensors += [("optimizer", bare(entry)) for entry in list(shard.state.values())]
            for kind, tensor in tensors:
                if isinstance(tensor, Tensor):
                    key = tensor.device, kind
                    size = (tensor.coalesce().values() if tensor.is_sparse else tensor).nbytes
                    held[key] = held.get(key, 0) + size
        return held

    @contextmanager
    def exposed(self, optimizer: Optimizer, wholes: Mapping[Slot, LocalShard]) -> Iterator[None]:
        """Inside, ``optimizer`` sees this trainer's shards of its parameters, or ``wholes``.

        It skips those of other stages, which it sees without a gradient.
        """
        state, optimizer_of, rank = optimizer.state, self._state.optimizer_of, self.rank
        shards = {
            slot: LocalShard(shard.tiles, shard.value) if shard.tiles[rank] is None else shard
            for slot, shard in self.items()
            if optimizer_of(slot) is optimizer
        }
        shards.update(wholes)
        outside = {}
        try:
            for slot, shard in shards.items():
                param = slot.param
                outside[slot] = param.data, state.pop(param, None)
                param.data = shard.value
                param.grad = shard.grad
                if shard.grad is not None:
                    slot.store.forget_cast(slot)
                if shard.state:
                    state[param] = shard.state
            yield
        finally:
            for slot, (placeholder, stand_in) in outside.items():
                param, shard = slot.param, shards[slot]
                if param.data_ptr() != shard.value.data_ptr():  # the optimizer assigned to .data
                    shard.value = param.data
                shard.grad, shard.state = param.grad, state.pop(param, {})
                param.grad = None
                param.data = placeholder
                if stand_in is not None:
                    state[param] = stand_in

    # All that follows is *together*.

    def specs(self, slots: Sequence[Slot], sources: Sequence[int] = ()) -> list[ContentSpec]:
        """Optimizer state that is not sharded is taken from each slot's rank in ``sources``.

        By default that is its first holder.
        """
        sources = sources or [slot.layout.holders(self.mesh)[0] for slot in slots]
        pairs = zip(slots, sources, strict=True)
        shards = (self.of(slot) for slot, source in pairs if source == self.rank)
        own = [spec_of(shard.value, shard.grad, shard.state) for shard in shards]
        every = list(map(iter, coordinator.everyone().share_object(own, "describing what moves")))
        return [next(every[source]) for source in sources]

    def gathered(self, kind: str, slot: Slot, phase: str = "other") -> Tensor:
        """A copy of the whole "parameter" or "gradient" that the shards hold."""
        shard = self[slot]
        local = shard.value if kind == "parameter" else shard.grad
        local = torch.zeros_like(shard.value) if local is None else local
        return Resharder.gathering(slot, shard, phase).copy(local, kind)

    def to_one(self, slot: Slot, rank: int, phase: str = "move") -> Resharder:
        """What puts the slot together on ``rank``."""
        return Resharder(slot.name, self.of(slot).tiles, self._whole_on([rank], slot), phase)

    def moved(self, move: Move, mesh: Mesh, from_here: bool) -> LocalShard:
        """The slot's shard in its new placement. The present one stays as it is."""
        slot, layout = move.slot, move.placement
        assert isinstance(layout, Layout)
        tiles = tiles_of(layout, slot.info.shape, mesh)
        tile = layout.ranges(slot.info.shape, mesh, self.rank)
        if (part := move.source.read_shard(slot, tile)) is not None:
            if tiles[self.rank] is None:
                grad = None if part.grad is None else part.value.new_empty(0)
                return LocalShard(tiles, part.value.new_empty(0), grad)
            return LocalShard(tiles, part.value, part.grad, part.state)
        old = self.of(slot) if from_here else self._on_trainer0(move)
        new = Resharder(slot.name, old.tiles, tiles).shard(old, move.spec)
        was_plain = from_here and slot not in self
        if was_plain and new.value is old.value and not layout.is_replicated(mesh):
            # User code may hold the parameter's memory, and must not reach a shard through it.
            new.value = own_copy(new.value)
            new.grad = None if new.grad is None else own_copy(new.grad)
            new.state = {
                key: entry.contiguous() if is_elementwise(entry, new.value) else entry
                for key, entry in new.state.items()
            }
        return replace(new, value=new.value.contiguous())

    def copy_replicas(self, slots: Sequence[Slot], source: int) -> None:
        """Make these plain slots, and their optimizer state, equal those of ``source``."""
        for slot, spec in zip(slots, self.specs(slots, [source] * len(slots)), strict=True):
            shard = self.of(slot)
            resharder = Resharder(slot.name, self._whole_on([source], slot), shard.tiles)
            shard.value.copy_(resharder.tensor(shard.value, "parameter"))
            if (spec.state or shard.state) and (optimizer := self._state.optimizer_of(slot)):
                optimizer.state[slot.param] = resharder.state(shard, spec)

    def copy_shards(self, stale: Collection[int]) -> None:
        """Give the ``stale`` trainers each shard of which another trainer has a copy."""
        due = {}
        for slot in filter(self.__contains__, self._state.slots):
            tiles = self[slot].tiles
            sound = [None if rank in stale else tile for rank, tile in enumerate(tiles)]
            wanted = [t if rank in stale and t in sound else None for rank, t in enumerate(tiles)]
            if copied := [sound.index(tile) for tile in wanted if tile is not None]:
                due[slot] = Resharder(slot.name, sound, wanted), copied[0]
        specs = self.specs(list(due), [source for _, source in due.values()])
        for (slot, (resharder, _)), spec in zip(due.items(), specs, strict=True):
            new = resharder.shard(self[slot], replace(spec, grad=None))
            if new.tiles[self.rank] is not None:
                self[slot].value.copy_(new.value)
                self[slot].state = new.state

    def _on_trainer0(self, move: Move) -> LocalShard:
        slot = move.slot
        content = move.content() or Content(torch.empty(0, dtype=slot.param.dtype))
        value = content.value.to(slot.param.device)
        grad = None if content.grad is None else content.grad.to(value.device)
        state = {
            key: entry.to(value.device) if is_elementwise(entry, value) else entry
            for key, entry in content.state.items()
        }
        return LocalShard(self._whole_on([0], slot), value, grad, state)

    def _whole_on(self, ranks: Sequence[int], slot: Slot) -> Tiles:
        return whole_on(ranks, slot.info.shape, self._trainers)
