"""Wraps the call of one module, hooks included, without changing its class.

The wrappers stand in the module's ``_call_impl``. Like FSDP2's hooks they are never traced: under
`torch.compile` the call of a wrapped module is a graph break.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from nbdist._torch import dynamo

Wrapper = Callable[..., Any]
"""Called as ``wrapper(call, *args, **kwargs)``, where ``call`` goes on towards ``forward``."""

_OVERRIDDEN = "_call_impl", "__getstate__"


class _WrappedCall:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.use(())

    def use(self, wrappers: tuple[Wrapper, ...]) -> None:
        """The innermost comes first."""
        call: Callable[..., Any] = MethodType(type(self.module)._call_impl, self.module)
        for wrapper in wrappers:
            call = partial(wrapper, call)
        self.wrappers, self._call = wrappers, call

    @dynamo.graph_break
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (callback := dynamo.set_callback(None)) is None:
            return self._call(*args, **kwargs)
        try:
            return dynamo.reached(self.module, callback, args, kwargs)
        finally:
            dynamo.set_callback(callback)

    def __reduce__(self) -> tuple[Any, ...]:
        """For classes that copy their ``__dict__`` themselves: the copy gets its own method."""
        return getattr, (self.module, "_call_impl")


class _StateWithoutWrappers:
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self) -> Any:
        state = type(self.module).__getstate__(self.module)
        if not isinstance(state, dict):
            return state
        return {key: value for key, value in state.items() if key not in _OVERRIDDEN}

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.module, "__getstate__")


def wrap(module: nn.Module, wrapper: Wrapper, innermost: bool = False) -> Callable[[], None]:
    """Route ``module(...)`` through ``wrapper``, until the function that is returned is called.

    It goes around the module's other wrappers, unless ``innermost``. Copies and pickles have none.
    """
    others = wrappers(module)
    if not (others or innermost):
        dynamo.forget_graphs()
    _set_wrappers(module, (wrapper, *others) if innermost else (*others, wrapper))
    return lambda: _set_wrappers(module, tuple(w for w in wrappers(module) if w is not wrapper))


def with_forward(module: nn.Module, forward: Any, call: Any, args: Any, kwargs: Any) -> Any:
    """``call(*args, **kwargs)``, in which ``forward`` runs once in place of the module's own."""
    state = vars(module)
    own = {"forward": state["forward"]} if "forward" in state else {}

    def restore() -> None:
        if state.get("forward") is once:
            del state["forward"]
            state.update(own)

    def once(*args: Any, **kwargs: Any) -> Any:
        restore()
        return forward(*args, **kwargs)

    try:
        state["forward"] = once
        return call(*args, **kwargs)
    finally:
        restore()


def wrappers(module: nn.Module) -> tuple[Wrapper, ...]:
    call = vars(module).get("_call_impl")
    return call.wrappers if isinstance(call, _WrappedCall) else ()


def unwrap(module: nn.Module) -> None:
    """Drop all wrappers, also those that were copied from another module's ``__dict__``."""
    for name in _OVERRIDDEN:
        vars(module).pop(name, None)


def _set_wrappers(module: nn.Module, new: tuple[Wrapper, ...]) -> None:
    if not new:
        return unwrap(module)
    if not wrappers(module):
        dynamo.divert_in_place(module)
        state = _StateWithoutWrappers(module)
        vars(module).update(_call_impl=_WrappedCall(module), __getstate__=state)
    vars(module)["_call_impl"].use(new)
