"""Checks of a real run against the layouts that were completed for it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from nbdist.spmd.instructions import Compute, Fetch, Form, Instruction
from nbdist.spmd.transfers import group


class LayoutError(RuntimeError):
    """A tensor is not as its layout says. A wrong op rule is the usual cause."""


def check_shapes(step: Instruction, results: Sequence[Tensor]) -> None:
    """It costs little, and is made on the first run of every program."""
    if isinstance(step, Fetch) and results[0].shape != step.shape:
        raise LayoutError(
            f"The tile of {step.name} has shape {list(results[0].shape)}, but its layout gives "
            f"{list(step.shape)}."
        )
    if isinstance(step, Compute):
        for result, shape, meta in zip(results, step.local_shapes, step.op.outputs, strict=True):
            if (result.shape, result.dtype) != (shape, meta.dtype):
                raise LayoutError(
                    f"{step.name} gave {list(result.shape)} of {result.dtype}, but its layout "
                    f"gives {list(shape)} of {meta.dtype}. Check the rule of {step.op.name}."
                )


def check_replicas(step: Instruction, results: Sequence[Tensor]) -> None:
    """Also compare each result, and later its gradient, among the trainers that replicate it."""
    check_shapes(step, results)
    if isinstance(step, Compute) and not step.deferred:
        for result, form in zip(results, step.forms, strict=True):
            _compare(step, form, step.name, result)
            if result.requires_grad:
                result.register_hook(partial(_compare, step, form, f"The gradient of {step.name}"))


def _compare(step: Compute, form: Form, what: str, tensor: Tensor | None) -> None:
    axes = [axis for axis in step.place.mesh.sizes if axis not in form.layout.axes]
    if not axes or tensor is None or not tensor.numel():
        return
    own = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)).contiguous()
    first = own.clone()
    group(step.place.along(axes)).broadcast(first, 0, None).wait()
    if not torch.allclose(own, first, rtol=1e-3, atol=1e-6, equal_nan=True):
        raise LayoutError(
            f"{what} has the layout {form.layout.spec}, but differs between the trainers along "
            f"{', '.join(axes)}. Check the rule of {step.op.name}, and those of the ops beside it."
        )
