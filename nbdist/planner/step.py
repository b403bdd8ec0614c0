"""One steady step under one plan: the facts that traffic, memory and time all come from."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from nbdist.job.survey import Target
from nbdist.plan import Layout, Mesh, ParamInfo, Plan, Served, Workers
from nbdist.planner import events, shards
from nbdist.planner.optimizer_state import State, StateSize
from nbdist.planner.trace import Event, KernelCounts, Span, StepTrace
from nbdist.planner.work_share import WorkShare, work_share
from nbdist.sharding import owners
from nbdist.sharding.buckets import Buckets
from nbdist.sharding.schedule import Action, Actions, build


class Reduction(NamedTuple):
    """A bucket is reduce-scattered along ``scattered``, then all-reduced along ``summed``."""

    names: tuple[str, ...]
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

    def ranks(self, stage: int) -> list[int]:
        """A stage's trainers. A plan without stages has one, stage 0."""
        return (shards.stages(self.mesh) == stage).nonzero()[0].tolist()

    def held(self, stage: int) -> list[tuple[ParamInfo, Layout]]:
        """Those of `on_mesh` that a stage's trainers store."""
        return [pair for pair in self.on_mesh if self.is_on(pair[0].name, stage)]

    def is_on(self, name: str, stage: int) -> bool:
        return stage in (getattr(self.target.placements[name], "stages", ()) or [stage])

    @cached_property
    def spans(self) -> list[list[Span]]:
        """The trace's, for each stage."""
        begins = {module: stage for stage, module in enumerate(self.target.resolved.stages, 1)}
        found: list[list[Span]] = [[] for _ in range(self.mesh.stages)]
        stage = 0
        for span in self.trace.spans:
            stage = begins.get(span.module, stage)
            found[stage].append(span)
        return found

    def work(self, stage: int) -> KernelCounts:
        """A stage's part of one trainer's batch."""
        if not self.mesh.staged:
            return self.trace.work
        return KernelCounts(*map(sum, zip(*(span.work for span in self.spans[stage]), strict=True)))

    def share(self, stage: int) -> WorkShare:
        if self.completion is None:
            return WorkShare(self.mesh.stages, self.mesh.stages)
        return work_share(self.completion, stage if self.mesh.staged else None)

    def readers(self, name: str) -> list[int]:
        """The stages that fetch a served parameter: all of them, if eager code reads it."""
        stages = range(self.mesh.stages)
        if not self.mesh.staged or name not in self.recorded:
            return list(stages)
        return [stage for stage in stages if name in self.share(stage).reads]

    @cached_property
    def microbatches(self) -> int:
        """How many times a stage runs its ops in a step."""
        if not self.mesh.staged:
            return 1
        return int((self.completion or self.target.resolved).microbatches)

    @cached_property
    def served(self) -> list[tuple[ParamInfo, Served]]:
        placed = ((info, self.target.placements[info.name]) for info in self.params)
        return [(info, where) for info, where in placed if isinstance(where, Served)]

    @cached_property
    def read(self) -> frozenset[str]:
        return frozenset(event.name for event in self.trace.events if event.what == "read")

    @cached_property
    def recorded(self) -> frozenset[str]:
        """The parameters that only programs for the model axes read, never eager code."""
        if self.completion is None:
            return frozenset()
        return frozenset(self.completion.reads) - self.completion.eager_reads

    @cached_property
    def tiled(self) -> frozenset[str]:
        """Those, and the experts that tokens travel to: no code reads them whole."""
        return self.recorded | self.target.resolved.expert_params

    @cached_property
    def mixed(self) -> list[str]:
        """Those on the mesh that both read. The job may send these, and their buckets, twice."""
        if self.completion is None:
            return []
        fetched = {name for name, _, _ in work_share(self.completion).fetches}
        both = fetched & self.completion.eager_reads
        return [info.name for info, _ in self.on_mesh if info.name in both]

    @cached_property
    def buckets(self) -> Buckets:
        params = {info.name: (info, layout) for info, layout in self.on_mesh}
        return Buckets(self.mesh, params, plan=self.plan)

    @cached_property
    def schedule(self) -> Actions:
        """The actions that the job would replay in each steady step."""
        return build(list(self._events.values()), {events.JOB: self.buckets})

    @cached_property
    def uses(self) -> frozenset[int]:
        """The positions of the trace's events that are a use in the `schedule`."""
        return frozenset(at for at, event in self._events.items() if event.op == "use")

    @cached_property
    def _events(self) -> dict[int, Action]:
        seen: Iterable[Event] = self.trace.events
        if self.completion is not None:
            seen = events.as_recorded(self.trace.events, self.recorded, work_share(self.completion))
        late = {info.name for info in self.late_gradients()}
        seen = (event for event in seen if event.what != "grad" or event.name not in late)
        return events.scheduled(seen, self.buckets, self.tiled)

    @cached_property
    def gathers(self) -> Counter[tuple[int, str]]:
        """How often each bucket is gathered in each phase."""
        return Counter((one.target, one.phase) for one in self.schedule if one.op == "gather")

    def gathers_of(self, stage: int) -> list[tuple[int, int]]:
        """The buckets that a stage gathers, each with how often in one phase."""
        names, is_whole = self.buckets.gathers, self.buckets.is_whole
        found = ((bucket, times) for (bucket, _), times in self.gathers.items())
        return [(b, n) for b, n in found if is_whole(b) or self.is_on(names[b][0], stage)]

    def gathered_bytes(self, bucket: int) -> int:
        names = self.buckets.gathers[bucket]
        if self.buckets.is_whole(bucket):
            return self.buckets.computed[names[0]].nbytes
        return self.tile_bytes(names, self.buckets.computed)

    def tile_bytes(self, names: Iterable[str], cast: Mapping[str, ParamInfo]) -> int:
        """Rank 0's tiles of these parameters, in the dtypes of ``cast``."""
        nbytes, params = self.buckets.nbytes, self.buckets.params
        return sum(nbytes[n] // params[n][0].itemsize * cast[n].itemsize for n in names)

    @cached_property
    def lockstep(self) -> bool:
        """Whether the trainers finish each backward together."""
        if self.served and self.plan.ps_mode == "sync":
            return True
        pairs = self.on_mesh
        return any(info.requires_grad or self.mesh.count(cut.axes) > 1 for info, cut in pairs)

    @property
    def exchanges(self) -> int:
        """How often the trainers wait for each other's messages, if they are in `lockstep`.

        That is at the end of backward, at each optimizer's vote, where a pass with gathers or a
        model axis begins, at each graph that a model axis runs forward or backward, and around
        the updates on `owners`.
        """
        rounds = 0 if self.completion is None else len(self.completion.passes)
        votes = len({state.optimizer for state in self.states.values()}) or 1
        on_owners = len({self.states[info.name].optimizer for info in self.owners})
        return 1 + votes + owners.EXCHANGES * on_owners + bool(self.gathers or rounds) + rounds

    @cached_property
    def owners(self) -> dict[ParamInfo, int]:
        """The trainer that updates each sharded tensor whose optimizer needs it whole."""
        sharded = [info for info, layout in self.on_mesh if self.mesh.count(layout.axes) > 1]
        whole = [info for info in sharded if info.requires_grad and not info.elementwise]
        holders = {info.name: layout.holders(self.mesh) for info, layout in self.on_mesh}
        chosen = owners.owners(whole, self.mesh.size, holders)
        return {info: chosen[info.name] for info in whole if self.trains(info)}

    def trains(self, info: ParamInfo) -> bool:
        return info.name in self.trace.trained

    def state(self, info: ParamInfo) -> StateSize:
        state = self.states.get(info.name, State())
        return state.stepped if self.trains(info) else state.idle

    @cached_property
    def reductions(self) -> list[Reduction]:
        """The schedule's, and those at the end of backward of `late_gradients`."""
        runs = [action.target for action in self.schedule if action.op == "reduce"]
        runs += self.buckets.reductions(info.name for info in self.late_gradients())
        data = [axis for axis in self.mesh.data if self.mesh.sizes[axis] > 1]
        axes = ((names, self.buckets.data_axes[names[0]]) for names in runs)
        return [Reduction(n, cut, tuple(a for a in data if a not in cut)) for n, cut in axes]

    def reductions_of(self, stage: int) -> list[Reduction]:
        return [one for one in self.reductions if self.is_on(one.names[0], stage)]

    def own_gradients(self) -> list[ParamInfo]:
        """Those that eager code makes for a trainer's own rows: model axes sum them whole."""
        if self.mesh.count(self.mesh.model) == 1:
            return []
        dense = (info for info, _ in self.on_mesh if info.kind == "dense")
        return [info for info in dense if self.trains(info) and info.name not in self.tiled]

    def ties(self) -> list[tuple[ParamInfo, Layout]]:
        """Those on several stages, each of which makes a part of the gradient."""
        shared = (pair for pair in self.on_mesh if pair[0].name in self.buckets.ties)
        return [pair for pair in shared if self.trains(pair[0]) and pair[0].name in self.recorded]

    def late_gradients(self) -> list[ParamInfo]:
        """Those that are summed along model axes as backward ends, and only then reduced."""
        return self.own_gradients() + [info for info, _ in self.ties()]

    def touched_rows(self, info: ParamInfo) -> int:
        """How many distinct rows of a sparse embedding or a table one trainer looks up."""
        if info.name not in self.trace.lookups:
            return info.rows if info.name in self.read else 0
        return len({key for lookup in self.trace.lookups[info.name] for key in lookup.ids})
