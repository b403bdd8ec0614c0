"""The ops that a forward pass has called, and that have not been run yet.

Their results are `Pending` tensors. When the tape is run, each one that Python still refers to
turns, in place, into a plain tensor of this trainer's rows.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from nbdist._torch import tracing
from nbdist.spmd.graph import Graph, Meta, Node, Op, Source

Run = Callable[[Graph, Mapping[int, Tensor]], Sequence[Tensor]]


class Symbol:
    """A value of the graph. A view also knows how it was made, and ``family`` holds all views."""

    __slots__ = ("family", "index", "meta", "op", "parent", "pending", "real", "value")

    def __init__(self, value: int, meta: Meta, real: Tensor | None = None) -> None:
        self.value, self.meta, self.real = value, meta, real
        self.parent: Symbol | None = None
        self.op: Op | None = None
        self.index = 0
        self.pending: Callable[[], Pending | None] = _nobody
        self.family: list[Symbol] | None = None

    @property
    def base(self) -> "Symbol":
        return self if self.parent is None else self.parent.base


def _nobody() -> None:
    return None


class Pending(tracing.Hollow):
    """The result of a recorded op."""

    symbol: Symbol

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if torch.overrides.has_torch_function((self,)):  # inside the forward: compute it
            return str(torch.overrides.handle_torch_function(repr, (self,), self))
        return f"<uncomputed tensor of shape {list(self.shape)}, {self.dtype}>"


_graph = lru_cache(maxsize=64)(Graph)


class Tape:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.clear()

    def clear(self) -> None:
        self._sources: list[Source] = []
        self._nodes: list[Node] = []
        self._symbols: list[Symbol] = []
        self._read: dict[int, tuple[Symbol, int]] = {}
        self._inputs: dict[int, Tensor] = {}
        self.writes: dict[int, tuple[Tensor, Tensor]] = {}

    def read(self, tensor: Tensor, name: str | None) -> Symbol:
        """The value of a parameter, or of a plain tensor as it is now."""
        version = 0 if name is not None else tracing.version(tensor)
        symbol, seen = self._read.get(id(tensor), (None, None))
        if symbol is not None and seen == version >= 0:
            return symbol
        symbol = Symbol(len(self._symbols), Meta.of(tensor), tensor)
        if name is not None and 0 in symbol.meta.strides:  # a job's placeholder for a dense tensor
            symbol.meta = symbol.meta._replace(strides=_dense_strides(symbol.meta.shape))
        if name is None:
            with torch.set_grad_enabled(symbol.meta.requires_grad):
                copy = tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)
            self._inputs[symbol.value] = copy
        self._read[id(tensor)] = symbol, version
        self._symbols.append(symbol)
        self._sources.append(Source(symbol.value, symbol.meta, name))
        return symbol

    def forget(self, tensor: Tensor) -> None:
        """``tensor`` may change without a sign, so read it afresh next time."""
        self._read.pop(id(tensor), None)

    def record(self, op: Op, operands: Sequence[Symbol]) -> list[Pending]:
        first, results = len(self._symbols), []
        self._nodes.append(Node(op, tuple([symbol.value for symbol in operands]), first))
        for index, meta in enumerate(op.outputs):
            symbol = Symbol(first + index, meta)
            if op.view:
                symbol.parent, symbol.op, symbol.index = operands[0], op, index
                base = symbol.base
                base.family = base.family or [base]
                base.family.append(symbol)
            self._symbols.append(symbol)
            results.append(self._embody(symbol))
        return results

    def _embody(self, symbol: Symbol) -> Pending:
        meta = symbol.meta
        pending = Pending(meta.shape, meta.strides, meta.dtype, self.device)
        pending.symbol, symbol.pending = symbol, weakref.ref(pending)
        return pending

    @staticmethod
    def is_private(pending: Pending) -> bool:
        """Whether no other tensor would see a change to this one."""
        base = pending.symbol.base
        others = (one for one in base.family or () if one is not pending.symbol)
        return base.real is None and all(one.pending() is None for one in others)

    @staticmethod
    def overwrite(pending: Pending, result: Pending) -> None:
        """Make ``pending`` stand for ``result``, as an in-place op does."""
        pending.symbol.pending = _nobody
        pending.symbol, result.symbol.pending = result.symbol, weakref.ref(pending)

    def run_up_to(self, pending: Pending, flush: Callable[[], None]) -> None:
        """Run only the ops up to ``pending``, so that later ones send their gradient through it."""
        nodes, symbols, inputs, writes = self._nodes, self._symbols, self._inputs, self.writes
        count = sum(node.first <= pending.symbol.value for node in nodes)
        if count == len(nodes):
            return flush()
        start, names = nodes[count].first, {s.value: s.name for s in self._sources}
        tensors: dict[int, Tensor] = {}
        for value in (value for node in nodes[count:] for value in node.operands):
            symbol = symbols[value]
            if symbol.real is not None:
                tensors[value] = inputs.get(value, symbol.real)
            elif value < start:
                held = symbol.pending()
                tensors[value] = self._embody(symbol) if held is None else held
        self._nodes, self._symbols, self.writes = nodes[:count], symbols[:start], {}
        flush()
        moved = {value: self.read(tensor, names.get(value)) for value, tensor in tensors.items()}
        for op, operands, first in nodes[count:]:
            results = self.record(op, [moved[value] for value in operands])
            for value, result in enumerate(results, first):
                moved[value] = result.symbol
                if (held := symbols[value].pending()) is not None:
                    self.overwrite(held, result)
        self.writes = writes

    def live(self) -> list[tuple[Symbol, Pending]]:
        """The results that Python still refers to."""
        return [(s, pending) for s in self._symbols if (pending := s.pending()) is not None]

    def run(self, run: Run, watch: Callable[[Tensor, str], None]) -> None:
        """Compute every live tensor. ``watch`` gets those whose gradient will be incomplete."""
        live = self.live()
        bases = [s for s in dict.fromkeys(s.base for s, _ in live) if s.real is None]
        graph = _graph(tuple(self._sources), tuple(self._nodes), tuple(s.value for s in bases))
        inputs, writes, symbols = self._inputs, self.writes, self._symbols
        self.clear()
        try:
            for symbol, real in zip(bases, run(graph, inputs), strict=True):
                symbol.real = _with_strides(real, symbol.meta.strides)
            for symbol, pending in live:
                tracing.become(pending, _compute(symbol))
                del pending.symbol
                symbol.real = pending
                if symbol.meta.requires_grad and symbol.value in graph.differentiated:
                    watch(pending, graph.names[symbol.value])
            for buffer, value in writes.values():
                buffer.data.copy_(value)
        finally:
            for symbol in symbols:  # break the cycles, so that activations are freed at once
                symbol.real = symbol.family = None


@lru_cache(maxsize=1024)
def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides:
        return tensor
    with torch.set_grad_enabled(tensor.requires_grad):
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _compute(symbol: Symbol) -> Tensor:
    """A view is made again from its base, so that the two share memory as they should."""
    if symbol.real is not None:
        return symbol.real
    assert symbol.op is not None and symbol.parent is not None
    args, kwargs = symbol.op.bind([_compute(symbol.parent)])
    with torch.set_grad_enabled(symbol.op.context.grad):
        result = symbol.op.entry.function(*args, **kwargs)
    return result if symbol.op.pack is None else result[symbol.index]  # type: ignore[no-any-return]
