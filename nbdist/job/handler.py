"""Connects an intercepted parameter, and its entry in the optimizer's state, to its store."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from nbdist._torch import dynamo
from nbdist.job import compiling
from nbdist.job.lazy_entries import LazyEntries
from nbdist.sharding import parameter, views
from nbdist.sharding.gradient import Gradients
from nbdist.sharding.precision import CastOf, overwritten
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
    lazy_entries: LazyEntries
    slot: Slot

    def whole(self) -> Tensor:
        state, slot, store = self.state, self.slot, self.slot.store
        state.check_open()
        if callback := dynamo.get_callback():
            compiling.warn_of_graph_break(slot, callback)
        if self.cast_dtype():
            return self._cast()
        watch = state.phase is None
        if (kept := self.unsharded.get(slot, watch)) is not None:
            store.reread(slot)
            return kept
        on_mesh = store is state.stores[0]
        return self.unsharded.load(slot, store.read, self._write, on_mesh, watch)

    def data(self) -> Tensor:
        if self.state.closed:
            with torch.inference_mode():  # a write to this copy would be lost, so it must raise
                return self.state.kept(self.slot).value
        value = self.whole()
        if self.in_pass():
            del value  # or it would count as a graph's
            self.unsharded.privatise(self._key)
            value = self.whole()
            views.mark(value, value, self)
        return value

    def state_dict_entry(self) -> Tensor:
        slot = self.slot
        if self.state.closed:
            return self.state.kept(slot).value
        if self.in_pass() or self.unsharded.pinned or slot.info.kind == "table":
            return self.data()
        if slot.param.requires_grad:
            return self._read_alone()
        self.state.check_open()
        return self.lazy_entries.make(slot, self._read_alone, slot.store is self.state.stores[0])

    def _read_alone(self) -> Tensor:
        """As `whole`, but the rest of its bucket stays where it is."""
        slot = self.slot
        if not isinstance(slot.param, parameter.Intercepted):
            return slot.param.detach()
        self.state.check_open()
        if (kept := self.unsharded.get(slot, watch=True)) is not None:
            return kept
        return self.unsharded.load(slot, slot.store.read_once, self._write, watch=True)

    def in_pass(self) -> bool:
        return self.state.phase is not None

    def note_view(self, view: Tensor) -> None:
        self.unsharded.note_view(self._key, view)

    def watch(self) -> None:
        self.unsharded.watch(self._key)

    def keep(self, value: Tensor) -> None:
        """Under DDP ``value`` would be the parameter's memory."""
        self.unsharded.keep(self.slot, value, self._write)

    @property
    def _key(self) -> Slot | CastOf:
        return CastOf(self.slot) if self.cast_dtype() else self.slot

    def cast_dtype(self) -> torch.dtype | None:
        """The dtype that a read gives now, if that is not the stored one."""
        dtype = self.slot.param_dtype
        return dtype if dtype and self.state.computing else None

    def forget_cast(self) -> None:
        self.slot.store.forget_cast(self.slot)

    def _cast(self) -> Tensor:
        slot, store, key = self.slot, self.slot.store, CastOf(self.slot)
        if (kept := self.unsharded.get(key)) is not None:
            store.reread(slot, cast=True)
            return kept
        return self.unsharded.load(key, self._read_cast, self._write, store is self.state.stores[0])

    def _read_cast(self, key: CastOf) -> Tensor:
        """Inside `Job.gathered` this trainer may be alone, but it has the whole."""
        slot = self.slot
        whole = self.unsharded.get(slot) if self.unsharded.pinned else None
        return slot.store.read_cast(slot) if whole is None else whole.to(slot.param_dtype)

    def _write(self, key: Slot | CastOf, value: Tensor) -> None:
        """One of the slot's two copies has changed, so the other is out of date."""
        slot, unsharded = self.slot, self.unsharded
        if key is slot:
            unsharded.discard(CastOf(slot))
        elif unsharded.pinned and (whole := unsharded.get(slot)) is not None:
            whole.copy_(overwritten(slot, whole, value))
        else:
            unsharded.expire(slot)
        slot.store.write(slot, value)

    def assign(self, value: Tensor) -> None:
        slot, param = self.slot, self.slot.param
        self.state.check_open()
        if (value.dtype, value.device) != (param.dtype, param.device):
            raise RuntimeError(
                f"{slot.name} is distributed, so its dtype and device are fixed. Convert the "
                "model before nbdist.distribute(), or after job.close()."
            )
        resized = value.shape != param.shape
        if resized and (self.in_pass() or slot.info.kind == "table" or param.grad is not None):
            raise RuntimeError(
                f"{slot.name} is distributed, so its shape can change only between steps, after "
                "optimizer.zero_grad()."
            )
        value = views.plain(value.detach())
        self.unsharded.discard(slot)
        self.unsharded.discard(CastOf(slot))
        if resized:  # the next step or training forward takes it in again
            parameter.fill(slot, value, None)
            return
        with torch.no_grad():
            slot.store.write(slot, value)
        if value.dtype is slot.dtype:
            self.keep(value)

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
        if self.state.closed:
            return self.data() if parameter.name_of(func) == "detach" else NotImplemented
        if self.slot.info.kind == "dense":
            return NotImplemented
        return self.slot.store.intercept(self.slot, func, args, kwargs)


class HeldState:
    """Stands in ``optimizer.state`` for state that is in shards or on a server.

    It is no `Mapping`, so that frameworks which move every tensor of the state pass it by.
    """

    def __init__(self, state: JobState, slot: Slot) -> None:
        self._state, self.slot = state, slot

    def whole(self) -> dict[str, Any]:
        if self._state.closed:
            return self._state.kept(self.slot, with_state=True).state
        return self.slot.store.read_state(self.slot)

    def _refuse(self, *args: Any) -> NoReturn:
        raise RuntimeError(
            f"The optimizer state of {self.slot.name} is not on this trainer. Read it whole with "
            "optimizer.state_dict() and change it with optimizer.load_state_dict(), or use "
            "job.save() and job.load()."
        )

    __getitem__ = __setitem__ = __len__ = __iter__ = __contains__ = _refuse
    get = items = keys = values = _refuse

    def __repr__(self) -> str:
        return f"<state of {self.slot.name}: see optimizer.state_dict()>"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.whole(),)
