"""Parameters that are held elsewhere, but keep their identity and global shape.

Such a parameter's class is swapped for one that intercepts every torch function, and its data for
a placeholder. A function that needs the value gets the whole, and gradients flow back to the
parameter as usual.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nbdist._torch import autograd, listening
from nbdist.sharding.store import Slot

_METADATA = frozenset(
    """
    shape size dim ndim ndimension numel nelement element_size itemsize nbytes dtype device layout
    get_device is_cuda is_cpu is_meta is_mps is_xpu is_xla is_sparse is_sparse_csr is_quantized
    is_nested is_mkldnn is_floating_point is_complex is_signed is_inference is_leaf is_same_size
    requires_grad requires_grad_ grad_fn grad_dtype names has_names retains_grad output_nr
    register_hook register_post_accumulate_grad_hook _backward_hooks _post_accumulate_grad_hooks
    _version _base _is_view _has_compatible_shallow_copy_type __len__ __hash__ __dir__
    new_empty new_zeros new_ones new_full new_tensor backward
    """.split()  # noqa: SIM905
)
_LIKE = frozenset(f"{fill}_like" for fill in ("empty", "zeros", "ones", "full", "rand", "randn"))
_GRAD: Any = Tensor.grad
_SEQUENCES = list, tuple
_DIFFERENTIATING = frozenset([torch.autograd.grad, torch.autograd.backward, Tensor.backward])


class ParameterHandler(Protocol):
    """What an intercepted parameter asks of its job."""

    def whole(self) -> Tensor: ...
    def assign(self, value: Tensor) -> None: ...
    def get_grad(self) -> Tensor | None: ...
    def set_grad(self, grad: Tensor | None) -> None: ...
    def intercept(self, func: Any, args: Any, kwargs: Any) -> Any: ...
    def check_in_graph(self) -> None: ...


def placeholder(like: Tensor, shape: Sequence[int]) -> Tensor:
    """One element that poses as a whole tensor. It is NaN, so a read past interception shows."""
    value = math.nan if like.is_floating_point() else 0
    return torch.full((), value, dtype=like.dtype, device=like.device).expand(tuple(shape))


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, value: Tensor, param_id: int) -> Tensor:
        # Once freed, the address may be another's.
        ctx.origin = value.data_ptr(), param_id, autograd.version(value)
        ctx.set_materialize_grads(False)  # unused stays unused
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None


_attach = autograd.direct_apply(_Attach)


def attach(leaf: Tensor, value: Tensor, param: Tensor) -> Tensor:
    """``value``, which was read from ``param``, with its gradient going to ``leaf``."""
    return _attach(leaf, value, id(param))


def name_of(func: Any) -> str:
    """The name of a torch function, or of the attribute that it gets or sets."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(func.__self__, "__name__", "")
    return name


@lru_cache(maxsize=4096)
def is_metadata(func: Any) -> bool:
    """Whether a placeholder gives the right answer. `torch.autograd.grad` needs the leaf itself."""
    return name_of(func) in _METADATA or name_of(func) in _LIKE or func is torch.autograd.grad


def call_with(func: Any, args: Any, kwargs: Any, kind: type, whole: Callable[[Any], Tensor]) -> Any:
    """Call ``func`` with ``whole(x)`` for each ``x`` of ``kind``. In-place functions return x."""
    swapped: dict[int, tuple[Any, Tensor]] = {}
    args = _swap(args, kind, whole, swapped)
    if kwargs:
        kwargs = dict(zip(kwargs, _swap(kwargs.values(), kind, whole, swapped), strict=True))
    if not swapped:
        raise TypeError(f"nbdist can't find the distributed tensor in this call of {func}.")
    result = func(*args, **kwargs)
    for given, used in swapped.values():
        if used is result:
            return given
    return result


def _swap(
    values: Iterable[Any],
    kind: type,
    whole: Callable[[Any], Tensor],
    swapped: dict[int, tuple[Any, Tensor]],
) -> list[Any]:
    """Not a closure: one that calls itself would keep the wholes until a garbage collection."""
    result = []
    for value in values:
        if isinstance(value, kind):
            if id(value) not in swapped:
                swapped[id(value)] = value, whole(value)
            value = swapped[id(value)][1]
        elif isinstance(value, _SEQUENCES) and any(isinstance(v, Tensor | list) for v in value):
            items = _swap(value, kind, whole, swapped)
            value = items if isinstance(value, list) else tuple(items)
        result.append(value)
    return result


