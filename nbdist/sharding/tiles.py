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
    return [layout.ranges(shape, mesh, rank) for rank in range(mesh.size)]


def whole_on(ranks: Sequence[int], shape: Sequence[int], trainers: int) -> Tiles:
    whole = tuple(((0, size),) for size in shape)
    return [whole if rank in ranks else None for rank in range(trainers)]


def shape_of(tile: Tile) -> tuple[int, ...]:
    return tuple(sum(stop - start for start, stop in ranges) for ranges in tile)


@dataclass(frozen=True)
class Transfer:
    """``source`` and ``target`` index the sender's and the receiver's own tensors."""

    sender: int
    receiver: int
    source: Tile
    target: Tile

    @property
    def elements(self) -> int:
        return prod(shape_of(self.source))


def transfers(old: Tiles, new: Tiles, rank: int | None = None) -> Iterator[Transfer]:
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
                common = [_overlap(a, b) for a, b in zip(tile, wanted, strict=True)]
                source, target = (tuple(dim[side] for dim in common) for side in (0, 1))
                if all(source):
                    yield Transfer(sender, receiver, source, target)


def _overlap(first: Ranges, second: Ranges) -> tuple[Ranges, Ranges]:
    """The indices in both, as positions within the first and within the second."""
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
