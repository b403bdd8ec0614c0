"""Cut and move tensors between layouts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor

from nbdist import comm
from nbdist.plan import Layout, Mesh
from nbdist.sharding.store import ContentSpec, Slot
from nbdist.sharding.tiles import SliceTransfer, Tile, Tiles, shape_of, transfers, whole_on
from nbdist.traffic import Label


def cut(tensor: Tensor, tile: Tile) -> Tensor:
    """The elements of ``tile``. They share the tensor's memory where that is possible."""
    for dim, ranges in enumerate(tile):
        if ranges == ((0, tensor.shape[dim]),):
            continue
        parts = [tensor.narrow(dim, start, stop - start) for start, stop in ranges or [(0, 0)]]
        tensor = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return tensor


def part_of(whole: Tensor, layout: Layout, mesh: Mesh, rank: int) -> Tensor:
    """`cut` to what ``rank`` holds under ``layout``."""
    if not layout.holds(mesh, rank):
        return whole.new_empty(0)
    return cut(whole, layout.ranges(whole.shape, mesh, rank))


def own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def paste(tensor: Tensor, tile: Tile, piece: Tensor) -> None:
    """The reverse of `cut`."""
    dims = []
    for ranges in tile:
        pairs, done = [], 0
        for start, stop in ranges:
            pairs.append((slice(start, stop), slice(done, done + stop - start)))
            done += stop - start
        dims.append(pairs)
    for box in product(*dims):
        tensor[tuple(pair[0] for pair in box)] = piece[tuple(pair[1] for pair in box)]


def start_transfers(
    group: comm.Group, moves: Iterable[SliceTransfer], old: Tensor, new: Tensor, label: Label
) -> Callable[[], Tensor]:
    """Fill this member's ``new`` tile from all members' ``old``. The function returned waits."""
    sends, receives, targets = {}, {}, {}
    for move in moves:
        if move.receiver != group.rank:
            sends[move.receiver] = cut(old, move.source).contiguous()
        elif move.sender != group.rank:
            receives[move.sender] = old.new_empty(shape_of(move.target))
            targets[move.sender] = move.target
        elif new is not old:
            paste(new, move.target, cut(old, move.source))
    work = group.exchange(sends, receives, label) if sends or receives else None

    def finish() -> Tensor:
        if work is not None:
            work.wait()
        for sender, piece in receives.items():
            paste(new, targets[sender], piece)
        return new

    return finish


def movers() -> comm.Group:
    return comm.group(range(len(comm.world().workers.trainers)), "move")


@dataclass
class LocalShard:
    """This trainer's part of a parameter, with its gradient and optimizer state."""

    tiles: Tiles
    value: Tensor
    grad: Tensor | None = None
    state: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Resharder:
    """Moves the tensors of one parameter. Every trainer makes the same calls."""

    name: str
    old: Tiles
    new: Tiles
    phase: str = "move"

    @classmethod
    def gathering(cls, slot: Slot, shard: LocalShard, phase: str) -> "Resharder":
        """To the whole tensor on every trainer."""
        trainers = len(shard.tiles)
        return cls(
            slot.name, shard.tiles, whole_on(range(trainers), slot.info.shape, trainers), phase
        )

    def tensor(self, local: Tensor, kind: str) -> Tensor:
        """This trainer's new tile. Without an old one, ``local`` gives only dtype and device."""
        group = movers()
        tile = self.new[group.rank]
        kept = tile is not None and tile == self.old[group.rank]
        result = local if kept else local.new_empty((0,) if tile is None else shape_of(tile))
        holders = [rank for rank, held in enumerate(self.old) if held is not None]
        alone = len(holders) == 1 and self.phase == "move"  # the planner predicts a step's as sends
        if alone and all(wanted == self.old[holders[0]] for wanted in self.new):
            label = Label(kind, self.phase, ((self.name, result.nbytes),))
            if result.numel():
                group.broadcast(result, holders[0], label).wait()
            return result
        moves = transfers(self.old, self.new, group.rank)
        label = Label(kind, self.phase, ((self.name, 1),))
        return start_transfers(group, moves, local, result, label)()

    def copy(self, local: Tensor, kind: str) -> Tensor:
        """Like `tensor`, but never ``local`` itself."""
        result = self.tensor(local, kind)
        return result.clone() if result is local else result

    def state(self, shard: LocalShard, spec: ContentSpec) -> dict[str, Any]:
        """Element-wise entries move as the value does; the others come with ``spec``."""
        moved, like, tile = {}, shard.value, self.new[movers().rank]
        for key, entry in spec.state.items():
            if isinstance(entry, Elementwise):
                moved[key] = self._beside(like, shard.state.get(key), entry, "optimizer")
            elif tile is not None:
                moved[key] = uncut(arrived(entry, like.device), shape_of(tile))
        return {} if tile is None else moved

    def shard(self, shard: LocalShard, spec: ContentSpec) -> LocalShard:
        value, grad = self.tensor(shard.value, "parameter"), None
        if spec.grad is not None:
            entry = Elementwise(shard.value.dtype, spec.grad == "sparse")
            grad = self._beside(shard.value, shard.grad, entry, "gradient")
        return LocalShard(self.new, value, grad, self.state(shard, spec))

    def _beside(self, like: Tensor, own: Tensor | None, entry: "Elementwise", kind: str) -> Tensor:
        """Move a tensor that has the value's shape, and that this trainer may lack."""
        local = like.new_zeros(like.shape, dtype=entry.dtype) if own is None else own.to_dense()
        moved = self.tensor(local, kind)
        return moved.to_sparse(1) if entry.sparse else moved


