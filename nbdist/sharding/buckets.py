"""Which parameters travel in one collective. Plain arithmetic, shared with the planner."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from math import prod
from typing import TypeVar

from nbdist.plan import Layout, Mesh, ParamInfo

T = TypeVar("T")

MIB = 1 << 20
REPLICATED_BUCKET = 25 * MIB
"""As in DDP. The first bucket is cut at 1 MiB, so that the reduction starts early."""
WINDOW = 2
"""How many gathered buckets a trainer keeps, beside the one that it prefetches."""


def sharded_bucket(total: int) -> int:
    """The size limit for buckets of sharded parameters whose gathered sizes sum to ``total``."""
    return max(4 * MIB, min(total // 24, 256 * MIB))


@lru_cache(maxsize=2048)
def tile_elements(layout: Layout, shape: tuple[int, ...], mesh: Mesh) -> int:
    """The size of what rank 0 computes with."""
    return prod(layout.only(mesh.model).local_shape(shape, mesh, 0))


@lru_cache(maxsize=2048)
def cutting(layout: Layout, mesh: Mesh, axes: tuple[str, ...]) -> tuple[str, ...]:
    """Those of ``axes`` that really cut the tensor, in the mesh's order."""
    used = set(layout.axes).intersection(axes)
    return tuple(axis for axis, size in mesh.axes if axis in used and size > 1)


@dataclass(frozen=True, eq=False)
class Buckets:
    """The buckets of one job's parameters on the mesh, which are equal on all trainers.

    A parameter's *tile* is what a trainer computes with: gathered along the data axes, and still
    cut along the model axes.
    """

    mesh: Mesh
    params: Mapping[str, tuple[ParamInfo, Layout]]
    devices: Mapping[str, str] = field(default_factory=dict)
    """The type of each parameter's device. A bucket holds only one."""

    @cached_property
    def data_axes(self) -> dict[str, tuple[str, ...]]:
        """The data axes that shard each parameter."""
        mesh = self.mesh
        return {name: cutting(layout, mesh, mesh.data) for name, (_, layout) in self.params.items()}

    @cached_property
    def nbytes(self) -> dict[str, int]:
        """The size of each of rank 0's tiles."""
        return {
            name: tile_elements(layout, info.shape, self.mesh) * info.itemsize
            for name, (info, layout) in self.params.items()
        }

    @cached_property
    def limit(self) -> int:
        return sharded_bucket(self._sharded_bytes)

    @cached_property
    def holds_all_grads(self) -> bool:
        """Whether whole gradients are so small that backward never waits for peers to free one."""
        return self._sharded_bytes <= WINDOW * self.limit

    @cached_property
    def gathers(self) -> list[tuple[str, ...]]:
        """The names in each bucket: the all-gathers of tiles, then one for each of `wholes`."""
        return [*self._all_gathers, *((name,) for name in self.wholes)]

    @cached_property
    def tiles(self) -> dict[str, int]:
        """The bucket that gathers a parameter's tile, if a data axis shards it."""
        return {name: index for index, names in enumerate(self._all_gathers) for name in names}

    @cached_property
    def wholes(self) -> dict[str, int]:
        """The bucket that gathers a parameter whole for eager code, if a model axis cuts it."""
        mesh = self.mesh
        cut = (n for n, (_, layout) in self.params.items() if cutting(layout, mesh, mesh.model))
        return {name: index for index, name in enumerate(cut, len(self._all_gathers))}

    @property
    def reshards_after_forward(self) -> bool:
        """Whether the tiles outgrow the window, so that backward gathers them again."""
        return len(self._all_gathers) > WINDOW

    def for_whole(self, name: str) -> int:
        """The bucket that eager code uses when it reads a parameter that is not replicated."""
        return self.wholes[name] if name in self.wholes else self.tiles[name]

    def reductions(self, names: Iterable[str]) -> list[tuple[str, ...]]:
        """Bucket gradients that come in this order. Without replicas there is nothing to reduce."""
        if self.mesh.count(self.mesh.data) == 1:
            return []

        def limit(name: str, first: bool) -> int:
            return self.limit if self.data_axes[name] else MIB if first else REPLICATED_BUCKET

        def key(name: str) -> Hashable:
            return self._kind(name), name in self.wholes

        dense = (name for name in names if self.params[name][0].kind != "sparse")
        return fill(dense, key, self.nbytes.__getitem__, limit)

    def averages(self, names: Iterable[str]) -> list[tuple[str, ...]]:
        """Bucket the whole gradients of eager code, which are averaged over the model axes."""
        return fill(
            names,
            key=lambda name: (self.params[name][0].dtype, self.devices.get(name)),
            size=lambda name: self.params[name][0].nbytes,
            limit=lambda name, first: REPLICATED_BUCKET,
        )

    @cached_property
    def _sharded_bytes(self) -> int:
        return sum(self.nbytes[name] for name, axes in self.data_axes.items() if axes)

    @cached_property
    def _all_gathers(self) -> list[tuple[str, ...]]:
        sharded = (name for name, axes in self.data_axes.items() if axes)
        return fill(sharded, self._kind, self.nbytes.__getitem__, lambda name, first: self.limit)

    def _kind(self, name: str) -> Hashable:
        return self.data_axes[name], self.params[name][0].dtype, self.devices.get(name)


def fill(
    items: Iterable[T],
    key: Callable[[T], Hashable],
    size: Callable[[T], int],
    limit: Callable[[T, bool], int],
) -> list[tuple[T, ...]]:
    """Cut items of equal key into runs of at most ``limit(item, is the first run)`` bytes.

    An item over the limit is alone in its run. Runs are in the order in which they end.
    """
    runs: list[list[tuple[int, T]]] = []
    last: dict[Hashable, tuple[list[tuple[int, T]], int, bool]] = {}
    for position, item in enumerate(items):
        run, used, first = last.get(key(item), ([], 0, True))
        if run and used + size(item) > limit(item, first):
            run, used, first = [], 0, False
        if not run:
            runs.append(run)
        run.append((position, item))
        last[key(item)] = run, used + size(item), first
    return [tuple(item for _, item in run) for run in sorted(runs, key=lambda run: run[-1][0])]
