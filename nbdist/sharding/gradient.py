"""The ``.grad`` of a parameter that is not replicated: it answers for the whole gradient.

Norms, scaling and zeroing, which are all that clipping and `GradScaler` need, run where the
gradient is stored. Anything else gets a gathered copy, and changes to that are written back.
Until a backward has reduced it, a gradient is this trainer's own, as under DDP.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nbdist._torch import autograd, tensors
from nbdist.sharding import parameter
from nbdist.sharding.joined import JoinedGradients
from nbdist.sharding.store import Slot, Store
from nbdist.sharding.unsharded import UnshardedCache


class Gradient(Tensor):
    """Stands for one slot's gradient until that is cleared."""

    _slot: Slot
    _owner: Gradients
    _nbdist_proxy = True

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
        if args and isinstance(args[0], Gradient):
            if parameter.converts_nothing(func, args, kwargs):
                return args[0]
            if parameter.rebinds(func):
                return parameter.rebind(func, args, kwargs)
        return parameter.call_with(func, args, kwargs, Gradient, Gradient._whole)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if parameter.rebinds(func) and isinstance(args[0], Gradient):
            return parameter.rebind(func, args, kwargs or {})
        return parameter.dispatch_with(func, args, kwargs or {}, Gradient, lambda g, _: g._whole())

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


autograd.support_foreach(Gradient)


@dataclass
class _Hooked:
    """A gradient while the user's post-accumulate hooks run."""

    grad: Tensor | None
    shown: bool = False
    before: Tensor | None = None
    """What the store had. Once it is ``shown``, that is part of ``grad``."""


class Gradients:
    """The proxies of one job, and the norms that they share.

    ``is_deferred`` says whether `Job.no_sync` has left gradients on this trainer, and
    ``reduce_deferred`` reduces them.
    """

    def __init__(
        self, is_deferred: Callable[[], bool], reduce_deferred: Callable[[], None]
    ) -> None:
        self._is_deferred, self._reduce_deferred = is_deferred, reduce_deferred
        self.proxies: dict[Slot, Gradient] = {}
        self._copies = UnshardedCache()
        self._norms: dict[tuple[Store, float], dict[Slot, Tensor]] = {}
        self._blanks: dict[Slot, Tensor] = {}
        self.hooked: dict[Slot, _Hooked] = {}
        self.joined = JoinedGradients()

    def get(self, slot: Slot) -> Tensor | None:
        if self.hooked and slot in self.hooked:
            return self._show(slot).grad
        if not slot.store.has_grad(slot):
            return None
        if (proxy := self.proxies.get(slot)) is None:
            if slot not in self._blanks:
                with torch.inference_mode(False):
                    like = slot.param.new_empty(0, dtype=slot.dtype)
                    self._blanks[slot] = parameter.addressless(like, slot.info.shape)
            proxy = self.proxies[slot] = tensors.as_leaf(Gradient, self._blanks[slot])
            proxy._slot, proxy._owner = slot, self
        return proxy

    def assign(self, slot: Slot, grad: Tensor | None) -> None:
        if grad is not None and grad is self.proxies.get(slot):
            return
        if grad is not None and (grad.shape, grad.dtype) != (slot.param.shape, slot.dtype):
            raise RuntimeError(
                f"The gradient of {slot.name} must be {slot.dtype} of shape "
                f"{list(slot.param.shape)}, not {grad.dtype} of shape {list(grad.shape)}."
            )
        if self.hooked and slot in self.hooked:
            self._show(slot).grad = grad
        elif grad is None:
            self.proxies.pop(slot, None)
            self._copies.discard(slot)
            self._write(slot, None)
        else:
            grad = grad.detach()
            self._write(slot, grad)
            self._keep(slot, grad)

    def is_own(self) -> bool:
        """Whether gradients may have parts that are not yet averaged over the trainers."""
        return self._is_deferred() or autograd.in_backward()

    def whole(self, slot: Slot) -> Tensor:
        watch = slot.info.kind != "table"
        kept = self._copies.get(slot, watch)
        if kept is None:
            return self._copies.load(slot, self._read, self._write, watch=watch)
        return kept

    def norms(self, store: Store, slots: Sequence[Slot], order: float) -> Sequence[Tensor]:
        """One request fetches the norms of the whole store, since a loop may ask for each."""
        if self.is_own() and slots[0].info.kind != "table":
            wholes = map(self.whole, slots)
            stored = (one.coalesce().values() if one.is_sparse else one for one in wholes)
            return [torch.linalg.vector_norm(one, order) for one in stored]
        self._copies.write_back()
        if (store, order) not in self._norms:
            self._reduce_deferred()
            held = [slot for slot in store.slots if slot.intercepted and store.has_grad(slot)]
            each = store.grad_norms(held, order).unbind()
            self._norms[store, order] = dict(zip(held, each, strict=True))
        like = slots[0].param
        norms = torch.stack([self._norms[store, order][slot] for slot in slots])
        return norms.to(like.dtype.to_real()).to(like.device, non_blocking=norms.is_cpu).unbind()

    def scale(self, store: Store, slots: Sequence[Slot], factor: Tensor | float) -> None:
        if isinstance(factor, Tensor) and self.is_own() and slots[0].info.kind != "table":
            for slot in slots:  # each trainer has clipped by a norm of its own
                self.whole(slot).mul_(factor)
            return
        if self._copies:
            for slot in slots:
                self._copies.release(slot)
                self._copies.change(slot, lambda kept: kept.mul_(factor))
        self._norms.clear()
        store.scale_grads(slots, factor)

    def zero(self, slot: Slot) -> None:
        self._copies.release(slot)
        self._copies.change(slot, Tensor.zero_)
        self._norms.clear()
        self.joined.indirect.discard(slot)
        slot.store.zero_grad(slot)

    def settle(self) -> None:
        """The stores are about to use or change gradients: bring in what user code did."""
        self._copies.release_all()
        self._norms.clear()

    def forget(self) -> None:
        self._copies.discard_all()
        self._norms.clear()
        self.proxies.clear()
        self._blanks.clear()
        self.hooked.clear()
        self.joined.clear()

    # Backward

    def begin_hooks(self, slot: Slot, grad: Tensor) -> None:
        """Until `take`, ``.grad`` is an ordinary tensor: the gradient so far, plus ``grad``."""
        self.hooked[slot] = _Hooked(grad)

    def take(self, slot: Slot, grad: Tensor | None) -> Tensor | None:
        """What the store is to add to its gradient: ``grad``, or what hooks have left."""
        if self._copies:
            self._copies.release(slot)
        if not self.hooked or (hooked := self.hooked.pop(slot, None)) is None:
            return grad
        if hooked.grad is None:
            return None if hooked.before is None else -hooked.before
        if not hooked.shown:
            return hooked.grad
        grad = hooked.grad.detach()
        grad = grad.clone() if hooked.before is None else grad - hooked.before
        seen, hooked.grad = weakref.ref(hooked.grad), None
        if (held := seen()) is not None:
            self._keep(slot, held)
        return grad

    def kept(self) -> list[Slot]:
        """The slots whose gradient user code has an alias of."""
        return list(self._copies.kept())

    def outdate(self) -> None:
        self._copies.outdate(self.kept())

    def refresh(self, slot: Slot, grad: Tensor) -> None:
        self._copies.refresh(slot, grad.to_dense())

    def moved(self, held: Mapping[Slot, Tensor]) -> None:
        """After a move. ``held`` are the ``.grad`` tensors that were plain, and that code holds."""
        self._norms.clear()
        self._blanks.clear()
        for slot, grad in held.items():
            if slot.intercepted:
                self._keep(slot, grad)
        for slot, kept in self._copies.kept().items():
            if not (slot.intercepted and slot.store.has_grad(slot)):
                self._copies.discard(slot)
                if not slot.intercepted and slot.param.grad is not None:
                    slot.param.grad = kept.copy_(slot.param.grad.to_dense())
        self.proxies = {
            slot: proxy
            for slot, proxy in self.proxies.items()
            if slot.intercepted and slot.store.has_grad(slot)
        }

    def _show(self, slot: Slot) -> _Hooked:
        hooked = self.hooked[slot]
        if not hooked.shown and hooked.grad is not None and slot.store.has_grad(slot):
            self._copies.release(slot)
            self.joined.check(slot)
            hooked.before = slot.store.own_grad(slot)
            hooked.grad = hooked.before + hooked.grad
        hooked.shown = True
        return hooked

    def _keep(self, slot: Slot, grad: Tensor) -> None:
        self._copies.discard(slot)
        if slot.info.kind == "dense":
            self._copies.keep(slot, grad, self._write)

    def _read(self, slot: Slot) -> Tensor:
        self._copies.sweep_now_and_then()
        if self.is_own() and slot.info.kind != "table":
            self.joined.check(slot)
            return slot.store.own_grad(slot)
        self._reduce_deferred()
        return slot.store.read_grad(slot)

    def _write(self, slot: Slot, grad: Tensor | None) -> None:
        self._norms.clear()
        self.joined.indirect.discard(slot)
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
    return _each_norm([grad], order)[0]


