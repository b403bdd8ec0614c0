"""How a rule says which dims of an op's tensors correspond."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Protocol

import torch
from torch import Tensor

from nbdist.plan.layout import Ranges

Dim = tuple[str, ...]
"""The labels whose sizes multiply to a dim's size, slowest first. With none, it stays whole."""

Dims = str | Sequence[str | Dim]


@dataclass(eq=False, frozen=True)
class Operand:
    """Stands for a tensor argument when a rule is asked about a call."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Shard(Protocol):
    """What a rule's ``local`` function knows about the piece that it computes."""

    @property
    def shapes(self) -> Sequence[tuple[int, ...]]:
        """The shape of this trainer's piece of each output."""

    @property
    def parts(self) -> int:
        """How many trainers share the sum over the ``summed`` labels."""

    @property
    def part(self) -> int:
        """This trainer's position among them."""

    def ranges(self, label: str) -> Ranges:
        """The indices along ``label`` that this trainer holds."""

    def sum(self, partial: Tensor) -> Tensor:
        """Add up the trainers' partial results. Gradients flow through it."""


@dataclass(frozen=True)
class Rule:
    """Labels the dims of one call, in the manner of `torch.einsum`.

    ``Rule({x: "... i", w: "o i"}, "... o", summed="i")`` describes a linear layer. It promises that
    the op may be computed piece by piece along any label that every output has, and that pieces
    along a ``summed`` label add up to the result. Every other dim is kept whole.

    ``_`` is a dim with no label, ``...`` any number of dims that broadcast, and ``h*d`` a dim that
    is the product of two labels. A dim of size 1 broadcasts. An operand left out is kept whole.

    ``output``: the dims of every output, or ``outputs`` for each in turn.
    ``sizes``: sizes of labels that appear only in products.
    ``whole``: labels that must not be cut, although the outputs have them.
    ``bias``: an operand that is added once, after the sum.
    ``local``: called as ``local(shard, *args, **kwargs)`` in place of an op whose arguments
    mention sizes or positions. ``partial`` is called instead where a summed label is split, and
    then does its own ``shard.sum``, of ``width(parts)`` numbers for each element of the output.
    ``random``: the op draws from the default generator.
    ``flops``: for estimates; the default is one for each element of the output.
    """

    operands: Mapping[Any, Dims]
    output: Dims = ""
    summed: str = ""
    outputs: Sequence[Dims] | None = None
    sizes: Mapping[str, int] = field(default_factory=dict)
    whole: str = ""
    bias: Operand | None = None
    local: Callable[..., Any] | None = None
    partial: Callable[..., Any] | None = None
    width: Callable[[int], int] | None = None
    random: bool = False
    flops: int | None = None


@dataclass(frozen=True)
class Signature:
    """A `Rule`, checked against the shapes of one call.

    ``free`` labels run through every output. ``stretch`` gives, for each operand, the labels that
    it broadcasts along, each with the dim that would hold it (negative if it must be added).
    """

    rule: Rule
    operands: tuple[tuple[Dim, ...], ...]
    outputs: tuple[tuple[Dim, ...], ...]
    sizes: dict[str, int]
    free: tuple[str, ...]
    summed: tuple[str, ...]
    stretch: tuple[dict[str, int], ...]
    bias: int | None


class RuleError(ValueError):
    """A rule does not fit the call that it was asked about."""


def bind(rule: Rule, operands: Sequence[Operand], results: Sequence[Operand]) -> Signature:
    """Expand the shorthands of ``rule`` and find the size of each label."""
    written = [rule.operands.get(operand) for operand in operands]
    written += [rule.output] * len(results) if rule.outputs is None else rule.outputs
    tensors = [*operands, *results]
    if len(written) != len(tensors):
        raise RuleError(f"it has {len(written) - len(operands)} outputs, not {len(results)}")
    dims = [_expand(text, tensor) for text, tensor in zip(written, tensors, strict=True)]
    sizes = _sizes(dims, tensors, rule.sizes)

    stretch: list[dict[str, int]] = [{} for _ in tensors]
    for labels, tensor, spare in zip(dims, tensors, stretch, strict=True):
        for index, (dim, size) in enumerate(zip(labels, tensor.shape, strict=True)):
            if dim and prod(sizes[label] for label in dim) != size:
                if size != 1:
                    raise RuleError(f"{'*'.join(dim)} can't be a dim of shape {tensor.shape}")
                spare[dim[0]], labels[index] = index, []
    for text, tensor, spare in zip(written, operands, stretch, strict=False):
        if isinstance(text, str) and text.startswith("...") and tensor.ndim:
            held = tensor.ndim - len(text.split()) + 1
            added = (int(label[1:]) for label in sizes if label.startswith("."))
            spare |= {f".{n}": held - n for n in added if n > held}

    frozen = [tuple(map(tuple, labels)) for labels in dims]
    inputs, outputs = tuple(frozen[: len(operands)]), tuple(frozen[len(operands) :])
    first, *others = ([label for dim in output for label in dim] for output in outputs)
    shared = (label for label in first if all(label in other for other in others))
    free = tuple(label for label in shared if label not in rule.whole.split())
    summed = tuple(label for label in rule.summed.split() if label in sizes)
    if summed and (others or set(summed) & set(first)):
        raise RuleError("an op with summed labels must have one output, without those labels")
    bias = operands.index(rule.bias) if rule.bias is not None else None
    return Signature(rule, inputs, outputs, sizes, free, summed, tuple(stretch), bias)


def _expand(text: Dims | None, tensor: Operand) -> list[list[str]]:
    if text is None:
        return [[] for _ in tensor.shape]
    words = text.split() if isinstance(text, str) else list(text)
    if "..." in words:
        at, count = words.index("..."), tensor.ndim - len(words) + 1
        words[at : at + 1] = [f".{n}" for n in range(count, 0, -1)]
    if len(words) != tensor.ndim:
        raise RuleError(f"{text!r} does not fit the shape {tensor.shape}")
    return [[] if w == "_" else w.split("*") if isinstance(w, str) else list(w) for w in words]


def _sizes(
    dims: list[list[list[str]]], tensors: list[Operand], given: Mapping[str, int]
) -> dict[str, int]:
    pairs = [
        pair for d, t in zip(dims, tensors, strict=True) for pair in zip(d, t.shape, strict=True)
    ]
    sizes = dict(given)
    for dim, size in pairs:
        if len(dim) == 1 and dim[0] not in given and sizes.get(dim[0], 1) == 1:
            sizes[dim[0]] = size
    for dim, size in pairs:
        if unknown := [label for label in dim if label not in sizes]:
            if len(unknown) > 1:
                raise RuleError(f"give the size of {unknown[0]} in sizes=")
            sizes[unknown[0]] = size // prod(sizes[label] for label in dim if label in sizes)
    return sizes
