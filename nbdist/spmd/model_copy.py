"""A copy of a model that can be run without touching the original."""

import copy
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from nbdist._torch import dynamo, tracing


def copy_model(
    model: nn.Module, convert: Callable[[Tensor], Tensor], hooks: bool = False
) -> nn.Module:
    """The module tree and its containers, with ``convert(tensor)`` for each tensor.

    Other objects are shared. The user's hooks may have side effects, and are kept only with
    ``hooks``. Those of `torch.nn.utils`, such as weight norm, compute weights, and always are.
    """
    return _Copier(convert, hooks).copy(model)


class _Copier:
    def __init__(self, convert: Callable[[Tensor], Tensor], hooks: bool) -> None:
        self._convert, self._hooks = convert, hooks
        self._copies: dict[int, Any] = {}
        self._originals: list[Any] = []  # keeps their ids unique

    def copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Tensor):
            return self._note(value, self._convert(value))
        inner: Any = dynamo.original(value)
        if inner is not value:
            return self.copy(inner)
        if isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule):
            return self._module(value)
        if isinstance(value, dict | list):
            copied = self._note(value, copy.copy(value))
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if (new := self.copy(item)) is not item:
                    copied[key] = new
            return copied
        if type(value) in (tuple, set):
            return type(value)(map(self.copy, value))
        if (plain := dynamo.uncompiled_function(value)) is not value:
            return self.copy(plain)
        if isinstance(value, MethodType):
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if type(value) is partial:
            return partial(self.copy(value.func), *self.copy(value.args), **value.keywords)
        return self._function(value) if isinstance(value, FunctionType) else value

    def _note(self, value: Any, copied: Any) -> Any:
        self._originals.append(value)
        self._copies[id(value)] = copied
        return copied

    def _module(self, module: nn.Module) -> nn.Module:
        copied = self._note(module, object.__new__(type(module)))
        state = vars(copied)
        state.update(vars(module))
        tracing.keep_hooks(copied, self._keeps)
        state.update({key: self.copy(item) for key, item in state.items()})
        return copied

    def _keeps(self, hook: Any) -> bool:
        return self._hooks or type(hook).__module__.startswith("torch.nn.utils")

    def _function(self, function: FunctionType) -> FunctionType:
        """A lambda that closes over ``self`` must use the copy."""
        self._note(function, function)
        cells = [self._cell(cell) for cell in function.__closure__ or ()]
        if all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
            return function
        parts = function.__globals__, function.__name__, function.__defaults__, tuple(cells)
        copied = FunctionType(function.__code__, *parts)
        copied.__kwdefaults__ = function.__kwdefaults__
        return self._note(function, copied)

    def _cell(self, cell: CellType) -> CellType:
        try:
            value = cell.cell_contents
        except ValueError:
            return cell
        owner = value.__self__ if isinstance(value, MethodType) else value
        return CellType(self.copy(value)) if isinstance(owner, nn.Module | Tensor) else cell
