"""Which ops of a graph treat the rows of a batch independently, according to their rules."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from nbdist.spmd.graph import Graph, GraphNode, Meta, Op
from nbdist.spmd.rules.language import Dim

# Splitting a batch costs Python time and kernel launches, so most of the work must gain from it.
_LEAST_SHARE = 0.75
_INPUTS_TRIED = 4


@dataclass
class RowAnalysis:
    """How a batch of ``count`` rows runs through a graph. Nodes are known by their first value.

    A node with one of the ``labels`` can be computed a few rows at a time, and ``dims`` has the dim
    of each of its values that the rows lead. A node in ``mixed`` needs all rows at once, as batch
    statistics and a mean loss do, or follows one that does. Other nodes don't depend on those.
    """

    count: int = 1
    labels: dict[int, str] = field(default_factory=dict)
    dims: dict[int, int] = field(default_factory=dict)
    mixed: set[int] = field(default_factory=set)


def find_rows(graph: Graph) -> RowAnalysis:
    """Any dim that the rules let through gives the same results, so the guess need not be right."""
    total = sum(node.op.flops for node in graph.live)
    for dim, count, inputs in _guesses(graph):
        rows = _follow(graph, dim, count, inputs)
        split = sum(node.op.flops for node in graph.live if node.first in rows.labels)
        if split and split >= _LEAST_SHARE * total:
            return rows
    return RowAnalysis()


def _guesses(graph: Graph) -> Iterator[tuple[int, int, Collection[int]]]:
    """The batch dim, its size, and the inputs that have it. Some may have that size by chance."""
    for dim in (0, 1):
        sizes = {s.value: s.meta.shape[dim] for s in graph.inputs if len(s.meta.shape) > dim}
        for count in list(dict.fromkeys(size for size in sizes.values() if size > 1))[
            :_INPUTS_TRIED
        ]:
            inputs = [value for value, size in sizes.items() if size == count]
            yield dim, count, set(inputs)
            if inputs[1:]:
                yield dim, count, inputs[:1]


def _follow(graph: Graph, dim: int, count: int, inputs: Collection[int]) -> RowAnalysis:
    rows, mixed = RowAnalysis(count), set[int]()
    for node in graph.live:
        op, operands, first = node
        arriving = [(at, rows.dims[v]) for at, v in enumerate(operands) if v in rows.dims]
        label = None
        if mixed.isdisjoint(operands):
            starting = [(at, dim) for at, value in enumerate(operands) if value in inputs][:1]
            label = _label(op, tuple(arriving or starting), count)
        if label is not None:
            rows.labels[first] = label
            for value, dims in enumerate(op.signature.outputs, first):
                rows.dims[value] = next(at for at, one in enumerate(dims) if label in one)
        elif arriving or not mixed.isdisjoint(operands):
            rows.mixed.add(first)
            mixed.update(outputs_of(node))
    return rows


def outputs_of(node: GraphNode) -> range:
    return range(node.first, node.first + len(node.op.outputs))


@lru_cache(maxsize=16384)
def _label(op: Op, arriving: tuple[tuple[int, int], ...], count: int) -> str | None:
    """The label that runs over the rows, which lead these dims of these operands."""
    signature, rule = op.signature, op.signature.rule
    if not arriving or (not op.entry.built_in and (rule.local or rule.partial)):
        return None  # a user's function may go by positions, which a microbatch counts from 0

    def leading(dim: Dim) -> str | None:
        return next((label for label in dim if signature.sizes[label] > 1), None)

    label, *others = {leading(signature.operands[at][dim]) for at, dim in arriving}
    if others or label is None or label not in signature.free or signature.sizes[label] % count:
        return None
    for dims in (*signature.operands, *signature.outputs):
        if [leading(dim) for dim in dims if label in dim] not in ([], [label]):
            return None
    return label


def dim_of(dims: Sequence[Dim], label: str) -> int | None:
    return next((at for at, dim in enumerate(dims) if label in dim), None)


def narrowed(meta: Meta, dim: int | None, rows: int, count: int) -> Meta:
    """A dense tensor with ``rows`` of the ``count`` rows that lead ``dim``."""
    shape = [size // count * rows if at == dim else size for at, size in enumerate(meta.shape)]
    strides = [1] * len(shape)
    for at in range(len(shape) - 1, 0, -1):
        strides[at - 1] = strides[at] * shape[at]
    return meta._replace(shape=tuple(shape), strides=tuple(strides))


@lru_cache(maxsize=16384)
def resized(op: Op, label: str, rows: int, count: int) -> Op:
    """``op`` on fewer rows. Where its arguments mention sizes, its rule has a ``local`` form."""
    signature = op.signature
    operands, outputs = (
        tuple(narrowed(m, dim_of(d, label), rows, count) for m, d in zip(metas, dims, strict=True))
        for metas, dims in ((op.operands, signature.operands), (op.outputs, signature.outputs))
    )
    sizes = signature.sizes | {label: signature.sizes[label] // count * rows}
    return replace(
        op, operands=operands, outputs=outputs, signature=replace(signature, sizes=sizes)
    )
