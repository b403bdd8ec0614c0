"""One steady step under one plan: the facts that traffic, memory and time all come from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from nbdist.job.survey import Target
from nbdist.plan import Layout, Mesh, ParamInfo, Plan, Served, Workers
from nbdist.planner import gathers, shards
from nbdist.planner.optimizer_state import State, StateSize
from nbdist.planner.trace import StepTrace
from nbdist.planner.work_share import work_share


class Reduction(NamedTuple):
    """A gradient is reduce-scattered along ``scattered``, then all-reduced along ``summed``."""

    info: ParamInfo
    layout: Layout
    scattered: tuple[str, ...]
    summed: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class PlannedStep:
    """``buffers`` gives the bytes of each of the model's buffers."""

    params: tuple[ParamInfo, ...]
    states: Mapping[str, State]
    buffers: Mapping[str, int]
    trace: StepTrace
    target: Target
    workers: Workers

    @property
    def plan(self) -> Plan:
        return self.target.resolved.plan

    @property
    def mesh(self) -> Mesh:
        return self.target.resolved.mesh

    @property
    def completion(self) -> Any:
        """None without model axes."""
        return self.target.completion

    @cached_property
    def on_mesh(self) -> list[tuple[ParamInfo, Layout]]:
        placed = ((info, self.target.placements[info.name]) for info in self.params)
        return [(info, where) for info, where in placed if isinstance(where, Layout)]

    @cached_property
    def served(self) -> list[tuple[ParamInfo, Served]]:
        placed = ((info, self.target.placements[info.name]) for info in self.params)
        return [(info, where) for info, where in placed if isinstance(where, Served)]

    @cached_property
    def read(self) -> frozenset[str]:
        return frozenset(event.name for event in self.trace.events)

    @cached_property
    def recorded(self) -> frozenset[str]:
        """The parameters that only programs for the model axes read, never eager code."""
        if self.completion is None:
            return frozenset()
        return frozenset(self.completion.reads) - self.completion.eager_reads

    @cached_property
    def mixed(self) -> list[str]:
        """Those on the mesh that both read. The job may send these, and their buckets, twice."""
        if self.completion is None:
            return []
        fetched = {name for name, _, _ in work_share(self.completion).fetches}
        both = fetched & self.completion.eager_reads
        return [info.name for info, _ in self.on_mesh if info.name in both]

    @cached_property
    def gathers(self) -> gathers.Gathers:
        layouts = {info.name: layout for info, layout in self.on_mesh}
        events = self.trace.events
        if self.completion is not None:
            events = tuple(gathers.as_recorded(events, self.recorded, work_share(self.completion)))
        return gathers.replay(events, self.params, layouts, self.mesh, self.recorded)

    @cached_property
    def lockstep(self) -> bool:
        """Whether the trainers finish each backward together."""
        if self.served and self.plan.ps_mode == "sync":
            return True
        pairs = self.on_mesh
        return any(info.requires_grad or self.mesh.count(cut.axes) > 1 for info, cut in pairs)

    def trains(self, info: ParamInfo) -> bool:
        return info.name in self.trace.trained

    def state(self, info: ParamInfo) -> StateSize:
        state = self.states.get(info.name, State())
        return state.stepped if self.trains(info) else state.idle

    def reductions(self) -> Iterator[Reduction]:
        """The dense gradients' way along the data axes."""
        data = [axis for axis in self.mesh.data if self.mesh.sizes[axis] > 1]
        for info, layout in self.on_mesh:
            if info.kind == "dense" and self.trains(info):
                scattered = shards.cutting(layout, self.mesh)[0]
                summed = tuple(axis for axis in data if axis not in scattered)
                yield Reduction(info, layout, scattered, summed)

    def own_gradients(self) -> list[ParamInfo]:
        """Those that eager code makes for a trainer's own rows: model axes sum them whole."""
        if self.mesh.count(self.mesh.model) == 1:
            return []
        dense = (info for info, _ in self.on_mesh if info.kind == "dense")
        return [info for info in dense if self.trains(info) and info.name not in self.recorded]

    def touched_rows(self, info: ParamInfo) -> int:
        """How many distinct rows of a sparse embedding or a table one trainer looks up."""
        if info.name not in self.trace.lookups:
            return info.rows if info.name in self.read else 0
        return len({key for lookup in self.trace.lookups[info.name] for key in lookup.ids})
