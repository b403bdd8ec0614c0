"""Frozen parameters in ``model.state_dict()``, which are gathered only when they are used.

peft takes the whole ``state_dict`` to pick an adapter out of it. Trainable parameters are gathered
at once, since PyTorch gives a stand-in no chance to step in at ``p.data = entry``.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from nbdist._torch import autograd, tensors
from nbdist.runtime import doorbell
from nbdist.sharding import parameter
from nbdist.sharding.coordinator import Priority, Request, Service
from nbdist.sharding.store import Slot

_KNOWN = frozenset(
    """
    shape size dim ndim numel nelement element_size itemsize nbytes dtype device layout is_cuda
    is_cpu is_meta is_sparse is_floating_point __len__ __hash__
    """.split()  # noqa: SIM905
)


class LazyEntry(Tensor):
    """At its first use it becomes the plain tensor that it stands for."""

    _nbdist_read: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Loading may wrap the entry in a Parameter, which needs it to be plain by then.
        if parameter.name_of(func) in _KNOWN and not tensors.called_by("_load_from_state_dict", 2):
            with autograd.unintercepted():
                return func(*args, **kwargs or {})
        for leaf in autograd.leaves((args, kwargs)):
            if isinstance(leaf, LazyEntry):
                leaf._become_plain()
        return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def read(entry: LazyEntry, watch: bool) -> Tensor:
            return entry._nbdist_read()

        return parameter.dispatch_with(func, args, kwargs or {}, LazyEntry, read)

    def _become_plain(self) -> None:
        value = self._nbdist_read()
        tensors.swap(self, value)
        del self._nbdist_read
        self.__class__ = Tensor  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._become_plain()
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        self._become_plain()
        return self.__deepcopy__(memo)


class LazyEntries:
    """One job's entries that have not been used yet."""

    def __init__(self, job_uid: str) -> None:
        self._made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._expect_reads = Service(job_uid, self._serve_from_collectives, Priority.VALUE)

    def make(self, slot: Slot, read: Callable[[], Tensor], needs_peers: bool) -> Tensor:
        if needs_peers and not doorbell.is_evaluating():
            self._expect_reads.request(what=f"gathering {slot.name}")
        entry = parameter.guarded(LazyEntry, slot.param, slot.info.shape)
        entry._nbdist_read = read
        self._made[id(entry)] = entry
        return entry

    def gather_held(self) -> None:
        """Before the cell or the job ends: afterwards, the other trainers may not be there."""
        for entry in list(self._made.values()):
            if isinstance(entry, LazyEntry):
                entry._become_plain()
        self._made.clear()

    def _serve_from_collectives(self, request: Request) -> None:
        """One trainer may use its entries while the others wait in a user's NCCL collective."""
        doorbell.set_evaluating(True)
