"""Keep gathered parameters out of the autograd graph: backward gathers them again."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from nbdist._torch import autograd
from nbdist.sharding.mesh_store import MeshStore
from nbdist.sharding.precision import CastOf
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot
from nbdist.sharding.unsharded import UnshardedCache
from nbdist.sharding.views import ParameterView, plain

Gathered = tuple[Slot, Tensor]


class _SavedTogether:
    """The tiles that one compiled region has saved.

    Its backward wants all at once, in an order of the compiler's. They are gathered last to first,
    as eager code would, so that no bucket has left the window before its tiles are taken.
    """

    def __init__(self) -> None:
        self.saves: Counter[Slot] = Counter()
        self._left: dict[Slot, list[Tensor]] = {}

    def take(self, slot: Slot, gather: Callable[[Slot], Tensor]) -> Tensor:
        if not self._left.get(slot):
            order = sorted(self.saves, key=lambda one: -one.index)
            self._left = {one: [gather(one)] * self.saves[one] for one in order}
        return self._left[slot].pop()


@contextmanager
def together(state: JobState) -> Iterator[None]:
    """Backward is to gather at once all the tiles that are saved inside."""
    before, state.saved_together = state.saved_together, _SavedTogether()
    try:
        yield
    finally:
        state.saved_together = before


def regathering(
    state: JobState, store: MeshStore, unsharded: UnshardedCache
) -> AbstractContextManager[Any]:
    """Hooks for the tensors that a forward saves, if the model does not fit the window."""
    reshards = store.buckets.reshards_after_forward and not unsharded.pinned
    if not (reshards and torch.is_grad_enabled() and autograd.can_hook_saved_tensors()):
        return nullcontext()
    updates, version = state.updates, state.version
    dtypes = {slot.param_dtype or slot.dtype for slot in store.shards}
    in_window, in_use = store.gatherer.owners, unsharded.owners

    def owner(address: int) -> Gathered | None:
        found: Any = in_window.get(address) or in_use.get(address)
        return (found[0].slot, found[1]) if found and type(found[0]) is CastOf else found

    def pack(tensor: Tensor) -> tuple[Any, ...]:
        """This runs for every activation too, so it rules those out first."""
        slot = None
        if type(tensor) is ParameterView:
            tensor = plain(tensor)
        if type(tensor) is not Tensor:
            if hasattr(tensor, "_nbdist_handler"):
                return (tensor.detach,)  # a custom Function saves the parameter itself
        elif tensor.layout is torch.strided:
            dtype, offset = tensor.dtype, tensor.storage_offset()
            address = tensor.data_ptr() - int(offset) * dtype.itemsize
            if found := owner(address):
                slot = found[0] if found[1].dtype is dtype else None
            elif len(dtypes) > 1 or dtype not in dtypes:
                found = _cast_from(tensor, owner)
                slot = found and found[0]
            if slot and found and store.is_tile(*found) and not _is_lazy(tensor):
                if (group := state.saved_together) is not None:
                    group.saves[slot] += 1
                return regather, slot, group, dtype, tensor.shape, tensor.stride(), offset
        return unchanged, tensor.detach(), autograd.version(tensor)

    def regather(
        slot: Slot, group: _SavedTogether | None, dtype: torch.dtype, *view: Any
    ) -> Tensor:
        state.check_open()
        if state.version != version or state.updated_since(slot, updates):
            raise RuntimeError(
                f"{slot.name} was updated or moved after the forward that this backward "
                "belongs to. Run the forward again."
            )
        tile = store.tile(slot) if group is None else group.take(slot, store.tile)
        return (tile if tile.dtype is dtype else tile.to(dtype)).as_strided(*view)

    return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)


def _unpack(packed: tuple[Any, ...]) -> Tensor:
    return packed[0](*packed[1:])


def _is_lazy(tensor: Tensor) -> bool:
    """Whether a conjugation or negation is pending, which strides can't describe."""
    return tensor.is_conj() or tensor.is_neg()


def _cast_from(tensor: Tensor, owner: Callable[[int], Gathered | None]) -> Gathered | None:
    """The gathered tensor that this is a cast of, or a view of such a cast."""
    cast = autograd.base(tensor)
    node = cast.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or not cast.is_contiguous():
        return None
    address, param_id, version = getattr(node.next_functions[0][0], "origin", (0, 0, 0))
    found = owner(address)
    if found is None or id(found[0].param) != param_id or found[1].device != tensor.device:
        return None
    return found if autograd.version(found[1]) == version and not autograd.version(cast) else None


def unchanged(tensor: Tensor, saved_at: int) -> Tensor:
    """Autograd skips its check for in-place changes under hooks, so make it here."""
    if autograd.version(tensor) != saved_at:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: a {tensor.dtype} tensor of shape {list(tensor.shape)}"
        )
    return tensor
