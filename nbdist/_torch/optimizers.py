"""Getting between an optimizer's update and everything that has been wrapped around it."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

import torch
from torch.optim import Optimizer

Update = Callable[..., Any]
_HOOK_RUNNER = Optimizer.profile_hook_step(lambda: None).__code__


class StepInterposer:
    """Runs ``around(update, *args, **kwargs)`` in place of the update of one optimizer.

    PyTorch wraps each class's ``step`` in a function that runs the hooks around the update. Every
    call gets there, whatever a scheduler or the user has wrapped around ``step``, and when. So a
    pre-hook swaps the update in that function's closure, and the stand-in swaps it back. Wrappers
    and hooks thus stay outside ``around``. ``after`` follows the optimizer's own post-hooks.
    """

    def __init__(self, optimizer: Any, around: Update, after: Callable[[], None]) -> None:
        self._optimizer, self._around = optimizer, around
        runner = _innermost_runner(optimizer)
        self.update: Update = runner.__wrapped__
        self._cell: CellType = runner.__closure__[_HOOK_RUNNER.co_freevars.index("func")]
        self._stand_in = torch.compiler.disable(self._call)
        self._pre = optimizer.register_step_pre_hook(torch.compiler.disable(self._swap))
        self._post = optimizer.register_step_post_hook(torch.compiler.disable(lambda *_: after()))

    def remove(self) -> None:
        self._cell.cell_contents = self.update
        self._pre.remove()
        self._post.remove()

    def _swap(self, *_: Any) -> None:
        self._cell.cell_contents = self._stand_in

    def _call(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if optimizer is not self._optimizer:  # one of its class, on another thread or in a hook
            return self.update(optimizer, *args, **kwargs)
        self._cell.cell_contents = self.update
        optimizer._optimizer_step_post_hooks.move_to_end(self._post.id)
        return self._around(self.without_hooks, *args, **kwargs)

    def without_hooks(self, *args: Any, **kwargs: Any) -> Any:
        """The update alone. Its call of ``super().step()`` would run the hooks once more."""
        own = self._optimizer
        pre, post = own._optimizer_step_pre_hooks, own._optimizer_step_post_hooks
        try:
            own._optimizer_step_pre_hooks = own._optimizer_step_post_hooks = OrderedDict()
            return self.update(own, *args, **kwargs)
        finally:
            own._optimizer_step_pre_hooks, own._optimizer_step_post_hooks = pre, post


def is_patched(optimizer: Optimizer) -> bool:
    """Whether a class of `torch.optim` has foreign code in its update, inside the hooks."""
    owner = next(cls for cls in type(optimizer).__mro__ if "step" in vars(cls))
    layers = _layers(_innermost_runner(optimizer))
    modules = (getattr(layer, "__globals__", {}).get("__name__", "") for layer in layers)
    return owner.__module__.startswith("torch.") and not all(
        m.startswith("torch.") for m in modules
    )


def _innermost_runner(optimizer: Any) -> Any:
    cls = type(optimizer)
    runners = [one for one in _layers(cls.step) if getattr(one, "__code__", None) is _HOOK_RUNNER]
    if not runners:  # the class was patched; its next instance would do just this
        cls.step = Optimizer.profile_hook_step(cls.step)
        cls.step.hooked = True
    return runners[-1] if runners else cls.step


def _layers(function: Any) -> Iterator[Any]:
    """``function``, and what it says that it wraps."""
    while function is not None:
        yield function
        function = inspect.getattr_static(function, "__wrapped__", None)
