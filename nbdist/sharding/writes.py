"""Writes to sharded parameters and gradients, until all trainers have made them.

Under DDP a trainer's write changes only its own replica. If it went straight to that trainer's
shard, every gather would mix it with the others' older ones. So the trainer keeps the whole tensor,
and reads that in place of what it gathers. The shards change at an exchange where all trainers
report the same checksum, so no trainer can tell.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from nbdist.sharding import coordinator
from nbdist.sharding.grad_changes import GradChanges
from nbdist.sharding.precision import overwritten
from nbdist.sharding.replicas import alike, close_factors, differing_error
from nbdist.sharding.reshard import movers, own_copy
from nbdist.sharding.store import Slot
from nbdist.sharding.unsharded import digest
from nbdist.traffic import Label

Kind = Literal["parameter", "gradient"]
Key = tuple[Kind, int]


class WriteReport(NamedTuple):
    """What a trainer tells the others at each exchange. Slots are given by their index."""

    checksums: dict[Key, bytes]
    factors: dict[int, float]
    keeps: bool


class PendingWrites:
    """``gather(kind, slot)`` is the stored whole, and ``store(kind, slot, whole)`` replaces it."""

    def __init__(
        self,
        slots: Callable[[], Sequence[Slot]],
        gather: Callable[[Kind, Slot], Tensor],
        store: Callable[[Kind, Slot, Tensor], None],
        changes: GradChanges,
    ) -> None:
        self._changes = changes
        self._slots, self._gather, self._store = slots, gather, store
        self.keeps = False
        """Whether this trainer will gather after the next step, for aliases that code keeps."""
        self.values: dict[Slot, Tensor] = {}
        self.grads: dict[Slot, Tensor] = {}
        self._held: dict[Kind, dict[Slot, Tensor]] = {
            "parameter": self.values,
            "gradient": self.grads,
        }
        self._checksums: dict[tuple[Kind, Slot], bytes] = {}
        self._factors: dict[Slot, float] = {}
        self._reports: Sequence[WriteReport | None] = ()
        self._disputed: list[Key] = []

    def hold(self, kind: Kind, slot: Slot, whole: Tensor) -> None:
        if (earlier := self._held[kind].get(slot)) is not None:
            whole = overwritten(slot, earlier, whole)
        with torch.inference_mode(False):
            self._held[kind][slot] = own_copy(whole.to_dense())
        self._checksums.pop((kind, slot), None)

    def clear_grad(self, slot: Slot) -> None:
        self.grads.pop(slot, None)
        self._factors.pop(slot, None)

    def drop(self, slot: Slot) -> None:
        self._changes.replace(slot)
        self.values.pop(slot, None)
        self.clear_grad(slot)

    def clear_grads(self) -> None:
        self._changes.reset()
        self.grads.clear()
        self._factors.clear()

    def scale(self, slot: Slot, factor: Tensor | float) -> None:
        """The slot's gradient is this trainer's own whole."""
        self.grads[slot].mul_(factor)
        self._checksums.pop(("gradient", slot), None)

    def note_factor(self, slot: Slot, factor: float) -> None:
        """This trainer has scaled its shard of a gradient, so all others must do the same."""
        self._factors[slot] = self._factors.get(slot, 1.0) * factor

    # At an exchange

    def report(self) -> WriteReport | None:
        if not (self.values or self.grads or self._factors or self.keeps):
            return None
        self._checksums = {
            (kind, slot): self._checksums.get((kind, slot)) or _checksum(whole)
            for kind, held in self._held.items()
            for slot, whole in held.items()
        }
        checksums = {(kind, slot.index): one for (kind, slot), one in self._checksums.items()}
        return WriteReport(checksums, {s.index: f for s, f in self._factors.items()}, self.keeps)

    def confirm(self, reports: Sequence[WriteReport | None]) -> None:
        """Store what all trainers have written alike."""
        self._reports, self._disputed = reports, []
        if not any(reports):
            return
        every = [report.checksums if report else {} for report in reports]
        for key in sorted(set().union(*every)):
            kind, slot = key[0], self._slots()[key[1]]
            if len({checksums.get(key) for checksums in every}) > 1:
                self._disputed.append(key)
            elif slot in self._held[kind]:
                self._commit(kind, slot, self._held[kind][slot])

    @property
    def kept_anywhere(self) -> bool:
        """As of the latest exchange."""
        return any(report and report.keeps for report in self._reports)

    # These are *together*, and follow an exchange.

    @torch.no_grad()
    def agree(self, strict: bool = True) -> None:
        """Store the first writer's of each disputed tensor. If ``strict``, raise if they differ."""
        self._changes.apply()
        differing = self._scaled_apart()
        self._factors.clear()
        for kind, index in list(self._disputed):
            slot, own = self._own(kind, index)
            first = own.clone()
            label = Label(kind, "other", ((slot.name, first.nbytes),))
            movers().broadcast(first, self._writers((kind, index))[0], label).wait()
            if not all(coordinator.everyone().share_object(alike(own, first), "comparing writes")):
                differing.append(slot.name + ".grad" * (kind == "gradient"))
            self._commit(kind, slot, first)
        self._disputed = []
        if differing and strict:
            raise differing_error(differing)

    @torch.no_grad()
    def average_grads(self, used: int) -> None:
        """DDP's backward averages what each had before. ``used`` has a bit for each slot."""
        self._changes.reducing(used)
        for key in [key for key in self._disputed if key[0] == "gradient" and used >> key[1] & 1]:
            slot, own = self._own(*key)
            mean = own / movers().size
            label = Label("gradient", "backward", ((slot.name, mean.nbytes),))
            movers().all_reduce(mean, label).wait()
            self._commit("gradient", slot, mean)
            self._disputed.remove(key)

    def flush(self) -> None:
        """For a trainer that was stopped in a vote, and makes the change late."""
        self._changes.apply()
        for kind, held in self._held.items():
            for slot, whole in list(held.items()):
                self._commit(kind, slot, whole)

    def _own(self, kind: Kind, index: int) -> tuple[Slot, Tensor]:
        slot = self._slots()[index]
        stored, written = self._gather(kind, slot), self._held[kind].get(slot)
        return slot, stored if written is None else overwritten(slot, stored, written)

    def _writers(self, key: Key) -> list[int]:
        return [rank for rank, one in enumerate(self._reports) if one and key in one.checksums]

    def _scaled_apart(self) -> list[str]:
        every: list[Mapping[int, float]] = [one.factors if one else {} for one in self._reports]
        return [
            f"{self._slots()[index].name}.grad"
            for index in sorted(set().union(*every))
            if not close_factors([factors.get(index, 1.0) for factors in every])
        ]

    def _commit(self, kind: Kind, slot: Slot, whole: Tensor) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self._store(kind, slot, whole)
        if kind == "gradient":
            self._changes.replace(slot)
        self._held[kind].pop(slot, None)


def _checksum(whole: Tensor) -> bytes:
    return hashlib.blake2b(digest(whole).cpu().numpy().tobytes(), digest_size=8).digest()
