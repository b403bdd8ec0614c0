"""Describe and measure the tensors of a message."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Method = Callable[..., Any]
"""A method of a hosted object, taken from its class."""

Spec = tuple[str, tuple[int, ...]]
"""A dense tensor's dtype and shape."""

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
DTYPES = {str(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def spec_of(tensor: Tensor) -> Spec:
    return _NAMES[tensor.dtype], tuple(tensor.shape)


def nbytes(value: Any) -> int:
    """The bytes of the tensors in a message."""
    if type(value) in _SCALARS:
        return 0
    if isinstance(value, Tensor):
        if value.is_sparse:
            value = value.coalesce()
            return value.indices().nbytes + value.values().nbytes
        return value.nbytes
    if isinstance(value, dict):
        return sum(map(nbytes, value.values()))
    return sum(map(nbytes, value)) if isinstance(value, list | tuple) else 0
