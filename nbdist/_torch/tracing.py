"""The private PyTorch APIs that recording a forward pass needs."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from nbdist._torch import HOOK_TABLES, calls

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]

S = TypeVar("S", bound="Storageless")

_CALL = nn.Module._call_impl.__code__

unintercepted = torch._C.DisableTorchFunction
transforms_active = torch._C._are_functorch_transforms_active


class Uncomputed(RuntimeError):
    """Code has reached for the values of a `Storageless` tensor."""


class Storageless(Tensor):
    """A tensor with a shape and no memory. Code that reaches for its values gets an error."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore
        raise Uncomputed(
            f"{func} needs the values of a tensor that has not been computed. Either its forward "
            "pass failed, or it reached code that nbdist can't follow (a C++ "
            "extension, torch.func or another thread). Call nbdist.spmd.eager(module) on the "
            "module that holds that code."
        )


def without_storage(cls: type[S], shape: Any, strides: Any, dtype: Any, device: Any) -> S:
    return Tensor._make_wrapper_subclass(
        cls, shape, strides, None, None, dtype, torch.strided, device
    )


def become(tensor: Storageless, real: Tensor) -> None:
    """Turn the object ``tensor`` into ``real``, graph included. ``real`` is spent."""
    tensor.__class__, real.__class__ = Tensor, type(tensor)  # type: ignore[assignment]
    torch._C._swap_tensor_impl(tensor, real)


@cache
def _fake_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode()


@contextmanager
def quiet_fakes() -> Iterator[None]:
    """Fake tensors log every error that they raise, also those that the caller expects."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


@contextmanager
def probing(fake: bool) -> Iterator[None]:
    """Hide ops from modes, checkpoints and the generator. With ``fake``, tensors hold no data."""
    keep = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
    state, mode = torch.default_generator.get_state(), _fake_mode() if fake else nullcontext()
    try:
        with quiet_fakes(), unintercepted(), _disable_current_modes(), keep, mode:
            yield
    finally:
        torch.default_generator.set_state(state)


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def version(tensor: Tensor) -> int:
    """A number that in-place changes increase."""
    return -1 if tensor.is_inference() else tensor._version


def base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether the user has put any on this parameter. A job's own don't count."""
    with unintercepted():
        before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    for hook in after.values() if after else ():
        if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("nbdist."):
            return True
    return bool(before or getattr(after, "earlier", None))


def future_hooks(tensor: Tensor) -> Mapping[int, Any]:
    """The hooks that `register_hook` will add, as a mapping that outlives the tensor."""
    tensor.register_hook(lambda grad: None).remove()
    return tensor._backward_hooks  # type: ignore[return-value]


def without_mode(mode: object) -> AbstractContextManager[Any]:
    """Leave a `TorchFunctionMode` for a while, if it is the innermost."""
    if torch.overrides._get_current_function_mode() is mode:
        return torch.overrides._pop_mode_temporarily()
    return nullcontext()


def call_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run a module's hooks and forward, passing by whatever has replaced its call."""
    return nn.Module._call_impl(module, *args, **kwargs)


@contextmanager
def wrapping(wrappers: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Route each module's calls through ``wrapper(call, *args, **kwargs)``, hooks included."""
    before = {module: vars(module).get("_compiled_call_impl") for module in wrappers}
    for module, wrapper in wrappers.items():
        vars(module)["_compiled_call_impl"] = partial(wrapper, before[module] or module._call_impl)
    try:
        yield
    finally:
        for module, call in before.items():
            vars(module)["_compiled_call_impl"] = call


def keep_hooks(module: nn.Module, wanted: Callable[[Any], bool]) -> None:
    """Give ``module`` hook tables of its own, and undo whatever has replaced its call."""
    state = vars(module)
    for table in HOOK_TABLES:
        state[table] = type(state[table])((k, h) for k, h in state[table].items() if wanted(h))
    for table in ("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks"):
        state[table] = type(state[table])()
    state.pop("_compiled_call_impl", None)
    calls.unwrap(module)


def running_modules(frames: Iterable[FrameType]) -> Iterator[nn.Module]:
    """The modules whose calls are among these frames."""
    return (frame.f_locals["self"] for frame in frames if frame.f_code is _CALL)


def in_transform(frames: Iterable[FrameType]) -> bool:
    """Whether any of these frames is `torch.func`'s."""
    return any("_functorch" in frame.f_code.co_filename for frame in frames)


def has_forward_hooks(model: nn.Module) -> bool:
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def uncompiled() -> AbstractContextManager[Any]:
    """Make `torch.compile` regions run as the Python that they were written in."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
