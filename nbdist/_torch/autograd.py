"""Private parts of autograd, modules and optimizers that jobs rely on."""

import traceback
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _foreach_supported_types as _foreach_parameter_types
from torch.utils import _foreach_utils, _pytree

unintercepted = torch._C.DisableTorchFunctionSubclass
"""Inside, tensor subclasses' ``__torch_function__`` is not called."""

leaves = _pytree.tree_leaves
map_tensors = _pytree.tree_map_only
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_max = torch._foreach_max
foreach_norm = torch._foreach_norm
foreach_mul_ = torch._foreach_mul_
foreach_zero_ = torch._foreach_zero_
unscale_and_check_ = torch._amp_foreach_non_finite_check_and_unscale_


def support_foreach(subclass: type[Tensor]) -> None:
    """Have gradient clipping pass tensors of this class to ``_foreach`` ops, as with DTensor."""
    _foreach_utils._foreach_supported_types.append(subclass)


def support_foreach_steps(subclass: type[Tensor]) -> None:
    """Have optimizers choose ``_foreach`` ops for parameters of this class, as for plain ones."""
    _foreach_parameter_types.append(subclass)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` without its Python wrapper, which costs as much as a small kernel."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def after_backward(callback: Callable[[], None]) -> None:
    """Call ``callback`` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def leave_torn_modes(error: BaseException, grad_enabled: bool) -> None:
    """If ``error`` was raised on entering or leaving a grad mode, go back to ``grad_enabled``.

    A signal handler can raise there. ``inference_mode`` would then stay in the traceback, and put
    back the modes that it had saved whenever that is freed, in the middle of other work.
    """
    modes = torch.inference_mode, torch.no_grad, torch.enable_grad, torch.set_grad_enabled
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name in ("__enter__", "__exit__") and (
            type(mode := frame.f_locals.get("self")) in modes
        ):
            vars(mode).pop("_inference_mode_context", None)
            torch.set_grad_enabled(grad_enabled)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def retains_graph() -> bool:
    """Whether the running backward pass was given ``retain_graph=True``."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())  # type: ignore[attr-defined]


def in_backward_op() -> bool:
    """Whether backward is computing: not running a leaf's hooks, nor what follows its last op."""
    node = torch._C._current_autograd_node()
    return node is not None and not isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


version: Callable[[Tensor], int] = attrgetter("_version")
"""A count of in-place changes, shared with the tensor's views."""


def base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_aliased(tensor: Tensor) -> bool:
    """Whether another tensor shares this one's memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor, and `storage`


def can_hook_saved_tensors() -> bool:
    """False under someone else's saved-tensor hooks, and where `torch.func` forbids them."""
    autograd: Any = torch._C._autograd
    return (
        autograd._saved_tensors_hooks_is_enabled()
        and autograd._top_saved_tensors_default_hooks(True) is None
    )


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike ``named_children``, this has a child under each of its names."""
    return module._modules


def leave_meta(param: Tensor, data: Tensor) -> None:
    """``param.data = data``, which PyTorch refuses for a meta tensor.

    `torch.utils.swap_tensors` refuses one with weak references, as recurrent layers keep.
    """
    hooks, later_hooks = param._backward_hooks, param._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(param, nn.Parameter(data, param.requires_grad))
    if hooks is not None:
        param._backward_hooks = hooks
    if later_hooks is not None:
        param._post_accumulate_grad_hooks = later_hooks


def initialiser(module: nn.Module) -> Callable[[], None] | None:
    """The method that gives a module's tensors their first values. Attention's is private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
