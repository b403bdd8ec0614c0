"""Copy a user's optimizer, with its class and whatever that reads, but without its parameters."""

import io
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn, optim

from nbdist.rpc.definitions import DefinitionPickler, DefinitionUnpickler

_LEFT_OUT = "step", "zero_grad", "state"
_LARGEST_COPIED = 1 << 20


class _Substituting(DefinitionPickler):
    stored = True

    def __init__(self, file: io.BytesIO, token_for: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self._token_for = token_for

    def persistent_id(self, obj: Any) -> Any:
        return self._token_for(obj)


class _Substituted(DefinitionUnpickler):
    def __init__(self, data: bytes, value_for: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data), "guest")
        self._value_for = value_for

    def persistent_load(self, token: Any) -> Any:
        return self._value_for(token)


def pack_code(value: Any) -> bytes:
    """Classes and functions with their globals as they are now. Parameters arrive empty."""
    pickler = _Substituting(file := io.BytesIO(), lambda obj: isinstance(obj, nn.Parameter) or None)
    pickler.dump(value)
    return file.getvalue()


@lru_cache(maxsize=8)
def load_code(data: bytes) -> Any:
    return _Substituted(data, lambda _: nn.Parameter(torch.empty(0))).load()


def attributes_of(param: Tensor) -> dict[str, Any]:
    """What the user has put on a parameter, such as ``p.lr_scale``."""
    return {name: value for name, value in vars(param).items() if not name.startswith("_nbdist")}


def miniature(optimizer: optim.Optimizer, values: Mapping[int, Tensor]) -> optim.Optimizer:
    """A twin whose parameters have these small ``values``, which are given by their ids.

    Whatever refers to a parameter, or holds its id, refers to the twin's. A tensor that has a
    parameter's shape shrinks with it, and loses its values.
    """
    params = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    twins = {key: nn.Parameter(values[key].clone()) for key in params}
    by_shape = {p.shape: twins[key] for key, p in params.items() if p.ndim}
    others: dict[int, Tensor] = {}

    def token_for(obj: Any) -> str | None:
        if type(obj) is int and obj in params:
            return f"id {obj}"
        if not isinstance(obj, Tensor):
            return None
        if id(obj) not in params and id(obj) not in others:
            if obj.shape in by_shape:
                others[id(obj)] = torch.full_like(by_shape[obj.shape], 0.5)
            elif isinstance(obj, nn.Parameter) or obj.numel() > _LARGEST_COPIED:
                others[id(obj)] = torch.empty(0)
            else:
                others[id(obj)] = obj.detach().clone()
        return f"tensor {id(obj)}"

    def value_for(token: str) -> Any:
        kind, key = token.split()
        found = twins[int(key)] if int(key) in twins else others[int(key)]
        return id(found) if kind == "id" else found

    own = {k: v for k, v in vars(optimizer).items() if not k.startswith(("_optimizer_", "_nbdist"))}
    own = {name: value for name, value in own.items() if name not in _LEFT_OUT}
    state = {param: one for param, one in optimizer.state.items() if type(one) is dict}
    attributes = [attributes_of(param) for param in params.values()]
    _Substituting(file := io.BytesIO(), token_for).dump((type(optimizer), own, state, attributes))
    cls, own, state, attributes = _Substituted(file.getvalue(), value_for).load()
    twin = cls.__new__(cls)
    optim.Optimizer.__init__(twin, list(twins.values()), {})
    vars(twin).update(own, _nbdist_managed=True)
    twin.state.update(state)
    for param, one in zip(twins.values(), attributes, strict=True):
        vars(param).update(one)
    return twin
