"""Copy several sharded tensors into and out of the one flat buffer that a collective takes."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from nbdist import comm
from nbdist._torch import autograd
from nbdist.plan import Mesh
from nbdist.plan.layout import chunk
from nbdist.sharding.buckets import cutting
from nbdist.sharding.store import Slot
from nbdist.traffic import Label


def tile_shape(slot: Slot, mesh: Mesh, rank: int) -> tuple[int, ...]:
    """The shape that ``rank`` computes with: gathered on data axes, still cut on model axes."""
    return slot.layout.only(mesh.model).local_shape(slot.info.shape, mesh, rank)


class FlatLayout:
    """Slots sharded on the same data axes, laid out member by member and then slot by slot."""

    def __init__(self, slots: Sequence[Slot], mesh: Mesh, rank: int, channel: str) -> None:
        members = mesh.peers(rank, cutting(slots[0].layout, mesh, mesh.data))
        self.slots = slots
        self.group = comm.group(members, channel)
        self.shapes = [tile_shape(slot, mesh, rank) for slot in slots]
        pairs = list(zip(slots, self.shapes, strict=True))
        self._boxes = [[_box(*pair, mesh, member) for pair in pairs] for member in members]
        self._extents = [[tuple(s.stop - s.start for s in b) for b in row] for row in self._boxes]
        self._counts = [[prod(extent) for extent in row] for row in self._extents]
        self.sizes = [sum(row) for row in self._counts]
        by_rows = all(map(_by_rows, zip(*self._boxes, strict=True), self.shapes))
        self.in_place = by_rows and len(slots) == 1
        """A lone tensor that is cut by rows is its own flat buffer."""
        first = self._counts[0]
        self._even = by_rows and all(first) and all(row == first for row in self._counts)

    def label(self, kind: str, phase: str, dtype: torch.dtype) -> Label:
        tensors = tuple(
            (slot.name, tuple(row[i] * dtype.itemsize for row in self._counts))
            for i, slot in enumerate(self.slots)
        )
        return Label(kind, phase, tensors)

    def copy_in(self, tiles: Sequence[Tensor], flat: Tensor) -> None:
        count = self.group.size
        if self._even and tiles[0].dtype is not flat.dtype:
            columns = flat.view(count, -1).split(self._counts[0], 1)
            autograd.foreach_copy_(columns, [tile.reshape(count, -1) for tile in tiles])
        elif self._even:
            torch.cat([tile.reshape(count, -1) for tile in tiles], 1, out=flat.view(count, -1))
        elif flat.numel():
            autograd.foreach_copy_(*self._pieces(flat, tiles))

    def copy_out(self, flat: Tensor, tiles: Sequence[Tensor]) -> None:
        count = self.group.size
        if self._even:
            rows = [tile.view(count, -1) for tile in tiles]
            torch.split_with_sizes_copy(flat.view(count, -1), self._counts[0], 1, out=rows)
        elif flat.numel():
            in_flat, in_tiles = self._pieces(flat, tiles)
            autograd.foreach_copy_(in_tiles, in_flat)

    def _pieces(self, flat: Tensor, tiles: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Every member's shards, as views of ``flat`` and as views of ``tiles``."""
        parts = iter(flat.split([count for row in self._counts for count in row]))
        in_flat, in_tiles = [], []
        for boxes, extents in zip(self._boxes, self._extents, strict=True):
            for tile, box, extent, part in zip(tiles, boxes, extents, parts, strict=False):
                if part.numel():
                    in_flat.append(part.view(extent))
                    in_tiles.append(tile[box])
        return in_flat, in_tiles


def _box(slot: Slot, tile: Sequence[int], mesh: Mesh, rank: int) -> tuple[slice, ...]:
    dims = zip(slot.layout.only(mesh.data).dims, tile, strict=True)
    return tuple(slice(*chunk(n, mesh.count(d.axes), mesh.index(rank, d.axes))) for d, n in dims)


def _by_rows(boxes: Sequence[tuple[slice, ...]], shape: tuple[int, ...]) -> bool:
    """Whether the members' shards, one after another, are the tile's own memory."""
    starts = accumulate((box[0].stop - box[0].start for box in boxes), initial=0)
    rest = tuple(slice(0, size) for size in shape[1:])
    pairs = zip(boxes, starts, strict=False)
    return all(box[0].start == start and box[1:] == rest for box, start in pairs)
