"""Keep two copies of a module alike in what is not a parameter on a server."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nbdist._torch import autograd
from nbdist._torch import ps as private
from nbdist.ps.pinned import Download, upload

Changes = list[tuple[str, str, Any]]
"""A submodule's path, the name of one of its attributes, and the new value."""

_PLAIN = frozenset({type(None), bool, int, float, str})


class Mirror:
    """Finds the buffers and plain attributes, ``training`` among them, that have changed.

    Tensors are compared by value, since batch norm changes its statistics without saying so.
    """

    def __init__(self, module: nn.Module, all_tensors: bool, parameters: bool) -> None:
        self._modules = dict(module.named_modules())
        self._all_tensors, self._parameters = all_tensors, parameters
        self._known: dict[tuple[str, str], Any] = {}

    def changes(self) -> Changes:
        entries, flags = list(self._entries()), Download()
        known = [self._is_known(*one, flags) for one in entries]
        flags.wait()
        found = [one for one, same in zip(entries, known, strict=True) if not same]
        for path, name, value in found:
            self._remember(path, name, value)
        return [(path, name, self._known[path, name]) for path, name, _ in found]

    def apply(self, changes: Changes, device: torch.device) -> None:
        for path, name, value in changes:
            module = self._modules[path]
            old = getattr(module, name, None)
            if not isinstance(value, Tensor):
                setattr(module, name, value)
            elif isinstance(old, Tensor) and _alike(old, value):
                old.data.copy_(upload(value, old.device))
            elif isinstance(old, nn.Parameter):
                old.data = upload(value, device, copy=True)
            else:
                setattr(module, name, upload(value, device, copy=True))
            self._remember(path, name, getattr(module, name))

    def _entries(self) -> Iterator[tuple[str, str, Any]]:
        for path, module in self._modules.items():
            for name, value in vars(module).items():
                constant = isinstance(value, Tensor) and not value.requires_grad
                if type(value) in _PLAIN or (constant and self._all_tensors):
                    yield path, name, value
            tensors = autograd.own_buffers(module)
            if self._parameters:
                tensors = tensors | private.own_parameters(module)
            yield from ((path, name, value) for name, value in tensors.items())

    def _is_known(self, path: str, name: str, value: Any, flags: Download) -> Tensor | bool:
        """For a tensor on a GPU, the answer is there once ``flags`` has been waited for."""
        known = self._known.get((path, name), ...)
        if not isinstance(value, Tensor):
            return type(known) is type(value) and known == value
        if not (
            isinstance(known, Tensor) and _alike(known, value) and known.device == value.device
        ):
            return False
        return flags.copy(known.eq(value).all()) if value.is_cuda else torch.equal(known, value)

    def _remember(self, path: str, name: str, value: Any) -> None:
        self._known[path, name] = value.detach().clone() if isinstance(value, Tensor) else value


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.layout == b.layout == torch.strided
