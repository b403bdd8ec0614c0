"""Keep gathered parameters out of the autograd graph: backward gathers them again."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nbdist._torch import autograd
from nbdist.sharding.gather import Gatherer
from nbdist.sharding.store import Slot

if TYPE_CHECKING:
    from nbdist.job.job import Job


def regathering(job: Job) -> AbstractContextManager[Any]:
    """Hooks for the tensors that a forward saves, if the model does not fit the window."""
    gatherer = job.mesh_store.gatherer
    if not (gatherer.evicts and torch.is_grad_enabled() and autograd.can_hook_saved_tensors()):
        return nullcontext()
    moment = job.step, job.version

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if hasattr(tensor, "_nbdist_handler"):  # a custom Function saves the parameter itself
            return tensor.detach
        slot = _origin(tensor, gatherer)
        if slot is None:
            return _checked(tensor.detach())
        dtype, view = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())

        def regather() -> Tensor:
            if (job.step, job.version) != moment:
                raise RuntimeError(
                    f"{slot.name} was updated or moved after the forward that this backward "
                    "belongs to. Run the forward again."
                )
            return job.mesh_store.gatherer.tile(slot).to(dtype).as_strided(*view)

        return regather

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


def _origin(tensor: Tensor, gatherer: Gatherer) -> Slot | None:
    """The slot whose gathered tile this is, or a view or a cast of."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return None
    slot = gatherer.owners.get(tensor.untyped_storage().data_ptr())
    if slot is not None:
        return slot if tensor.dtype == slot.param.dtype else None
    source = autograd.base(tensor)
    node = source.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or not source.is_contiguous():
        return None
    address, param_id = getattr(node.next_functions[0][0], "origin", (0, 0))
    slot = gatherer.owners.get(address)
    if slot is None or id(slot.param) != param_id or autograd.version(source):
        return None
    return slot if tensor.device == slot.param.device else None


def _checked(tensor: Tensor) -> Callable[[], Tensor]:
    """Autograd skips its check for in-place changes under hooks, so make it here."""
    if tensor.is_inference():
        return lambda: tensor
    saved_at = autograd.version(tensor)

    def unpack() -> Tensor:
        if autograd.version(tensor) != saved_at:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {tensor.dtype} tensor of shape {list(tensor.shape)}"
            )
        return tensor

    return unpack
