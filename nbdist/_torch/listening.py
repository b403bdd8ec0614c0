"""Intercepts the calls that a `TorchFunctionMode` never sees, by patching private PyTorch APIs."""

import functools
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType
from typing import Any, Protocol

import torch
import torch.utils.checkpoint as checkpointing
from torch.autograd.function import FunctionMeta, _SingleLevelFunction


class CallListener(Protocol):
    """Takes over custom autograd Functions, script functions and checkpoints."""

    def function(self, cls: type, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...

    def before_function(self) -> None:
        """A Function's inputs are about to join the graph. `function` may have missed it."""

    def in_function(self, cls: type, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run the ``forward`` or ``setup_context`` of the Function that was just announced."""

    def checkpoint(
        self, start: Callable[[Any], Generator[Any, Any, Any]], function: Any
    ) -> Generator[Any, Any, Any]: ...


NATIVE_APPLY = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)
"""From torch 2.14 `Function.apply` is C code, so ``f = MyFunction.apply`` can't be taken over."""

_STEPS = "_checkpoint_without_reentrant_generator"
if hasattr(checkpointing, f"{_STEPS}_impl"):
    _STEPS += "_impl"
_COMPOSABLE = "torch.distributed._composable.checkpoint_activation"  # it imports _STEPS by name
_checkpoint_steps = getattr(checkpointing, _STEPS)
_script_call = torch.jit.ScriptFunction.__call__
_no_setup = _SingleLevelFunction.setup_context
_local = threading.local()
_patch_lock = threading.Lock()
_patches = 0


def listener() -> Any:
    """The listener that `listening` has installed on this thread, or None."""
    return getattr(_local, "listener", None)


def reaching(parameter: torch.Tensor, access: Callable[[], Any]) -> Any:
    """Call ``access``, which lets code change ``parameter`` in a way that no recorder can see.

    Recorded ops run first, on the old value. A dry run gets a stand-in instead.
    """
    recorder = listener()
    return access() if recorder is None else recorder.reach(parameter, access)


def changing(tensors: Iterable[torch.Tensor]) -> None:
    """A collective may change these tensors, which their version counters will not show."""
    recorder = listener()
    for tensor in tensors:
        if (owner := getattr(tensor, "_nbdist_owner", None)) is not None:
            owner.watch()
        if recorder is not None:
            recorder.unversioned(tensor)


@contextmanager
def listening(new: CallListener) -> Iterator[None]:
    """Hand this thread's custom autograd Functions, script functions and checkpoints to ``new``."""
    global _patches
    with _patch_lock:
        _patches += 1
        if _patches == 1:
            _patch(True)
    before, _local.listener = listener(), new
    try:
        yield
    finally:
        _local.listener = before
        with _patch_lock:
            _patches -= 1
            if not _patches:
                _patch(False)


def _patch(on: bool) -> None:
    # Both see `f = MyFunction.apply` too, however long ago that was bound.
    home, name, hook = (
        (FunctionMeta, "__getattribute__", _look_up)
        if NATIVE_APPLY
        else (_SingleLevelFunction, "apply", classmethod(_apply))
    )
    setattr(home, name, hook) if on else delattr(home, name)
    torch.jit.ScriptFunction.__call__ = _call_script if on else _script_call  # type: ignore
    for module in filter(None, (checkpointing, sys.modules.get(_COMPOSABLE))):
        setattr(module, _STEPS, _checkpoint if on else _checkpoint_steps)


def _offer(cls: type, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (current := listener()) is None:
        return call(*args, **kwargs)
    return current.function(cls, call, args, kwargs)


def _call_script(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = functools.partial(_script_call, function)
    return _offer(torch.jit.ScriptFunction, call, *args, **kwargs)


def _apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _offer(cls, super(_SingleLevelFunction, cls).apply, *args, **kwargs)  # type: ignore


def _look_up(cls: Any, name: str) -> Any:
    """The C code asks for ``setup_context`` before it reads the inputs, and for ``forward``."""
    value = type.__getattribute__(cls, name)
    if name not in ("apply", "setup_context", "forward") or (current := listener()) is None:
        return value
    if name == "apply":
        native = isinstance(value, BuiltinFunctionType)
        return functools.partial(_offer, cls, value) if native else value
    if name == "setup_context":
        current.before_function()
        if value is _no_setup:
            return value

    @functools.wraps(value)
    def method(*args: Any, **kwargs: Any) -> Any:
        if listener() is not current:
            return value(*args, **kwargs)
        return current.in_function(cls, value, args, kwargs)

    return method


def _checkpoint(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (current := listener()) is None:
        return _checkpoint_steps(function, *args, **kwargs)
    return current.checkpoint(lambda again: _checkpoint_steps(again, *args, **kwargs), function)
