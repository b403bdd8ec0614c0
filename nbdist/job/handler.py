"""Connects an intercepted parameter, and its entry in the optimizer's state, to its store."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from nbdist.sharding.gradient import Gradients
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot
from nbdist.sharding.unsharded import UnshardedCache


@dataclass(frozen=True)
class SlotHandler:
    """The `ParameterHandler` of one slot."""

    state: JobState
    unsharded: UnshardedCache
    gradients: Gradients
    is_partitioned: Callable[[], bool]
    """Whether the model's forward runs split along a model axis."""
    slot: Slot

    def whole(self) -> Tensor:
        state, slot, store = self.state, self.slot, self.slot.store
        state.check_open()
        watch = state.phase is None
        if (kept := self.unsharded.get(slot, watch)) is not None:
            store.reread(slot)
            return kept
        on_mesh = store is state.stores[0]
        return self.unsharded.load(slot, store.read, store.write, on_mesh, watch)

    def assign(self, value: Tensor) -> None:
        slot, param = self.slot, self.slot.param
        self.state.check_open()
        if (value.shape, value.dtype, value.device) != (param.shape, param.dtype, param.device):
            raise RuntimeError(
                f"{slot.name} is distributed, so its shape, dtype and device are fixed. Convert "
                "the model before nbdist.distribute(), or after job.close()."
            )
        value = value.detach()
        self.unsharded.discard(slot)
        with torch.no_grad():
            slot.store.write(slot, value)

    def get_grad(self) -> Tensor | None:
        return None if self.state.closed else self.gradients.get(self.slot)

    def set_grad(self, grad: Tensor | None) -> None:
        self.state.check_open()
        self.gradients.assign(self.slot, grad)

    def check_in_graph(self) -> None:
        if self.is_partitioned() and not self.unsharded.pinned:
            raise RuntimeError(
                f"Under a model axis, autograd can't be asked for the gradient of {self.slot.name} "
                "alone. Call loss.backward() and read .grad, or run the forward and this call "
                "inside job.gathered()."
            )

    def intercept(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self.slot.info.kind == "dense" or self.state.closed:
            return NotImplemented
        return self.slot.store.intercept(self.slot, func, args, kwargs)


class HeldState(Mapping[str, Any]):
    """Stands in ``optimizer.state`` for state that is in shards or on a server."""

    def __init__(self, state: JobState, slot: Slot) -> None:
        self._state, self._slot = state, slot

    def whole(self) -> dict[str, Any]:
        self._state.check_open()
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
