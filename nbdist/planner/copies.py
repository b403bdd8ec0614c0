"""Copies of a model that can be run and pickled without touching the original or its values."""

import copy
import io
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from nbdist._torch import planner as private
from nbdist.ps.remote import RemoteModule
from nbdist.ps.tables import DynamicEmbedding
from nbdist.ps.tables.anchor import Local
from nbdist.ps.tables.table import Table

_LARGEST_KEPT = 16 << 20
"""Buffers up to this many bytes keep their values, since Python code may branch on them."""


def skeleton(model: nn.Module) -> nn.Module:
    """A copy with its parameters on the meta device, and without the user's hooks."""

    def strip(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            return nn.Parameter(empty, tensor.requires_grad)
        small = tensor.numel() * tensor.itemsize <= _LARGEST_KEPT and not tensor.is_meta
        return tensor.detach().to("cpu" if small else "meta", copy=True)

    return twin(model, strip)


def twin(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """A copy of the module tree with ``convert(tensor)`` for each tensor. Tables start empty."""
    return _Copier(convert).copy(model)


class _Finished:
    """A remote module's ``forward_async``, run here and at once."""

    def __init__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        self._output = module.forward(*args, **kwargs)

    def done(self) -> bool:
        return True

    def wait(self) -> Any:
        return self._output

    result = wait


class _Copier:
    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._convert = convert
        self._copies: dict[int, Any] = {}
        self._originals: list[Any] = []  # keeps their ids unique

    def copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Tensor):
            return self._note(value, self._convert(value))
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
        # Those of weight_norm and pruning compute the weights. Others may have side effects.
        private.keep_hooks(copied, lambda hook: type(hook).__module__.startswith("torch.nn.utils"))
        if type(state.get("forward")).__module__.startswith("nbdist."):
            del state["forward"]  # a job runs it on another worker
        remote = state.pop("forward_async", None) is not None or isinstance(module, RemoteModule)
        state.pop("_nbdist_caller", None)
        state.update({key: self.copy(item) for key, item in state.items()})
        if isinstance(module, RemoteModule):
            state["forward"] = MethodType(module._nbdist_local.forward, copied)
        if remote:
            state["forward_async"] = partial(_Finished, copied)
        if isinstance(module, DynamicEmbedding):
            anchor = torch.empty(0, dtype=module.weight.dtype, device="cpu")
            copied.weight = nn.Parameter(anchor, module.weight.requires_grad)
            copied._binding = Local(
                copied.weight, Table.local(module._binding.table.spec, anchor.device)
            )
        return copied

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


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Parameter) and value.numel() and not value.is_meta:
            raise TypeError("it refers to a parameter from outside its modules")
        return super().reducer_override(value)


def pickled(value: Any) -> bytes:
    """Pickle a skeleton. It refuses to reach the original, whose values may need a collective."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()
