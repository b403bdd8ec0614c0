"""Gradients that a model axis has summed over its trainers, until a backward has reduced them.

Under DDP such a ``.grad`` would be this trainer's own, which a partitioned program never computes.
So reading one raises. A replicated parameter has a real ``.grad``, whose class is swapped for that.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from nbdist._torch import autograd, tensors
from nbdist.sharding import parameter
from nbdist.sharding.store import Slot, unreadable_grad

_ZEROING = frozenset([Tensor.zero_, autograd.foreach_zero_])


class JoinedGradient(Tensor):
    """It can only be cleared."""

    _nbdist_slot: Slot

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not parameter.is_metadata(func):
            grads = [one for one in autograd.leaves((args, kwargs)) if isinstance(one, cls)]
            if func not in _ZEROING:
                raise unreadable_grad(grads[0]._nbdist_slot)
            for grad in grads:
                _make_plain(grad)
        with autograd.unintercepted():
            return func(*args, **(kwargs or {}))


autograd.support_foreach(JoinedGradient)


class JoinedGradients:
    """Those of one job."""

    def __init__(self) -> None:
        self._plain: dict[Slot, Any] = {}
        self.indirect: set[Slot] = set()
        """The slots whose joined gradient arrives as an own one does, such as served ones."""

    def add_plain(self, slot: Slot) -> None:
        grad: Any = slot.param.grad
        if type(grad) is Tensor and not grad.is_sparse:
            grad.__class__ = JoinedGradient
            vars(grad)["_nbdist_slot"] = slot
            self._plain[slot] = grad

    def aliased(
        self, slots: Iterable[Slot], shared: Callable[[list[Tensor]], set[int]]
    ) -> list[Slot]:
        """The plain ones that code can read through another tensor. See `Reducer.shared_grads`."""
        with autograd.unintercepted():
            grads: dict[Slot, Any] = {s: g for s, g in self._plain.items() if g is s.param.grad}
            if not any(map(autograd.is_aliased, grads.values())):
                return []
            every = (slot.param.grad for slot in slots if not slot.intercepted)
            held = shared([grad for grad in every if grad is not None and not grad.is_sparse])
            return [slot for slot, grad in grads.items() if tensors.storage_users(grad)[0] in held]

    def check(self, slot: Slot) -> None:
        """Before this trainer's own gradient is read from a store."""
        if slot in self.indirect:
            raise unreadable_grad(slot)

    def clear(self) -> None:
        """They are about to be reduced, or have been dropped."""
        self.indirect.clear()
        while self._plain:
            _make_plain(self._plain.popitem()[1])


def _make_plain(grad: Any) -> None:
    grad.__class__ = Tensor
    vars(grad).pop("_nbdist_slot", None)
