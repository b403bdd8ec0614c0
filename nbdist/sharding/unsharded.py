"""Whole copies of distributed tensors that user code holds, and may change in place."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from nbdist._torch import autograd


@dataclass
class _Copy:
    tensor: Tensor
    version: int
    write: Callable[[Tensor], None]
    transient: bool
    digest: Tensor | None = None


class UnshardedCache:
    """Lends one copy per key, and writes it back if it was changed, through a view or directly."""

    def __init__(self) -> None:
        self._copies: dict[Hashable, _Copy] = {}
        self.pinned = 0
        """While positive, `sweep` keeps every copy."""

    def lend(
        self,
        key: Hashable,
        read: Callable[[], Tensor],
        write: Callable[[Tensor], None],
        transient: bool = True,
        watch: bool = False,
    ) -> Tensor:
        """A view's ``.data`` has a version counter of its own. ``watch`` sees changes there too."""
        loan = self._copies.get(key)
        if loan is None:
            with torch.inference_mode(False), torch.no_grad():
                tensor = read().detach()
            loan = self._copies[key] = _Copy(tensor, autograd.version(tensor), write, transient)
        if watch and loan.digest is None:
            loan.digest = _digest(loan.tensor)
        return loan.tensor.detach()

    def write_back(self, quick: bool = False) -> None:
        """With ``quick``, look only at the version counters."""
        for loan in list(self._copies.values()):
            self._write_back(loan, quick)

    def sweep(self) -> None:
        """End the transient loans that nobody holds any more."""
        for key, loan in list(self._copies.items()) if not self.pinned else ():
            if loan.transient and (loan.tensor.is_sparse or not autograd.is_aliased(loan.tensor)):
                self.end(key)

    def transient(self) -> list[Hashable]:
        return [key for key, loan in self._copies.items() if loan.transient]

    def end(self, key: Hashable) -> None:
        if (loan := self._copies.pop(key, None)) is not None:
            self._write_back(loan)

    def end_all(self) -> None:
        self.write_back()
        self._copies.clear()

    def cancel(self, key: Hashable) -> None:
        self._copies.pop(key, None)

    def cancel_all(self) -> None:
        self._copies.clear()

    @staticmethod
    def _write_back(loan: _Copy, quick: bool = False) -> None:
        version = autograd.version(loan.tensor)
        changed = version != loan.version
        if loan.digest is not None and (changed or not quick):
            before, loan.digest = loan.digest, _digest(loan.tensor)
            changed = changed or not torch.equal(before, loan.digest)
        if changed:
            loan.version = version
            with torch.no_grad():
                loan.write(loan.tensor)


_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _digest(tensor: Tensor) -> Tensor:
    """The sums of each row's bits and of each column's. A copy would double the memory."""
    if not tensor.numel():
        return torch.zeros(0)
    rows = len(tensor) if tensor.dim() else 1
    bits = tensor.reshape(-1).contiguous().view(_BITS.get(tensor.itemsize, torch.int32))
    table = bits.view(rows, -1)
    return torch.cat([table.sum(0), table.sum(1)])
