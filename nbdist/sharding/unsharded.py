"""Whole copies of distributed tensors that user code holds, and may change in place."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nbdist._torch import autograd


@dataclass(slots=True)
class _Copy:
    tensor: Tensor
    version: int
    write: Callable[[Any, Tensor], None]
    transient: bool
    digest: Tensor | None = None


class UnshardedCache:
    """Keeps one copy per key, and writes it back if it was changed, through a view or directly."""

    def __init__(self) -> None:
        self._copies: dict[Hashable, _Copy] = {}
        self.owners: dict[int, tuple[Any, Tensor]] = {}
        """Each transient copy and its key, by the address of its memory."""
        self.pinned = 0
        """While positive, `sweep` keeps every copy."""

    def get(self, key: Hashable, watch: bool = False) -> Tensor | None:
        """A view's ``.data`` has a version counter of its own. ``watch`` sees changes there too."""
        copy = self._copies.get(key)
        if copy is None:
            return None
        if watch and copy.digest is None:
            copy.digest = _digest(copy.tensor)
        return copy.tensor.detach()

    def load(
        self,
        key: Hashable,
        read: Callable[[Any], Tensor],
        write: Callable[[Any, Tensor], None],
        transient: bool = True,
        watch: bool = False,
    ) -> Tensor:
        """Keep ``read(key)``. A transient copy is dropped once no code holds it."""
        if transient and not torch.is_inference_mode_enabled():
            tensor = read(key).detach()  # gathers are outside autograd already
        else:
            with torch.inference_mode(False), torch.no_grad():
                tensor = read(key).detach()
        digest = _digest(tensor) if watch else None
        self._copies[key] = _Copy(tensor, autograd.version(tensor), write, transient, digest)
        if transient and not tensor.is_sparse:
            self.owners[tensor.data_ptr()] = key, tensor
        return tensor.detach()

    def write_back(self, quick: bool = False) -> None:
        """With ``quick``, look only at the version counters."""
        for key, copy in list(self._copies.items()):
            if not quick or autograd.version(copy.tensor) != copy.version:
                _write_back(key, copy)

    def sweep(self) -> None:
        """Release the transient copies that nobody holds any more."""
        for key, copy in list(self._copies.items()) if not self.pinned else ():
            if copy.transient and (copy.tensor.is_sparse or not autograd.is_aliased(copy.tensor)):
                self.release(key)

    def transient(self) -> list[Hashable]:
        return [key for key, copy in self._copies.items() if copy.transient]

    def release(self, key: Hashable) -> None:
        """Write the copy back, and forget it."""
        if (copy := self.discard(key)) is not None:
            _write_back(key, copy)

    def release_all(self) -> None:
        self.write_back()
        self.discard_all()

    def discard(self, key: Hashable) -> _Copy | None:
        copy = self._copies.pop(key, None)
        if copy is not None and not copy.tensor.is_sparse:
            self.owners.pop(copy.tensor.data_ptr(), None)
        return copy

    def discard_all(self) -> None:
        self._copies.clear()
        self.owners.clear()


def _write_back(key: Hashable, copy: _Copy) -> None:
    version = autograd.version(copy.tensor)
    changed = version != copy.version
    if copy.digest is not None:
        before, copy.digest = copy.digest, _digest(copy.tensor)
        changed = changed or not torch.equal(before, copy.digest)
    if changed:
        copy.version = version
        with torch.no_grad():
            copy.write(key, copy.tensor)


_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _digest(tensor: Tensor) -> Tensor:
    """The sums of each row's bits and of each column's. A copy would double the memory."""
    if not tensor.numel():
        return torch.zeros(0)
    rows = len(tensor) if tensor.dim() else 1
    bits = tensor.reshape(-1).contiguous().view(_BITS.get(tensor.itemsize, torch.int32))
    table = bits.view(rows, -1)
    return torch.cat([table.sum(0), table.sum(1)])
