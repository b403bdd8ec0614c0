"""The ops that a forward pass has called, and that have not been run yet.

Each result is a `DeferredTensor`. When the tape is run, each one that Python still refers to turns,
in place, into a plain tensor of this trainer's rows.
"""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from nbdist._torch import tracing
from nbdist._torch.tensors import storage_users
from nbdist.sharding import views
from nbdist.spmd.graph import Graph, GraphNode, GraphSource, Meta, Op, StageMark, mark_at

Run = Callable[[Graph, Mapping[int, Tensor]], Sequence[Tensor]]


class DeferredTensor(tracing.Storageless):
    """The result of a recorded op."""

    _nbdist_value: int

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if torch.overrides.has_torch_function((self,)):  # inside the forward: compute it
            return str(torch.overrides.handle_torch_function(repr, (self,), self))
        return f"<uncomputed tensor of shape {list(self.shape)}, {self.dtype}>"


class Tape:
    """Values are numbered as they appear.

    Recording is on the path of every op, so it only appends to flat lists. It leaves almost no
    objects for the garbage collector to walk, and a tape that repeats finds its `Graph` by them.
    """

    def __init__(self, device: torch.device, casts: Mapping[str | None, torch.dtype]) -> None:
        self.device, self._casts = device, casts
        self._distrusted: set[int] = set()
        self._marks: list[StageMark] = []
        self.clear()

    def clear(self) -> None:
        self._marks = [mark._replace(first=0) for mark in self._marks[-1:]]
        self._sources: list[GraphSource] = []
        self._calls: list[Any] = []  # for each: the op, its first output, its operands
        self.metas: list[Meta] = []
        self._pending: list[Callable[[], DeferredTensor | None]] = []
        self._bases: dict[int, int] = {}  # of views
        self._reals: dict[int, Tensor] = {}  # the tensors that sources were read from
        self._inputs: dict[int, Tensor] = {}
        self._read: dict[int, int] = {}
        self._versions: dict[int, int] = {}
        self.writes: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def mark(self) -> StageMark:
        """Where the next op will be."""
        return self._marks[-1] if self._marks else StageMark()

    def set_mark(self, stage: int, checkpoint: int) -> None:
        if (stage, checkpoint) != self.mark[1:]:
            self._marks.append(StageMark(len(self.metas), stage, checkpoint))

    def value_of(self, pending: DeferredTensor) -> int:
        value = pending._nbdist_value
        if value >= len(self._pending) or self._pending[value]() is not pending:
            raise tracing.Uncomputed(
                "This tensor was never computed: it is left from a forward pass that failed, or "
                "belongs to another model's. Drop it, or call nbdist.spmd.eager(module) on the "
                "module that hands it to the other model."
            )
        return value

    def read(self, tensor: Tensor, name: str | None) -> int:
        """The value of a parameter, or of a plain tensor as it is now."""
        value = self._read.get(id(tensor))
        version = 0 if name is not None else tracing.version(tensor)
        if self._distrusted and name is None and storage_users(tensor)[0] in self._distrusted:
            value = None
        if value is not None and self._versions[value] == version >= 0:
            return value
        value = self._read[id(tensor)] = len(self.metas)
        trained, dtype = tensor.requires_grad, self._casts.get(name) or tensor.dtype
        source = _source(value, name, tensor.shape, tensor.stride(), dtype, trained)
        if name is None:
            with torch.set_grad_enabled(trained):
                copy = tensor.clone(memory_format=torch.contiguous_format)
                if copy.device != self.device:  # a scalar. Pinned, it needs no host sync.
                    copy = copy.pin_memory() if copy.is_cpu else copy
                    copy = copy.to(self.device, non_blocking=self.device.type != "cpu")
                self._inputs[value] = copy
        self._reals[value], self._versions[value] = tensor, version
        self._sources.append(source)
        self.metas.append(source.meta)
        self._pending.append(_nobody)
        return value

    def distrust(self, tensor: Tensor) -> None:
        """Its memory may change without a new version, so read that afresh at each use."""
        self._read.pop(id(tensor), None)
        self._distrusted.add(storage_users(tensor)[0])

    def record(self, op: Op, operands: Sequence[int]) -> list[DeferredTensor]:
        value, results = len(self.metas), []
        self._calls += (op, value, *operands)
        self.metas += op.outputs
        for shape, strides, dtype, _ in op.outputs:
            pending = tracing.without_storage(DeferredTensor, shape, strides, dtype, self.device)
            pending._nbdist_value = value
            self._pending.append(weakref.ref(pending))
            if op.view:
                self._bases[value] = self._bases.get(operands[0], operands[0])
            results.append(pending)
            value += 1
        return results

    def is_private(self, pending: DeferredTensor) -> bool:
        """Whether no other tensor would see a change to this one."""
        own = self.value_of(pending)
        base = self._bases.get(own, own)
        aliases = (v for v in range(base, len(self.metas)) if self._bases.get(v, v) == base)
        others = (value for value in aliases if value != own)
        return base not in self._reals and all(self._pending[v]() is None for v in others)

    def overwrite(self, pending: DeferredTensor, result: DeferredTensor) -> None:
        """Make ``pending`` stand for ``result``, as an in-place op does."""
        self._pending[pending._nbdist_value] = _nobody
        self._bind(pending, result._nbdist_value)

    def _bind(self, pending: DeferredTensor, value: int) -> DeferredTensor:
        pending._nbdist_value, self._pending[value] = value, weakref.ref(pending)
        return pending

    def run_up_to(self, pending: DeferredTensor, flush: Callable[[], None]) -> None:
        """Run only the ops up to ``pending``, so that later ones send their gradient through it."""
        last = self.value_of(pending)
        later = [node for node in _nodes(self._calls) if node.first > last]
        if not later:
            return flush()
        start, names = later[0].first, {s.value: s.name for s in self._sources}
        tensors: dict[int, Tensor] = {}
        for value in dict.fromkeys(value for node in later for value in node.operands):
            if value in self._reals:
                tensors[value] = self._inputs.get(value, self._reals[value])
            elif value < start:
                if (held := self._pending[value]()) is None:
                    held = tracing.without_storage(
                        DeferredTensor, *self.metas[value][:3], self.device
                    )
                tensors[value] = self._bind(held, value)
        references, writes, marks = self._pending, self.writes, self._marks
        del self._calls[-sum(2 + len(node.operands) for node in later) :]
        self._pending, self.writes = references[:start], {}
        flush()
        with tracing.unintercepted():
            moved = {v: self.read(tensor, names.get(v)) for v, tensor in tensors.items()}
        for op, operands, first in later:
            self.set_mark(*mark_at(marks, first)[1:])
            results = self.record(op, [moved[value] for value in operands])
            for value, result in enumerate(results, first):
                moved[value] = result._nbdist_value
                if (held := references[value]()) is not None:
                    self._bind(held, moved[value])
        self.writes = writes
        self.set_mark(*(marks[-1] if marks else StageMark())[1:])

    def live(self) -> dict[int, DeferredTensor]:
        """The results that Python still refers to."""
        return {v: held for v, ref in enumerate(self._pending) if (held := ref()) is not None}

    def run(self, run: Run, watch: Callable[[Tensor, str], None], postpone: bool = False) -> None:
        """Compute every live tensor. ``watch`` gets those whose gradient will be incomplete.

        With ``postpone``, ``run`` may give stand-ins for the outputs beside a loss.
        """
        live, reals, inputs, writes = self.live(), self._reals, self._inputs, self.writes
        bases = dict.fromkeys(self._bases.get(value, value) for value in live)
        outputs = tuple(base for base in bases if base not in reals)
        postponed = self._beside_a_loss(outputs, live) if postpone else ()
        staging = tuple(self._marks), postponed
        graph = _graph(tuple(self._sources), tuple(self._calls), outputs, *staging)
        self.clear()
        for value, real in zip(outputs, run(graph, inputs), strict=True):
            reals[value] = _with_strides(real, graph.metas[value].strides)
        for value, pending in live.items():
            real = _compute(value, graph, reals)
            owner = getattr(real, "_nbdist_owner", None)
            kind = type(real)
            tracing.become(pending, real)
            if owner is not None:  # it is a view of a gathered parameter
                views.mark(pending, pending, owner)
            del pending._nbdist_value
            reals[value] = pending
            if graph.metas[value].requires_grad and value in graph.differentiated:
                watch(pending, graph.names[value])
            if value in postponed and kind is not Tensor:
                pending.__class__ = kind  # type: ignore[assignment]
                vars(pending).update(vars(real))
        for buffer, updated in writes.values():
            buffer.data.copy_(updated)

    def _beside_a_loss(self, outputs: Sequence[int], live: Collection[int]) -> tuple[int, ...]:
        """If an output is a scalar, those that are not, and that nothing needs at once."""
        scalars = (self.metas[value] for value in live if not self.metas[value].shape)
        if not any(meta.dtype.is_floating_point for meta in scalars):
            return ()
        needed = {self._bases[value] for value in live if value in self._bases}
        needed.update(updated._nbdist_value for _, updated in self.writes.values())  # type: ignore[attr-defined]
        return tuple(v for v in outputs if self.metas[v].shape and v not in needed)


