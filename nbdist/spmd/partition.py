"""Lowers a graph to the program that one trainer runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import count
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbdist._torch.compiler import Compiler
from nbdist.plan import Layout
from nbdist.spmd.choices import Choice, Need, choose
from nbdist.spmd.cuts import canonical
from nbdist.spmd.fusion import fuse
from nbdist.spmd.graph import Context, Graph, GraphNode
from nbdist.spmd.instructions import (
    STACKED,
    Compute,
    Fetch,
    Form,
    Instruction,
    Rejoin,
    Reshard,
    SumGradient,
)
from nbdist.spmd.segments import Segment, segmented
from nbdist.spmd.transfers import Collective, MeshPosition, Ownership, Transfer
from nbdist.traffic import Label


class Placed(NamedTuple):
    """A node, how it is divided, and the forms in which its operands arrive."""

    node: GraphNode
    choice: Choice
    arriving: tuple[Form, ...]
    step: Compute


class Program:
    """Runs ``graph`` on the batches of the trainers at the positions ``owners``.

    Every trainer of the group runs it, owner or not. It takes the inputs stacked and whole, and
    gives the outputs stacked and in their own layouts, with the transfers that take them home.
    Inputs that are not whole have their layouts in ``arriving``.
    """

    def __init__(
        self,
        graph: Graph,
        layouts: Mapping[str, Layout],
        place: MeshPosition,
        owners: tuple[int, ...],
        reduce_dtype: torch.dtype | None = None,
        arriving: Sequence[Layout] | None = None,
    ) -> None:
        self._reduce_dtype = reduce_dtype
        self.graph, self.place, self.owners = graph, place, owners
        self.steps: list[Instruction] = []
        self.placed: list[Placed] = []
        self.forms: dict[int, Form] = {}
        self._slots = len(graph.metas)
        self._made: dict[Any, int] = {}
        self._values = {value: value for value in graph.metas}  # what each slot holds
        self._parameters = {s.value: s.name for s in graph.sources if s.name is not None}
        for at, (value, meta, _) in enumerate(graph.inputs):
            layout = arriving[at] if arriving else Layout.replicated(len(meta.shape))
            self.forms[value] = Form(layout, STACKED)
        for node in graph.live:
            self._lower(node, layouts)
        self.results = [self._rejoin(v, self.forms[v].join, STACKED) for v in graph.outputs]
        self.steps = fuse(self.steps, self.results)
        self.exits = [self._exit(value) for value in graph.outputs]
        self.differentiable = any(node.op.differentiable for node in graph.live)
        self._instructions: dict[Compiler | None, list[tuple[Any, ...]]] = {}

    def _emit(self, step: Instruction, slot: int, key: Any) -> int:
        """Add a step that converts ``slot``, unless an earlier op has needed the same."""
        if (slot, key) not in self._made:
            step.reads, step.writes = (slot,), (self._slots,)
            self._made[slot, key], self._values[self._slots] = self._slots, self._values[slot]
            self._slots += 1
            self.steps.append(step)
        return self._made[slot, key]

    def _lower(self, node: GraphNode, layouts: Mapping[str, Layout]) -> None:
        for value in node.operands:
            if value not in self.forms:
                self._fetch(value, layouts)
        arriving = tuple(self.forms[value] for value in node.operands)
        batches, name = len(self.owners), self.graph.names[node.first]
        choice = choose(node.op, arriving, self.place.mesh, batches)
        step = Compute(node.op, name, self.place, choice.cuts, choice.outputs, batches)
        step.stacked = tuple(need.form.join == STACKED for need in choice.needs)
        step.reads = tuple(map(self._provide, node.operands, choice.needs))
        step.writes = tuple(range(node.first, node.first + len(choice.outputs)))
        self.forms.update(zip(step.writes, choice.outputs, strict=True))
        self.steps.append(step)
        self.placed.append(Placed(node, choice, arriving, step))

    def _fetch(self, value: int, layouts: Mapping[str, Layout]) -> None:
        name, shape, mesh = self._parameters[value], self.graph.metas[value].shape, self.place.mesh
        layout = layouts.get(name, Layout.replicated(len(shape))).only(tuple(mesh.sizes))
        self.forms[value] = Form(canonical(layout, shape, mesh), None)
        step = Fetch(name, self.forms[value].shape(shape, self.place, 1))
        step.writes = (value,)
        self.steps.append(step)

    def _provide(self, value: int, need: Need) -> int:
        """The slot that holds ``value`` as an op needs it."""
        slot, (layout, join), meta = value, self.forms[value], self.graph.metas[value]
        if not need.shared and not need.stretch and need.form == (layout, join):
            return slot
        kind = "parameter" if join is None else "activation"
        if layout != need.form.layout:
            if join is not None:
                slot, join = self._rejoin(slot, join, STACKED), STACKED
            shape = meta.shape if join is None else (len(self.owners), *meta.shape)
            ends = Ownership(layout), Ownership(need.form.layout)
            transfer = Transfer(self.place, shape, meta.dtype, *ends, self.graph.names[value], kind)
            slot = self._emit(Reshard(transfer), slot, need.form.layout)
        if need.shared:
            shape = Form(need.form.layout, join).shape(meta.shape, self.place, len(self.owners))
            cast = self._reduce_dtype if join is None and meta.dtype.is_floating_point else None
            size = (self.graph.names[value], prod(shape) * (cast or meta.dtype).itemsize)
            label = Label("gradient" if join is None else kind, "backward", (size,))
            reduction = Collective("all_reduce", self.place.along(need.shared), label)
            total = SumGradient(reduction, need.shared, None if cast is meta.dtype else cast)
            slot = self._emit(total, slot, need.shared)
        return self._rejoin(slot, join, need.form.join, need.stretch or ())

    def _rejoin(self, slot: int, source: int | None, target: int | None, stretch: Any = ()) -> int:
        if target is None or (source == target and not stretch):
            return slot
        step = Rejoin(source, target, len(self.owners), *stretch)
        return self._emit(step, slot, ("join", target, stretch))

    def _exit(self, value: int) -> Transfer:
        meta, (layout, join) = self.graph.metas[value], self.forms[value]
        home = Ownership(Layout.replicated(len(meta.shape)), self.owners)
        shape, name = (len(self.owners), *meta.shape), self.graph.names[value]
        kind = "parameter" if join is None else "activation"
        return Transfer(self.place, shape, meta.dtype, Ownership(layout), home, name, kind)

    def forward_collectives(self) -> list[Collective]:
        found = [one for step in self.steps for one in step.collectives(False)]
        return found + [one for transfer in self.exits for one in transfer.collectives]

    def backward_collectives(self, outputs: Iterable[int]) -> list[Collective]:
        """What the backward pass sends if the outputs at these positions get a gradient."""
        found = [one for at in outputs for one in self.exits[at].reverse.collectives]
        reached, metas = {self.results[at] for at in outputs}, self.graph.metas
        for step in reversed(self.steps):
            if reached.isdisjoint(step.writes):
                continue
            if not isinstance(step, Compute) or step.op.differentiable:
                found += step.collectives(True)
                reached.update(s for s in step.reads if metas[self._values[s]].requires_grad)
        return found

    @cached_property
    def _usual(self) -> Context:
        return self.graph.live[0].op.context._replace(grad=self.differentiable)

    def prepare(self, compiler: Compiler | None, buckets: Mapping[str, int]) -> list[Any]:
        """What `run` takes, to run eagerly or compiled. ``buckets`` is as for `segmented`."""
        if compiler not in self._instructions:
            steps = self.steps
            if compiler is not None:
                outputs, metas = enumerate(self.graph.outputs), self.graph.metas
                trained = frozenset(at for at, value in outputs if metas[value].requires_grad)
                steps = segmented(steps, self.results, trained, self._usual, compiler, buckets)
            self._instructions[compiler] = self._annotated(steps)
        return self._instructions[compiler]

    def _annotated(self, steps: Sequence[Instruction]) -> list[tuple[Any, ...]]:
        """Each step, with all that `run` needs of it worked out beforehand.

        That is its function, unless it has modes or a seed of its own, and the slots that it reads,
        that it writes, and that nothing needs after it.
        """
        needed, found = set(self.results), []
        for step in reversed(steps):
            spent = tuple({*step.reads, *step.writes} - needed)
            needed.update(step.reads)
            special = isinstance(step, Fetch | Segment) or (
                isinstance(step, Compute)
                and (step.op.context != self._usual or step.op.signature.rule.random)
            )
            found.append((step, None if special else step.function, step.reads, step.writes, spent))
        return found[::-1]

    def run(
        self,
        instructions: Sequence[tuple[Any, ...]],
        inputs: Sequence[Tensor],
        tile: Callable[[str], Tensor],
        device: torch.device,
        reseed: Callable[[int, int], None],
        inspect: Callable[[Instruction, Sequence[Tensor]], None] | None,
        reached: set[int],
    ) -> list[Tensor]:
        """Backward is to fill ``reached`` with the positions of the results that get a gradient."""
        slots: list[Any] = [None] * self._slots
        for source, tensor in zip(self.graph.inputs, inputs, strict=True):
            slots[source.value] = tensor
        draws = count()  # a checkpoint's two runs agree on this, if not on the values' numbers
        read = slots.__getitem__
        with _modes(device, *self._usual):
            for step, function, reads, writes, spent in instructions:
                try:
                    if function is not None:
                        results = function(*map(read, reads))
                    elif type(step) is Fetch:
                        results = tile(step.name)
                    elif type(step) is Segment:
                        context = step.context
                        with nullcontext() if context == self._usual else _modes(device, *context):
                            results = step.run(list(map(read, reads)), reached)
                    else:
                        if step.op.signature.rule.random:
                            reseed(next(draws), step.piece)
                        context = step.op.context
                        with nullcontext() if context == self._usual else _modes(device, *context):
                            results = step.function(*map(read, reads))
                except Exception as error:
                    if isinstance(step, Compute):
                        error.add_note(f"nbdist deferred this call; it is {step.name}.")
                    raise
                if isinstance(results, Tensor):
                    slots[writes[0]] = results
                else:
                    for slot, result in zip(writes, results, strict=True):
                        slots[slot] = result
                if inspect is not None:
                    inspect(step, list(map(read, writes)))
                for slot in spent:
                    slots[slot] = None
        return [slots[slot] for slot in self.results]


@contextmanager
def _modes(device: torch.device, grad: bool, autocast: torch.dtype | None) -> Iterator[None]:
    with torch.set_grad_enabled(grad), torch.autocast(device.type, autocast, autocast is not None):
        yield
