"""Hands each gradient to its store, and has the trainers finish a backward together."""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nbdist._torch import autograd
from nbdist._torch.tensors import HookBracket
from nbdist.job import graphs
from nbdist.job.buffers import Buffers
from nbdist.sharding import coordinator, parameter
from nbdist.sharding.coordinator import Priority, Request, Service
from nbdist.sharding.gradient import Gradients
from nbdist.sharding.mesh_store import MeshStore
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot


class Backward:
    def __init__(self, state: JobState, mesh_store: MeshStore, buffers: Buffers) -> None:
        self._state, self._mesh_store, self._buffers = state, mesh_store, buffers
        self.gradients = Gradients(lambda: self._deferred, self.reduce_deferred)
        self._lock = coordinator.lock()
        self._used = 0
        """A bit for each slot that has had a gradient since the last reduction."""
        self._running = self._deferred = False
        self._brackets: list[HookBracket] = []
        self._awaited = False
        """Whether a forward has trained since the last backward, after which DDP syncs buffers."""
        self._sync_buffers = Service(state.uid, self._serve_buffers, Priority.RESULT)
        self._sync_edits = Service(state.uid, self._serve_edits, Priority.VALUE)
        self._edits_meet = True
        """False once some trainers have set buffers without the rest, who were waited for."""
        self._reduce = Service(state.uid, self._serve, Priority.REDUCE)

    def install(self) -> None:
        """Hook every parameter, frozen ones too: they may be thawed later.

        As under DDP, the user's hooks run first, whenever they were added.
        """
        self.remove()
        for slot in self._state.slots:
            if slot.param.is_floating_point() or slot.param.is_complex():
                self._brackets.append(bracket := HookBracket.of(slot.param))
                bracket.enclose(partial(self._before_hooks, slot), partial(self._on_grad, slot))

    def remove(self) -> None:
        while self._brackets:
            self._brackets.pop().enclose(None, None)

    def arrived(self, slot: Slot) -> None:
        """Note that the running backward has a gradient for ``slot``, before it is stored."""
        if not self._running:
            self._begin()
        self._used |= 1 << slot.index

    def add_joined(self, slot: Slot, grad: Tensor | None) -> None:
        """Take a tile's gradient from a partitioned program. None if the parameter will get it."""
        with self._lock:
            if grad is None:
                self.gradients.joined.indirect.add(slot)
                return
            self.arrived(slot)
            self._mesh_store.add_joined(slot, grad, self._state.sync)
            if not slot.intercepted:
                self.gradients.joined.add_plain(slot)

    def before_forward(self) -> None:
        """DDP also copies trainer0's buffers between two forwards that share a backward."""
        state = self._state
        trains = torch.is_grad_enabled() and state.model.training
        awaited, self._awaited = self._awaited, trains and state.sync
        if awaited and trains and state.lockstep and self._buffers.have_changed():
            if state.join is not None:
                state.join.sync_buffers()
            else:
                what = f"copying the buffers of job {state.name!r}"
                self._sync_buffers.request(what=what, note=self._buffers.signature())
        elif trains and self._edits_meet and state.join is None and self._buffers.were_set():
            what = f"copying the buffers of job {state.name!r}, which were set"
            self._sync_edits.request(what=what, note=self._buffers.signature())
        self._buffers.apply(compare=trains)

    def _serve_edits(self, request: Request) -> None:
        """Before a reduction, which the trainers that have set none may be waiting in."""
        self._edits_meet = request.notes is not None
        self._serve_buffers(request)

    def _serve_buffers(self, request: Request) -> None:
        """A trainer that is alone keeps its own, as one that calls DDP's ``module`` does."""
        if request.notes is not None and len(set(request.notes)) == 1:
            self._buffers.broadcast("forward")

    def reduce_deferred(self) -> None:
        """Reduce the gradients that `Job.no_sync` has left on this trainer."""
        if self._deferred and not autograd.in_backward():
            self._drop_cleared()
            self._finish()

    def forget_failed(self) -> None:
        """Outside backward: if the last one raised and the user went on, drop what it sent."""
        if self._running:
            self._running, self._deferred = False, True
            self._mesh_store.reducer.discard()
            coordinator.scheduler().leave_pass()
            self._drop_untaken()

    def reset(self) -> None:
        self._used, self._running, self._deferred = 0, False, False
        self._state.unsynced, self._awaited = 0, False
        self._drop_untaken()
        self.gradients.forget()
        self._buffers.forget_edits()

    def _drop_untaken(self) -> None:
        """Backward may have stopped before a gradient's hook, where ``zero_grad`` can't see it."""
        self.gradients.hooked.clear()
        for slot in self._state.intercepted:
            if isinstance(slot.param, parameter.Intercepted):
                parameter.take_grad(slot.param)

    def _begin(self) -> None:
        self._running = True
        self.gradients.settle()
        self._drop_cleared()
        autograd.after_backward(self._end)

    def _before_hooks(self, slot: Slot, param: Tensor) -> None:
        with self._lock:
            if slot.intercepted and (grad := parameter.take_grad(param)) is not None:
                if not self._running:
                    self._begin()
                self.gradients.begin_hooks(slot, grad)

    def _on_grad(self, slot: Slot, param: Tensor) -> None:
        """``param`` is not the slot's own if a move has rebound that since the forward."""
        with self._lock:
            if isinstance(slot.param, parameter.Intercepted):
                if (grad := self.gradients.take(slot, parameter.take_grad(param))) is not None:
                    self.arrived(slot)
                    slot.store.add_grad(slot, grad, self._state.sync)
                return
            if param is not slot.param and (grad := parameter.take_grad(param)) is not None:
                param, old = slot.param, slot.param.grad
                param.grad = grad if old is None else old.add_(grad)
            if param.grad is not None:
                self.arrived(slot)
                self._mesh_store.add_grad(slot, None, self._state.sync)
                if slot in self.gradients.joined.indirect:
                    self.gradients.joined.add_plain(slot)

    def _end(self) -> None:
        self._running = self._awaited = False
        graphs.forget(self._state.uid)
        if self._state.sync:
            self._finish()
        else:
            self._deferred = True
            self._state.unsynced += 1
            coordinator.scheduler().ended(self._state.uid, "backward")
            self._refresh_own()

    def _finish(self) -> None:
        if self._state.lockstep:
            what = f"reducing the gradients of job {self._state.name!r}"
            self._reduce.request(what=what, note=self._report())
        else:
            self.gradients.joined.clear()
            self._flush()
            self._deliver(self._used)
            self._refresh(slot.index for slot in self.gradients.kept())

    def _refresh_own(self) -> None:
        """Give the aliases that code keeps this trainer's own gradients, where it has those."""
        self.gradients.outdate()
        mesh = self._mesh_store.mesh
        split, stale = mesh.count(mesh.model) > 1, []
        for slot in self.gradients.kept():
            if split or getattr(slot.placement, "module", None) is not None:
                stale.append(slot)
            else:
                self.gradients.refresh(slot, slot.store.own_grad(slot))
        if split and self._state.unsynced == 1:
            shared = self._mesh_store.reducer.shared_grads
            stale += self.gradients.joined.aliased(self._state.slots, shared)
        if stale:
            warnings.warn(
                f"Your code keeps the .data or a view of {stale[0].name}.grad. Under no_sync() "
                "that does not hold this trainer's own gradient, as it would under DDP. Read it "
                "only after a backward() outside no_sync().",
                stacklevel=1,
            )

    def _refresh(self, kept: Iterable[int]) -> None:
        """*Together*, in lockstep. ``kept`` are the slots whose gradient any trainer keeps."""
        self.gradients.outdate()
        for slot in map(self._state.slots.__getitem__, sorted(set(kept))):
            if slot.store is self._mesh_store or slot in self.gradients.kept():
                self.gradients.refresh(slot, slot.store.read_grad(slot))

    def _drop_cleared(self) -> None:
        """``zero_grad`` may have come after a backward under `Job.no_sync`."""
        for slot in self._state.slots if self._deferred else ():
            if self._used >> slot.index & 1 and not slot.store.has_grad(slot):
                self._used ^= 1 << slot.index

    def _flush(self) -> None:
        for store in self._state.stores:
            store.flush_grads()

    def _report(self) -> tuple[Any, ...]:
        self.gradients.settle()
        self.gradients.joined.clear()
        self._flush()
        store, kept = self._mesh_store, [slot.index for slot in self.gradients.kept()]
        buffers = self._buffers.signature(), self._buffers.report_edits()
        return self._used, *buffers, store.reducer.leftovers(), store.writes.report(), kept

    @torch.no_grad()
    def _serve(self, request: Request) -> None:
        """A trainer that ran no backward takes part with no gradients."""
        reports = request.notes or coordinator.everyone().share_object(self._report(), "reducing")
        masks, signatures, edits, leftovers, writes, kept = zip(*reports, strict=True)
        used = 0
        for mask in masks:
            used |= mask
        self._mesh_store.writes.confirm(writes)
        self._mesh_store.writes.average_grads(used)
        if self._state.join is not None:
            self._state.join.reducing(used)
        self._mesh_store.reducer.finish(used, leftovers)
        self._deliver(used)
        if len(set(signatures)) == 1 and self._state.join is None:
            self._buffers.broadcast("backward")
        if any(kept):
            self._refresh(index for own in kept for index in own)
        self._buffers.check_edits(edits[0])

    def _deliver(self, used: int) -> None:
        self._used, self._deferred, self._state.unsynced = 0, False, 0
        self._state.reductions += 1
        for store in self._state.stores:
            if store is not self._mesh_store:
                store.finish_grads([slot for slot in store.slots if used >> slot.index & 1])
