"""Cuts one trainer's graph into tasks: a program for each stage and microbatch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import count, groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbdist.plan import Layout
from nbdist.spmd.graph import Graph, GraphNode, GraphSource, Meta, Op, describe, freeze
from nbdist.spmd.partition import Program
from nbdist.spmd.pipeline.microbatches import (
    RowAnalysis,
    dim_of,
    find_rows,
    narrowed,
    outputs_of,
    resized,
)
from nbdist.spmd.rules import Operand
from nbdist.spmd.rules.registry import RULES
from nbdist.spmd.transfers import MeshPosition, Ownership, Transfer

Key = tuple[int, int]
"""A value, and a microbatch or `WHOLE`."""

WHOLE = -1
_EACH = -2  # whichever microbatch is being computed


class _Phase(IntEnum):
    """When a stage runs an op: before a batch's microbatches, for each of them, or after them."""

    BEFORE = 0
    EACH = 1
    AFTER = 2


class _Call(NamedTuple):
    op: Op
    label: str | None
    operands: tuple[Key, ...]
    outputs: tuple[Key, ...]
    checkpoint: int


class StagedValue(NamedTuple):
    """A tensor that leaves a task. An input of the graph has no ``stage``."""

    name: str
    meta: Meta
    layout: Layout
    stage: int | None


@dataclass(frozen=True, eq=False)
class _Piece(Graph):
    """Part of a graph, whose values keep the names that they have there."""

    given: Any = None

    @property
    def names(self) -> dict[int, str]:  # type: ignore[override]
        return self.given  # type: ignore[no-any-return]


class StageProgram(Program):
    """A program for one batch, whose results stay on the stage as they lie."""

    def _exit(self, value: int) -> Transfer:
        transfer = super()._exit(value)
        here = Ownership(self.forms[value].layout)
        return Transfer(self.place, transfer.shape, transfer.dtype, here, here, "", transfer.kind)


class Task(NamedTuple):
    """One run of a program, in the turn of one of the batch's microbatches."""

    stage: int
    microbatch: int
    program: StageProgram
    reads: tuple[Key, ...]
    writes: tuple[Key, ...]
    recomputed: bool


