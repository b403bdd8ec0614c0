"""The ``.grad`` of a parameter that is not replicated: it answers for the whole gradient.

Norms, scaling and zeroing, which are all that clipping and `GradScaler` need, run where the
gradient is stored. Anything else gets a gathered copy, and changes to that are written back.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nbdist._torch import autograd
from nbdist.sharding import parameter
from nbdist.sharding.store import Slot
from nbdist.sharding.unsharded import UnshardedCache

if TYPE_CHECKING:
    from nbdist.job.job import Job


class Gradient(Tensor):
    """Stands for one slot's gradient until that is cleared."""

    _slot: Slot
    _owner: Gradients

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if parameter.is_metadata(func):
            with autograd.unintercepted():
                return func(*args, **kwargs)
        if (shortcut := _SHORTCUTS.get(func)) is not None and args:
            result = shortcut(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return parameter.call_with(func, args, kwargs, Gradient, Gradient._whole)

    def _live(self) -> Slot:
        if self._owner.proxies.get(self._slot) is not self:
            raise RuntimeError(
                f"This gradient of {self._slot.name} was cleared or moved after it was read. "
                "Keep a copy with .grad.clone()."
            )
        return self._slot

    def _whole(self) -> Tensor:
        return self._owner.whole(self._live())

    @property
    def data(self) -> Tensor:
        return self._whole()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            self._owner.assign(self._live(), value)

    def __repr__(self, **kwargs: Any) -> str:  # type: ignore[override]
        return repr(self._whole())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._whole().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._whole().clone().__reduce_ex__(protocol)


class Gradients:
    """The proxies of one job, and the norms that they share."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.proxies: dict[Slot, Gradient] = {}
        self._copies = UnshardedCache()
        self._norms: dict[tuple[Slot, float], Tensor] = {}

    def get(self, slot: Slot) -> Tensor | None:
        if not slot.store.has_grad(slot):
            return None
        if slot not in self.proxies:
            proxy = parameter.placeholder(slot.param, slot.info.shape).as_subclass(Gradient)
            proxy._slot, proxy._owner = slot, self
            self.proxies[slot] = proxy
        return self.proxies[slot]

    def assign(self, slot: Slot, grad: Tensor | None) -> None:
        if grad is None:
            self.proxies.pop(slot, None)
        elif grad is self.proxies.get(slot):
            return
        elif (grad.shape, grad.dtype) != (slot.param.shape, slot.param.dtype):
            raise RuntimeError(
                f"The gradient of {slot.name} must be {slot.param.dtype} of shape "
                f"{list(slot.param.shape)}, not {grad.dtype} of shape {list(grad.shape)}."
            )
        else:
            grad = grad.detach()
        self._copies.cancel(slot)
        self._write(slot, grad)

    def whole(self, slot: Slot) -> Tensor:
        def read() -> Tensor:
            self._copies.sweep()
            self._job.backward.catch_up()
            return slot.store.read_grad(slot)

        return self._copies.lend(slot, read, lambda grad: self._write(slot, grad))

    def norm(self, slot: Slot, order: float) -> Tensor:
        """One request fetches the norms of the whole store, since clipping asks for each."""
        self._copies.write_back()
        if (slot, order) not in self._norms:
            self._job.backward.catch_up()
            store = slot.store
            slots = [s for s in store.slots if self._job.is_intercepted(s) and store.has_grad(s)]
            norms = store.grad_norms(slots, order).unbind()
            self._norms.update(((s, order), n) for s, n in zip(slots, norms, strict=True))
        return self._norms[slot, order].to(slot.param.device, slot.param.dtype.to_real(), copy=True)

    def scale(self, slot: Slot, factor: Tensor | float) -> None:
        self._copies.end(slot)
        self._norms.clear()
        slot.store.scale_grad(slot, factor)

    def zero(self, slot: Slot) -> None:
        self._copies.cancel(slot)
        self._norms.clear()
        slot.store.zero_grad(slot)

    def settle(self) -> None:
        """The stores are about to use or change gradients: bring in what user code did."""
        self._copies.end_all()
        self._norms.clear()

    def forget(self) -> None:
        self._copies.cancel_all()
        self._norms.clear()
        self.proxies.clear()

    def _write(self, slot: Slot, grad: Tensor | None) -> None:
        self._norms.clear()
        slot.store.write_grad(slot, grad)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (type(value) is Tensor and value.dim() == 0)


def _norm(grad: Tensor, *args: Any, **kwargs: Any) -> Any:
    order = args[0] if args else kwargs.get("ord", kwargs.get("p", 2))
    order = 2 if order == "fro" else order
    others = [*args[1:], *(value for key, value in kwargs.items() if key not in ("ord", "p"))]
    simple = all(other is None or other is False for other in others)
    if not (isinstance(grad, Gradient) and simple and isinstance(order, int | float) and order > 0):
        return NotImplemented
    return grad._owner.norm(grad._live(), float(order))


def _multiply(grad: Tensor, factor: Any = None, **kwargs: Any) -> Any:
    if not (isinstance(grad, Gradient) and _is_scalar(factor)) or kwargs:
        return NotImplemented
    grad._owner.scale(grad._live(), factor)
    return grad


def _divide(grad: Tensor, divisor: Any = None, **kwargs: Any) -> Any:
    if not _is_scalar(divisor) or (not isinstance(divisor, Tensor) and divisor == 0):
        return NotImplemented
    if isinstance(divisor, Tensor):
        divisor = divisor.double()
    return _multiply(grad, 1 / divisor, **kwargs)


def _zero(grad: Gradient) -> Tensor:
    grad._owner.zero(grad._live())
    return grad


def _each_norm(grads: Sequence[Tensor], ord: Any = 2, dtype: Any = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(grad, ord, dtype=dtype) for grad in grads]


def _each_multiply(grads: Sequence[Tensor], factor: Any) -> Any:
    return [grad.mul_(factor) for grad in grads] if _is_scalar(factor) else NotImplemented


def _unscale(grads: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    proxies = [grad for grad in grads if isinstance(grad, Gradient)]
    largest = [grad._owner.norm(grad._live(), math.inf) for grad in proxies]
    plain = [grad for grad in grads if not isinstance(grad, Gradient)]
    autograd.unscale_and_check_(plain + largest, found_inf, inverse_scale)
    for grad in proxies:
        grad.mul_(inverse_scale.reshape(()))


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.linalg.vector_norm, torch.norm, Tensor.norm), _norm),
    **dict.fromkeys((Tensor.mul_, Tensor.__imul__), _multiply),
    **dict.fromkeys((Tensor.div_, Tensor.__itruediv__), _divide),
    Tensor.zero_: _zero,
    autograd.foreach_norm: _each_norm,
    autograd.foreach_mul_: _each_multiply,
    autograd.foreach_zero_: lambda grads: [grad.zero_() for grad in grads],
    autograd.unscale_and_check_: _unscale,
}
