"""Submodules that a plan runs on another worker, beside the blocks of their parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nbdist._torch import autograd, dynamo
from nbdist.plan import Resolved
from nbdist.ps.dense.block_server import block_server_key
from nbdist.ps.dense.tensor import ServedTensor
from nbdist.ps.remote.caller import Caller, close_orphans
from nbdist.ps.remote.module import divert, restore
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot


class PlacedModules:
    """The `Owner` of a job's remote modules.

    ``before_use`` sends a module's host this trainer's changes to the slots that it will read.
    """

    def __init__(
        self,
        job: JobState,
        served: Mapping[Slot, ServedTensor],
        before_use: Callable[[Sequence[Slot]], None],
        on_grad: Callable[[Slot], None],
        settle_grads: Callable[[], None],
    ) -> None:
        self._job, self._served, self._before_use = job, served, before_use
        self._on_grad, self._settle_grads = on_grad, settle_grads
        self.block_server = block_server_key(job.uid)
        self._slots: dict[int, Slot] = {}
        self._callers: list[Caller] = []

    def arrange(self, resolved: Resolved) -> None:
        self.close()
        self._slots = {id(slot.param): slot for slot in self._job.slots}
        for name, device in resolved.run.items():
            self._callers.append(
                Caller(dynamo.original(self._job.model.get_submodule(name)), name, device, self)
            )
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
        return self._served[slots[0]].parts[0].key if slots else None

    def cast_dtypes(self, params: Sequence[Tensor]) -> list[torch.dtype | None]:
        computing = self._job.computing
        slots = (self._slots.get(id(param)) for param in params)
        return [slot.param_dtype if slot and computing else None for slot in slots]

    def prepare(self, params: Sequence[Tensor]) -> Any:
        self._job.check_open()
        if autograd.in_backward():
            self._settle_grads()  # before the host pushes
        self._before_use(self._held(params))
        return self._job.step, self._job.version

    def pushed(self, params: Sequence[Tensor]) -> None:
        for slot in self._held(params):
            self._on_grad(slot)
            self._served[slot].pushed_there()

    def write(self, param: Tensor, value: Tensor) -> None:
        (slot,) = self._held([param])
        self._before_use([slot])
        with torch.no_grad():
            slot.store.write(slot, value)

    def _held(self, params: Sequence[Tensor]) -> list[Slot]:
        slots = (self._slots.get(id(param)) for param in params)
        return [slot for slot in slots if slot and getattr(slot.placement, "module", None)]