class StagedBatch:
    """The tasks of ``graph``, in an order that they can run in, for one ``place`` in any stage.

    The batch is cut into ``parts`` microbatches, or fewer if its rows are too few or depend on
    each other.
    """

    def __init__(
        self,
        graph: Graph,
        layouts: Mapping[str, Layout],
        place: MeshPosition,
        parts: int,
        reduce_dtype: torch.dtype | None,
    ) -> None:
        self.graph, self._lowering = graph, (layouts, place, (0,), reduce_dtype)
        self.differentiable = any(node.op.differentiable for node in graph.live)
        overlaps = parts > 1 and len({graph.mark_of[node.first].stage for node in graph.live}) > 1
        self._rows = rows = find_rows(graph) if overlaps else RowAnalysis()
        self.microbatches = parts = min(parts, rows.count)
        bounds = [rows.count * part // parts for part in range(parts + 1)]
        self._sizes = [stop - start for start, stop in pairwise(bounds)]
        self._names, self._fresh = dict(graph.names), count(len(graph.metas))
        self._parameters = {s.value: s.name for s in graph.sources if s.name is not None}
        self._calls: dict[tuple[int, _Phase], list[_Call]] = defaultdict(list)
        self._converted: dict[tuple[int, int | None, int], int] = {}
        for node in graph.live:
            self._add(node)

        self.values = {
            (value, WHOLE): StagedValue(graph.names[value], meta, _replicated(meta), None)
            for value, meta, _ in graph.inputs
        }
        self.tasks: list[Task] = []
        self._lower()

    def pieces(self, output: int) -> list[tuple[Key, int | None]]:
        """The tensors that lie end to end in an output, each with the dim along which they do."""
        if (dim := self._rows.dims.get(output)) is None:
            return [((output, WHOLE), None)]
        return [((output, part), dim) for part in range(self.microbatches)]

    def _add(self, node: GraphNode) -> None:
        (op, values, first), rows = node, self._rows
        _, stage, checkpoint = self.graph.mark_of[first]
        label, operands = rows.labels.get(first), []
        for value, dims in zip(values, op.signature.operands, strict=True):
            if label is None:
                operands.append((self._joined(value, stage, op), WHOLE))
            elif (dim := dim_of(dims, label)) is None:
                operands.append((value, WHOLE))
            else:
                operands.append((self._split(value, dim, stage, op), _EACH))
        outputs = tuple((value, WHOLE if label is None else _EACH) for value in outputs_of(node))
        phase = _Phase.EACH if label else _Phase.AFTER if first in rows.mixed else _Phase.BEFORE
        self._calls[stage, phase].append(_Call(op, label, tuple(operands), outputs, checkpoint))

    def _split(self, value: int, dim: int, stage: int, user: Op) -> int:
        """The value as microbatches. A mask or the labels are cut by the stage that uses them."""
        if value in self._rows.dims:
            return value
        if (value, dim, stage) not in self._converted:
            parts = self._metas(value, dim)
            whole = narrowed(self.graph.metas[value], None, 1, 1)
            sizes = [part.shape[dim] for part in parts]
            op = self._op(Tensor.split, (Operand, sizes, dim), [whole], user)
            new = self._convert(value, dim, stage)
            outputs = tuple((new, part) for part in range(len(parts)))
            self._calls[stage, _Phase.BEFORE].append(_Call(op, None, ((value, WHOLE),), outputs, 0))
        return self._converted[value, dim, stage]

    def _joined(self, value: int, stage: int, user: Op) -> int:
        """The value with all of its rows."""
        if (dim := self._rows.dims.get(value)) is None:
            return value
        if (value, None, stage) not in self._converted:
            parts = self._metas(value, dim)
            op = self._op(torch.cat, ([Operand] * len(parts), dim), parts, user)
            operands = tuple((value, part) for part in range(len(parts)))
            outputs = ((self._convert(value, None, stage), WHOLE),)
            self._calls[stage, _Phase.AFTER].append(_Call(op, None, operands, outputs, 0))
        return self._converted[value, None, stage]

    def _metas(self, value: int, dim: int) -> list[Meta]:
        meta = self.graph.metas[value]
        return [narrowed(meta, dim, size, self._rows.count) for size in self._sizes]

    def _op(self, function: Any, args: Any, operands: Sequence[Meta], user: Op) -> Op:
        modes = self.differentiable, None
        op = describe(RULES[function], freeze(args, None, []), tuple(operands), modes, user.device)
        assert isinstance(op, Op), op
        return op

    def _convert(self, value: int, dim: int | None, stage: int) -> int:
        new = self._converted[value, dim, stage] = next(self._fresh)
        self._names[new] = self._names[value]
        return new

    def _lower(self) -> None:
        sections = [
            (stage, phase, bool(checkpoint), list(calls))
            for (stage, phase), all_calls in sorted(self._calls.items())
            for checkpoint, calls in groupby(all_calls, lambda call: call.checkpoint)
        ]
        last_read = dict.fromkeys(self.graph.outputs, len(sections))
        for index, (*_, calls) in reversed(list(enumerate(sections))):
            for call in calls:
                for value, _ in call.operands:
                    last_read.setdefault(value, index)
        turns = {
            _Phase.BEFORE: [0],
            _Phase.EACH: range(self.microbatches),
            _Phase.AFTER: [self.microbatches - 1],
        }
        for index, (stage, phase, checkpointed, calls) in enumerate(sections):
            made = [key for call in calls for key in call.outputs]
            writes = [key for key in made if last_read.get(key[0], index) > index]
            used = dict.fromkeys(key for call in calls for key in call.operands)
            inside = set(made)
            reads = [key for key in used if key not in inside and key[0] not in self._parameters]
            programs: dict[Any, StageProgram] = {}
            for part in turns[phase]:
                keys = _for_microbatch(reads, part), _for_microbatch(writes, part)
                size, arriving = self._sizes[part], tuple(self.values[k].layout for k in keys[0])
                if (size, arriving) not in programs:
                    piece = self._piece(calls, writes, size)
                    programs[size, arriving] = StageProgram(piece, *self._lowering, arriving)
                program = programs[size, arriving]
                for key, value in zip(keys[1], program.graph.outputs, strict=True):
                    meta, layout = program.graph.metas[value], program.forms[value].layout
                    self.values[key] = StagedValue(self._names[key[0]], meta, layout, stage)
                recomputed = checkpointed and program.differentiable
                self.tasks.append(Task(stage, part, program, *keys, recomputed))
        self.tasks.sort(key=lambda task: task[:2])

    def _piece(self, calls: Sequence[_Call], outputs: Sequence[Key], size: int) -> Graph:
        numbers: dict[Key, int] = {}
        sources, nodes = [], []
        for op, label, operands, made, _ in calls:
            op = op if label is None else resized(op, label, size, self._rows.count)
            for key, meta in zip(operands, op.operands, strict=True):
                if key not in numbers:
                    sources.append(GraphSource(len(numbers), meta, self._parameters.get(key[0])))
                    numbers[key] = len(numbers)
            nodes.append(GraphNode(op, tuple(numbers[key] for key in operands), len(numbers)))
            for key in made:
                numbers[key] = len(numbers)
        names = {number: self._names[value] for (value, _), number in numbers.items()}
        results = tuple(numbers[key] for key in outputs)
        return _Piece(tuple(sources), tuple(nodes), results, given=names)


def _for_microbatch(keys: Sequence[Key], part: int) -> tuple[Key, ...]:
    return tuple((value, part if which == _EACH else which) for value, which in keys)


def _replicated(meta: Meta) -> Layout:
    return Layout.replicated(len(meta.shape))
