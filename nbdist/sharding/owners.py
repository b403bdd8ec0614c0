"""Updates of sharded tensors by optimizers that look at a whole tensor, such as Muon.

Each such tensor has an *owner*: one trainer, which gathers it with its gradient and state, runs the
optimizer on it, and scatters the result. Between steps everything is in shards, as usual. A
tensor that is whole on its stage needs no owner.
"""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from nbdist._torch import autograd
from nbdist.plan import ParamInfo
from nbdist.sharding import coordinator
from nbdist.sharding.agreement import Agreement
from nbdist.sharding.mesh_store import MeshStore
from nbdist.sharding.reshard import LocalShard, Resharder, bare, is_elementwise, spec_of
from nbdist.sharding.store import Slot
from nbdist.sharding.tiles import whole_on

EXCHANGES = 3
"""How many a step makes for these tensors, besides its vote."""


def owners(
    params: Iterable[ParamInfo], trainers: int, holders: Mapping[str, Sequence[int]] | None = None
) -> dict[str, int]:
    """The largest tensor first, each to that of its ``holders`` which has least so far."""
    heaps: dict[Sequence[int], list[tuple[int, int]]] = {}
    chosen = {}
    for info in sorted(params, key=lambda info: (-info.numel, info.name)):
        ranks = range(trainers) if holders is None else holders[info.name]
        if ranks not in heaps:
            heaps[ranks] = [(0, rank) for rank in ranks]
        load, chosen[info.name] = heaps[ranks][0]
        heapq.heapreplace(heaps[ranks], (load + info.numel, chosen[info.name]))
    return chosen


class OwnedTensors:
    """The sharded tensors of one step, each whole on its owner. Making this is collective."""

    def __init__(self, store: MeshStore, slots: Sequence[Slot], owner: dict[str, int]) -> None:
        self._store, self._owner = store, owner
        store.gatherer.free_all()
        with torch.no_grad():
            self.wholes = {slot: self._gather(slot) for slot in slots}
        """What the optimizer is to see. It skips the tensors of other owners: they have no grad."""
        self._grads = {
            slot: (whole.grad, autograd.version(whole.grad))
            for slot, whole in self.wholes.items()
            if whole.grad is not None
        }

    @torch.no_grad()
    def scatter(self, agreement: Agreement, what: str) -> None:
        """*Together.* Owners keep their results until all have them, so this can be repeated."""
        own = {}
        for slot, (grad, version) in self._grads.items():
            whole = self.wholes[slot]
            spec = spec_of(whole.value, whole.grad, whole.state)
            same = whole.grad is grad and autograd.version(grad) == version
            own[slot.name] = replace(spec, grad=None) if same else spec, same
        notes = coordinator.together(f"scattering the result of {what}", own)
        for slot, whole in self.wholes.items():
            spec, same_grad = notes[self._owner[slot.name]][slot.name]
            shard = self._store.shards[slot]
            new = Resharder(slot.name, whole.tiles, shard.tiles, "update").shard(whole, spec)
            shard.value.copy_(new.value)
            shard.grad, shard.state = shard.grad if same_grad else new.grad, new.state
        agreement.commit(f"the end of {what}", self.forget)

    def forget(self) -> None:
        self.wholes, self._grads = {}, {}

    def _gather(self, slot: Slot) -> LocalShard:
        shard, owner = self._store.shards[slot], self._owner[slot.name]
        tiles = whole_on([owner], slot.info.shape, len(shard.tiles))
        gather = Resharder(slot.name, shard.tiles, tiles, "update").tensor
        assert shard.grad is not None
        value, grad = gather(shard.value, "parameter"), gather(shard.grad, "gradient")
        state = {
            key: gather(entry, "optimizer") if is_elementwise(entry, shard.value) else bare(entry)
            for key, entry in shard.state.items()
        }
        if owner == self._store.rank:
            return LocalShard(tiles, value, grad, state)
        return LocalShard(tiles, shard.value)
