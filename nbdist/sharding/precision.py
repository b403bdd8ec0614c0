"""Mixed precision: in a pass, code that reads a parameter gets a copy in the plan's `param_dtype`.

Autograd casts each gradient back at the parameter, so ``.grad``, the optimizer and checkpoints only
ever see the stored dtype. Stores cast before they send, and so move fewer bytes.
"""

from __future__ import annotations

import copy
import dataclasses
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbdist._torch import autograd, listening, tracing
from nbdist.sharding import parameter
from nbdist.sharding.parameter import mark_views
from nbdist.sharding.store import Slot
from nbdist.sharding.unsharded import UnshardedCache

_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad


class CastOf(NamedTuple):
    """The key of a slot's copy in ``param_dtype``. That of its copy as stored is the slot."""

    slot: Slot


def cast_inputs(args: Any, kwargs: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """A model's arguments, with their floating-point tensors in ``dtype``.

    An argument that holds none stays the same object, and a tensor given twice stays one tensor.
    """
    casts: dict[int, Tensor] = {}

    def cast(value: Any) -> Any:
        if isinstance(value, Tensor):
            if not value.is_floating_point() or value.dtype is dtype:
                return value
            if id(value) not in casts:
                casts[id(value)] = value.to(dtype)
            return casts[id(value)]
        leaves = tracing.tree_leaves(value)
        if len(leaves) != 1 or leaves[0] is not value:
            new = {id(leaf): cast(leaf) for leaf in leaves}
            if all(new[id(leaf)] is leaf for leaf in leaves):
                return value
            return tracing.tree_map(lambda leaf: new[id(leaf)], value)
        if not dataclasses.is_dataclass(value) or isinstance(value, type):
            return value
        result = value
        for name in (field.name for field in dataclasses.fields(value)):
            if (item := cast(old := getattr(value, name, None))) is not old:
                result = copy.copy(value) if result is value else result
                object.__setattr__(result, name, item)
        return result

    try:
        return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}
    finally:
        casts.clear()  # `cast` refers to itself, so it lives until a garbage collection


def overwritten(slot: Slot, old: Tensor, new: Tensor) -> Tensor:
    """``new`` in place of ``old``. If it is a cast, only the elements that changed are rounded."""
    if new.dtype is slot.dtype:
        return new
    return torch.where(old.to(new.dtype) == new, old, new.to(old.dtype))


class FrozenCasts:
    """Keeps the cast of what a trainer stores of each frozen parameter, until that changes."""

    def __init__(self) -> None:
        self._kept: dict[Slot, tuple[int, Tensor]] = {}

    def cast(self, slot: Slot, stored: Tensor) -> Tensor:
        """``stored`` in the slot's ``param_dtype``."""
        with autograd.unintercepted():
            version, kept = self._kept.pop(slot, (None, None))
            # Through an alias, such as `.data`, it can change without a new version.
            lasts = not (slot.param.requires_grad or autograd.is_aliased(stored))
            if kept is None or version != autograd.version(stored):
                with torch.inference_mode(False):
                    kept = stored.detach().to(slot.param_dtype, copy=True)
            if lasts:
                self._kept[slot] = autograd.version(stored), kept
        return kept

    def forget(self, slot: Slot) -> None:
        self._kept.pop(slot, None)


class CastOnUse:
    """Mixed into the class of a replicated parameter that has a ``param_dtype``.

    Outside a pass it is the ordinary parameter, with its own value, gradient and optimizer state.
    """

    _nbdist_handler: Any
    _nbdist_class: type
    _nbdist_proxy = True

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if parameter.is_metadata(func):
            return parameter.call_for_metadata(func, args, kwargs)
        first = next((arg for arg in args if isinstance(arg, CastOnUse)), None)
        if first is None or not first._nbdist_handler.cast_dtype():
            own = [one for one in autograd.leaves((args, kwargs)) if isinstance(one, CastOnUse)]
            if not any(param._nbdist_handler.cast_dtype() for param in own):
                return _call_as_stored(own, func, args, kwargs)
        return parameter.call_with(func, args, kwargs, CastOnUse, parameter.whole, mark_views)

    @property
    def data(self) -> Tensor:
        if self._nbdist_handler.cast_dtype():
            return listening.reaching(self, self._nbdist_handler.data)  # type: ignore[arg-type]
        return _call_as_stored([self], _DATA.__get__, (self,), {})

    @data.setter
    def data(self, value: Tensor) -> None:
        if not self._nbdist_handler.cast_dtype():
            _call_as_stored([self], _DATA.__set__, (self, value), {})
        elif value is not self:
            listening.reaching(self, lambda: self._nbdist_handler.assign(value))  # type: ignore[arg-type]

    @property
    def grad(self) -> Tensor | None:
        with autograd.unintercepted():
            return _GRAD.__get__(self)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        with autograd.unintercepted():
            _GRAD.__set__(self, grad)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(_ordinary(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _ordinary(self).__reduce_ex__(protocol)


def _call_as_stored(params: list[Any], func: Any, args: Any, kwargs: Any) -> Any:
    """With ``params`` of their own classes, so that other tensors' classes still get the call."""
    classes = [(param, type(param)) for param in params]
    try:
        for param, cls in classes:
            param._nbdist_handler.forget_cast()
            param.__class__ = cls._nbdist_class
        return func(*args, **kwargs)
    finally:
        for param, cls in classes:
            param.__class__ = cls


def _ordinary(param: Any) -> Tensor:
    """A parameter of the original class that shares this one's memory."""
    with autograd.unintercepted():
        plain = nn.Parameter(param.detach(), param.requires_grad)
    plain.__class__ = param._nbdist_class
    vars(plain).update({k: v for k, v in vars(param).items() if not k.startswith("_nbdist_")})
    return plain


@cache
def _cast_on_use(cls: type) -> type:
    made = type(cls.__name__, (CastOnUse, cls), {"_nbdist_class": cls})
    if cls is nn.Parameter:
        autograd.support_foreach_steps(made)
    return made


def start_casting(param: Any, handler: parameter.ParameterHandler) -> None:
    param._nbdist_handler = handler
    cls: Any = type(param)
    param.__class__ = _cast_on_use(cls)


def stop_casting(param: Any) -> None:
    if isinstance(param, CastOnUse):
        param.__class__ = param._nbdist_class
        del vars(param)["_nbdist_handler"]


def release_casts(unsharded: UnshardedCache) -> None:
    """Between passes, a replicated parameter must hold all changes, and may get new ones."""
    unsharded.write_back(quick=True)
    for key in unsharded.transient():
        if isinstance(key, CastOf):
            unsharded.release(key)
