"""From a few pins to a layout for every parameter, op and gradient."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

import torch
from torch import nn

from nbdist._torch import dynamo, tracing
from nbdist.plan import Layout, Mesh, Resolved, Served, Split
from nbdist.plan.errors import literal, suggest
from nbdist.spmd.choices import Need
from nbdist.spmd.cuts import model_mesh
from nbdist.spmd.example import Example
from nbdist.spmd.graph import Graph, Meta
from nbdist.spmd.instructions import Form
from nbdist.spmd.partition import Placed, Program
from nbdist.spmd.pipeline import placing
from nbdist.spmd.pipeline.schedule import OwnedBatch, PipelineSchedule, stage_mesh, stage_place
from nbdist.spmd.pipeline.tasks import StagedBatch
from nbdist.spmd.propagate import Propagation
from nbdist.spmd.recorded_model import edge_pins
from nbdist.spmd.recorder import Fallback
from nbdist.spmd.rounds import ProgramSet
from nbdist.spmd.trace import GraphTrace, Pass, Tracer
from nbdist.spmd.transfers import Collective, MeshPosition


class TensorLayout(NamedTuple):
    """A tensor of an op. One that is ``per_trainer`` has this shape for each trainer's batch."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout
    per_trainer: bool = False


@dataclass(frozen=True)
class OpLayout:
    """One op of a step's "forward", "backward" or "update" ``stage``.

    ``axes`` divide its work, and ``summed`` are those over which its result is then added up.
    ``flops`` is for one trainer's batch and ``local_flops`` what the busiest trainer computes.
    ``note`` says what has to be resharded first. Under a plan with stages, ``submesh`` is the
    coordinate of "pp" where the op runs; a tied parameter has an update on each of its stages.
    """

    stage: str
    name: str
    op: str
    inputs: tuple[TensorLayout, ...]
    outputs: tuple[TensorLayout, ...]
    axes: tuple[str, ...] = ()
    summed: tuple[str, ...] = ()
    flops: int = 0
    local_flops: int = 0
    note: str = ""
    submesh: int | None = None


def place_of(mesh: Mesh, rank: int) -> MeshPosition:
    inner = model_mesh(mesh)
    return MeshPosition(
        inner, mesh.peers(rank, tuple(inner.sizes)), mesh.index(rank, tuple(inner.sizes))
    )


