"""Keep gathered parameters out of the autograd graph: backward gathers them again."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from nbdist._torch import autograd
from nbdist.sharding.mesh_store import MeshStore
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot


def regathering(state: JobState, store: MeshStore) -> AbstractContextManager[Any]:
    """Hooks for the tensors that a forward saves, if the model does not fit the window."""
    reshards = store.buckets.reshards_after_forward
    if not (reshards and torch.is_grad_enabled() and autograd.can_hook_saved_tensors()):
        return nullcontext()
    moment = state.step, state.version

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if type(tensor) is not Tensor and hasattr(tensor, "_nbdist_handler"):
            return tensor.detach  # a custom Function saves the parameter itself
        slot = _origin(tensor, store)
        if slot is None:
            return _checked(tensor.detach())
        dtype, view = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())

        def regather() -> Tensor:
            state.check_open()
            if (state.step, state.version) != moment:
                raise RuntimeError(
                    f"{slot.name} was updated or moved after the forward that this backward "
                    "belongs to. Run the forward again."
                )
            return store.tile(slot).to(dtype).as_strided(*view)

        return regather

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


def _origin(tensor: Tensor, store: MeshStore) -> Slot | None:
    """The slot whose gathered tile this is, or a view or a cast of."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return None
    if found := store.tile_at(tensor.untyped_storage().data_ptr()):
        return found[0] if tensor.dtype == found[1].dtype else None
    source = autograd.base(tensor)
    node = source.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or not source.is_contiguous():
        return None
    address, param_id, version = getattr(node.next_functions[0][0], "origin", (0, 0, 0))
    if not (found := store.tile_at(address)):
        return None
    slot, tile = found
    unchanged = autograd.version(tile) == version and not autograd.version(source)
    return (
        slot if id(slot.param) == param_id and unchanged and tensor.device == tile.device else None
    )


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
