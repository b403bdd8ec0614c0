"""Runs a LightningModule's ``training_step`` and its like as the module's forward.

A job splits, schedules and traces what runs inside ``model(...)``, and a step need not call that.
Lightning's own redirection lasts for one call. This one stays, and the arguments name the step,
since an edit or a prediction replays the last arguments on a copy of the module at any time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from nbdist import spmd

_LogCall = tuple[tuple[Any, ...], dict[str, Any]]


def install(module: nn.Module) -> None:
    """A partial, unlike a closure, follows the module into its copies and pickles."""
    own = vars(module).get("forward")
    if getattr(own, "func", None) is not _forward:
        module.forward = partial(_forward, module, own)  # type: ignore[method-assign]


def remove(module: nn.Module) -> None:
    installed: Any = vars(module).get("forward")
    if getattr(installed, "func", None) is _forward:
        del module.forward
        if (own := installed.args[1]) is not None:
            module.forward = own  # type: ignore[method-assign]


def example(*args: Any) -> spmd.Example:
    """That of a ``training_step`` with these arguments."""
    return spmd.abstract(args, {"lightning_step": "training_step"})


def run(module: Any, step: str, /, *args: Any, **kwargs: Any) -> Any:
    result, logged = module(*args, lightning_step=step, **kwargs)
    for log_args, log_kwargs in logged:
        module.log(*log_args, **log_kwargs)
    return result


def _forward(
    module: Any,
    own: Callable[..., Any] | None,
    /,
    *args: Any,
    lightning_step: str | None = None,
    **kwargs: Any,
) -> Any:
    """``self.log`` waits until the forward is over.

    So a trace logs nothing, and no collective of ``sync_dist`` comes between two gathers.
    """
    if lightning_step is None:
        return (own or partial(type(module).forward, module))(*args, **kwargs)
    logged: list[_LogCall] = []

    def log(*args: Any, **kwargs: Any) -> None:
        logged.append((tuple(map(_frozen, args)), {k: _frozen(v) for k, v in kwargs.items()}))

    before = vars(module).get("log")
    vars(module)["log"] = log
    try:
        return getattr(module, lightning_step)(*args, **kwargs), logged
    finally:
        del vars(module)["log"]
        if before is not None:
            vars(module)["log"] = before


def _frozen(value: Any) -> Any:
    """The step may go on to change a logged tensor in place."""
    return value.detach().clone() if isinstance(value, Tensor) else value
