"""Which slices change hands when a tensor goes from one layout to another. Plain arithmetic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from nbdist.plan.layout import Layout, Ranges
from nbdist.plan.mesh import Mesh

Tile = tuple[Ranges, ...]
Tiles = Sequence[Tile | None]
"""What each rank holds, if anything. Two tiles are either the same or disjoint."""


def tiles_of(layout: Layout, shape: Sequence[int], mesh: Mesh) -> Tiles:
    ranks = range(mesh.size)
    return [layout.ranges(shape, mesh, r) if layout.holds(mesh, r) else None for r in ranks]


def whole_tile(shape: Sequence[int]) -> Tile:
    return tuple(((0, size),) for size in shape)


def whole_on(ranks: Sequence[int], shape: Sequence[int], trainers: int) -> Tiles:
    whole = whole_tile(shape)
    return [whole if rank in ranks else None for rank in range(trainers)]


def shape_of(tile: Tile) -> tuple[int, ...]:
    return tuple(sum(stop - start for start, stop in ranges) for ranges in tile)


def elements_of(tile: Tile) -> int:
    return prod(shape_of(tile))


@dataclass(frozen=True)
class SliceTransfer:
    """``source`` and ``target`` index the sender's and the receiver's own tensors."""

    sender: int
    receiver: int
    source: Tile
    target: Tile

    @property
    def elements(self) -> int:
        return elements_of(self.source)


def transfers(old: Tiles, new: Tiles, rank: int | None = None) -> Iterator[SliceTransfer]:
    """All transfers, or those that ``rank`` takes part in. What a rank keeps, it sends itself."""
    holders: dict[Tile, list[int]] = {}
    for holder, tile in enumerate(old):
        if tile is not None:
            holders.setdefault(tile, []).append(holder)
    for receiver, wanted in enumerate(new):
        if wanted is None:
            continue
        for tile, ranks in holders.items():
            sender = receiver if old[receiver] == tile else ranks[receiver % len(ranks)]
            if rank is None or rank in (sender, receiver):
                source, target = common(tile, wanted)
                if all(source):
                    yield SliceTransfer(sender, receiver, source, target)


def lacking(old: Tiles, new: Tiles) -> int:
    """The elements that `transfers` sends between ranks, without listing every pair of them."""
    return sum(
        elements_of(wanted) - (0 if had is None else elements_of(common(had, wanted)[0]))
        for had, wanted in zip(old, new, strict=True)
        if wanted is not None
    )


def common(first: Tile, second: Tile) -> tuple[Tile, Tile]:
    """The elements in both tiles, as positions within the first and within the second."""
    dims = [_overlap(a, b) for a, b in zip(first, second, strict=True)]
    return tuple(dim[0] for dim in dims), tuple(dim[1] for dim in dims)


def _overlap(first: Ranges, second: Ranges) -> tuple[Ranges, Ranges]:
    in_first, in_second = [], []
    before_a = 0
    for a, a_stop in first:
        before_b = 0
        for b, b_stop in second:
            start, stop = max(a, b), min(a_stop, b_stop)
            if start < stop:
                in_first.append((before_a + start - a, before_a + stop - a))
                in_second.append((before_b + start - b, before_b + stop - b))
            before_b += b_stop - b
        before_a += a_stop - a
    return tuple(in_first), tuple(in_second)
