"""A plan's ``recompute``: activation checkpointing that leaves no trace of the second forward.

`torch.utils.checkpoint` replays random numbers and autocast. Here the second forward also starts
from the buffers, attributes and arguments that the first one found, and its changes are dropped.
So batch norm counts a batch once, and a key-value cache is filled once.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nbdist._torch import autograd, calls, dynamo, tracing

_CONTAINERS = nn.ModuleList, nn.ModuleDict
_SCALARS = frozenset({type(None), bool, int, float, str})
_KEPT = _SCALARS | {Tensor}


def called_modules(model: nn.Module, names: Iterable[str]) -> dict[nn.Module, str]:
    """The named modules. A list or dict of modules is never called, so it stands for its items."""
    found: dict[nn.Module, str] = {}
    for name in names:
        module = dynamo.original(model.get_submodule(name))
        if isinstance(module, _CONTAINERS) and type(module).forward is nn.Module.forward:
            children = (f"{name}.{child}" for child, _ in module.named_children())
            found |= called_modules(model, children)
        else:
            found.setdefault(module, name)
    return found


def install(model: nn.Module, names: Iterable[str]) -> list[Callable[[], None]]:
    """Have backward recompute these modules. Returns what undoes that, for each."""
    modules = called_modules(model, names).items()
    return [calls.wrap(module, partial(_checkpointed, module, name)) for module, name in modules]


def leaves_no_trace(function: Callable[..., Any]) -> bool:
    """Whether a checkpointed function is one of a plan's, and not the user's own."""
    return isinstance(function, _Region)


def _checkpointed(module: nn.Module, name: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return call(*args, **kwargs)
    region = _Region(module, name, call, args, kwargs)
    # It replays the random numbers of the devices that its positional arguments are on.
    leaves = [*autograd.leaves((args, kwargs)), next(module.parameters(), None)]
    with tracing.unintercepted():
        devices = {leaf.device for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_cpu}
    anchors = [torch.empty(0, device=device) for device in devices]
    return checkpoint(region, *anchors, use_reentrant=False)


class _Region:
    """One call of a module. Calling this the first time runs it, and later repeats it."""

    def __init__(self, module: nn.Module, name: str, call: Any, args: Any, kwargs: Any) -> None:
        self._module, self._name, self._call = module, name, call
        self._arguments = args, kwargs
        self._before: _ModuleState | None = None
        self._versions: list[tuple[Tensor, int]] = []

    def __call__(self, *anchors: Tensor) -> Any:
        args, kwargs = self._arguments
        if self._before is None:
            self._before = _ModuleState(self._module)
            self._arguments = _copy_around_tensors((args, kwargs), {})
            tensors = (one for one in autograd.leaves((args, kwargs)) if type(one) is Tensor)
            self._versions = [(tensor, tracing.version(tensor)) for tensor in tensors]
            return self._call(*args, **kwargs)
        if any(tracing.version(tensor) != version for tensor, version in self._versions):
            raise RuntimeError(
                f"An input of {self._name} was changed in place after its forward began, so it "
                "can't be recomputed. Use the out-of-place op (such as inplace=False), or leave "
                f"{self._name} out of the plan's recompute."
            )
        args, kwargs = _copy_around_tensors((args, kwargs), {})
        with self._before.restored():
            return self._call(*args, **kwargs)


class _ModuleState:
    """The buffers of a module and its submodules, and their attributes that are plain or tensors.

    Buffers are copied: batch norm and ``.data`` change them without a new version.
    """

    def __init__(self, module: nn.Module) -> None:
        modules = list(module.modules())
        self._attributes = [
            (vars(one), {k: _detached(v) for k, v in vars(one).items() if type(v) in _KEPT})
            for one in modules
        ]
        tables = [autograd.own_buffers(one) for one in modules]
        self._buffers = _cloned([(table, dict(table.items())) for table in tables if len(table)])

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, the module is as it was. Afterwards it is as it is now."""
        then = [*self._attributes, *_cloned(self._buffers)]
        now = [
            (table, {k: v for k, v in table.items() if k in old or type(v) in _KEPT})
            for table, old in then
        ]
        try:
            _fill(then)
            yield
        finally:
            _fill(now)


_Entries = list[tuple[Any, dict[str, Any]]]
"""Tables of a module, each with some values for it."""


def _detached(value: Any) -> Any:
    """An attribute that the last forward set would keep that graph, and it the one before."""
    in_graph = isinstance(value, Tensor) and value.grad_fn is not None
    return value.detach().requires_grad_() if in_graph else value


def _cloned(entries: _Entries) -> _Entries:
    """A buffer that modules share stays shared. One that is being differentiated is kept."""
    tensors = (one for _, values in entries for one in values.values() if one is not None)
    clones = {id(one): one.clone() for one in tensors if not one.requires_grad}
    return [(table, {k: clones.get(id(v), v) for k, v in own.items()}) for table, own in entries]


def _fill(entries: _Entries) -> None:
    for table, values in entries:
        for key, value in values.items():
            table[key] = value


def _copy_around_tensors(value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy of containers and of ordinary objects, which shares their tensors."""
    kind = type(value)
    if kind in _SCALARS or isinstance(value, Tensor) or callable(value):
        return value
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, tuple):
        items = [_copy_around_tensors(item, memo) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    if isinstance(value, list | dict):
        result = memo[id(value)] = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if (new := _copy_around_tensors(item, memo)) is not item:
                result[key] = new
        return result
    state = getattr(value, "__dict__", None)
    if not state or not _is_data(value):
        return value
    result = memo[id(value)] = copy.copy(value)
    vars(result).update({key: _copy_around_tensors(item, memo) for key, item in state.items()})
    return result


def _is_data(value: Any) -> bool:
    """Whether an object can be copied by its attributes, unlike a file, a logger or a module."""
    kind = type(value)
    ordinary = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    return ordinary and kind.__new__ is object.__new__