class Intercepted:
    """Mixed into the class of a parameter that is not replicated."""

    _nbdist_handler: ParameterHandler
    _nbdist_class: type

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_metadata(func):
            if func in _DIFFERENTIATING:
                for leaf in autograd.leaves((args, kwargs)):
                    if isinstance(leaf, Intercepted):
                        leaf._nbdist_handler.check_in_graph()
            with autograd.unintercepted():
                return func(*args, **kwargs)
        for arg in args:
            if isinstance(arg, Intercepted):
                result = arg._nbdist_handler.intercept(func, args, kwargs)
                if result is not NotImplemented:
                    return result
        return call_with(func, args, kwargs, Intercepted, whole)

    @property
    def data(self) -> Tensor:
        return listening.reaching(self, self._nbdist_handler.whole)  # type: ignore[arg-type]

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            listening.reaching(self, lambda: self._nbdist_handler.assign(value))  # type: ignore[arg-type]

    @property
    def grad(self) -> Tensor | None:
        return self._nbdist_handler.get_grad()

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        self._nbdist_handler.set_grad(grad)

    @grad.deleter
    def grad(self) -> None:
        self._nbdist_handler.set_grad(None)

    def __repr__(self) -> str:
        return repr(_plain_copy(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), _plain_copy(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain_copy(self).__reduce_ex__(protocol)


def whole(param: Any) -> Tensor:
    """The value of an intercepted parameter, attached to it."""
    value = param._nbdist_handler.whole()
    if not torch.is_grad_enabled():
        return value
    with autograd.unintercepted():
        return _attach(param, value, id(param)) if param.requires_grad else value


def _plain_copy(param: Any) -> Tensor:
    plain = nn.Parameter(param.data.clone(), param.requires_grad)
    plain.__class__ = param._nbdist_class
    attributes = {key: value for key, value in vars(param).items() if key != "_nbdist_handler"}
    vars(plain).update(copy.deepcopy(attributes))
    return plain


@cache
def _intercepted(cls: type) -> type:
    return type(cls.__name__, (Intercepted, cls), {"_nbdist_class": cls})


def free_storage(param: Any, handler: ParameterHandler) -> None:
    """Free the parameter's own data, and intercept it."""
    if not isinstance(param, Intercepted):
        param.grad = None
        param.data = placeholder(param, param.shape)
        torch.autograd.graph.increment_version(param)  # a live graph may have saved it
        cls: Any = type(param)
        param.__class__ = _intercepted(cls)
    param._nbdist_handler = handler


def intercept_again(slot: Slot) -> None:
    """An exception may have struck while a step was putting the placeholder back."""
    param: Any = slot.param
    if isinstance(param, Intercepted):
        param.__class__ = param._nbdist_class
    param.grad = None
    param.data = placeholder(param, slot.info.shape)
    free_storage(param, param._nbdist_handler)


def fill(slot: Slot, value: Tensor, grad: Tensor | None) -> None:
    """Make the parameter an ordinary one, with this value."""
    param: Any = slot.param
    vars(param).pop("_nbdist_handler", None)
    if isinstance(param, Intercepted):
        param.__class__ = param._nbdist_class
        slot.param.data = value
    elif value.data_ptr() != param.data_ptr():
        param.data.copy_(value)
    if slot.info.kind != "table":
        slot.param.grad = grad


def take_grad(param: Tensor) -> Tensor | None:
    """Remove and return the gradient that autograd has left on an intercepted parameter."""
    with autograd.unintercepted():
        grad = _GRAD.__get__(param)
        _GRAD.__set__(param, None)
    return grad.detach() if grad is not None and grad.requires_grad else grad


@contextmanager
def suspended(params: Iterable[Any]) -> Iterator[None]:
    """Inside, these intercepted parameters are of their own class again."""
    classes = [(param, type(param)) for param in params]
    try:
        for param, cls in classes:
            param.__class__ = cls._nbdist_class
        yield
    finally:
        for param, cls in classes:
            param.__class__ = cls
