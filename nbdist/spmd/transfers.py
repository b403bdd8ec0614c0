"""Moving a tensor from one layout to another, and saying beforehand what that will send."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbdist import comm
from nbdist.plan import Layout, Mesh
from nbdist.sharding import tiles
from nbdist.sharding.reshard import cut, paste, start_transfers
from nbdist.sharding.tiles import SliceTransfer, Tile, elements_of, shape_of
from nbdist.traffic import Label


class Collective(NamedTuple):
    """One call, as the meter will see it. ``members`` are ranks; a "send" has sender, receiver."""

    op: str
    members: tuple[int, ...]
    label: Label


@dataclass(frozen=True)
class MeshPosition:
    """A trainer among the ``ranks`` that share a copy of the model, on the ``mesh`` of those."""

    mesh: Mesh
    ranks: tuple[int, ...]
    position: int

    def members(self, positions: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.ranks[position] for position in positions)

    def along(self, axes: Sequence[str]) -> tuple[int, ...]:
        """The ranks that differ from this one only along ``axes``."""
        ordered = [axis for axis in self.mesh.sizes if axis in axes]
        return self.members(self.mesh.peers(self.position, ordered))


def group(ranks: Sequence[int]) -> Any:
    return comm.group(ranks, "spmd")


@dataclass(frozen=True)
class Ownership:
    """Who holds what of a tensor.

    With ``owners``, the first dim runs over their batches, and each holds all of its own and none
    of the others'. Otherwise ``layout`` applies to the last dims.
    """

    layout: Layout
    owners: tuple[int, ...] | None = None

    def tile(self, shape: tuple[int, ...], mesh: Mesh, position: int) -> Tile:
        lead = len(shape) - len(self.layout.dims)
        tile = self.layout.ranges(shape[lead:], mesh, position)
        if self.owners is None:
            return (*(((0, size),) for size in shape[:lead]), *tile)
        if position not in self.owners:
            return ((), *tile)
        index = self.owners.index(position)
        return (((index, index + 1),), *tile)


@dataclass(frozen=True)
class Transfer:
    """Each trainer gets the parts that it lacks, and only those, from the nearest that has them."""

    place: MeshPosition
    shape: tuple[int, ...]
    dtype: torch.dtype
    source: Ownership
    target: Ownership
    name: str
    kind: str
    phase: str = "forward"

    @cached_property
    def reverse(self) -> "Transfer":
        """The way that the gradient takes."""
        kind = "gradient" if self.kind == "parameter" else self.kind
        return replace(self, source=self.target, target=self.source, kind=kind, phase="backward")

    @cached_property
    def _peers(self) -> tuple[int, ...]:
        mesh, everyone = self.place.mesh, self.source.owners is not None
        axes = [axis for axis in mesh.sizes if everyone or axis in self.source.layout.axes]
        return mesh.peers(self.place.position, axes)

    @cached_property
    def _gathers(self) -> bool:
        return len(self._peers) > 1 and not self.target.layout.axes and self.target.owners is None

    def tile(self, holding: Ownership, position: int) -> Tile:
        return holding.tile(self.shape, self.place.mesh, position)

    @cached_property
    def new_shape(self) -> tuple[int, ...]:
        return shape_of(self.tile(self.target, self.place.position))

    @cached_property
    def _moves(self) -> list[SliceTransfer]:
        """Those that this trainer takes part in, between positions in the model group."""
        everyone = range(self.place.mesh.size)
        old, new = (
            [self.tile(end, p) if p in self._peers else None for p in everyone]
            for end in (self.source, self.target)
        )
        return list(tiles.transfers(old, new, self.place.position))

    @cached_property
    def _incoming(self) -> dict[int, SliceTransfer]:
        return {move.sender: move for move in self._moves if move.receiver == self.place.position}

    @cached_property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(self._incoming[p].elements if p in self._incoming else 0 for p in self._peers)

    def label(self, size: Any) -> Label:
        return Label(self.kind, self.phase, ((self.name, size),))

    @cached_property
    def collectives(self) -> list[Collective]:
        """What this trainer takes part in; for sends, what it receives."""
        sizes, here = tuple(n * self.dtype.itemsize for n in self._sizes), self.place.position
        if self._gathers:
            return [Collective("all_gather", self.place.members(self._peers), self.label(sizes))]
        return [
            Collective("send", self.place.members((peer, here)), self.label(size))
            for peer, size in zip(self._peers, sizes, strict=True)
            if size and peer != here
        ]

    def start(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Begin with this trainer's piece. The function returned waits for its new piece."""
        result = tensor.new_empty(self.new_shape)
        if not self._gathers:
            everyone = group(self.place.ranks)
            return start_transfers(everyone, self._moves, tensor, result, self.label(1))
        _, members, label = self.collectives[0]
        in_order = self.source.owners is not None  # the pieces then lie end to end
        flat = result.view(-1) if in_order else tensor.new_empty(sum(self._sizes))
        work = group(members).all_gather(flat, tensor.reshape(-1), self._sizes, label)

        def finish() -> Tensor:
            work.wait()
            for peer, piece in (
                () if in_order else zip(self._peers, flat.split(self._sizes), strict=True)
            ):
                if (move := self._incoming.get(peer)) is not None:
                    paste(result, move.target, piece.view(shape_of(move.target)))
            return result

        return finish


@dataclass(frozen=True)
class Scatter:
    """A `Transfer` that only slices, fused with the sum over ``axes`` that comes before it."""

    transfer: Transfer
    axes: tuple[str, ...]

    @classmethod
    def fusing(cls, transfer: Transfer, axes: Sequence[str]) -> "Scatter | None":
        """None unless the transfer cuts whole dims along just these axes."""
        pairs = zip(transfer.source.layout.dims, transfer.target.layout.dims, strict=True)
        changed = [(old, new) for old, new in pairs if old != new]
        added = {axis for _, new in changed for axis in new.axes}
        if added != set(axes) or any(old.axes for old, _ in changed):
            return None
        return cls(transfer, tuple(axis for axis in transfer.place.mesh.sizes if axis in added))

    @cached_property
    def _pieces(self) -> list[Tile]:
        """Each member's new tile, as positions within this trainer's old one."""
        transfer, place = self.transfer, self.transfer.place
        held = transfer.tile(transfer.source, place.position)
        peers = place.mesh.peers(place.position, self.axes)
        return [tiles.common(held, transfer.tile(transfer.target, peer))[0] for peer in peers]

    @cached_property
    def collectives(self) -> list[Collective]:
        sizes = tuple(elements_of(piece) * self.transfer.dtype.itemsize for piece in self._pieces)
        members = self.transfer.place.along(self.axes)
        return [Collective("reduce_scatter", members, self.transfer.label(sizes))]

    def start(self, tensor: Tensor) -> Callable[[], Tensor]:
        (_, members, label), sizes = self.collectives[0], list(map(elements_of, self._pieces))
        result = tensor.new_empty(self.transfer.new_shape)
        if any(sizes):
            flat = torch.cat([cut(tensor, piece).reshape(-1) for piece in self._pieces])
            group(members).reduce_scatter(result.view(-1), flat, sizes, label).wait()
        return lambda: result
