"""The instructions of a local program.

A gradient always has its tensor's layout, and is complete on every replica. So the backward of a
reshard is the opposite reshard, that of a sum is nothing, and a tensor that is used along an axis
which does not split it has its gradient summed over that axis (`SumGradient`).

The batches of several trainers lie in one tensor, either end to end along a dim (its ``join``) or
`STACKED` in a first dim of their own. A tensor that is the same for all, such as a weight, has no
join.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbdist._torch.comm import untraced
from nbdist.plan import Layout
from nbdist.plan.layout import Ranges
from nbdist.spmd.cuts import Cuts
from nbdist.spmd.graph import Op
from nbdist.spmd.transfers import Collective, MeshPosition, Scatter, Transfer, group
from nbdist.traffic import Label

STACKED = -1


class Form(NamedTuple):
    """How a value lies among the trainers."""

    layout: Layout
    join: int | None

    def shape(self, whole: Sequence[int], place: MeshPosition, batches: int) -> tuple[int, ...]:
        """The shape of this trainer's tensor."""
        local = self.layout.local_shape(whole, place.mesh, place.position)
        if self.join == STACKED:
            return (batches, *local)
        return tuple(size * batches if dim == self.join else size for dim, size in enumerate(local))


class Instruction:
    """Reads some slots of the program, and fills others."""

    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    function: Any
    """From the tensors that it reads to the one that it writes, or to a sequence of them."""

    def collectives(self, backward: bool) -> list[Collective]:
        return []


@dataclass(eq=False)
class Fetch(Instruction):
    """Asks the job for a parameter's tile. The program itself carries it out."""

    name: str
    shape: tuple[int, ...]


