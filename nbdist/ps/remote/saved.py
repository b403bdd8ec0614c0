"""The inputs and outputs of one call, between its forward and its backward.

The host's graph may have saved its copies. If a collective changes the caller's, a local backward
would use the new values, so they are sent along with the gradients.
"""

import weakref
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from nbdist.ps.pinned import upload


class CallTensors:
    """Both sides list the same ones. It keeps no memory alive but what a collective has had."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._views = {
            n: (weakref.ref(t.untyped_storage()), t.dtype, t.storage_offset(), t.shape, t.stride())
            for n, t in enumerate(tensors)
            if _is_plain(t) and 0 not in t.stride()
        }
        self.changed: dict[int, Tensor] = {}

    def changing(self, tensors: Sequence[Tensor]) -> None:
        storages = {id(tensor.untyped_storage()) for tensor in tensors if _is_plain(tensor)}
        for number, (storage, *_) in self._views.items():
            if id(storage()) in storages and (tensor := self._tensor(number)) is not None:
                self.changed[number] = tensor

    def write(self, changed: Mapping[int, Tensor]) -> None:
        for number, value in changed.items():
            tensor = self._tensor(number) if number in self._views else None
            if tensor is not None and tensor.shape == value.shape:
                tensor.copy_(upload(value, tensor.device))

    def _tensor(self, number: int) -> Tensor | None:
        """With a version counter of its own."""
        reference, dtype, *view = self._views[number]
        if (storage := reference()) is None:
            return None
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *view)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided
