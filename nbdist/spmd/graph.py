"""A recorded stretch of a forward pass, as plain data that trainers can compare and exchange."""

import hashlib
import pickle
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbdist._torch import tracing
from nbdist.plan import Layout
from nbdist.spmd.rules.language import Operand, Rule, RuleError, Signature, bind
from nbdist.spmd.rules.registry import BY_KEY, Entry

_CONSTANTS = frozenset(
    (
        int,
        float,
        bool,
        complex,
        str,
        NoneType,
        EllipsisType,
        torch.dtype,
        torch.memory_format,
        Layout,
    )
)
_SMALL = 1 << 16

Frozen = tuple[Any, ...]
"""A call's arguments without its tensors, as flat hashable tokens: see `freeze`."""


class Meta(NamedTuple):
    """All that is known about one trainer's tensor before it is computed."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Meta":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.requires_grad)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Context(NamedTuple):
    """The modes in force at a call."""

    grad: bool
    autocast: torch.dtype | None


class Unrecordable(Exception):
    """A call that has to run on whole tensors. Its text says why."""


def freeze(args: Iterable[Any], kwargs: Mapping[str, Any] | None, tensors: list[Tensor]) -> Frozen:
    """The cache key of a call's arguments. Their tensors are appended to ``tensors``.

    It runs for every op of every step, so it is one pass that builds one flat tuple: the keywords,
    then a type for each value, followed by the constant itself or by a container's items.
    """
    tokens: list[Any] = [tuple(kwargs) if kwargs else ()]
    _flatten((*args, *kwargs.values()) if kwargs else args, tokens, tensors)
    return tuple(tokens)


def _flatten(values: Iterable[Any], tokens: list[Any], tensors: list[Tensor]) -> None:
    for value in values:
        kind = type(value)
        if kind in _CONSTANTS:
            tokens += kind, value
        elif isinstance(value, Tensor):
            tokens.append(Tensor)
            tensors.append(value)
        elif kind is tuple or kind is list or kind is torch.Size:
            tokens += list if kind is list else tuple, len(value)
            _flatten(value, tokens, tensors)
        elif kind is slice:
            tokens += slice, 3
            _flatten((value.start, value.stop, value.step), tokens, tensors)
        elif kind is dict:
            tokens += dict, tuple(value)
            _flatten(value.values(), tokens, tensors)
        elif value is Operand:  # where a tensor was, in a graph from another trainer
            tokens.append(Tensor)
        elif isinstance(value, float):  # NumPy's
            tokens += float, float(value)
        else:
            tokens += Unrecordable, kind.__name__
            if isinstance(value, list | tuple):
                _flatten(value, [], tensors)


def thaw(frozen: Frozen, tensors: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The ``args`` and ``kwargs`` again, with ``tensors`` in the places of theirs."""
    tokens, given = iter(frozen), iter(tensors)
    keywords = next(tokens)
    values = [_rebuild(kind, tokens, given) for kind in tokens]
    count = len(values) - len(keywords)
    return tuple(values[:count]), dict(zip(keywords, values[count:], strict=True))


def _rebuild(kind: type, tokens: Iterator[Any], tensors: Iterator[Any]) -> Any:
    if kind is Tensor:
        return next(tensors)
    value = next(tokens)
    if kind in _CONSTANTS:
        return value
    if kind is Unrecordable:
        raise Unrecordable(f"it takes a {value}")
    if kind is dict:
        return {key: _rebuild(next(tokens), tokens, tensors) for key in value}
    items = [_rebuild(next(tokens), tokens, tensors) for _ in range(value)]
    return slice(*items) if kind is slice else kind(items)


@dataclass(frozen=True, eq=False)
class Op:
    """A function, with its constant arguments and the shapes of its tensors. Equal calls share one.

    ``view`` is set where the outputs share memory with the first operand, and ``identity`` where
    the output is that very tensor. ``pack`` rebuilds the return value from a list of outputs.
    """

    entry: Entry
    arguments: Frozen
    operands: tuple[Meta, ...]
    context: Context
    device: torch.device
    outputs: tuple[Meta, ...]
    pack: Callable[[list[Any]], Any] | None
    view: bool
    identity: bool
    signature: Signature

    @property
    def name(self) -> str:
        return self.entry.name

    @cached_property
    def differentiable(self) -> bool:
        return any(meta.requires_grad for meta in self.outputs)

    @property
    def flops(self) -> int:
        flops = self.signature.rule.flops
        return prod(self.outputs[0].shape) if flops is None else flops

    @cached_property
    def wire(self) -> tuple[Any, ...]:
        arguments = thaw(self.arguments, [Operand] * len(self.operands))
        return self.entry.key, arguments, self.operands, self.context

    @cached_property
    def text(self) -> str:
        return repr(self.wire)

    def bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """``function`` with this call's constant arguments filled in. It takes the tensors."""
        count, (args, kwargs) = len(self.operands), self.wire[1]
        if args[:count] != (Operand,) * count:

            def nested(*tensors: Tensor) -> Any:
                args, kwargs = thaw(self.arguments, tensors)
                return function(*args, **kwargs)

            return nested
        if not (rest := args[count:]) and not kwargs:
            return function
        return lambda *tensors: function(*tensors, *rest, **kwargs)


_TAKE_EMPTY = frozenset(["getitem", "split", "tensor_split", "cat", "concat"])
"""Models cut off the rest of a dim, and join it on again, also where there is no rest."""


@lru_cache(maxsize=16384)
def describe(
    entry: Entry, arguments: Frozen, operands: tuple[Meta, ...], modes: Any, device: torch.device
) -> Op | str:
    """Work out a call's outputs and its rule, or say why it can't be recorded.

    ``modes`` is a `Context` or a plain tuple of its fields, which is quicker to make.
    """
    context = Context(*modes)
    autocast = torch.autocast(
        device.type, context.autocast, context.autocast is not None, cache_enabled=False
    )
    # Trying a small op out is many times quicker than faking it. Only integers decide shapes.
    small = all(m.dtype.is_floating_point and prod(m.shape) <= _SMALL for m in operands)
    real = small and device.type == "cpu" and entry.built_in and entry.name != "where"
    try:
        with torch.inference_mode(False), tracing.probing(fake=not real), autocast:
            fakes = [_fake(meta, device) for meta in operands]
            args, kwargs = thaw(arguments, fakes)
            with torch.set_grad_enabled(context.grad):
                result = entry.function(*args, **kwargs)
            results = [result] if isinstance(result, Tensor) else list(result)
            aliased = {
                index
                for index, fake in enumerate(fakes)
                for one in results
                if tracing.shares_memory(fake, one)
            }
            metas = [Meta.of(one) for one in results]
            changed = any(tracing.version(fake) for fake in fakes)
    except Unrecordable as error:
        return str(error)
    except Exception:  # the real call will explain, if it is a mistake
        return "its result can't be told from shapes alone"
    if changed or aliased - {0} or any(one.device != device for one in results):
        return "it changes its arguments, or their device"
    empty = not all(prod(meta.shape) for meta in (*operands, *metas))
    if not results or (empty and not (entry.built_in and entry.name in _TAKE_EMPTY)):
        return "it has an empty tensor"
    outputs = tuple(m._replace(requires_grad=m.requires_grad and context.grad) for m in metas)
    signature = _signature(entry, arguments, operands, outputs)
    if signature is None:
        return "its rule does not cover these arguments"
    pack = None if isinstance(result, Tensor) else type(result)
    view, identity = bool(aliased), result is fakes[0]
    return Op(entry, arguments, operands, context, device, outputs, pack, view, identity, signature)


def _fake(meta: Meta, device: torch.device) -> Tensor:
    fake = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=device)
    if type(fake) is Tensor:
        fake.untyped_storage().fill_(0)  # type: ignore[attr-defined]
    return fake.requires_grad_(meta.requires_grad)


def _signature(
    entry: Entry, arguments: Frozen, operands: Sequence[Meta], outputs: Sequence[Meta]
) -> Signature | None:
    inputs, results = ([Operand(m.shape, m.dtype) for m in metas] for metas in (operands, outputs))
    args, kwargs = thaw(arguments, inputs)
    if entry.built_in and "axis" in kwargs:  # PyTorch also takes NumPy's word for it
        kwargs["dim"] = kwargs.pop("axis")
    try:
        rule = entry.describe(*([results] if entry.results else []), *args, **kwargs)
        if rule is not None and not isinstance(rule, Rule):
            raise RuleError(f"it returned {rule!r}, not a Rule or None")
        signature = None if rule is None else bind(rule, inputs, results)
        return signature if signature and all(signature.sizes.values()) else None
    except Exception as error:
        if entry.built_in:  # a spelling of the call that the rule does not know
            return None
        raise RuleError(f"The rule for {entry.name} does not fit its call: {error}.") from error


class GraphNode(NamedTuple):
    """One call. Its outputs are the values from ``first`` on."""

    op: Op
    operands: tuple[int, ...]
    first: int


class GraphSource(NamedTuple):
    """A value that no op of the graph computes: the parameter ``name``, or else an input."""

    value: int
    meta: Meta
    name: str | None


class StageMark(NamedTuple):
    """The ops from the value ``first`` on are on this stage, and in this checkpoint unless 0."""

    first: int = 0
    stage: int = 0
    checkpoint: int = 0


@dataclass(frozen=True, eq=False)
class Graph:
    """Ops on one trainer's rows. Values are numbered in the order in which they appeared.

    Only a plan with stages has ``marks``, and ``postponed`` outputs, which travel when read.
    """

    sources: tuple[GraphSource, ...]
    nodes: tuple[GraphNode, ...]
    outputs: tuple[int, ...]
    marks: tuple[StageMark, ...] = ()
    postponed: tuple[int, ...] = ()

    @cached_property
    def mark_of(self) -> dict[int, StageMark]:
        """The mark in force at each node, by its first value."""
        return {node.first: mark_at(self.marks, node.first) for node in self.nodes}

    @cached_property
    def metas(self) -> dict[int, Meta]:
        metas = {source.value: source.meta for source in self.sources}
        for node in self.nodes:
            metas.update(enumerate(node.op.outputs, node.first))
        return metas

    @cached_property
    def live(self) -> tuple[GraphNode, ...]:
        """The nodes that the outputs depend on."""
        needed, live = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(range(node.first, node.first + len(node.op.outputs))):
                needed.update(node.operands)
                live.append(node)
        return tuple(reversed(live))

    @cached_property
    def used(self) -> frozenset[int]:
        return frozenset(value for node in self.live for value in node.operands)

    @cached_property
    def differentiated(self) -> frozenset[int]:
        """The values that get a gradient from ops of this graph."""
        nodes = (node for node in self.live if node.op.differentiable)
        return frozenset(value for node in nodes for value in node.operands)

    @cached_property
    def views(self) -> dict[int, GraphNode]:
        """The node of each value that shares memory with that node's first operand."""
        nodes = (node for node in self.nodes if node.op.view)
        return {node.first + i: node for node in nodes for i in range(len(node.op.outputs))}

    @cached_property
    def inputs(self) -> tuple[GraphSource, ...]:
        return tuple(s for s in self.sources if s.name is None and s.value in self.used)

    @cached_property
    def names(self) -> dict[int, str]:
        """Each value's name: its op, after the module whose parameter was read last."""
        names = {s.value: s.name for s in self.sources if s.name is not None}
        parameters, module = dict(names), ""
        for node in self.nodes:
            read = next((parameters[v] for v in node.operands if v in parameters), None)
            module = module if read is None else read.rpartition(".")[0]
            for value in node.operands:
                names.setdefault(value, f"{module}:input")
            name = node.op.wire[1][0][2] if node.op.name == "pin" else f"{module}:{node.op.name}"
            names.update(dict.fromkeys(range(node.first, node.first + len(node.op.outputs)), name))
        return names

    def reached(self, outputs: Iterable[int]) -> set[int]:
        """The values that get a gradient if the outputs at these positions do."""
        reached = {self.outputs[position] for position in outputs}
        for op, operands, first in reversed(self.live):
            if op.differentiable and not reached.isdisjoint(range(first, first + len(op.outputs))):
                reached.update(value for value in operands if self.metas[value].requires_grad)
        return reached

    @cached_property
    def random(self) -> bool:
        return any(node.op.signature.rule.random for node in self.live)

    @cached_property
    def digest(self) -> bytes:
        nodes = [(node.op.text, node.operands, node.first) for node in self.nodes]
        text = repr((self.sources, nodes, self.outputs, self.marks, self.postponed))
        return hashlib.blake2b(text.encode(), digest_size=12).digest()

    @cached_property
    def outline(self) -> tuple[str | None, ...]:
        """What stays the same when only sizes and masks differ."""
        return (*(s.name for s in self.sources if s.name is not None), str(len(self.outputs)))

    @cached_property
    def pickled(self) -> bytes:
        index = {op: i for i, op in enumerate(dict.fromkeys(node.op for node in self.nodes))}
        nodes = [(index[node.op], node.operands, node.first) for node in self.nodes]
        ends = self.outputs, self.marks, self.postponed
        return pickle.dumps(([op.wire for op in index], self.sources, nodes, ends))

    @classmethod
    def unpickle(cls, data: bytes, device: torch.device) -> "Graph":
        """Another trainer's graph, to be run on ``device``."""
        wires, sources, nodes, ends = pickle.loads(data)
        ops = [_receive(device, *wire) for wire in wires]
        return cls(sources, tuple(GraphNode(ops[i], *rest) for i, *rest in nodes), *ends)


def mark_at(marks: Sequence[StageMark], value: int) -> StageMark:
    at = bisect_right(marks, value, key=lambda mark: mark.first)
    return marks[at - 1] if at else StageMark()


def _receive(device: Any, key: str, arguments: Any, operands: Any, context: Context) -> Op:
    if key not in BY_KEY:
        raise RuntimeError(f"Another trainer has a rule for {key}. Register it on every trainer.")
    args, kwargs = arguments
    op = describe(BY_KEY[key], freeze(args, kwargs, []), operands, context, device)
    if isinstance(op, str):
        raise RuntimeError(f"Another trainer recorded {key}, but here {op}.")
    return op
