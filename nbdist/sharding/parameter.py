"""Parameters that are held elsewhere, but keep their identity and global shape.

Such a parameter's class is swapped for one that intercepts every torch function, and its data for
a placeholder. A function that needs the value gets the whole, and gradients flow back to the
parameter as usual.

There are three layers. ``__torch_function__`` is the quick one, for Python code. What passes by it,
such as TorchScript, `torch.func` and ``torch.tensor(p)``, meets ``__torch_dispatch__``. Code that
asks for the placeholder's address gets an error.
"""

from __future__ import annotations

import copy
import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nbdist._torch import autograd, listening, tensors, tracing
from nbdist.sharding import views
from nbdist.sharding.store import Slot

_METADATA = frozenset(
    """
    shape size dim ndim ndimension numel nelement element_size itemsize nbytes dtype device layout
    get_device is_cuda is_cpu is_meta is_mps is_xpu is_xla is_sparse is_sparse_csr is_quantized
    is_nested is_mkldnn is_floating_point is_complex is_signed is_inference is_leaf is_same_size
    requires_grad requires_grad_ grad_fn grad_dtype names has_names retains_grad output_nr
    register_hook register_post_accumulate_grad_hook _backward_hooks _post_accumulate_grad_hooks
    _version _base _is_view _has_compatible_shallow_copy_type __len__ __hash__ __dir__
    new_empty new_zeros new_ones new_full new_tensor backward detach_ new_empty_strided
    """.split()  # noqa: SIM905
)
_LIKE = frozenset(f"{fill}_like" for fill in ("empty", "zeros", "ones", "full", "rand", "randn"))
_REBINDING = frozenset(
    """
    set_ resize_ resize_as_ as_strided_ t_ transpose_ swapdims_ swapaxes_ squeeze_ unsqueeze_
    """.split()  # noqa: SIM905
)
_CONVERTING = frozenset("to cpu cuda float double half bfloat16".split())  # noqa: SIM905
_TYPED = _LIKE | {"dtype", "element_size", "itemsize", "nbytes"}
_TYPED |= {name for name in _METADATA if name.startswith("new_")}
_GRAD: Any = Tensor.grad
_SEQUENCES = list, tuple
_DIFFERENTIATING = frozenset([torch.autograd.grad, torch.autograd.backward, Tensor.backward])


class ParameterHandler(views.ViewOwner, Protocol):
    """What an intercepted parameter asks of its job."""

    def whole(self) -> Tensor: ...
    def data(self) -> Tensor: ...
    def state_dict_entry(self) -> Tensor: ...
    def in_pass(self) -> bool: ...
    def cast_dtype(self) -> torch.dtype | None: ...
    def assign(self, value: Tensor) -> None: ...
    def get_grad(self) -> Tensor | None: ...
    def set_grad(self, grad: Tensor | None) -> None: ...
    def intercept(self, func: Any, args: Any, kwargs: Any) -> Any: ...
    def check_in_graph(self) -> None: ...


def placeholder(like: Tensor, shape: Sequence[int]) -> Tensor:
    """One NaN that poses as a whole tensor."""
    value = math.nan if like.is_floating_point() else 0
    return torch.full((), value, dtype=like.dtype, device=like.device).expand(tuple(shape))


def guarded(cls: type, like: Tensor, shape: Sequence[int], requires_grad: bool = False) -> Any:
    """A placeholder whose ops go to ``cls.__torch_dispatch__``, and whose address can't be had."""
    return tensors.as_leaf(cls, addressless(like, shape), requires_grad)


def addressless(like: Tensor, shape: Sequence[int]) -> Tensor:
    """A placeholder with no memory, for which C++ code gets no pointer."""
    blank = like.new_empty(()).expand(tuple(shape))
    blank.untyped_storage().resize_(0)
    tensors.forbid_pointers(blank)
    return blank


def explain(error: BaseException, model: nn.Module) -> None:
    """If code may have failed on a placeholder, say whose: that of the innermost module."""
    if not tensors.is_pointer_error(error):
        return
    names = {id(p): name for name, p in model.named_parameters() if isinstance(p, Intercepted)}
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    for module in reversed([model, *tracing.running_modules(frames)]):
        if found := [names[id(p)] for p in module.parameters() if id(p) in names]:
            error.add_note(
                f"This code may have read the memory of {' or '.join(found[:4])} directly, but "
                "that is sharded or on a server. Pass it weight.clone() in place of the "
                'parameter, or pin the parameter to "replicate".'
            )
            return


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


@lru_cache(maxsize=4096)
def _depends_on_dtype(func: Any) -> bool:
    return name_of(func) in _TYPED


