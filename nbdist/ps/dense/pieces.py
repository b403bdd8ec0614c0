"""The pieces in which a parameter moves, with its gradient and state, to or from its blocks.

A *box* is a tile with one range in each dim, in the whole parameter's coordinates.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

import torch
from torch import Tensor

from nbdist.plan import Block
from nbdist.ps import wire
from nbdist.sharding.reshard import Elementwise, cut, paste
from nbdist.sharding.store import Content, ContentSpec
from nbdist.sharding.tiles import Tile, common, shape_of

PIECE_BYTES = 8 << 20
IN_FLIGHT = 3
"""How many pieces a worker has under way at once."""

Name = tuple[str, Any]
"""One of a parameter's tensors: the kind that it is metered as, and its key in the state."""
VALUE: Name = "parameter", None
GRAD: Name = "gradient", None
Piece = dict[Name, Tensor]
"""One box of each of those tensors. One that is left out is zero there."""
Entries = dict[Name, Elementwise]


def entries_of(spec: ContentSpec, dtype: torch.dtype) -> Entries:
    """What has the parameter's shape, and so moves in pieces."""
    entries = {VALUE: Elementwise(dtype, False)}
    if spec.grad is not None:
        entries[GRAD] = Elementwise(dtype, spec.grad == "sparse")
    state = spec.state.items()
    return entries | {("optimizer", k): one for k, one in state if isinstance(one, Elementwise)}


def in_block(tile: Tile, block: Block) -> Tile:
    """The part of ``tile`` that is in the block's rows."""
    if not tile:
        return tile
    rows = ((max(start, block.start), min(stop, block.stop)) for start, stop in tile[0])
    return tuple((start, stop) for start, stop in rows if start < stop), *tile[1:]


def boxes(tile: Tile, entries: Entries) -> Iterator[Tile]:
    """Cut ``tile`` so that no piece is over `PIECE_BYTES`."""
    most = max(PIECE_BYTES // sum(one.dtype.itemsize for one in entries.values()), 1)
    for ranges in product(*tile):
        yield from _split(ranges, most)


def _split(ranges: Sequence[tuple[int, int]], most: int) -> Iterator[Tile]:
    size = prod(stop - start for start, stop in ranges)
    if size > most:
        start, stop = ranges[0]
        rows = max(most // (size // (stop - start)), 1)
        for at, rest in product(range(start, stop, rows), _split(ranges[1:], most)):
            yield ((at, min(at + rows, stop)),), *rest
    elif size:
        yield tuple((one,) for one in ranges)


def piece_of(content: Content, tile: Tile, box: Tile, names: Sequence[Name]) -> Piece:
    """``content`` holds ``tile``. Dense tensors give views."""
    held = {VALUE: content.value, GRAD: content.grad}
    held |= {("optimizer", key): one for key, one in content.state.items()}
    where = common(tile, box)[0]
    return {name: _cut(one, where) for name in names if (one := held.get(name)) is not None}


def _cut(tensor: Tensor, where: Tile) -> Tensor:
    if not tensor.is_sparse:
        return cut(tensor.detach(), where)
    ((start, stop),) = where[0]
    rows = tensor.narrow_copy(0, start, stop - start).coalesce()
    if shape_of(where) == rows.shape:
        return rows
    return cut(rows.to_dense(), (((0, stop - start),), *where[1:]))


def bytes_by_kind(piece: Piece) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for (kind, _), tensor in piece.items():
        sizes[kind] += wire.nbytes(tensor)
    return sizes


class Assembly:
    """A shard or a block while its pieces arrive, from any threads."""

    def __init__(self, tile: Tile, entries: Entries, device: torch.device) -> None:
        self._tile, self._entries, self._device = tile, entries, device
        self._shape, self._lock = shape_of(tile), threading.Lock()
        self._dense: dict[Name, Tensor] = {}
        self._sparse: dict[Name, list[tuple[Tensor, Tensor]]] = {}

    def put(self, box: Tile, piece: Mapping[Name, Tensor]) -> None:
        where = common(self._tile, box)[0]
        for name, tensor in piece.items():
            entry = self._entries[name]
            if tensor.is_sparse and entry.sparse and tensor.shape[1:] == self._shape[1:]:
                indices = tensor.indices().to(self._device, copy=True)
                indices[0] += where[0][0][0]
                values = tensor.values().to(self._device, entry.dtype, copy=True)
                self._sparse.setdefault(name, []).append((indices, values))
            else:
                paste(self._dense_of(name), where, tensor.to(self._device).to_dense())

    def finish(self) -> Content:
        """Its state has only the entries that came in pieces."""
        made = {name: self._finished(name) for name in self._entries}
        state = {key: one for (kind, key), one in made.items() if kind == "optimizer"}
        return Content(made[VALUE], made.get(GRAD), state)

    def _dense_of(self, name: Name) -> Tensor:
        with self._lock:
            if name not in self._dense:
                make: Any = torch.empty if name == VALUE else torch.zeros
                dtype = self._entries[name].dtype
                self._dense[name] = make(self._shape, dtype=dtype, device=self._device)
            return self._dense[name]

    def _finished(self, name: Name) -> Tensor:
        if name not in self._sparse:
            dense = self._dense_of(name)
            return dense.to_sparse(1) if self._entries[name].sparse else dense
        indices, values = zip(*self._sparse[name], strict=True)
        sparse = torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values), self._shape, check_invariants=False
        )
        return (
            self._dense[name].add_(sparse).to_sparse(1)
            if name in self._dense
            else sparse.coalesce()
        )
