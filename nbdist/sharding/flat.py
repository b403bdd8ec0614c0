"""Pack several sharded tensors into the one flat buffer that a collective takes."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from nbdist import comm
from nbdist.plan.layout import Layout, chunk
from nbdist.plan.mesh import Mesh
from nbdist.sharding.store import Slot
from nbdist.traffic import Label


def layout_of(slot: Slot) -> Layout:
    layout = slot.placement or Layout.replicated(len(slot.info.shape))
    assert isinstance(layout, Layout)
    return layout


def data_axes(slot: Slot, mesh: Mesh) -> tuple[str, ...]:
    """The data axes along which the slot is really sharded, in the mesh's order."""
    axes = layout_of(slot).axes
    return tuple(a for a, size in mesh.axes if a in axes and a in mesh.data and size > 1)


def tile_shape(slot: Slot, mesh: Mesh, rank: int) -> tuple[int, ...]:
    """The shape that ``rank`` computes with: gathered on data axes, still cut on model axes."""
    return layout_of(slot).only(mesh.model).local_shape(slot.info.shape, mesh, rank)


class FlatLayout:
    """Slots sharded on the same data axes, laid out member by member and then slot by slot."""

    def __init__(self, slots: Sequence[Slot], mesh: Mesh, rank: int, channel: str) -> None:
        members = mesh.peers(rank, data_axes(slots[0], mesh))
        self.slots = slots
        self.group = comm.group(members, channel)
        self.shapes = [tile_shape(slot, mesh, rank) for slot in slots]
        self._boxes = [
            [
                _box(slot, shape, mesh, member)
                for slot, shape in zip(slots, self.shapes, strict=True)
            ]
            for member in members
        ]
        self._extents = [[tuple(s.stop - s.start for s in b) for b in row] for row in self._boxes]
        self._counts = [[prod(extent) for extent in row] for row in self._extents]
        self.sizes = [sum(row) for row in self._counts]
        # A lone tensor cut by rows is its own flat buffer.
        self._flat = len(slots) == 1 and all(
            row[0][1:] == self.shapes[0][1:] for row in self._extents
        )

    def label(self, kind: str, phase: str) -> Label:
        tensors = tuple(
            (slot.name, tuple(row[i] * slot.info.itemsize for row in self._counts))
            for i, slot in enumerate(self.slots)
        )
        return Label(kind, phase, tensors)

    def pack(self, tiles: Sequence[Tensor]) -> Tensor:
        if self._flat:
            return tiles[0].reshape(-1)
        pairs = (pair for row in self._boxes for pair in zip(tiles, row, strict=True))
        return torch.cat([tile[box].reshape(-1) for tile, box in pairs])

    def unpack(self, flat: Tensor) -> list[Tensor]:
        """Tiles that share no memory with each other."""
        if self._flat:
            return [flat.view(self.shapes[0])]
        tiles = [flat.new_empty(shape) for shape in self.shapes]
        for member, part in enumerate(flat.split(self.sizes)):
            pieces = self.shards(part, member)
            for tile, box, piece in zip(tiles, self._boxes[member], pieces, strict=True):
                tile[box] = piece
        return tiles

    def shards(self, part: Tensor, member: int) -> list[Tensor]:
        """Views of one member's part of the flat buffer."""
        pieces = zip(part.split(self._counts[member]), self._extents[member], strict=True)
        return [piece.view(extent) for piece, extent in pieces]


def _box(slot: Slot, tile: Sequence[int], mesh: Mesh, rank: int) -> tuple[slice, ...]:
    dims = zip(layout_of(slot).only(mesh.data).dims, tile, strict=True)
    return tuple(slice(*chunk(n, mesh.count(d.axes), mesh.index(rank, d.axes))) for d, n in dims)
