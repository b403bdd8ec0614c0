"""Which elements of a tensor each trainer holds.

`Layout.ranges` is the one device-to-slices map: storing, moving, saving and drawing all use it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any

from nbdist.plan.mesh import PP, Mesh

Ranges = tuple[tuple[int, int], ...]
"""Ascending half-open index ranges along one dim. A trainer holds them end to end."""


def chunk(size: int, parts: int, index: int) -> tuple[int, int]:
    """Bounds of part ``index``, cut as `torch.chunk` and DTensor do: late parts may be empty."""
    width = -(-size // parts)
    return min(size, index * width), min(size, (index + 1) * width)


@dataclass(frozen=True)
class Split:
    """How one dim is cut.

    Model axes cut first. They see the dim as ``(segments, n, unit)`` and cut ``n``, so a fused QKV
    weight (3 segments) is cut by whole heads (a unit of one head). Data axes then cut what is left.
    """

    axes: tuple[str, ...] = ()
    segments: int = 1
    unit: int = 1

    def ranges(self, size: int, mesh: Mesh, rank: int) -> Ranges:
        model = [axis for axis in self.axes if axis not in mesh.data]
        data = [axis for axis in self.axes if axis in mesh.data]
        segments, unit = (self.segments, self.unit) if mesh.count(model) > 1 else (1, 1)
        length = size // segments
        low, high = chunk(length // unit, mesh.count(model), mesh.index(rank, model))
        width = (high - low) * unit
        first, last = chunk(width * segments, mesh.count(data), mesh.index(rank, data))
        held = []
        for segment in range(segments):
            start, stop = max(first - segment * width, 0), min(last - segment * width, width)
            if start < stop:
                offset = segment * length + low * unit
                held.append((offset + start, offset + stop))
        return tuple(held)


@dataclass(frozen=True)
class Layout:
    """A placement on the mesh: one `Split` per dim. With no axes, the tensor is whole.

    Only the trainers of ``stages`` hold any of it, and each of those stages has all of it. Without
    ``stages``, it lies over the whole mesh.
    """

    dims: tuple[Split, ...]
    stages: tuple[int, ...] = ()

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.dims, self.stages)  # the hash of a string differs between processes

    @cached_property
    def _hash(self) -> int:
        """Layouts key the caches that let a model's many alike tensors share their work."""
        return hash((self.dims, self.stages))

    @staticmethod
    @cache
    def replicated(ndim: int) -> "Layout":
        return Layout((Split(),) * ndim)

    @cached_property
    def axes(self) -> tuple[str, ...]:
        return tuple(axis for dim in self.dims for axis in dim.axes)

    @cached_property
    def spec(self) -> tuple[str | tuple[str, ...] | None, ...]:
        """The form that users write, such as ``("tp", None)``."""
        return tuple(dim.axes[0] if len(dim.axes) == 1 else dim.axes or None for dim in self.dims)

    def on(self, stages: Iterable[int]) -> "Layout":
        """The same cuts, on the sub-meshes of ``stages``."""
        stages = tuple(sorted(set(stages)))
        return self if stages == self.stages else Layout(self.dims, stages)

    def holds(self, mesh: Mesh, rank: int) -> bool:
        """Whether ``rank`` is on one of the tensor's stages. Its shard may still be empty."""
        return not self.stages or mesh.stage(rank) in self.stages

    def holders(self, mesh: Mesh) -> tuple[int, ...]:
        return _holders(self.stages, mesh)

    def is_replicated(self, mesh: Mesh) -> bool:
        """Whether it is an ordinary tensor on every trainer. One that belongs to stages is not."""
        return not self.stages and mesh.count(self.axes) == 1

    def only(self, axes: Sequence[str]) -> "Layout":
        """This layout, gathered along every axis but ``axes``."""
        return _only(self, tuple(axes))

    def ranges(self, shape: Sequence[int], mesh: Mesh, rank: int) -> tuple[Ranges, ...]:
        """For each dim, the indices that ``rank`` holds."""
        if not self.holds(mesh, rank):
            return ((),) * len(shape)
        return tuple(d.ranges(size, mesh, rank) for d, size in zip(self.dims, shape, strict=True))

    def local_shape(self, shape: Sequence[int], mesh: Mesh, rank: int) -> tuple[int, ...]:
        """Off the tensor's stages it is ``(0,)``, so that even a scalar has no elements there."""
        return _local_shape(self, tuple(shape), mesh, rank)


@lru_cache(maxsize=1024)
def _holders(stages: tuple[int, ...], mesh: Mesh) -> tuple[int, ...]:
    return tuple(rank for rank in range(mesh.size) if not stages or mesh.stage(rank) in stages)


@lru_cache(maxsize=1024)
def _only(layout: Layout, axes: tuple[str, ...]) -> Layout:
    kept = (replace(dim, axes=tuple(a for a in dim.axes if a in axes)) for dim in layout.dims)
    dims = tuple(dim if dim.axes else Split() for dim in kept)
    return Layout(dims, layout.stages if PP in axes else ())


@lru_cache(maxsize=4096)
def _local_shape(layout: Layout, shape: tuple[int, ...], mesh: Mesh, rank: int) -> tuple[int, ...]:
    if not layout.holds(mesh, rank):
        return (0,)
    return tuple(sum(b - a for a, b in held) for held in layout.ranges(shape, mesh, rank))