def _nobody() -> None:
    return None


def _nodes(calls: Sequence[Any]) -> Iterator[GraphNode]:
    at = 0
    while at < len(calls):
        end = at + 2 + len(calls[at].operands)
        yield GraphNode(calls[at], tuple(calls[at + 2 : end]), calls[at + 1])
        at = end


@lru_cache(maxsize=64)
def _graph(sources: tuple[GraphSource, ...], calls: tuple[Any, ...], *ends: Any) -> Graph:
    return Graph(sources, tuple(_nodes(calls)), *ends)


@lru_cache(maxsize=16384)
def _source(value: int, name: str | None, shape: Any, strides: Any, *rest: Any) -> GraphSource:
    if name is not None and 0 in strides:  # a job's placeholder for a dense tensor
        strides = torch.empty(shape, device="meta").stride()
    return GraphSource(value, Meta(tuple(shape), strides, *rest), name)


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides:
        return tensor
    with torch.set_grad_enabled(tensor.requires_grad):
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _compute(value: int, graph: Graph, reals: Mapping[int, Tensor]) -> Tensor:
    """A view is made again from its base, so that the two share memory as they should."""
    if value in reals:
        return reals[value]
    op, (parent, *_), first = graph.views[value]
    base = _compute(parent, graph, reals)
    with torch.set_grad_enabled(op.context.grad):
        result = op.bound(op.entry.function)(base)
    return result if op.pack is None else result[value - first]  # type: ignore[no-any-return]