@dataclass(eq=False)
class Completion:
    """``layouts`` holds every parameter that is not on a server. The rest is worked out on use."""

    mesh: Mesh
    layouts: dict[str, Layout]
    _parameters: dict[str, Meta]
    _aliases: dict[str, str]
    _reasons: dict[str, str]
    _trace: GraphTrace
    _programs: dict[tuple[Graph, int], Program] = field(default_factory=dict)
    reduce_dtype: torch.dtype | None = None
    """In which parameters' gradients are summed, if the plan names one."""
    parts: int = 1
    """Into how many microbatches each trainer's batch is cut, if its rows allow that."""
    _batches: dict[tuple[Graph, int], StagedBatch] = field(default_factory=dict)

    @cached_property
    def split(self) -> frozenset[str]:
        """The parameters that a model axis splits, or that only some stages hold."""
        axes, layouts = set(model_mesh(self.mesh).sizes), self.layouts.items()
        return frozenset(name for name, one in layouts if one.stages or axes & set(one.axes))

    @property
    def microbatches(self) -> int:
        """How many a pipeline's step has for batches like the example, where most work is done."""
        graphs = self._trace.graphs if self.mesh.staged else ()
        main = max(graphs, key=lambda one: sum(node.op.flops for node in one.live), default=None)
        if main is None:
            return self.mesh.count(self.mesh.model)
        return self._schedule(main, place_of(self.mesh, 0)).microbatches

    @property
    def fallbacks(self) -> list[Fallback]:
        """The calls that run on whole tensors."""
        return list(self._trace.fallbacks)

    @property
    def passes(self) -> list[Pass]:
        """Each run of a graph in a step, forward or backward."""
        return self._trace.passes

    @property
    def opaque(self) -> frozenset[str]:
        """The modules whose code can't be followed, and which therefore run as they are."""
        return self._trace.opaque

    @property
    def reads(self) -> list[str]:
        """The parameters that the forward pass reads, in the order of their first use."""
        return list(self._trace.reads)

    @property
    def eager_reads(self) -> frozenset[str]:
        """Those that code on a trainer's own rows reads. The job sums their gradients."""
        return frozenset(self._trace.eager_reads)

    @cached_property
    def reshards(self) -> list[str]:
        """A sentence for each op whose operands' layouts conflict."""
        placed = (one for graph in self._trace.graphs for one in self._program(graph, 0).placed)
        return [
            f"{one.step.name} {note}"
            for one in placed
            if (note := _note(one.arriving, one.choice.needs))
        ]

    @property
    def verdict(self) -> tuple[dict[str, Layout], dict[str, str]]:
        """The layouts and their reasons, as plain data for `following`."""
        return self.layouts, self._reasons

    def following(self, verdict: tuple[dict[str, Layout], dict[str, str]]) -> "Completion":
        """This trace under the layouts that another trainer has inferred."""
        layouts, reasons = verdict
        if layouts == self.layouts:
            return self
        return replace(self, layouts=layouts, _reasons=reasons, _programs={}, _batches={})

    def why(self, name: str) -> str:
        """How a parameter came by its layout."""
        if name not in self._aliases:
            hint = suggest(name, self._aliases, "parameters")
            raise KeyError(f"{name} is not a parameter of the model. {hint}")
        return self._reasons[self._aliases[name]]

    def collectives(self, rank: int) -> list[Collective]:
        """What ``rank`` calls along the model axes in a step, if all batches are like the example.

        A "send" is listed for its receiver. The backward pass is taken to start from the model's
        ``loss`` if it returns one, and else from all its outputs.
        """
        place, found = place_of(self.mesh, rank), []
        for graph, outputs, _ in self._trace.passes:
            if self.mesh.staged:
                everyone = None if outputs is None else (outputs,) * len(place.ranks)
                found += self._schedule(graph, place).collectives(everyone)
                continue
            program = self._program(graph, place.position)
            if outputs is None:
                found += [ProgramSet(program.place, (program,)).pooling] * bool(graph.inputs)
                found += program.forward_collectives()
            else:
                found += program.backward_collectives(outputs)
        return [
            one._replace(members=place.members(one.members))
            for one in found
            if len(one.members) > 1
        ]

    @cached_property
    def ops(self) -> list[OpLayout]:
        """Every op of a step, in order. Checkpointed ops are listed again in the backward stage."""
        ops: list[OpLayout] = []
        for graph, outputs, recomputed in self._trace.passes:
            program = self._program(graph, 0)
            if outputs is None:
                stage = "backward" if recomputed else "forward"
                ops += [self._forward(graph, one, stage) for one in program.placed]
                continue
            reached = graph.reached(outputs)
            again = (one for one in program.placed if graph.mark_of[one.node.first].checkpoint)
            ops += [self._forward(graph, one, "backward") for one in again if graph.marks]
            for one in reversed(program.placed):
                if one.node.op.differentiable and not reached.isdisjoint(one.step.writes):
                    ops.append(self._backward(graph, one))
        return ops + list(self._updates())

    def forward_ops(self) -> Iterator[OpLayout]:
        """Those of `ops` in the forward stage, without working out the rest."""
        for graph, outputs, recomputed in self._trace.passes:
            if outputs is None and not recomputed:
                for one in self._program(graph, 0).placed:
                    yield self._forward(graph, one, "forward")

    def _program(self, graph: Graph, position: int) -> Program:
        if (graph, position) not in self._programs:
            mesh = model_mesh(self.mesh)
            everyone = tuple(range(mesh.size))
            place = MeshPosition(mesh, everyone, position)
            place = stage_place(place) if self.mesh.staged else place
            program = Program(graph, self.layouts, place, everyone, self.reduce_dtype)
            self._programs[graph, position] = program
        return self._programs[graph, position]

    def _schedule(self, graph: Graph, place: MeshPosition) -> PipelineSchedule:
        """One program serves a position in all stages, so the ranks in it are not the real ones."""
        mesh, member = stage_mesh(place.mesh), stage_place(place).position
        if (graph, member) not in self._batches:
            inner = MeshPosition(mesh, tuple(range(mesh.size)), member)
            staged = StagedBatch(graph, self.layouts, inner, self.parts, self.reduce_dtype)
            self._batches[graph, member] = staged
        staged, everyone = self._batches[graph, member], tuple(range(len(place.ranks)))
        batch = OwnedBatch(graph, everyone, staged.differentiable, staged)
        return PipelineSchedule(place, [batch], self.layouts)

    def _forward(self, graph: Graph, placed: Placed, stage: str) -> OpLayout:
        def tensor(value: int, form: Form) -> TensorLayout:
            shape, _, dtype, _ = graph.metas[value]
            layout = form.layout if submesh is None else form.layout.on([submesh])
            return TensorLayout(graph.names[value], shape, dtype, layout, form.join is not None)

        (op, operands, first), (cuts, needs, forms), _, step = placed
        submesh = graph.mark_of[first].stage if self.mesh.staged else None
        share = prod(
            sum(stop - start for start, stop in step.ranges(label)) / op.signature.sizes[label]
            for label in cuts
        )
        return OpLayout(
            stage,
            step.name,
            op.name,
            tuple(map(tensor, operands, (need.form for need in needs))),
            tuple(map(tensor, step.writes, forms)),
            tuple(axis for cut in cuts.values() for axis in cut.axes),
            tuple(a for label in op.signature.summed if label in cuts for a in cuts[label].axes),
            op.flops,
            round(op.flops * share * (1 if forms[0].join is None else step.batches)),
            _note(placed.arriving, needs),
            submesh,
        )

    def _backward(self, graph: Graph, placed: Placed) -> OpLayout:
        """A gradient op is divided as its forward op is, whatever its operands came from."""

        def gradient(tensor: TensorLayout) -> TensorLayout:
            return tensor._replace(name=f"{tensor.name}.grad")

        forward, op = self._forward(graph, placed, "backward"), placed.node.op
        wanted = [t for t, m in zip(forward.inputs, op.operands, strict=True) if m.requires_grad]
        products = min(len(wanted), 2)
        return replace(
            forward,
            op=f"{op.name}_backward",
            inputs=tuple(map(gradient, forward.outputs)),
            outputs=tuple(map(gradient, wanted)),
            summed=tuple(dict.fromkeys(a for need in placed.choice.needs for a in need.shared)),
            flops=forward.flops * products,
            local_flops=forward.local_flops * products,
            note="",
        )

    def _updates(self) -> Iterator[OpLayout]:
        scalars = tuple(
            TensorLayout(name, (), torch.float32, Layout(())) for name in ("step", "lr", "clip")
        )
        for name, layout in self.layouts.items():
            shape, _, dtype, trained = self._parameters[name]
            if trained:
                names = (name, f"{name}.grad", f"{name}.moments")
                own, grad, moments = (TensorLayout(one, shape, dtype, layout) for one in names)
                local = prod(layout.on(()).local_shape(shape, self.mesh, 0))
                inputs, outputs = (own, grad, moments, *scalars), (own, moments, scalars[0])
                update = OpLayout(
                    "update", name, "step", inputs, outputs, layout.axes, (), prod(shape), local
                )
                yield from [replace(update, submesh=stage) for stage in layout.stages] or [update]