def call_for_metadata(func: Any, args: Any, kwargs: Any) -> Any:
    """Answer without the value. Where a read would give a cast, the dtype is that of the cast."""
    handler = args and _depends_on_dtype(func) and getattr(args[0], "_nbdist_handler", None)
    with autograd.unintercepted():
        if handler and (dtype := handler.cast_dtype()):
            args = args[0].new_empty((), dtype=dtype).expand(args[0].shape), *args[1:]
        return func(*args, **kwargs)


def call_with(
    func: Any,
    args: Any,
    kwargs: Any,
    kind: type,
    whole: Callable[[Any], Tensor],
    then: Callable[[Any, Any, Tensor], None] | None = None,
) -> Any:
    """Call ``func`` with ``whole(x)`` for each ``x`` of ``kind``. In-place functions return x.

    Otherwise ``then`` gets the result, each x and its whole.
    """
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
        if then is not None:
            then(result, given, used)
    return result


def dispatch_with(op: Any, args: Any, kwargs: Any, kind: type, whole: Callable[..., Tensor]) -> Any:
    """`call_with` for an op below autograd, where version counters no longer count.

    ``whole(x, watch)`` is told whether the op changes or aliases its arguments.
    """
    name = tensors.op_name(op)
    if name in _METADATA or name in _LIKE:
        with autograd.unintercepted(), tensors.undispatched():
            return op(*args, **kwargs)
    watch = tensors.may_change_or_alias(op)
    return call_with(op, args, kwargs, kind, lambda given: whole(given, watch))


@lru_cache(maxsize=4096)
def rebinds(func: Any) -> bool:
    """Whether a function gives its first argument other memory, or another shape."""
    return name_of(func).partition(".")[0] in _REBINDING


@lru_cache(maxsize=4096)
def _is_special(func: Any) -> bool:
    named = name_of(func) in {*_CONVERTING, "view_as", "expand_as", "detach"}
    return named or rebinds(func) or func in views.ESCAPES or _is_collective(func)


def _is_collective(func: Any) -> bool:
    return getattr(func, "__module__", None) == "torch.distributed.distributed_c10d"