@dataclass(eq=False)
class Rejoin(Instruction):
    """Lays the batches out another way. A broadcast dim is first stretched to ``size``."""

    source: int | None
    target: int
    batches: int
    size: int | None = None
    added: int = 0

    def function(self, x: Tensor) -> Tensor:
        if self.source is None:
            x = x.expand(self.batches, *x.shape)
        elif self.source != STACKED:
            x = x.unflatten(self.source, (self.batches, x.shape[self.source] // self.batches))
            x = x.movedim(self.source, 0) if self.source else x
        if self.target == STACKED:
            return x
        if self.size is not None:
            shape = [self.batches, *[1] * self.added, *x.shape[1:]]
            x = x.reshape(shape)
            shape[self.target + 1] = self.size
            x = x.expand(shape)
        x = x.movedim(0, self.target) if self.target else x
        return x.flatten(self.target, self.target + 1)


@dataclass(eq=False)
class Reshard(Instruction):
    """``scatter`` takes the transfer's place, and ``scatter_back`` that of its reverse."""

    transfer: Transfer
    scatter: Scatter | None = None
    scatter_back: Scatter | None = None

    def way(self, backward: bool) -> Transfer | Scatter:
        if backward:
            return self.scatter_back or self.transfer.reverse
        return self.scatter or self.transfer

    def collectives(self, backward: bool) -> list[Collective]:
        return self.way(backward).collectives

    def function(self, x: Tensor) -> Any:
        return _ReshardFunction.apply(x, self)


@dataclass(eq=False)
class SumGradient(Instruction):
    reduction: Collective
    axes: tuple[str, ...]
    dtype: torch.dtype | None = None
    """That of the sum, if it is not the gradient's own."""

    def collectives(self, backward: bool) -> list[Collective]:
        return [self.reduction] if backward else []

    def function(self, x: Tensor) -> Any:
        return _SumGradientFunction.apply(x, self)


@dataclass(eq=False)
class Compute(Instruction):
    """One op, on this trainer's pieces. It is also the `Shard` that the op's rule is given."""

    op: Op
    name: str
    place: MeshPosition
    cuts: Cuts
    forms: tuple[Form, ...]
    batches: int

    def __post_init__(self) -> None:
        signature, mesh = self.op.signature, self.place.mesh
        rule, summed = signature.rule, [one for one in signature.summed if one in self.cuts]
        self.summed = [axis for label in summed for axis in self.cuts[label].axes]
        self.parts, self.part = (
            mesh.count(self.summed),
            mesh.index(self.place.position, self.summed),
        )
        self.apart = self.forms[0].join == STACKED
        self.own_sum = rule.partial if summed else None
        empty = {label for label in self.cuts if not self.ranges(label)}
        self.idle = bool(empty - set(summed) if self.own_sum else empty)
        self.deferred = False  # whether a later step does the sum
        self.stacked: tuple[bool, ...] = ()  # which operands hold a batch for each trainer

    @cached_property
    def local_shapes(self) -> list[tuple[int, ...]]:
        pairs = zip(self.forms, self.op.outputs, strict=True)
        return [form.shape(meta.shape, self.place, self.batches) for form, meta in pairs]

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [shape[self.apart :] for shape in self.local_shapes]

    @cached_property
    def piece(self) -> int:
        """A number that only the trainers which compute the same piece of this op share."""
        axes = [axis for cut in self.cuts.values() for axis in cut.axes]
        return self.place.mesh.index(self.place.position, axes)

    def ranges(self, label: str) -> Ranges:
        size = self.op.signature.sizes[label]
        if label not in self.cuts:
            return ((0, size),)
        return self.cuts[label].ranges(size, self.place.mesh, self.place.position)

    @cached_property
    def _reduction(self) -> Collective:
        width = self.op.signature.rule.width if self.own_sum else None
        size = prod(self.shapes[0]) * self.op.outputs[0].dtype.itemsize
        kind = "parameter" if self.forms[0].join is None else "activation"
        label = Label(kind, "forward", ((self.name, size * (width(self.parts) if width else 1)),))
        return Collective("all_reduce", self.place.along(self.summed), label)

    def collectives(self, backward: bool) -> list[Collective]:
        if backward or self.parts == 1 or self.deferred:
            return []
        return [self._reduction] * (self.batches if self.apart else 1)

    def sum(self, partial: Tensor) -> Tensor:
        if self.deferred:
            return partial
        name, declared = self._reduction.label.tensors[0]
        if partial.nbytes != declared:
            raise RuntimeError(
                f"{name} sums {partial.nbytes} bytes, but the rule of {self.op.name} implies "
                f"{declared}. Check its labels and its width."
            )
        return _reduced(partial, self._reduction)

    @cached_property
    def function(self) -> Callable[..., Any]:
        """For most ops it is PyTorch's own function, with no Python around it."""
        if self.apart:
            return self._each_batch
        return self._once if self.idle or self.parts > 1 or self.own_sum else self.kernel

    @cached_property
    def kernel(self) -> Callable[..., Any]:
        local = self.own_sum or self.op.signature.rule.local
        return self.op.bound(MethodType(local, self) if local else self.op.entry.function)

    def _each_batch(self, *tensors: Tensor) -> Sequence[Tensor]:
        pairs = zip(tensors, self.stacked, strict=True)
        columns = [t.unbind() if stacked else [t] * self.batches for t, stacked in pairs]
        results = [self._once(*operands) for operands in zip(*columns, strict=True)]
        return [torch.stack(outputs) for outputs in zip(*results, strict=True)]

    def _once(self, *tensors: Tensor) -> Sequence[Tensor]:
        bias = self.op.signature.bias
        if self.idle:
            return self._nothing(tensors)
        if self.own_sum is not None:
            return (self.kernel(*tensors),)
        if self.part and bias is not None:
            # Only the first part adds the bias, but all of them get its gradient.
            tensors = tuple(t - t.detach() if i == bias else t for i, t in enumerate(tensors))
        result = self.kernel(*tensors)
        if self.parts > 1:
            return (self.sum(result),)
        return (result,) if self.op.pack is None else result  # type: ignore[no-any-return]

    def _nothing(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """An empty piece. Many kernels refuse one, but its backward must still take place."""
        results, signature = _Zeros.apply(self, *tensors), self.op.signature
        if self.parts == 1 or self.own_sum:
            return results  # type: ignore[no-any-return]
        result = results[0]
        if signature.bias is not None:
            bias, dims = tensors[signature.bias], signature.operands[signature.bias]
            pairs = zip(signature.outputs[0], result.shape, strict=True)
            bias = bias.reshape([size if dim and dim in dims else 1 for dim, size in pairs])
            result = result + (bias - bias.detach() if self.part else bias).to(result.dtype)
        return (self.sum(result),)


def _reduced(tensor: Tensor, reduction: Collective, dtype: torch.dtype | None = None) -> Tensor:
    """The sum over the trainers. Autograd sees only a copy, so the gradient passes unchanged."""
    total = tensor.to(dtype or tensor.dtype, memory_format=torch.contiguous_format, copy=True)
    if total.numel():
        group(reduction.members).all_reduce(total.detach(), reduction.label).wait()
    return total if dtype is None else total.to(tensor.dtype)


class _SumGradientFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, step: SumGradient) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.step = step
        return tensor.view_as(tensor)

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return None if grad is None else _reduced(grad, ctx.step.reduction, ctx.step.dtype), None


class _ReshardFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, step: Reshard) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.step = step
        return step.way(False).start(tensor)()

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return None if grad is None else ctx.step.way(True).start(grad)(), None


class _Zeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Compute, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        pairs = list(zip(step.shapes, step.op.outputs, strict=True))
        results = [tensors[0].new_zeros(shape, dtype=meta.dtype) for shape, meta in pairs]
        marked = zip(results, step.op.outputs, strict=True)
        ctx.mark_non_differentiable(*(result for result, meta in marked if not meta.requires_grad))
        return tuple(results)

    @staticmethod
    @untraced
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        used = any(grad is not None for grad in grads)
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        return None, *(torch.zeros_like(t) if used and needed else None for t, needed in pairs)
