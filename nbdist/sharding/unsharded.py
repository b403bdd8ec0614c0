"""Whole copies of distributed tensors that user code holds, and may change in place.

A copy is *current* while reads are answered with it. One that code still holds after that is
*kept*: changes to it are written back, and it is refreshed when the tensor changes. So it behaves
as the alias that it would be under DDP.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nbdist._torch import autograd, tensors

Write = Callable[[Any, Tensor], None]
_SWEPT_PER_READ = 16


@dataclass(slots=True)
class _Copy:
    tensor: Tensor
    version: int
    write: Write
    transient: bool
    users: int = 0
    """How many tensors used its storage when it was read, if the store holds that too."""
    digest: Tensor | None = None
    urgent: bool = False
    """Whether a quick write-back compares the digest too."""
    exposed: bool = False
    """Whether every other user of its storage is the user's code."""
    views: tuple["weakref.ref[Tensor]", ...] = ()
    outdated: bool = False


class UnshardedCache:
    """Keeps one copy per key, and writes it back if it was changed, through a view or directly."""

    def __init__(self) -> None:
        self._copies: dict[Hashable, _Copy] = {}
        self._kept: dict[Hashable, _Copy] = {}
        self.owners: dict[int, tuple[Any, Tensor]] = {}
        """Each transient copy and its key, by the address of its memory."""
        self.pinned = 0
        """While positive, `sweep` keeps every copy."""
        self._sweeps_to_skip = 0

    def get(self, key: Hashable, watch: bool = False) -> Tensor | None:
        """``watch`` is for code outside a pass, which may keep the copy or use its ``.data``."""
        copy = self._copies.get(key)
        if copy is None:
            return None
        if watch and not copy.exposed:
            _expose(copy)
        return copy.tensor.detach()

    def load(
        self,
        key: Hashable,
        read: Callable[[Any], Tensor],
        write: Write,
        transient: bool = True,
        watch: bool = False,
    ) -> Tensor:
        """Keep ``read(key)``. A transient copy is dropped once no code holds it."""
        if self._kept and key in self._kept:
            _write_back(key, self._kept[key])
        if transient and not torch.is_inference_mode_enabled():
            tensor = read(key).detach()  # gathers are outside autograd already
        else:
            with torch.inference_mode(False), torch.no_grad():
                tensor = read(key).detach()
        if self._kept and self.refresh(key, tensor):
            copy = self._kept.pop(key)
            copy.write, copy.transient = write, transient
        else:
            copy = _Copy(tensor, autograd.version(tensor), write, transient)
            if not (transient or tensor.is_sparse):
                copy.users = tensors.storage_users(tensor)[1]
        self._copies[key] = copy
        findable = copy.tensor is tensor or _is_whole_storage(copy.tensor)
        if transient and findable and not tensor.is_sparse:
            self.owners[copy.tensor.data_ptr()] = key, copy.tensor
        if watch and not copy.exposed:
            _expose(copy)
        return copy.tensor.detach()

    # What code does with a copy

    def privatise(self, key: Hashable) -> None:
        """Code gets the copy as ``.data``, which must outlast an assignment to the tensor."""
        if (copy := self._copies.get(key)) is not None:
            _privatise(copy)

    def note_view(self, key: Hashable, view: Tensor) -> None:
        if (copy := self._copies.get(key) or self._kept.get(key)) is not None:
            copy.views = (*(ref for ref in copy.views if ref() is not None), weakref.ref(view))

    def watch(self, key: Hashable) -> None:
        """The copy may change without a new version, even in the middle of a pass."""
        if (copy := self._copies.get(key) or self._kept.get(key)) is not None:
            copy.urgent = True
            if copy.digest is None:
                copy.digest = digest(copy.tensor)

    def keep(self, key: Hashable, tensor: Tensor, write: Write) -> None:
        """``tensor`` is the user's, and has the key's value. Under DDP it would be its memory."""
        self.discard(key)
        repeats = 0 in tensor.stride() if tensor.layout is torch.strided else True
        if not (repeats or tensor.is_inference() or not tensor.numel()):
            with torch.inference_mode(False), autograd.unintercepted():
                own = tensor.data
            version = autograd.version(own)
            self._kept[key] = _Copy(own, version, write, True, digest=digest(own), exposed=True)

    # Writing back

    def write_back(self, quick: bool = False) -> None:
        """With ``quick``, look only at the version counters."""
        for key, copy in [*self._copies.items(), *self._kept.items()]:
            if not quick or copy.urgent or autograd.version(copy.tensor) != copy.version:
                _write_back(key, copy)
        if not quick:
            self._drop_unheld()

    def write_back_some(self, keys: Iterable[Hashable]) -> None:
        """A quick `write_back` of these alone."""
        for key in keys:
            copy = self._copies.get(key) or self._kept.get(key)
            if copy and (copy.urgent or autograd.version(copy.tensor) != copy.version):
                _write_back(key, copy)

    def sweep_now_and_then(self) -> None:
        """For each of many reads outside a pass, which may all be held, as by ``state_dict()``."""
        self._sweeps_to_skip -= 1
        if self._sweeps_to_skip < 0:
            self.sweep()
            held = sum(copy.exposed for copy in self._copies.values()) + len(self._kept)
            self._sweeps_to_skip = held // _SWEPT_PER_READ

    def sweep(self) -> None:
        """Release the transient copies that nobody holds any more."""
        self._sweeps_to_skip = 0
        for key, copy in list(self._copies.items()) if not self.pinned else ():
            if copy.transient and (copy.tensor.is_sparse or not autograd.is_aliased(copy.tensor)):
                self.release(key)
        self._drop_unheld()

    def transient(self) -> list[Hashable]:
        return [key for key, copy in self._copies.items() if copy.transient]

    def release(self, key: Hashable) -> None:
        """Write the copy back, and answer no more reads with it."""
        if (copy := self._take(key) or self._kept.pop(key, None)) is not None:
            _write_back(key, copy)
            if _has_views(copy) or (copy.exposed and autograd.is_aliased(copy.tensor)):
                self._kept[key] = copy

    def release_all(self) -> None:
        self.write_back()
        for key, copy in self._copies.items():
            if copy.exposed or copy.views:
                self._kept[key] = copy
        self._copies.clear()
        self.owners.clear()
        self._sweeps_to_skip = 0
        self._drop_unheld(written=True)

    def discard(self, key: Hashable) -> None:
        """The tensor is rebound or cleared, so what code holds of it stands alone from now on."""
        if self._take(key) is None and self._kept:
            self._kept.pop(key, None)

    def expire(self, key: Hashable) -> None:
        """The tensor has changed by another way. An alias of the copy catches up when it can."""
        if (copy := self._take(key)) is not None and copy.exposed:
            self._kept[key] = copy

    def discard_all(self) -> None:
        self._copies.clear()
        self._kept.clear()
        self.owners.clear()

    # Kept copies

    def __bool__(self) -> bool:
        return bool(self._copies or self._kept)

    def kept(self) -> dict[Any, Tensor]:
        return {key: copy.tensor for key, copy in self._kept.items()}

    def outdate(self, keys: Iterable[Hashable]) -> None:
        """These tensors are changing, so their kept copies are not written back until `refresh`."""
        for key in keys:
            self._kept[key].outdated = True
            # As after a plain step, a graph that saved the old value refuses to run.
            torch.autograd.graph.increment_version(self._kept[key].tensor)

    def outdated(self) -> list[Any]:
        return [key for key, copy in self._kept.items() if copy.outdated]

    def refresh(self, key: Hashable, value: Tensor) -> bool:
        """Give the key's kept copy this value. Returns whether it has one."""
        if (copy := self._kept.get(key)) is None:
            return False
        if (value.shape, value.layout) != (copy.tensor.shape, torch.strided):
            del self._kept[key]
            return False
        self.change(key, lambda tensor: tensor.copy_(value))
        copy.outdated = False
        return True

    def change(self, key: Hashable, change: Callable[[Tensor], Any]) -> None:
        """Do to the key's kept copy, if it has one, what has been done to the tensor."""
        if (copy := self._kept.get(key)) is not None:
            with torch.inference_mode(False), torch.no_grad():
                change(copy.tensor.data)
            copy.version = autograd.version(copy.tensor)
            copy.digest = None if copy.digest is None else digest(copy.tensor)

    def _take(self, key: Hashable) -> _Copy | None:
        copy = self._copies.pop(key, None)
        if copy is not None and not copy.tensor.is_sparse:
            self.owners.pop(copy.tensor.data_ptr(), None)
        return copy

    def _drop_unheld(self, written: bool = False) -> None:
        """Kept copies that are different slices of one buffer do not hold each other."""
        if not self._kept:
            return
        users = {key: tensors.storage_users(copy.tensor) for key, copy in self._kept.items()}
        slices = {(users[key][0], copy.tensor.storage_offset()) for key, copy in self._kept.items()}
        ours = Counter(storage for storage, _ in slices)
        for key, (storage, count) in users.items():
            copy = self._kept.get(key)
            if copy and not (_has_views(copy) or (copy.exposed and count > ours[storage])):
                del self._kept[key]
                if not written:
                    _write_back(key, copy)


