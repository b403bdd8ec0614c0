"""Learns that a module is to be compiled, and how, before Dynamo has traced any of it.

`torch.compile(module)` and `module.compile()` are diverted where they are called. Any other
compiled code is noticed when it reaches a wrapped module.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

Function = TypeVar("Function", bound=Callable[..., Any])

_frames: Any = torch._C._dynamo.eval_frame
_SLOT = "_compiled_call_impl"

set_callback = _frames.set_eval_frame
"""Set what Dynamo does with this thread's new frames, and return what it did. None is nothing."""
get_callback = _frames.get_eval_frame_callback


class CompileOptions(NamedTuple):
    """What the user gave `torch.compile`. ``mode`` and ``options`` are part of the backend."""

    backend: Any
    dynamic: bool | None = None


Taker = Callable[[nn.Module], Callable[..., Any] | None]
"""Gives what is to run a compiled module, if anything.

That is called with the module, its `CompileOptions`, its call without Dynamo, and its arguments.
"""

_takers: list[Taker] = []


def graph_break(function: Function) -> Function:
    """As `torch.compiler.disable`, without importing Dynamo. What it calls may still be traced."""
    actions = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(*actions))
    why = "nbdist communicates here. Compile the model or its blocks, or drop fullgraph=True."
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=why)
    return function


@cache
def divert(taker: Taker, untraced: tuple[str, ...]) -> None:
    """Offer compiled modules to ``taker``. Dynamo keeps out of ``untraced`` modules."""
    from torch._dynamo import OptimizedModule, trace_rules

    _takers.append(taker)
    for name in untraced:
        trace_rules.add(name)
    compile_in_place = nn.Module.compile

    @wraps(compile_in_place)
    def compile(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        wrapped = {name: vars(module).pop(name) for name in {"_call_impl"} & vars(module).keys()}
        try:
            compile_in_place(module, *args, **kwargs)
        finally:
            vars(module).update(wrapped)
        if wrapped or taker(module):
            divert_in_place(module)

    @graph_break
    def call_impl(outer: Any, /, *args: Any, **kwargs: Any) -> Any:
        native = vars(outer)["forward"]
        if (options := options_of(native)) and taker(module := outer._orig_mod):
            vars(outer)["forward"] = _Diverted(module, options, module.__call__, native)
        return nn.Module._call_impl(outer, *args, **kwargs)

    nn.Module.compile = compile  # type: ignore[assignment, method-assign]
    OptimizedModule._call_impl = call_impl  # type: ignore[assignment, method-assign]


def divert_in_place(module: nn.Module) -> None:
    """Divert a module whose ``compile()`` has been called. Others are left as they are."""
    native = vars(module).get(_SLOT)
    if native is not None and (options := options_of(native)):
        vars(module)[_SLOT] = _Diverted(module, options, partial(_call_impl, module), native)


def reached(module: nn.Module, callback: Any, args: Any, kwargs: Any) -> Any:
    """Code that Dynamo runs with ``callback`` has called a wrapped module."""
    if callback and (run := _find(module)):
        return run(module, options_behind(callback), partial(_call_impl, module), args, kwargs)
    return module._call_impl(*args, **kwargs)


class _Diverted:
    """Stands for what `torch.compile` made of a module's call."""

    def __init__(self, module: nn.Module, options: CompileOptions, call: Any, native: Any) -> None:
        self.module, self.options, self._call, self._native = module, options, call, native

    @graph_break
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        callback = set_callback(None)
        try:
            if run := _find(self.module):
                return run(self.module, self.options, self._call, args, kwargs)
            call = self._call if "_call_impl" in vars(self.module) else self._native
            return call(*args, **kwargs)
        finally:
            set_callback(callback)


def _find(module: nn.Module) -> Callable[..., Any] | None:
    return next(filter(None, (taker(module) for taker in _takers)), None)


def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def options_of(function: Any) -> CompileOptions | None:
    """Those that `torch.compile` made this function or method with, if it did."""
    function = getattr(function, "__func__", function)
    if not (inspect.isfunction(function) and function.__code__.co_name == "compile_wrapper"):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    context = cells["self"].cell_contents
    return options_behind(context.callback, context._dynamic) if context.callback else None


def uncompiled_function(function: Any) -> Any:
    """The function that `torch.compile` was given; anything else is itself."""
    compiled = inspect.isfunction(function) and options_of(function)
    return function._torchdynamo_orig_callable if compiled else function  # type: ignore[attr-defined]


def options_behind(callback: Any, dynamic: bool | None = None) -> CompileOptions:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return CompileOptions(callback, dynamic)


def is_compiled(module: nn.Module) -> bool:
    """Whether calls of this very module are compiled, in whichever way that was asked for."""
    if original(module) is not module:
        return bool(module.dynamo_ctx.callback)  # type: ignore[union-attr]
    slot = vars(module).get(_SLOT)
    return isinstance(slot, _Diverted) or any(
        map(options_of, (slot, getattr(module, "forward", None)))
    )


def original(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` was given; any other module is itself."""
    while isinstance(module, nn.Module) and "dynamo_ctx" in vars(module):
        module = module._orig_mod  # type: ignore[assignment]
    return module


@contextmanager
def originals(model: nn.Module) -> Iterator[nn.Module]:
    """Inside, the model is without `torch.compile`'s wrappers, and its names without theirs."""
    model = original(model)
    wrapped = [
        (module._modules, name, child)
        for module in model.modules()
        for name, child in module._modules.items()
        if child is not None and name != "_orig_mod" and "dynamo_ctx" in vars(child)
    ]
    try:
        for children, name, child in wrapped:
            children[name] = original(child)
        yield model
    finally:
        for children, name, child in wrapped:
            children[name] = child


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The table in which Dynamo looks them up. It may hold plain tensors."""
    return module._parameters


def forget_graphs() -> None:
    """Drop what Dynamo has compiled or chosen to skip. No guard sees a module's wrappers."""
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()


def keep_out_of_graphs(classes: Iterable[type]) -> None:
    """Make each use of a tensor of these subclasses a graph break."""
    torch._dynamo.config.nontraceable_tensor_subclasses.update(classes)


class _Uncompiled:
    """Takes the place of the function that decides what each compiled function does when called."""

    def __init__(self, before: tuple[Any, Any], notice: Callable[[CompileOptions], None]) -> None:
        self.users: Any = before[1].users if isinstance(before[1], _Uncompiled) else before
        self._notice = notice

    def __call__(self, callback: Any) -> None:
        if callback:
            self._notice(options_behind(callback))


@contextmanager
def _deciding(stance: Any, decide: Any) -> Iterator[None]:
    frames: Any = torch._dynamo.eval_frame
    before = frames._stance, frames._callback_from_stance
    try:
        frames._stance, frames._callback_from_stance = stance, decide
        yield
    finally:
        frames._stance, frames._callback_from_stance = before


def uncompiled(notice: Callable[[CompileOptions], None]) -> Any:
    """Inside, compiled functions run as the Python that they were written in, and are noticed."""
    from torch._dynamo import eval_frame

    before = eval_frame._stance, eval_frame._callback_from_stance
    return _deciding(eval_frame.DynamoStance("force_eager"), _Uncompiled(before, notice))


def compiling() -> Any:
    """Lift `uncompiled` for a while."""
    frames: Any = torch._dynamo.eval_frame
    decide = frames._callback_from_stance
    return _deciding(*getattr(decide, "users", (frames._stance, decide)))