def _multiply(grad: Tensor, factor: Any = None, **kwargs: Any) -> Any:
    if not (isinstance(grad, Gradient) and _is_scalar(factor)) or kwargs:
        return NotImplemented
    _each_multiply([grad], factor)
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


def _batches(grads: Sequence[Tensor]) -> Iterator[tuple[Gradients, Store, dict[int, Slot]]]:
    """The proxies of one store, dtype and device at a time, by their positions in ``grads``."""
    batches: dict[tuple[Any, ...], dict[int, Slot]] = {}
    with autograd.unintercepted():
        for position, grad in enumerate(grads):
            if isinstance(grad, Gradient):
                slot = grad._live()
                key = grad._owner, slot.store, grad.dtype, grad.device
                batches.setdefault(key, {})[position] = slot
    return ((owner, store, slots) for (owner, store, _, _), slots in batches.items())


def _plain(grads: Sequence[Tensor]) -> dict[int, Tensor]:
    return {i: grad for i, grad in enumerate(grads) if not isinstance(grad, Gradient)}


def _each_norm(grads: Sequence[Tensor], ord: Any = 2, dtype: Any = None) -> Any:
    if dtype is not None or not (isinstance(ord, int | float) and ord > 0):
        return NotImplemented
    norms: dict[int, Tensor] = {}
    if plain := _plain(grads):
        norms.update(zip(plain, autograd.foreach_norm(list(plain.values()), ord), strict=True))
    for owner, store, slots in _batches(grads):
        norms.update(zip(slots, owner.norms(store, list(slots.values()), float(ord)), strict=True))
    return [norms[position] for position in range(len(grads))]


def _each_multiply(grads: Sequence[Tensor], factor: Any) -> Any:
    if not _is_scalar(factor):
        return NotImplemented
    if plain := _plain(grads):
        autograd.foreach_mul_(list(plain.values()), factor)
    for owner, store, slots in _batches(grads):
        owner.scale(store, list(slots.values()), factor)
    return grads


def _unscale(grads: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    proxies: list[Tensor] = [grad for grad in grads if isinstance(grad, Gradient)]
    largest = _each_norm(proxies, math.inf)
    autograd.unscale_and_check_([*_plain(grads).values(), *largest], found_inf, inverse_scale)
    _each_multiply(proxies, inverse_scale.reshape(()))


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
