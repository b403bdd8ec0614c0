"""A replica's parameters. They are their blocks' own memory, which all callers share.

So one that code may write to is copied first. What has changed then goes to the caller, which
writes it to the block as it would any change of its own.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nbdist._torch import autograd
from nbdist.ps.pinned import Download
from nbdist.sharding.parameter import name_of

_OPEN_TO_WRITES = frozenset(
    """
    data detach numpy untyped_storage __array__ __dlpack__
    __setitem__ __iadd__ __isub__ __imul__ __itruediv__ __ipow__
    """.split()  # noqa: SIM905
)


class CopyOnWriteParameter(nn.Parameter):
    shared: Tensor | None = None
    """The block's value, while this parameter has a copy of it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        with autograd.unintercepted():
            in_place = name.endswith("_") and not name.endswith("__")
            if in_place or name in _OPEN_TO_WRITES or "out" in kwargs or kwargs.get("max_norm"):
                _copy(autograd.leaves((args, kwargs)))
                return func(*args, **kwargs)
            result = func(*args, **kwargs)
            first = result[0] if isinstance(result, tuple | list) and result else result
            is_view = isinstance(first, Tensor) and autograd.base(first) is not first
            return func(*args, **kwargs) if is_view and _copy([autograd.base(first)]) else result


def _copy(values: Iterable[Any]) -> bool:
    due = {id(v): v for v in values if isinstance(v, CopyOnWriteParameter) and v.shared is None}
    for param in due.values():
        param.shared = param.data
        param.data = param.data.clone()
    return bool(due)


def use(param: Any, value: Tensor, same_step: bool) -> None:
    """Within a step a copy stays, so that earlier calls' graphs see later writes, as they would."""
    with autograd.unintercepted():
        if same_step and param.shared is not None and _alike(param.data, value):
            param.data.copy_(value)
            param.shared = value
        else:
            param.data, param.shared = value, None


def take_written(params: Sequence[Any], in_use: bool) -> dict[int, Tensor]:
    """The new values of those that have changed, by position. Copies go unless ``in_use``."""
    copied = {n: p for n, p in enumerate(params) if getattr(p, "shared", None) is not None}
    flags, written = Download(), {}
    with autograd.unintercepted():
        same = [_equal(param.data, param.shared, flags) for param in copied.values()]
        flags.wait()
        for (number, param), unchanged in zip(copied.items(), same, strict=True):
            if not unchanged:
                written[number] = param.shared = param.data.clone()
            if not in_use:
                use(param, param.shared, same_step=False)
    return written


def _alike(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _equal(a: Tensor, b: Tensor, flags: Download) -> Any:
    return _alike(a, b) and flags.copy(torch.isclose(a, b, 0, 0, equal_nan=True).all())
