"""Reading reduced gradients, or their norms, out of the shards. One trainer may do so alone."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from nbdist.sharding.coordinator import Priority, Request, Service
from nbdist.sharding.grad_changes import GradChanges
from nbdist.sharding.local_shards import LocalShards
from nbdist.sharding.norms import sharded_norms
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot


class GradReader:
    """A read shows this trainer's own ``changes``, and the whole gradients it has ``written``."""

    def __init__(
        self,
        state: JobState,
        shards: LocalShards,
        changes: GradChanges,
        written: Mapping[Slot, Tensor],
    ) -> None:
        self._state, self._shards, self._changes, self._written = state, shards, changes, written
        self._gather = Service(state.uid, self._serve_whole, Priority.RESULT)
        self._gather_now = Service(state.uid, self._serve_whole_now, Priority.VALUE)
        self._norms = Service(state.uid, self._serve_norms, Priority.RESULT)

    def whole(self, slot: Slot, now: bool = False) -> Tensor:
        """A copy. With ``now``, from before any reduction that is due."""
        service, changes = self._gather_now if now else self._gather, self._changes
        phase, what = self._state.phase or "other", f"gathering {slot.name}.grad"
        stored, cleared = service.request(slot.index, phase, what=what, note=changes.position)
        if (written := self._written.get(slot)) is not None:
            return stored.copy_(written)
        changes.check([slot], cleared)
        return changes.seen(slot, stored)

    def norms(self, slots: Sequence[Slot], order: float) -> Tensor:
        changes, written = self._changes, self._written
        what = f"taking the norm of the gradient of {slots[0].name}"
        norms, cleared = self._norms.request(order, what=what, note=changes.position)
        changes.check((slot for slot in slots if slot not in written), cleared)
        changes.seen_norms(norms)
        for slot, own in written.items():
            norms[slot] = torch.linalg.vector_norm(own, order).to(norms[slot])
        return torch.stack([norms[slot] for slot in slots])

    @torch.no_grad()
    def _serve_whole(self, request: Request) -> tuple[Tensor, int]:
        cleared, (index, phase) = self._changes.align(request), request.args
        return self._shards.gathered("gradient", self._state.slots[index], phase), cleared

    def _serve_whole_now(self, request: Request) -> tuple[Tensor, int]:
        return self._serve_whole(request)

    @torch.no_grad()
    def _serve_norms(self, request: Request) -> tuple[dict[Slot, Tensor], int]:
        cleared, shards = self._changes.align(request), self._shards
        grads = {slot: shards[slot].grad for slot in self._state.slots if slot in shards}
        return sharded_norms(grads, shards.mesh, *request.args), cleared
