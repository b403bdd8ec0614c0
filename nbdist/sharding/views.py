"""Views of a gathered parameter that a forward or backward makes, such as ``weight.t()``.

A change through a view shows in the version counter that it shares. One through the view's
``.data`` or its NumPy array does not, and comparing values instead would make the host wait for the
device. So these views have a class of their own, which sees those two coming.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from nbdist._torch import autograd, tracing

ESCAPES = frozenset([Tensor.numpy, Tensor.__array__, Tensor.__dlpack__])
"""These hand a tensor's memory to code that keeps no version counter."""
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


class ViewOwner(Protocol):
    def note_view(self, view: Tensor) -> None:
        """``view`` shares the gathered copy's memory, for as long as it lives."""

    def watch(self) -> None:
        """The copy may change from now on without a new version."""


class ParameterView(Tensor):
    _nbdist_owner: ViewOwner

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(getattr(one, "_nbdist_proxy", False) for one in types):
            return NotImplemented
        first = args[0] if args and type(args[0]) is cls else None
        with autograd.unintercepted():
            if first is None:
                return func(*args, **kwargs or {})
            if func in ESCAPES:
                first._nbdist_owner.watch()
            result = first.detach() if func == _DATA else func(*args, **kwargs or {})
            mark(result, first, first._nbdist_owner)
            return result

    def __repr__(self, **kwargs: Any) -> str:  # type: ignore[override]
        return repr(plain(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return plain(self).clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)


def plain(view: Tensor) -> Tensor:
    """An ordinary tensor in the same memory."""
    with autograd.unintercepted():
        return view.detach()


def is_view_of(result: Any, source: Tensor) -> bool:
    plain = type(result) is Tensor and result.layout is torch.strided
    return plain and not tracing.transforms_active() and tracing.shares_memory(result, source)


def mark(result: Any, source: Tensor, owner: ViewOwner) -> None:
    """Make ``result``, or each tensor in it, a `ParameterView` if it is a view of ``source``."""
    for one in result if type(result) in (tuple, list) else (result,):
        if not is_view_of(one, source):
            return
        one.__class__ = ParameterView
        one._nbdist_owner = owner  # type: ignore[attr-defined]
        owner.note_view(one)
