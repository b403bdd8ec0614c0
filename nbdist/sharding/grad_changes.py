"""Scalings and clearings of sharded gradients, which trainers reach at different times.

One trainer may still be reading gradients when the others have gone on to clip them. So a factor
waits here until all are at the same place, and meanwhile applies only to what its own trainer
reads. Clearing frees memory, so it can't wait: a read that comes after another's is refused.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from nbdist import comm
from nbdist._torch import autograd
from nbdist.sharding import coordinator
from nbdist.sharding.coordinator import Request
from nbdist.sharding.reshard import LocalShard
from nbdist.sharding.store import Slot


class GradPosition(NamedTuple):
    """How far a trainer has come with its changes."""

    scalings: int
    cleared: int
    """A bit for each slot."""


class GradChanges:
    def __init__(self, shards: Mapping[Slot, LocalShard]) -> None:
        self._shards = shards
        self._factors: dict[Slot, list[Tensor | float]] = {}
        self._scalings = self._cleared = 0

    @property
    def position(self) -> GradPosition:
        return GradPosition(self._scalings, self._cleared)

    def scale(self, slots: Iterable[Slot], factor: Tensor | float) -> None:
        factor = factor.detach().clone() if isinstance(factor, Tensor) else factor
        self._scalings += 1
        for slot in slots:
            self._factors.setdefault(slot, []).append(factor)

    def clear(self, slot: Slot) -> None:
        """This trainer's shard of the gradient is now None, or zeros."""
        self._factors.pop(slot, None)
        self._cleared |= 1 << slot.index

    def replace(self, slot: Slot) -> None:
        """All trainers have given their shards a new gradient."""
        self._factors.pop(slot, None)
        self._cleared &= ~(1 << slot.index)

    def reset(self) -> None:
        self._factors, self._scalings, self._cleared = {}, 0, 0

    def reducing(self, used: int) -> None:
        """*Together.* A backward is about to add to the slots that have a bit in ``used``."""
        self.apply()
        self._cleared &= ~used

    @torch.no_grad()
    def apply(self) -> None:
        """Scale the shards. All trainers must be at the same place."""
        if not self._scalings:
            return
        alike: dict[tuple[int, ...], tuple[list[Tensor | float], list[Tensor]]] = {}
        for slot, factors in self._factors.items():
            if (grad := self._shards[slot].grad) is not None:
                alike.setdefault(tuple(map(id, factors)), (factors, []))[1].append(grad)
        with comm.shield():
            self._factors, self._scalings = {}, 0
            for factors, grads in alike.values():
                for factor in factors:
                    autograd.foreach_mul_(grads, factor)

    def align(self, request: Request) -> int:
        """*Together*, for a read with a `position` as its note. Returns all that are cleared."""
        positions = request.notes
        if positions is None:
            positions = coordinator.everyone().share_object(self.position, "reading gradients")
        elif len(set(positions)) == 1:
            self.apply()
        cleared = 0
        for position in positions:
            cleared |= position.cleared
        return cleared

    def check(self, slots: Iterable[Slot], cleared: int) -> None:
        """Raise if a trainer has ``cleared`` one of the gradients that this one still has."""
        lost = cleared & ~self._cleared
        for slot in (slot for slot in (slots if lost else ()) if lost >> slot.index & 1):
            raise RuntimeError(
                f"{slot.name}.grad can't be read here: another trainer has already cleared the "
                "part that it holds. Read it before optimizer.step(), or on every trainer."
            )

    def seen(self, slot: Slot, stored: Tensor) -> Tensor:
        """Change ``stored``, a copy of the whole gradient, as this trainer has done since."""
        if self._cleared >> slot.index & 1:
            return stored.zero_()
        for factor in self._factors.get(slot, ()):
            autograd.foreach_mul_([stored], factor)
        return stored

    def seen_norms(self, norms: dict[Slot, Tensor]) -> None:
        """As `seen`, for the norms of what is stored."""
        for slot, factors in self._factors.items():
            for factor in factors:
                size = factor.abs().to(norms[slot]) if isinstance(factor, Tensor) else abs(factor)
                norms[slot] = norms[slot] * size
        for slot in norms if self._cleared else ():
            if self._cleared >> slot.index & 1:
                norms[slot] = torch.zeros_like(norms[slot])
