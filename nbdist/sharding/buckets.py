"""Which parameters travel in one collective. Plain arithmetic, shared with the planner."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from math import prod
from typing import TypeVar

from nbdist.plan import Layout, Mesh, ParamInfo, Plan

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
    """The size of what its first holder computes with."""
    return prod(layout.only(mesh.model).local_shape(shape, mesh, layout.holders(mesh)[0]))


@lru_cache(maxsize=2048)
def cutting(layout: Layout, mesh: Mesh, axes: tuple[str, ...]) -> tuple[str, ...]:
    """Those of ``axes`` that really cut the tensor, in the mesh's order."""
    used = set(layout.axes).intersection(axes)
    return tuple(axis for axis, size in mesh.axes if axis in used and size > 1)


@dataclass(frozen=True, eq=False)
class Buckets:
    """The buckets of one job's parameters on the mesh, which are equal on all trainers.

    A parameter's *tile* is what a trainer computes with: gathered along the data axes, and still
    cut along the model axes. Buckets are filled by stored bytes, so precision doesn't move them.
    A bucket's parameters are all on the same stages, and other trainers send nothing for it.
    """

    mesh: Mesh
    params: Mapping[str, tuple[ParamInfo, Layout]]
    devices: Mapping[str, str] = field(default_factory=dict)
    """The type of each parameter's device. A bucket holds only one."""
    plan: Plan = field(default_factory=Plan)
    """For its dtypes."""

    @cached_property
    def computed(self) -> dict[str, ParamInfo]:
        """Each parameter as passes gather it."""
        return {name: info.computed(self.plan) for name, (info, _) in self.params.items()}

    @cached_property
    def reduced(self) -> dict[str, ParamInfo]:
        """Each parameter as its gradient travels."""
        return {name: info.reduced(self.plan) for name, (info, _) in self.params.items()}

    @cached_property
    def data_axes(self) -> dict[str, tuple[str, ...]]:
        """The data axes that shard each parameter."""
        mesh = self.mesh
        return {name: cutting(layout, mesh, mesh.data) for name, (_, layout) in self.params.items()}

    @cached_property
    def nbytes(self) -> dict[str, int]:
        """The size of each parameter's tile, on its first holder."""
        return {
            name: tile_elements(layout, info.shape, self.mesh) * info.itemsize
            for name, (info, layout) in self.params.items()
        }

    @cached_property
    def limit(self) -> int:
        return sharded_bucket(self._sharded_bytes)

    @cached_property
    def holds_all_grads(self) -> bool:
        """Whether whole gradients are so small that backward never waits for peers to free one.

        A stage holds its own anyway, to sum them over the microbatches.
        """
        return self.mesh.staged or self._sharded_bytes <= WINDOW * self.limit

    @cached_property
    def gathers(self) -> list[tuple[str, ...]]:
        """The names in each bucket: the all-gathers of tiles, then one for each of `wholes`.

        With a ``param_dtype`` all of these follow again, for code that reads weights as stored.
        """
        first = [*self._all_gathers, *((name,) for name in self.wholes)]
        return first * 2 if self.plan.param_dtype else first

    def is_whole(self, bucket: int) -> bool:
        """Whether it is one of `wholes`."""
        return bucket % self._for_passes >= len(self._all_gathers)

    def is_cast(self, bucket: int) -> bool:
        """Whether it gathers in another dtype than the stored one."""
        return bucket < self._for_passes and self._casts(self.gathers[bucket][0])

    @cached_property
    def tiles(self) -> dict[str, int]:
        """The bucket that gathers a parameter's tile, if a data axis shards it."""
        return {name: index for index, names in enumerate(self._all_gathers) for name in names}

    @cached_property
    def wholes(self) -> dict[str, int]:
        """The bucket that gathers a parameter whole for eager code, if its tile is not that."""
        mesh, layouts = self.mesh, ((name, layout) for name, (_, layout) in self.params.items())
        cut = (n for n, layout in layouts if layout.stages or cutting(layout, mesh, mesh.model))
        return {name: index for index, name in enumerate(cut, len(self._all_gathers))}

    @cached_property
    def ties(self) -> frozenset[str]:
        """The parameters that several stages hold. Those sum their gradients as backward ends."""
        return frozenset(n for n, (_, layout) in self.params.items() if len(layout.stages) > 1)

    @property
    def reshards_after_forward(self) -> bool:
        """Whether the tiles outgrow the window, so that backward gathers them again.

        A stage keeps its tiles, which serve all microbatches.
        """
        return not self.mesh.staged and len(self._all_gathers) > WINDOW

    def for_whole(self, name: str, cast: bool) -> int:
        """The bucket that eager code uses when it reads a parameter that is not replicated."""
        bucket = self.wholes[name] if name in self.wholes else self.tiles[name]
        return bucket if cast or not self._casts(name) else bucket + self._for_passes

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
    def cast_limit(self) -> int:
        """After casting so many bytes of replicated parameters, a trainer drops unused casts."""
        return sharded_bucket(sum(self.nbytes.values()) - self._sharded_bytes)

    @cached_property
    def _for_passes(self) -> int:
        return len(self._all_gathers) + len(self.wholes)

    def _casts(self, name: str) -> bool:
        return self.computed[name] is not self.params[name][0]

    @cached_property
    def _sharded_bytes(self) -> int:
        return sum(self.nbytes[name] for name, axes in self.data_axes.items() if axes)

    @cached_property
    def _all_gathers(self) -> list[tuple[str, ...]]:
        sharded = (name for name, axes in self.data_axes.items() if axes)
        return fill(sharded, self._kind, self.nbytes.__getitem__, lambda name, first: self.limit)

    def _kind(self, name: str) -> Hashable:
        dtypes = self.params[name][0].dtype, self.computed[name].dtype
        return self.data_axes[name], self.params[name][1].stages, dtypes, self.devices.get(name)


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
