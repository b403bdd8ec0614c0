"""Split a message into plain data and tensors, so that neither has to be pickled."""

import pickle
from typing import Any

import cloudpickle
import torch
from torch import Tensor

Spec = tuple[str, tuple[int, ...]]
"""A dense tensor's dtype and shape."""

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
DTYPES = {str(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def split(value: Any, tensors: list[Tensor]) -> Any:
    """Return what `marshal` can write, and append the dense tensors in it to ``tensors``.

    A tuple that starts with ``...`` stands for anything that is not plain data.
    """
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is tuple or kind is list:
        return kind([item if type(item) in _SCALARS else split(item, tensors) for item in value])
    if kind is Tensor and value.layout is torch.strided and not value.requires_grad:
        tensors.append(value)
        return (..., "dense", len(tensors) - 1)
    if kind is dict and all(type(key) in _SCALARS for key in value):
        return {key: split(item, tensors) for key, item in value.items()}
    if isinstance(value, Tensor) and value.layout == torch.strided:
        tensors.append(value.detach())
        return (..., "dense", len(tensors) - 1)
    if isinstance(value, Tensor) and value.is_sparse:
        value = value.detach().coalesce()
        parts = split((value.indices(), value.values(), tuple(value.shape)), tensors)
        return (..., "sparse", parts)
    return (..., "object", cloudpickle.dumps(value))


def join(value: Any, tensors: list[Tensor]) -> Any:
    """The inverse of `split`."""
    kind = type(value)
    if kind is tuple and value and value[0] is ...:
        _, form, content = value
        if form == "dense":
            return tensors[content]
        if form == "sparse":
            parts = join(content, tensors)
            return torch.sparse_coo_tensor(*parts, is_coalesced=True, check_invariants=False)
        return pickle.loads(content)
    if kind is tuple or kind is list:
        return kind([item if type(item) in _SCALARS else join(item, tensors) for item in value])
    if kind is dict:
        return {key: join(item, tensors) for key, item in value.items()}
    return value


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
