"""Taking DTensors apart on the workers and joining them in the notebook, with no collective."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from nbdist._torch.cluster import split_indices

_REDUCTIONS = {
    "sum": torch.sum,
    "avg": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "product": torch.prod,
}
# While the notebook unpickles a pulled value: its DTensors, already joined.
wholes: ContextVar[list[torch.Tensor]] = ContextVar("wholes")


@dataclass(frozen=True)
class DTensorShard:
    """One trainer's part of a DTensor."""

    shape: tuple[int, ...]  # of the whole
    ranks: tuple[int, ...]  # of the mesh
    count: int  # how many shards make the whole
    partial: tuple[tuple[int, str], ...]  # size and reduction of each axis with unreduced terms
    term: tuple[int, ...] = ()  # its place on those axes
    indices: tuple[torch.Tensor | slice, ...] = ()  # its place in each dim
    values: torch.Tensor | None = None  # None if another trainer has the same


def shard_of(tensor: Any, root: int) -> DTensorShard:
    """This trainer's shard. Among replicas, those in line with the rank ``root`` count."""
    from torch.distributed.tensor import Partial

    mesh, count, partial, term = tensor.device_mesh, 1, [], []
    here = mesh.get_coordinate()
    there = next(iter((mesh.mesh == root).nonzero().tolist()), [0] * mesh.ndim)
    indices: dict[int, torch.Tensor] = {}
    wanted = here is not None
    for axis, placement in enumerate(tensor.placements):
        size, index = mesh.size(axis), here[axis] if here else 0
        count *= 1 if placement.is_replicate() else size
        if placement.is_replicate():
            wanted = wanted and index == there[axis]
        elif type(placement) is Partial and placement.reduce_op in _REDUCTIONS:
            partial.append((size, placement.reduce_op))
            term.append(index)
        elif placement.is_partial():
            raise TypeError(f"{placement} can't be joined locally. Call .full_tensor() in a cell.")
        else:
            dim = placement.dim
            rows = indices[dim] if dim in indices else torch.arange(tensor.shape[dim])
            indices[dim] = split_indices(placement, rows, size)[index]
    outline = (tuple(tensor.shape), tuple(mesh.mesh.flatten().tolist()), count, tuple(partial))
    if not wanted:
        return DTensorShard(*outline)
    local = tensor.detach().to_local()
    local = local.wait() if hasattr(local, "wait") else local
    places = tuple(_compact(indices.get(dim), size) for dim, size in enumerate(tensor.shape))
    return DTensorShard(*outline, tuple(term), places, local)


def _compact(indices: torch.Tensor | None, size: int) -> torch.Tensor | slice:
    if indices is None or not len(indices):
        return slice(0, size if indices is None else 0)
    first, last = int(indices[0]), int(indices[-1])
    return slice(first, last + 1) if last - first + 1 == len(indices) else indices


def join(shards: Sequence[DTensorShard]) -> torch.Tensor:
    """The whole of the first shard's tensor. Shards on other meshes are ignored."""
    first = shards[0]
    parts = [s for s in shards if s.values is not None and s.ranks == first.ranks]
    if len(parts) != first.count:
        raise ValueError(
            f"a DTensor of shape {first.shape} has {first.count} shards on the trainers "
            f"{list(first.ranks)}, but not all of them were found. It must have the same DTensors "
            "on those trainers, and they must be alive, and idle or in the same cell"
        )
    if not all(part.shape == first.shape and _fits(part) for part in parts):
        sizes = ", ".join(
            str(tuple(part.values.shape)) for part in parts if part.values is not None
        )
        raise ValueError(
            f"a DTensor of shape {first.shape} has shards of the shapes {sizes}, which is not how "
            "its placements cut it. Gather its .to_local(), and join those yourself"
        )
    whole = None
    for part in parts:
        assert part.values is not None
        if whole is None:
            whole = part.values.new_empty((*(size for size, _ in first.partial), *first.shape))
        if not part.values.numel():
            continue
        places = part.indices
        if not all(isinstance(place, slice) for place in places):
            every = [torch.arange(size)[p] for size, p in zip(first.shape, places, strict=True)]
            places = torch.meshgrid(*every, indexing="ij")
        whole[(*part.term, *places)] = part.values
    assert whole is not None
    for axis, (_, reduction) in reversed(list(enumerate(first.partial))):
        whole = _REDUCTIONS[reduction](whole, axis).to(whole.dtype)  # type: ignore[operator]
    return whole


def _fits(shard: DTensorShard) -> bool:
    """``DTensor.from_local`` takes any shard, and one of a single row would be broadcast."""
    assert shard.values is not None
    sizes = tuple(p.stop - p.start if isinstance(p, slice) else len(p) for p in shard.indices)
    return shard.values.shape == sizes or (0 in sizes and not shard.values.numel())


def joined(number: int, parameter: bool, requires_grad: bool) -> torch.Tensor:
    """What a DTensor unpickles as."""
    whole = wholes.get()[number]
    return torch.nn.Parameter(whole, requires_grad) if parameter else whole


def blank(cls: type) -> Any:
    return object.__new__(cls)


def same(value: Any) -> Any:
    return value
