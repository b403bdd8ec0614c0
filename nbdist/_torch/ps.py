"""Private parts of autograd, modules and optimizers that servers rely on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nbdist._torch import HOOK_TABLES


def keeps_graph() -> bool:
    """In a backward pass: whether it was called with ``retain_graph``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_whole_backward() -> bool:
    """In a backward pass: False under `torch.autograd.grad` and ``backward(inputs=...)``."""
    return torch.autograd._is_checkpoint_valid()


def count_gradient_hooks(param: Tensor) -> int:
    return len(param._backward_hooks or ()) + len(param._post_accumulate_grad_hooks or ())


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The ordered dicts of the module's own forward and backward hooks, by their ids."""
    return [vars(module)[name] for name in HOOK_TABLES]


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def override_default_group(find: Callable[[], Any]) -> None:
    """From now on `torch.distributed` takes ``find()`` for its default group, unless it is None."""
    world: Any = torch.distributed.distributed_c10d._World
    usual = world.default_pg
    world.default_pg = property(lambda self: find() or usual.fget(self), usual.fset)


def bare_step(optimizer: Any) -> None:
    """``optimizer.step()`` without its profiler range, which costs as much as a small update."""
    step = type(optimizer).step
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if hooked or "step" in vars(optimizer) or not getattr(step, "hooked", False):
        optimizer.step()
    else:
        step.__wrapped__(optimizer)
