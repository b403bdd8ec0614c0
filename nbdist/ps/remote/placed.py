"""Submodules that a plan runs on another worker, beside the blocks of their parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nbdist._torch import autograd
from nbdist.plan import Resolved
from nbdist.ps.remote.caller import Caller, close_orphans
from nbdist.ps.remote.module import divert, restore
from nbdist.ps.route import block_server_key
from nbdist.sharding.store import Slot

if TYPE_CHECKING:
    from nbdist.ps.dense.store import ServedStore


class PlacedModules:
    """The `Owner` of a job's remote modules."""

    def __init__(
        self, store: ServedStore, on_grad: Callable[[Slot], None], settle_grads: Callable[[], None]
    ) -> None:
        self._on_grad, self._settle_grads = on_grad, settle_grads
        self._store, self._job = store, store.job
        self.block_server = block_server_key(store.job.uid)
        self._slots = {id(slot.param): slot for slot in store.job.slots}
        self._callers: list[Caller] = []

    def arrange(self, resolved: Resolved) -> None:
        self.close()
        for name, device in resolved.run.items():
            self._callers.append(Caller(self._job.model.get_submodule(name), name, device, self))
            divert(self._callers[-1])

    def reset(self) -> None:
        """After a failure: free the graphs that the hosts still hold."""
        for caller in self._callers:
            caller.close()
        close_orphans()

    def close(self) -> None:
        self.reset()
        while self._callers:
            restore(self._callers.pop().module)

    def key(self, param: Tensor) -> str | None:
        slots = self._held([param])
        return self._store.served[slots[0]].parts[0].key if slots else None

    def prepare(self, params: Sequence[Tensor]) -> Any:
        self._job.check_open()
        if autograd.in_backward():
            self._settle_grads()  # before the host pushes
        self._store.before_remote_use(self._held(params))
        return self._job.step, self._job.version

    def pushed(self, params: Sequence[Tensor]) -> None:
        for slot in self._held(params):
            self._on_grad(slot)
            self._store.served[slot].pushed_there()

    def _held(self, params: Sequence[Tensor]) -> list[Slot]:
        slots = (self._slots.get(id(param)) for param in params)
        return [slot for slot in slots if slot and getattr(slot.placement, "module", None)]