@lru_cache(maxsize=1024)
def _note(arriving: tuple[Form, ...], needs: tuple[Need, ...]) -> str:
    """Slicing a replica is free, so only what moves bytes counts."""
    return "; ".join(
        f"reshards operand {index} from {literal(form.layout.spec)} to "
        f"{literal(need.form.layout.spec)}"
        for index, (form, need) in enumerate(zip(arriving, needs, strict=True))
        if any(a.axes and a != b for a, b in zip(form[0].dims, need.form[0].dims, strict=True))
    )


def complete(
    model: nn.Module,
    resolved: Resolved,
    example: Example,
    tracer: Tracer | None = None,
    whole: Collection[str] = (),
) -> Completion:
    """Infer what the plan does not pin. It needs no cluster, and reads no parameter's values.

    A ``tracer`` of the same model and example saves tracing it again. The parameters named in
    ``whole`` are never split by inference.
    """
    tracer, mesh = tracer or Tracer(model, example), resolved.mesh
    axes = tuple(axis for axis in model_mesh(mesh).sizes if axis in mesh.within_stage)
    pins = edge_pins(resolved)
    trace = tracer.trace(pins, resolved.untaped, policy=resolved.policy)
    pinned = {name: one for name, one in resolved.pins.items() if isinstance(one, Layout)}
    served = {name for name, one in resolved.pins.items() if isinstance(one, Served)}
    on_model = {name: layout.only(axes) for name, layout in pinned.items()}
    propagation = Propagation(trace.graphs, on_model, served | set(whole))
    propagation.run()

    parameters: dict[str, Meta] = {}
    names: dict[int, str] = {}
    aliases = {}
    with tracing.unintercepted(), dynamo.originals(model) as plain:
        for alias, parameter in plain.named_parameters(remove_duplicate=False):
            aliases[alias] = names.setdefault(id(parameter), alias)
            if aliases[alias] == alias:
                parameters[alias] = Meta.of(parameter)
    layouts, reasons = {}, {}
    for name, meta in parameters.items():
        layout = propagation.layout(name, len(meta.shape))
        if name in resolved.expert_params:
            layout = pinned[name]
        elif name in pinned:
            pairs = zip(pinned[name].dims, layout.dims, strict=True)
            layout = Layout(tuple(Split(p.axes, cut.segments, cut.unit) for p, cut in pairs))
        if name not in served:
            layouts[name] = layout
        reasons[name] = _reason(name, layout, resolved, propagation, trace)
    dtype = getattr(torch, resolved.plan.reduce_dtype) if resolved.plan.reduce_dtype else None
    split = {name for name, one in layouts.items() if not set(one.axes).isdisjoint(axes)}
    if gathered := (split | resolved.stage_of.keys()) & trace.eager_reads:
        trace = tracer.trace(pins, resolved.untaped, gathered, resolved.policy)
    if mesh.staged:
        placing.check_cuts(trace, resolved.stages)
        homes = placing.stages_of_parameters(trace, resolved.stage_of, split)
        layouts = {name: one.on(homes.get(name, ())) for name, one in layouts.items()}
        reasons = {name: why + placing.reason(name, homes, trace) for name, why in reasons.items()}
    parts = -(-resolved.microbatches // mesh.count(mesh.model))
    return Completion(mesh, layouts, parameters, aliases, reasons, trace, {}, dtype, parts)


def _reason(
    name: str, layout: Layout, resolved: Resolved, propagation: Propagation, trace: GraphTrace
) -> str:
    details = "".join(
        f" Dim {dim} is cut"
        + f" in each of its {split.segments} fused segments" * (split.segments > 1)
        + f" in units of {split.unit} (such as whole heads)" * (split.unit > 1)
        + "."
        for dim, split in enumerate(layout.dims)
        if split.segments > 1 or split.unit > 1
    )
    if name in resolved.pins:
        key = resolved.keys.get(name)
        by = f" by the plan's entry {literal(key)}" if key else ""
        return f"{name} is pinned to {literal(resolved.pins[name].spec)}{by}.{details}"
    if layout.axes:
        origin, op = propagation.origins[name]
        return (
            f"{name} is inferred as {literal(layout.spec)} from the pin on {origin}, whose split "
            f"reaches the {op} that reads it.{details}"
        )
    if name not in trace.reads:
        return f"{name} is replicated: the forward pass did not read it for the example."
    if name in trace.eager_reads:
        return f"{name} is replicated: the code that reads it runs on whole tensors."
    return f"{name} is replicated: no pin's split reaches it."
