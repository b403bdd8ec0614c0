"""Notices that a model's parameters were added, replaced, renamed, resized or converted."""

from itertools import chain
from operator import is_

import torch
from torch import nn

from nbdist._torch import autograd, tensors


class Structure:
    """A model as it is now. Every forward and step compares, so no Python runs for each tensor."""

    def __init__(self, model: nn.Module) -> None:
        modules = [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
        self._attributes = list(map(vars, modules))
        self._buffers = list(map(autograd.own_buffers, modules))
        self._buffer_count = sum(map(len, self._buffers))
        self._names, self._members = self._list()
        self._params = [p for p in model.parameters() if not nn.parameter.is_lazy(p)]
        self._identities = self._identify()

    def has_other_members(self) -> bool:
        """Whether a parameter, module or buffer was added, removed or replaced."""
        names, members = self._list()
        return not (
            names == self._names
            and all(map(is_, members, self._members))
            and sum(map(len, self._buffers)) == self._buffer_count
        )

    def rebound(self) -> set[int]:
        """The ids of the parameters that have another shape, dtype, device or TensorImpl."""
        if (identities := self._identify()) == self._identities:
            return set()
        rows = zip(self._params, identities, self._identities, strict=True)
        return {id(param) for param, now, before in rows if now != before}

    def _list(self) -> tuple[list[str], list[object]]:
        """The tables are looked up anew, since ``del sequential[i]`` replaces one."""
        both = chain.from_iterable(map(tensors.module_tables, self._attributes))
        tables = list(filter(None, both))
        members = chain.from_iterable(map(dict.values, tables))
        return list(chain.from_iterable(tables)), list(members)

    def _identify(self) -> list[object]:
        with autograd.unintercepted():
            return list(map(tensors.identity, self._params))
