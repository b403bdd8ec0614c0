"""Aliases that user code keeps, such as ``p.data``, follow their tensors through steps and moves.

This costs a gather of each such tensor after each step, and nothing if code keeps none.
"""

import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nbdist._torch import autograd, tensors
from nbdist.job.kept_state import StateCopies
from nbdist.plan import PlanError
from nbdist.sharding.coordinator import Priority, Request, Service
from nbdist.sharding.gradient import Gradients
from nbdist.sharding.mesh_store import MeshStore
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot
from nbdist.sharding.unsharded import UnshardedCache

_WORTH_A_WARNING = 16 << 20
"""Bytes that are gathered in each step."""
_PATIENCE = 3
"""Steps."""


class _Moving(NamedTuple):
    slots: Collection[Slot]
    loading: bool
    fresh: set[Slot]
    """Those whose value changes on some trainer."""
    values: dict[Slot, Tensor]
    grads: dict[Slot, Callable[[], Tensor | None]]


class KeptAliases:
    def __init__(
        self,
        state: JobState,
        mesh_store: MeshStore,
        unsharded: UnshardedCache,
        gradients: Gradients,
    ) -> None:
        self._state, self._mesh_store, self._unsharded = state, mesh_store, unsharded
        self._gradients = gradients
        self.optimizer_state = StateCopies(state)
        self._due = False
        self._costly_steps = 0
        self._wait = Service(state.uid, self._serve_wait, Priority.RESULT)

    def check(self) -> None:
        """Before a step's vote. Under DDP two parameters in one memory would both update it."""
        kept, shards = self._kept(), self._mesh_store.shards
        following = [*(slot for slot in kept if slot.trained), *self.optimizer_state.aliased()]
        self._mesh_store.writes.keeps = any(slot in shards for slot in following)
        if not kept:
            return
        plain = {s: s.param for s in self._state.slots if not s.intercepted and s.param.numel()}
        owners: dict[tuple[torch.device, int], Slot] = {}
        for slot, tensor in (plain | kept).items():
            other = owners.setdefault((tensor.device, tensor.data_ptr()), slot)
            if other is not slot and slot in kept and (slot.trained or other.trained):
                raise RuntimeError(
                    f"{slot.name} shares its .data with {other.name}, but it is sharded or on a "
                    "server. Tie the two by making them one nn.Parameter, or assign a clone."
                )

    def outdate(self, slots: Collection[Slot]) -> None:
        """An optimizer is about to update these slots, on all trainers."""
        if kept := self._kept():
            self._unsharded.outdate(slot for slot in slots if slot in kept and slot.trained)
        self.optimizer_state.expire(slots)
        self._due = self._mesh_store.writes.kept_anywhere

    def refresh(self, everyone: bool = False) -> None:
        """*Together.* Trainers that keep nothing wait here, to serve those that do."""
        due, self._due = self._due or (everyone and bool(self._mesh_store.shards)), False
        outdated = sorted(self._unsharded.outdated(), key=lambda slot: slot.index)
        for slot in outdated:
            with torch.inference_mode(False), torch.no_grad():
                self._unsharded.refresh(slot, slot.store.read(slot))
        self.optimizer_state.refresh()
        if due:
            self._wait.request(what=f"refreshing kept tensors of job {self._state.name!r}")
            self._mesh_store.gatherer.free_all()  # or those that served would next gather alone
        self._count(outdated)

    def check_move(self, changing: Collection[Slot]) -> None:
        """These slots become intercepted or stop being so, and get a new autograd node."""
        for slot in changing:
            with autograd.unintercepted():
                held = tensors.has_held_accumulator(slot.param)
            if held:
                raise PlanError(
                    f"Your code holds the AccumulateGrad node of {slot.name}, whose hooks would "
                    "not survive this move. Drop it and register them again afterwards, or use "
                    "the parameter's register_hook() or register_post_accumulate_grad_hook()."
                )

    def aliased(self, slots: Collection[Slot]) -> list[Slot]:
        """The plain ones whose memory code shares. Ask before staging, whose sends hold it too."""
        plain = [slot for slot in slots if not slot.intercepted and slot.info.kind != "table"]
        with autograd.unintercepted():
            return [slot for slot in plain if autograd.is_aliased(slot.param)]

    def before_move(self, slots: Collection[Slot], aliased: list[Slot], loading: bool) -> _Moving:
        """If ``loading``, the slots get new values."""
        plain = [slot for slot in slots if not slot.intercepted and slot.info.kind != "table"]
        every = (slot.param.grad for slot in self._state.slots if not slot.intercepted)
        dense = [grad for grad in every if grad is not None and not grad.is_sparse]
        shared = self._mesh_store.reducer.shared_grads(dense) if plain else set()
        return _Moving(
            slots,
            loading,
            {slot for slot in slots if loading or slot.placement is None},
            {slot: slot.param.data for slot in aliased},
            {slot: _held_grad(slot.param.grad, shared) for slot in plain},
        )

    def after_move(self, moving: _Moving) -> None:
        while moving.values:
            slot, value = moving.values.popitem()
            if slot.intercepted and autograd.is_aliased(value):
                slot.param._nbdist_handler.keep(value)  # type: ignore[attr-defined]
            del value
        self._unsharded.sweep()
        for slot, alias in self._kept().items():
            if not slot.intercepted:
                self._unsharded.refresh(slot, slot.param.data)
                self._unsharded.discard(slot)
                slot.param.data = alias
            elif slot in moving.fresh:
                self._unsharded.outdate([slot])
        held = ((slot, get()) for slot, get in moving.grads.items())
        self._gradients.moved({slot: grad for slot, grad in held if grad is not None})
        self.optimizer_state.moved(moving.slots, moving.loading)

    def _kept(self) -> dict[Slot, Tensor]:
        return {key: one for key, one in self._unsharded.kept().items() if isinstance(key, Slot)}

    def _count(self, refreshed: Sequence[Slot]) -> None:
        size = sum(slot.info.nbytes for slot in refreshed)
        self._costly_steps = self._costly_steps + 1 if size >= _WORTH_A_WARNING else 0
        if self._costly_steps == _PATIENCE:
            warnings.warn(
                f"Your code keeps the .data, a view or the state_dict() entry of "
                f"{refreshed[0].name} and {len(refreshed) - 1} more. As under DDP these follow "
                f"the weights, so {size >> 20} MiB are gathered after each step. Delete them, or "
                "keep clones if you want the old values.",
                stacklevel=1,
            )

    def _serve_wait(self, request: Request) -> None:
        """Every gather is more urgent than this."""


def _held_grad(grad: Tensor | None, shared: set[int]) -> Callable[[], Tensor | None]:
    """A function that gives this gradient after the move, if user code holds it."""
    if grad is None or grad.is_sparse:
        return lambda: None
    return (lambda: grad) if tensors.storage_users(grad)[0] in shared else weakref.ref(grad)