def _has_views(copy: _Copy) -> bool:
    return any(ref() is not None for ref in copy.views)


def _is_whole_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes


def _privatise(copy: _Copy) -> bool:
    """A server's tensor may be its own memory, mapped. Leave that, unless a graph has saved it."""
    if not copy.users or tensors.storage_users(copy.tensor)[1] > copy.users:
        return False
    with torch.inference_mode(False):
        changed = autograd.version(copy.tensor) != copy.version
        copy.tensor = copy.tensor.clone()
    copy.version, copy.users = autograd.version(copy.tensor) - changed, 0
    return True


def _expose(copy: _Copy) -> None:
    """Give the copy a storage of its own over the same memory, to count who holds it."""
    if copy.tensor.is_sparse or not copy.tensor.numel():
        return
    if not _privatise(copy):
        tensor = copy.tensor
        with torch.inference_mode(False):
            view = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor.data = tensor.new_empty(0).set_(tensor.untyped_storage()[:], *view)
    copy.exposed, copy.users = True, 0
    if copy.digest is None:
        copy.digest = digest(copy.tensor)


def _write_back(key: Hashable, copy: _Copy) -> None:
    if copy.outdated:
        return
    version = autograd.version(copy.tensor)
    changed = version != copy.version
    if copy.digest is not None:
        before, copy.digest = copy.digest, digest(copy.tensor)
        changed = changed or not torch.equal(before, copy.digest)
    if changed:
        copy.version = version
        with torch.no_grad():
            copy.write(key, copy.tensor)


_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_PRIME = 251


def digest(tensor: Tensor) -> Tensor:
    """The sums of each row's bits and of each column's. A copy would double the memory.

    Those are the same for all permutation matrices, so it also sums columns of a prime width.
    """
    if not tensor.numel():
        return torch.zeros(0)
    rows = len(tensor) if tensor.dim() else 1
    bits = tensor.reshape(-1).contiguous().view(_BITS.get(tensor.itemsize, torch.int32))
    table = bits.view(rows, -1)
    count = len(bits) // _PRIME
    wrapped, rest = bits[: count * _PRIME].view(count, _PRIME), bits[count * _PRIME :]
    return torch.cat([table.sum(0), table.sum(1), wrapped.sum(0), rest.long()])
