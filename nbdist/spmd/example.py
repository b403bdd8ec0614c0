"""The outline of a batch: enough to trace a model on, and small enough to keep and send."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nbdist._torch import tracing
from nbdist.rpc.definitions import DefinitionPickler, DefinitionUnpickler

_KEPT_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class ExampleTensor:
    """An example tensor. Small ones keep their values, which may decide branches."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    on_cpu: bool
    values: Tensor | None

    @classmethod
    def of(cls, tensor: Tensor, keep: float) -> "ExampleTensor":
        kept = tensor.nbytes <= keep and not tensor.is_meta
        values = tensor.detach().to("cpu", copy=True) if kept else None
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, tensor.is_cpu, values)

    def build(self, device: torch.device) -> Tensor:
        device = torch.device("cpu") if self.on_cpu else device
        if self.values is not None:
            return self.values.to(device, copy=True).requires_grad_(self.requires_grad)
        return invent(self.shape, self.dtype, device, 1).requires_grad_(self.requires_grad)


@dataclass(frozen=True, eq=False)
class PickledArgument:
    """Any other object, such as a cache. A trace gets a copy, which it is free to change."""

    data: bytes
    sketches: list[ExampleTensor]

    @classmethod
    def of(cls, value: Any, sketch: Callable[[Tensor], ExampleTensor]) -> "PickledArgument":
        sketches: list[ExampleTensor] = []

        class Pickler(DefinitionPickler):
            def persistent_id(self, item: Any) -> int | None:
                if not _is_dense(item):
                    return None
                sketches.append(sketch(item))
                return len(sketches) - 1

        Pickler(buffer := io.BytesIO()).dump(value)
        return cls(buffer.getvalue(), sketches)

    def build(self, device: torch.device) -> Any:
        tensors = [sketch.build(device) for sketch in self.sketches]

        class Unpickler(DefinitionUnpickler):
            def persistent_load(self, index: int) -> Tensor:
                return tensors[index]

        return Unpickler(io.BytesIO(self.data), "visit").load()


@dataclass(frozen=True, eq=False)
class Example:
    """One trainer's arguments to the model, without their bulk."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None = None

    def build(self, device: torch.device | str = "cpu") -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments of the same shapes, with made-up values in the large tensors."""

        @cache  # a tensor that was passed twice stays one tensor
        def made(part: ExampleTensor | PickledArgument) -> Any:
            return part.build(torch.device(device))

        def build(leaf: Any) -> Any:
            return made(leaf) if isinstance(leaf, ExampleTensor | PickledArgument) else leaf

        return tracing.tree_map(build, (self.args, self.kwargs))  # type: ignore[no-any-return]


def abstract(
    args: Any = (), kwargs: Mapping[str, Any] | None = None, *, keep: float = _KEPT_BYTES
) -> Example:
    """Reduce a batch to what `complete` needs. The result is small, and can be pickled.

    Tensors of up to ``keep`` bytes keep their values.
    """
    casts, sketches = [], {}

    def sketch(tensor: Tensor) -> ExampleTensor:
        kind = tensor.device.type
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            casts.append(torch.get_autocast_dtype(kind))
        if id(tensor) not in sketches:
            sketches[id(tensor)] = ExampleTensor.of(tensor, keep)
        return sketches[id(tensor)]

    def reduce(leaf: Any) -> Any:
        if leaf is None or isinstance(leaf, int | float | str):
            return leaf
        try:
            return sketch(leaf) if _is_dense(leaf) else PickledArgument.of(leaf, sketch)
        except Exception:  # it can't be copied, so a trace has to use the object itself
            return leaf

    args = (args,) if isinstance(args, Tensor) else tuple(args)
    args, named = tracing.tree_map(reduce, (args, dict(kwargs or {})))
    return Example(args, named, casts[0] if casts else None)


def outline(example: Any, keep: float = _KEPT_BYTES) -> Example | None:
    """`abstract` of a user's example: a tuple of args, a dict of kwargs or one argument."""
    if example is None or isinstance(example, Example):
        return example
    if hasattr(example, "keys"):
        return abstract((), dict(example), keep=keep)
    return abstract(example if isinstance(example, tuple | list) else (example,), keep=keep)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def invent(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, whole: int) -> Tensor:
    """Values on which code is unlikely to fail. ``whole`` stands in for integers."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if not dtype.is_floating_point:
        return tensor.fill_(whole)
    return tensor.fill_(0.5) if tensor.nbytes > _KEPT_BYTES else tensor.copy_(torch.rand(shape))
