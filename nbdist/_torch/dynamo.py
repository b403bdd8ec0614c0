"""Learns that a module is to be compiled, and how, before Dynamo has traced any of it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

Function = TypeVar("Function", bound=Callable[..., Any])

_frames: Any = torch._C._dynamo.eval_frame
_SLOT = "_compiled_call_impl"

set_callback = _frames.set_eval_frame
"""Set what Dynamo does with this thread's new frames, and return what it did. None is nothing."""


class CompileOptions(NamedTuple):
    """What the user gave `torch.compile`. ``mode`` and ``options`` are part of the backend."""

    backend: Any
    dynamic: bool | None = None
    fullgraph: bool = False


Compiled = Callable[[nn.Module, CompileOptions, Callable[..., Any], Any, Any], Any]
"""Called with a compiled module, its options, its call without Dynamo, ``args`` and ``kwargs``."""

_taker: Callable[[nn.Module], Compiled | None] = lambda module: None  # noqa: E731


def graph_break(function: Function) -> Function:
    """As `torch.compiler.disable`, without importing Dynamo. What it calls may still be traced."""
    actions = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(*actions))
    why = "nbdist communicates here. Compile the model or its blocks, or drop fullgraph=True."
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=why)
    return function


def divert_in_place(module: nn.Module) -> None:
    """Divert a module whose ``compile()`` has been called. Others are left as they are."""
    native = vars(module).get(_SLOT)
    if (context := _context_of(native)) is not None:
        call = partial(_call_impl, module)
        vars(module)[_SLOT] = _Diverted(module, _options_of(context), call, native)


def reached(module: nn.Module, callback: Any, call: Any, args: Any, kwargs: Any) -> Any:
    """Code that Dynamo runs with ``callback`` has called a wrapped module."""
    if callback is False or (compiled := _taker(module)) is None:
        return call(*args, **kwargs)
    return compiled(module, CompileOptions(_backend_of(callback)), call, args, kwargs)


class _Diverted:
    """Stands for what `torch.compile` made of a module's call."""

    def __init__(self, module: nn.Module, options: CompileOptions, call: Any, native: Any) -> None:
        self.module, self.options, self._call, self._native = module, options, call, native

    @graph_break
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        callback = set_callback(None)
        try:
            if (compiled := _taker(self.module)) is not None:
                return compiled(self.module, self.options, self._call, args, kwargs)
            call = self._call if "_call_impl" in vars(self.module) else self._native
            return call(*args, **kwargs)
        finally:
            set_callback(callback)


def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def _context_of(function: Any) -> Any:
    """The `OptimizeContext` that made ``function``, if one did."""
    if not (inspect.isfunction(function) and function.__code__.co_name == "compile_wrapper"):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    context = cells["self"].cell_contents
    return context if context.callback else None


def _options_of(context: Any) -> CompileOptions:
    return CompileOptions(_backend_of(context.callback), context._dynamic, context.fullgraph)


def _backend_of(callback: Any) -> Any:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return callback
