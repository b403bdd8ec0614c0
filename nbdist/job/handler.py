"""Connects an intercepted parameter, and its entry in the optimizer's state, to the job."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from nbdist.sharding.store import Slot

if TYPE_CHECKING:
    from nbdist.job.job import Job


@dataclass(frozen=True)
class SlotHandler:
    job: Job
    slot: Slot

    def whole(self) -> Tensor:
        job, slot = self.job, self.slot
        job.check_open()
        return job.unsharded.lend(
            slot,
            lambda: slot.store.read(slot),
            lambda value: slot.store.write(slot, value),
            transient=slot.store is job.mesh_store,
            watch=job.forward.phase is None,
        )

    def assign(self, value: Tensor) -> None:
        job, slot, param = self.job, self.slot, self.slot.param
        job.check_open()
        if (value.shape, value.dtype, value.device) != (param.shape, param.dtype, param.device):
            raise RuntimeError(
                f"{slot.name} is distributed, so its shape, dtype and device are fixed. Convert "
                "the model before nbdist.distribute(), or after job.close()."
            )
        value = value.detach()
        job.unsharded.cancel(slot)
        with torch.no_grad():
            slot.store.write(slot, value)

    def get_grad(self) -> Tensor | None:
        return None if self.job.closed else self.job.gradients.get(self.slot)

    def set_grad(self, grad: Tensor | None) -> None:
        self.job.check_open()
        self.job.gradients.assign(self.slot, grad)

    def check_in_graph(self) -> None:
        if self.job.forward.executor is not None and not self.job.unsharded.pinned:
            raise RuntimeError(
                f"Under a model axis, autograd can't be asked for the gradient of {self.slot.name} "
                "alone. Call loss.backward() and read .grad, or run the forward and this call "
                "inside job.gathered()."
            )

    def intercept(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self.slot.info.kind == "dense" or self.job.closed:
            return NotImplemented
        return self.slot.store.intercept(self.slot, func, args, kwargs)


class HeldState(Mapping[str, Any]):
    """Stands in ``optimizer.state`` for state that is in shards or on a server."""

    def __init__(self, job: Job, slot: Slot) -> None:
        self._job, self._slot = job, slot

    def whole(self) -> dict[str, Any]:
        self._job.check_open()
        return self._slot.store.read_state(self._slot)

    def _refuse(self, *args: Any) -> NoReturn:
        raise RuntimeError(
            f"The optimizer state of {self._slot.name} is not on this trainer. Read it whole with "
            "optimizer.state_dict() and change it with optimizer.load_state_dict(), or use "
            "job.save() and job.load()."
        )

    __getitem__ = __setitem__ = __len__ = _refuse

    def __iter__(self) -> Iterator[str]:
        self._refuse()

    def __repr__(self) -> str:
        return f"<state of {self._slot.name}: see optimizer.state_dict()>"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.whole(),)
