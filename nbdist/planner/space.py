"""The choices that a search makes: the mesh, its stages, and what its axes split and shard."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod
from typing import TYPE_CHECKING, Any

from nbdist.job.survey import Target
from nbdist.plan import PP, Layout, Mesh, ParamInfo, Plan, PlanError, Workers, mesh_of, resolve
from nbdist.plan.syntax import dim_axes
from nbdist.planner import balancing
from nbdist.planner.hardware import Hardware
from nbdist.planner.pages import family
from nbdist.spmd import presets

if TYPE_CHECKING:
    from nbdist.planner.study import Study

_EP = "ep"
_WIDEST_MODEL_AXIS = 8
_LARGE = 1 << 20


@dataclass(frozen=True)
class Base:
    """A mesh and a completed choice for its model axes, on which data axes are still free.

    ``place`` is what the search has pinned so far, and ``along`` the axes that it may shard on.
    """

    pins: Plan
    place: Mapping[str, Any]
    target: Target
    along: tuple[str, ...]
    words: tuple[str, ...]


class Space:
    """``pins`` is a plan, or only its ``place``, which may then name the axes "dp" and "tp"."""

    def __init__(
        self,
        study: Study,
        workers: Workers,
        pins: Any,
        hardware: Hardware,
        recompute: Sequence[str] = (),
    ) -> None:
        self._study, self._workers, self._hardware = study, workers, hardware
        count = len(workers.trainers)
        self._fixed = isinstance(pins, Plan) and pins.mesh is not None
        if not isinstance(pins, Plan):
            pins = Plan(mesh={"dp": count, "tp": 1}, place=pins)
        self._pins: Plan = pins.replace(recompute=recompute) if recompute else pins
        specs = (pin for pin in pins.place.values() if isinstance(pin, tuple))
        self._named = {axis for spec in specs for entry in spec for axis in dim_axes(entry)}
        resolved = resolve(pins, study.params, study.modules, workers)
        self.free = [info for info in study.params if info.name not in resolved.pins]
        self.resolved = resolved
        self._tried: set[Plan] = set()
        self.refusal: PlanError | None = None
        """Why the last mesh that was ruled out could not take the pins."""

    def bases(self) -> Iterator[Base]:
        """Those without stages, unless the pins have some."""
        for pins in self._meshes():
            yield from self._on_mesh(pins, ())
        if self._by_expert and not self._fixed and "tp" not in self._named:
            yield from self._expert_parallel()

    @property
    def depths(self) -> list[int]:
        """The numbers of stages that the search may choose."""
        free = not self._fixed and self._study.can_split
        return balancing.depths(len(self._workers.trainers)) if free else []

    def pipelines(self, depth: int, memory: bool) -> Iterator[Base]:
        """Stages of equal time or ``memory``, each of them whole or split as widely as may be."""
        rest = len(self._workers.trainers) // depth
        for width in [1] * ("tp" not in self._named) + self._widths(rest)[-1:]:
            mesh = {PP: depth, "dp": rest // width}
            mesh |= {"tp": width} if width > 1 else {}
            if mesh["dp"] == 1 and "dp" not in self._named:
                del mesh["dp"]
            cuts = balancing.placeholders(depth)
            try:
                pins = self._pins.replace(mesh=mesh, data=None, stages=cuts)
                pins = balancing.balanced(self._study, pins, self._workers, self._hardware, memory)
            except PlanError:  # such as a model with too few layers
                return
            if pins not in self._tried:
                self._tried.add(pins)
                yield from self._on_mesh(
                    pins, (f"stages of equal {'memory' if memory else 'time'}",)
                )

    def _expert_parallel(self) -> Iterator[Base]:
        """Over as many trainers as each layer has experts for, or as share a host."""
        count, fewest = (
            len(self._workers.trainers),
            min(s.size for s in self._study.stacks.values()),
        )
        widths = [width for width in range(2, fewest + 1) if count % width == 0]
        near = [width for width in widths if width <= (self._hardware.host_size or count)]
        for width in dict.fromkeys(widths[-1:] + near[-1:]):
            mesh = {"dp": count // width} if width < count or "dp" in self._named else {}
            yield from self._on_mesh(self._pins.replace(mesh=mesh | {_EP: width}, data=None), ())

    @cached_property
    def _by_expert(self) -> dict[str, Any]:
        stacked = {name for stack in self._study.stacks.values() for name in stack.params}
        free = (info for info in self.free if info.name in stacked and _can_split(info))
        return {info.name: (_EP, *[None] * (len(info.shape) - 1)) for info in free}

    def _on_mesh(self, pins: Plan, first: tuple[str, ...]) -> Iterator[Base]:
        mesh = mesh_of(pins, len(self._workers.trainers))
        for place, words in self._splits(mesh):
            for served, more in self._sparse():
                try:
                    target = self.complete(pins, place | served)
                except PlanError as error:
                    self.refusal = error
                    continue
                along = tuple(axis for axis in mesh.data if mesh.sizes[axis] > 1)
                base = Base(pins, place | served, target, along, first + words + more)
                yield base
                yield from self._hybrids(base)

    def complete(self, pins: Plan, place: Mapping[str, Any]) -> Target:
        return self._study.complete(_joined(pins, place), self._workers)

    def written(self, pins: Plan, place: Mapping[str, Any]) -> Plan:
        """The plan, with a glob wherever all the layers of a kind have one entry."""
        families: dict[str, list[str]] = {}
        for info in self._study.params:
            families.setdefault(family(info.name), []).append(info.name)
        short: dict[str, Any] = {}
        for glob, names in families.items():
            entries = {name: place[name] for name in names if name in place}
            alike = len(entries) == len(names) > 1 and len(set(entries.values())) == 1
            short |= {glob: entries[names[0]]} if alike else entries
        plans = _joined(pins, short), _joined(pins, place)
        known = self._study.params, self._study.modules, self._workers
        with suppress(PlanError):
            if resolve(plans[0], *known).pins == resolve(plans[1], *known).pins:
                return plans[0]
        return plans[1]

    def _meshes(self) -> Iterator[Plan]:
        if self._fixed:
            yield self._pins
            return
        widths = self._widths(count := len(self._workers.trainers))
        if "tp" in self._named:
            widths = widths or [count]
        else:
            yield self._pins.replace(mesh={"dp": count}, data=None)
        for width in widths if "tp" in self._named or self._study.can_split else ():
            mesh = {"dp": count // width} if width < count or "dp" in self._named else {}
            yield self._pins.replace(mesh=mesh | {"tp": width}, data=None)

    def _widths(self, trainers: int) -> list[int]:
        widest = max(self._hardware.host_size or 0, _WIDEST_MODEL_AXIS)
        return [width for width in range(2, widest + 1) if trainers % width == 0]

    def _splits(self, mesh: Mesh) -> Iterator[tuple[dict[str, Any], tuple[str, ...]]]:
        axes = tuple(axis for axis in mesh.within_stage if mesh.sizes[axis] > 1)
        if not axes or self._fixed or "tp" in self._named:
            yield {}, ()
        if _EP in axes and self._by_expert:
            yield self._by_expert, ("experts split",)
        if not axes or (axes == (_EP,) and self._by_expert):
            return
        for place, words in self._seeds:
            yield (
                {n: tuple(axes if entry else None for entry in s) for n, s in place.items()},
                words,
            )

    @cached_property
    def _seeds(self) -> list[tuple[dict[str, Any], tuple[str, ...]]]:
        """Megatron's pairs of layers, and those together with every other large matrix."""
        study, count = self._study, len(self._workers.trainers)
        free = {info.name: info for info in self.free if _can_split(info)}
        found: list[tuple[dict[str, Any], tuple[str, ...]]] = []
        try:
            plan = presets.tensor_parallel(study.model, study.tracer, tp=count)
            pairs = {name: spec for name, spec in plan.place.items() if name in free}
            placed = study.complete(plan.replace(place=pairs), self._workers).placements
            free = {n: info for n, info in free.items() if not getattr(placed[n], "axes", ())}
        except PlanError:
            pairs = {}
        if pairs:
            found.append((pairs, ("pairs of layers split",)))
        large = min(_LARGE, sum(info.nbytes for info in study.params) // 20)
        rest = {
            name: ("tp", *[None] * (len(info.shape) - 1))
            for name, info in free.items()
            if len(info.shape) > 1 and info.nbytes >= large
        }
        if rest:
            found.append((pairs | rest, ("all large weights split",)))
        return found

    def _sparse(self) -> Iterator[tuple[dict[str, Any], tuple[str, ...]]]:
        yield {}, ()
        sparse = {info.name: "ps" for info in self.free if info.kind == "sparse"}
        if sparse and self._workers.servers:
            yield sparse, ("sparse embeddings on the servers",)

    def _hybrids(self, base: Base) -> Iterator[Base]:
        """Shard within one host or a few, and replicate between those groups."""
        mesh, host = base.target.resolved.mesh, self._hardware.host_size
        if self._fixed or "dp" in self._named or host is None or "dp" not in mesh.sizes:
            return
        for span in host, 4 * host, 16 * host:
            width = span // mesh.count(mesh.within_stage)
            if 1 < width < mesh.sizes["dp"] and mesh.sizes["dp"] % width == 0:
                axes = {"dp": mesh.sizes["dp"] // width, "shard": width}
                axes |= {axis: mesh.sizes[axis] for axis in mesh.within_stage}
                axes = {PP: mesh.stages} | axes if mesh.staged else axes
                pins = base.pins.replace(mesh=axes, data=("dp", "shard"))
                resolved = replace(base.target.resolved, mesh=mesh_of(pins, mesh.size))
                target = replace(base.target, resolved=resolved)
                yield replace(base, pins=pins, target=target, along=("shard",))


def shardable(free: Sequence[ParamInfo]) -> list[ParamInfo]:
    """Largest first: memory saved and bytes sent both grow with size, but calls cost the same."""
    able = filter(_can_split, free)
    return sorted(able, key=lambda info: (-info.nbytes, family(info.name)))


def sharded(base: Base, chosen: Sequence[ParamInfo]) -> tuple[dict[str, Any], Target]:
    """Shard ``chosen`` along the data axes. That never propagates, so the completion holds."""
    mesh, layouts = base.target.resolved.mesh, {}
    for info in chosen:
        layouts[info.name] = _cut(base.target.placements[info.name], info.shape, mesh, base.along)
    place = {**base.place, **{name: layout.spec for name, layout in layouts.items()}}
    return place, replace(base.target, placements=base.target.placements | layouts)


@lru_cache(maxsize=1024)
def _cut(layout: Layout, shape: tuple[int, ...], mesh: Mesh, axes: tuple[str, ...]) -> Layout:
    """Cut the rows, which gather without a copy, unless another dim gives much evener shards."""
    options = []
    for dim, split in enumerate(layout.dims):
        dims = (*layout.dims[:dim], replace(split, axes=split.axes + axes), *layout.dims[dim + 1 :])
        options.append(
            (prod(Layout(dims).local_shape(shape, mesh, 0)), Layout(dims, layout.stages))
        )
    least = min(size for size, _ in options)
    return next(option for size, option in options if size <= 1.1 * least)


def _can_split(info: ParamInfo) -> bool:
    return info.kind == "dense" and info.splittable and info.numel > 1


def _joined(pins: Plan, place: Mapping[str, Any]) -> Plan:
    """The user's entries come last, so they win."""
    return pins.replace(place=[*place.items(), *pins.place.items()])
