"""Moving a tensor from one layout to another, and saying beforehand what that will send."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbdist import comm
from nbdist.plan import Layout, Mesh
from nbdist.plan.layout import Ranges
from nbdist.traffic import Label

Box = tuple[Ranges, ...]


class Collective(NamedTuple):
    """One call, as the meter will see it. ``members`` are ranks; a "send" has sender, receiver."""

    op: str
    members: tuple[int, ...]
    label: Label


@dataclass(frozen=True)
class Place:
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
class Holding:
    """Who holds what of a tensor.

    With ``owners``, the first dim runs over their batches, and each holds all of its own and none
    of the others'. Otherwise ``layout`` applies to the last dims.
    """

    layout: Layout
    owners: tuple[int, ...] | None = None

    def box(self, shape: tuple[int, ...], mesh: Mesh, position: int) -> Box:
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

    place: Place
    shape: tuple[int, ...]
    dtype: torch.dtype
    source: Holding
    target: Holding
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

    def box(self, holding: Holding, position: int) -> Box:
        return holding.box(self.shape, self.place.mesh, position)

    @cached_property
    def boxes(self) -> tuple[Box, Box]:
        here = self.place.position
        return self.box(self.source, here), self.box(self.target, here)

    @cached_property
    def _incoming(self) -> dict[int, Box]:
        return {p: _overlap(self.box(self.source, p), self.boxes[1]) for p in self._peers}

    @cached_property
    def _outgoing(self) -> dict[int, Box]:
        boxes = {p: _overlap(self.boxes[0], self.box(self.target, p)) for p in self._peers}
        return {p: box for p, box in boxes.items() if p != self.place.position and _count(box)}

    @cached_property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(_count(box) for box in self._incoming.values())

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
        (have, want), here = self.boxes, self.place.position
        work, result = None, tensor.new_empty(_extent(want))
        if self._gathers:
            _, members, label = self.collectives[0]
            in_order = self.source.owners is not None  # the pieces then lie end to end
            flat = result.view(-1) if in_order else tensor.new_empty(sum(self._sizes))
            work = group(members).all_gather(flat, tensor.reshape(-1), self._sizes, label)
            pieces = (
                {} if in_order else dict(zip(self._peers, flat.split(self._sizes), strict=True))
            )
        else:
            counts = zip(self._peers, self._sizes, strict=True)
            pieces = {p: tensor.new_empty(n) for p, n in counts if n and p != here}
            sends = {p: _take(tensor, have, box).contiguous() for p, box in self._outgoing.items()}
            if sends or pieces:
                work = group(self.place.ranks).exchange(sends, pieces, self.label(1))
            if _count(self._incoming[here]):
                pieces = pieces | {here: _take(tensor, have, self._incoming[here])}

        def finish() -> Tensor:
            if work is not None:
                work.wait()
            for peer, piece in pieces.items():
                _put(result, want, self._incoming[peer], piece)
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
    def _boxes(self) -> list[Box]:
        transfer, place = self.transfer, self.transfer.place
        peers = place.mesh.peers(place.position, self.axes)
        return [transfer.box(transfer.target, peer) for peer in peers]

    @cached_property
    def collectives(self) -> list[Collective]:
        sizes = tuple(_count(box) * self.transfer.dtype.itemsize for box in self._boxes)
        members = self.transfer.place.along(self.axes)
        return [Collective("reduce_scatter", members, self.transfer.label(sizes))]

    def start(self, tensor: Tensor) -> Callable[[], Tensor]:
        (have, want), (_, members, label) = self.transfer.boxes, self.collectives[0]
        sizes, result = [_count(box) for box in self._boxes], tensor.new_empty(_extent(want))
        pieces = [_take(tensor, have, box).reshape(-1) for box in self._boxes if _count(box)]
        if pieces:
            group(members).reduce_scatter(result.view(-1), torch.cat(pieces), sizes, label).wait()
        return lambda: result


def _overlap(first: Box, second: Box) -> Box:
    return tuple(
        tuple((max(a, c), min(b, d)) for a, b in ours for c, d in theirs if max(a, c) < min(b, d))
        for ours, theirs in zip(first, second, strict=True)
    )


def _extent(box: Box) -> tuple[int, ...]:
    return tuple(sum(stop - start for start, stop in ranges) for ranges in box)


def _count(box: Box) -> int:
    return prod(_extent(box))


def _slices(held: Ranges, wanted: Ranges) -> list[slice]:
    """Where the ``wanted`` ranges lie in a tensor that holds the ``held`` ones end to end."""
    slices, offset = [], 0
    for start, stop in held:
        shift = offset - start
        slices += [slice(a + shift, b + shift) for a, b in wanted if start <= a < stop]
        offset += stop - start
    return slices


def _take(tensor: Tensor, held: Box, box: Box) -> Tensor:
    for dim, (ours, wanted) in enumerate(zip(held, box, strict=True)):
        if ours != wanted:
            parts = [tensor.narrow(dim, s.start, s.stop - s.start) for s in _slices(ours, wanted)]
            tensor = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return tensor


def _put(tensor: Tensor, held: Box, box: Box, piece: Tensor) -> None:
    piece = piece.reshape(_extent(box))
    into, source = map(_slices, held, box), map(_slices, box, box)
    for here, there in zip(product(*into), product(*source), strict=True):
        tensor[here].copy_(piece[there])