def spec_of(value: Tensor, grad: Tensor | None, state: dict[str, Any]) -> ContentSpec:
    """Describe a parameter, or any one shard of it."""
    entries = {key: _describe(entry, value) for key, entry in state.items()}
    return ContentSpec(None if grad is None else "sparse" if grad.is_sparse else "dense", entries)


def is_elementwise(entry: Any, like: Tensor) -> bool:
    """Whether an entry of optimizer state has one element per element of ``like``."""
    return isinstance(entry, Tensor) and entry.dim() > 0 and entry.shape == like.shape


@dataclass(frozen=True)
class _Uncut:
    value: Tensor


def uncut(entry: Any, shard_shape: Sequence[int]) -> Any:
    """An entry of optimizer state that is not element-wise, as a shard is to hold it.

    It is marked if it happens to have the shard's shape, as one of Adafactor's factors can.
    """
    alike = isinstance(entry, Tensor) and entry.dim() > 0 and entry.shape == tuple(shard_shape)
    return _Uncut(entry) if alike else entry


def bare(entry: Any) -> Any:
    """The reverse of `uncut`."""
    return entry.value if isinstance(entry, _Uncut) else entry


@dataclass(frozen=True)
class Elementwise:
    """In a `ContentSpec`, stands for an entry of optimizer state that has the value's shape."""

    dtype: torch.dtype
    sparse: bool


@dataclass(frozen=True)
class _OnDevice:
    """A tensor that lives on its parameter's device, whichever that is on each trainer."""

    value: Tensor


def _describe(entry: Any, value: Tensor) -> Any:
    if is_elementwise(entry, value):
        return Elementwise(entry.dtype, entry.is_sparse)
    return _map_leaves(bare(entry), lambda leaf: _leaving(leaf, value.device))


def _leaving(leaf: Any, device: torch.device) -> Any:
    return _OnDevice(leaf.cpu()) if isinstance(leaf, Tensor) and leaf.device == device else leaf


def arrived(entry: Any, device: torch.device) -> Any:
    """Any other entry of a `ContentSpec`, for a parameter on ``device``."""
    return _map_leaves(entry, lambda x: x.value.to(device) if isinstance(x, _OnDevice) else x)


def _map_leaves(entry: Any, change: Callable[[Any], Any]) -> Any:
    """Shampoo and its like keep lists of matrices."""
    if type(entry) is dict:
        return {key: _map_leaves(one, change) for key, one in entry.items()}
    if type(entry) in (list, tuple):
        return type(entry)(_map_leaves(one, change) for one in entry)
    return change(entry)