def converts_nothing(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether this is a call such as ``x.to(x.device)``, which returns x."""
    if name_of(func) not in _CONVERTING or "memory_format" in kwargs:
        return False
    if any(isinstance(other, Tensor) for other in (*args[1:], *kwargs.values())):
        return False
    probe = args[0].new_empty(0)
    return func(probe, *args[1:], **kwargs) is probe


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
    _nbdist_plain: Tensor
    """Holds an ordinary TensorImpl, which the parameter takes for a step and when it is filled."""
    _nbdist_proxy = True

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_metadata(func):
            if func in _DIFFERENTIATING:
                for leaf in autograd.leaves((args, kwargs)):
                    if isinstance(leaf, Intercepted):
                        leaf._nbdist_handler.check_in_graph()
            return call_for_metadata(func, args, kwargs)
        # A gather can't run inside torch.func's wrappers, and a trace would keep it as a constant.
        if tracing.transforms_active() or torch.jit.is_tracing():
            with autograd.unintercepted():
                return func(*args, **kwargs)
        if _is_special(func) and (result := _special(func, args, kwargs)) is not NotImplemented:
            return result
        for arg in args:
            if isinstance(arg, Intercepted):
                result = arg._nbdist_handler.intercept(func, args, kwargs)
                if result is not NotImplemented:
                    return result
        return call_with(func, args, kwargs, Intercepted, whole, mark_views)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if rebinds(func) and isinstance(args[0], Intercepted):
            return rebind(func, args, kwargs or {})
        return dispatch_with(func, args, kwargs or {}, Intercepted, _unattached)

    @property
    def data(self) -> Tensor:
        return listening.reaching(self, self._nbdist_handler.data)  # type: ignore[arg-type]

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

    _grad = grad  # its older name, which libraries still assign to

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


def _unattached(param: Any, watch: bool) -> Tensor:
    value = param._nbdist_handler.whole()
    if watch:
        param._nbdist_handler.watch()
    return value


def mark_views(result: Any, param: Any, used: Tensor) -> None:
    """``result`` was computed from ``used``, the value of ``param``, and may be views of that."""
    first = result[0] if type(result) in _SEQUENCES and result else result
    if views.is_view_of(first, used) and param._nbdist_handler.in_pass():
        views.mark(result, used, param._nbdist_handler)


def _special(func: Any, args: Any, kwargs: Any) -> Any:
    """The functions that a call on a gathered copy would get wrong, or gather for in vain."""
    if _is_collective(func):
        with autograd.unintercepted():
            return func(*args, **kwargs)
    if not (args and isinstance(param := args[0], Intercepted)):
        return NotImplemented
    if rebinds(func):
        return rebind(func, args, kwargs)
    if name_of(func) == "detach" and tensors.called_by("_save_to_state_dict", 3):
        return param._nbdist_handler.state_dict_entry()
    if func in views.ESCAPES:
        with torch.set_grad_enabled(param.requires_grad):  # type: ignore[attr-defined]
            value = whole(param)
        param._nbdist_handler.watch()
        return func(value, *args[1:], **kwargs)
    if name_of(func) in ("view_as", "expand_as") and len(args) == 2 and args[1] is param:
        if not param._nbdist_handler.in_pass():
            param._nbdist_handler.check_in_graph()
        with autograd.unintercepted():  # the way to find a leaf's AccumulateGrad node
            return func(*args)
    if not param._nbdist_handler.in_pass() and converts_nothing(func, args, kwargs):
        return param
    return NotImplemented


def rebind(func: Any, args: Any, kwargs: Any) -> Any:
    """Call a function that `rebinds` as an assignment to ``.data``."""
    with torch.no_grad():
        value = args[0].data.detach()
        before = value.data_ptr(), value.shape, value.stride()
        func(value, *args[1:], **kwargs)
        if (value.data_ptr(), value.shape, value.stride()) == before:
            return args[0]
        if name_of(func).startswith("set_") and args[0].requires_grad:
            raise RuntimeError(
                f"set_() can't rebind {args[0]._nbdist_handler.slot.name}, which is sharded or on "
                "a server. DDP would stop averaging its gradient. Assign to its .data instead."
            )
        args[0].data = value
    return args[0]


def _plain_copy(param: Any) -> Tensor:
    plain = nn.Parameter(param.data.clone(), param.requires_grad)
    plain.__class__ = param._nbdist_class
    own = "_nbdist_handler", "_nbdist_plain"
    vars(plain).update(copy.deepcopy({k: v for k, v in vars(param).items() if k not in own}))
    return plain


@cache
def _intercepted(cls: type) -> type:
    return type(cls.__name__, (Intercepted, cls), {"_nbdist_class": cls})


def free_storage(slot: Slot, handler: ParameterHandler) -> None:
    """Free the parameter's own data, and intercept it."""
    param: Any = slot.param
    if not isinstance(param, Intercepted):
        param.grad = None
        param.data = placeholder(param, param.shape)
        torch.autograd.graph.increment_version(param)  # a live graph may have saved it
        tensors.forbid_pointers(param)
        cls: Any = type(param)
        other = guarded(_intercepted(cls), param, param.shape, param.requires_grad)
        param.__class__, other.__class__ = type(other), cls
        vars(param)["_nbdist_plain"] = other
        _switch(slot, other)
        if tensors.is_held_in_cpp(other):  # by an old graph, or by code that would compute on NaN
            vars(param)["_nbdist_plain"] = tensors.as_leaf(cls, other.data)
            if other.is_floating_point():
                tensors.make_unreadable(other)
    param._nbdist_handler = handler


def _switch(slot: Slot, other: Tensor) -> None:
    """Swap the parameter's TensorImpl for good. A script module refers to that, not the object."""
    torch.clear_autocast_cache()  # it holds weak references, which forbid a swap
    tensors.swap(slot.param, other)
    tensors.reattach_hooks(slot.param)
    if isinstance(slot.module, torch.jit.ScriptModule):
        tensors.repoint_script_module(slot.module, slot.name.rpartition(".")[2], other, slot.param)


def intercept_again(slot: Slot) -> None:
    """An exception may have struck while a step was putting the placeholder back."""
    param: Any = slot.param
    if not isinstance(param, Intercepted):
        cls: Any = type(param)
        param.__class__ = _intercepted(cls)
    if not tensors.is_dispatched(param):
        tensors.swap(param, param._nbdist_plain)
    plain = param._nbdist_plain
    plain.grad = None
    plain.data = placeholder(plain, slot.info.shape)


def fill(slot: Slot, value: Tensor, grad: Tensor | None) -> None:
    """Make the parameter an ordinary one, with this value."""
    param: Any = slot.param
    vars(param).pop("_nbdist_handler", None)
    if (other := vars(param).pop("_nbdist_plain", None)) is not None:
        other.requires_grad_(slot.param.requires_grad).data = value
        if isinstance(param, Intercepted):  # a table has given its anchor another class by now
            param.__class__ = param._nbdist_class
        _switch(slot, other)
    elif param.untyped_storage().nbytes() < param.nbytes:  # a placeholder, for a loaded weight
        param.data = value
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
    """Inside, these intercepted parameters are ordinary ones, with a placeholder for data."""
    done = []
    try:
        with autograd.unintercepted():
            for param in params:
                cls, plain = type(param), param._nbdist_plain
                plain.requires_grad = param.requires_grad
                tensors.swap(param, plain)
                done.append((param, cls, plain))
                param.__class__ = cls._nbdist_class
        yield
    finally:
        for param, cls, plain in done:
            tensors.swap(param, plain)
            param.__class__ = cls
