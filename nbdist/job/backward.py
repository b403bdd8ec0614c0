"""Hands each gradient to its store, and has the trainers finish a backward together."""

from __future__ import annotations

import threading
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nbdist._torch import autograd
from nbdist.sharding import coordinator, parameter
from nbdist.sharding.store import Slot

if TYPE_CHECKING:
    from nbdist.job.job import Job


class Backward:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.sync = True
        """False under `Job.no_sync`."""
        self.lock = threading.RLock()
        """Autograd runs hooks on one thread per device."""
        self._used = 0
        self._running = self._deferred = False
        self._handles: list[Any] = []
        coordinator.offer(job.uid, "reduce", self._serve)

    def install(self) -> None:
        """Hook every parameter, frozen ones too: they may be thawed later."""
        for slot in self._job.slots:
            param = slot.param
            if param.is_floating_point() or param.is_complex():
                trainable = param.requires_grad
                hook = partial(self._on_grad, slot)
                param.requires_grad_(True)
                self._handles.append(param.register_post_accumulate_grad_hook(hook))
                param.requires_grad_(trainable)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def arrived(self, slot: Slot) -> None:
        """Note that the running backward has a gradient for ``slot``, before it is stored."""
        if not self._running:
            self._running = True
            self._job.gradients.settle()
            self._drop_cleared()
            autograd.after_backward(self._end)
        self._used |= 1 << slot.index

    def catch_up(self) -> None:
        """Reduce the gradients that `no_sync` has left on this trainer."""
        if self._deferred and not autograd.in_backward():
            self._drop_cleared()
            self._finish()

    def forget_failed(self) -> None:
        """Outside backward: if the last one raised and the user went on, drop what it sent."""
        if self._running:
            self._running, self._deferred = False, True
            self._job.mesh_store.reducer.drop_flights()
            self._drop_untaken()

    def reset(self) -> None:
        self._used, self._running, self._deferred = 0, False, False
        self._drop_untaken()

    def _drop_untaken(self) -> None:
        """Backward may have stopped before a gradient's hook, where ``zero_grad`` can't see it."""
        for slot in self._job.intercepted:
            parameter.take_grad(slot.param)

    def _on_grad(self, slot: Slot, param: Tensor) -> None:
        with self.lock:
            if isinstance(param, parameter.Intercepted):
                if (grad := parameter.take_grad(param)) is not None:
                    self.arrived(slot)
                    slot.store.add_grad(slot, grad, self.sync)
            elif param.grad is not None:
                self.arrived(slot)
                self._job.mesh_store.reducer.add_own(slot, None, self.sync)

    def _end(self) -> None:
        self._running = False
        self._job.forward.graphs_used()
        if self.sync:
            self._finish()
        else:
            self._deferred = True

    def _finish(self) -> None:
        job = self._job
        report = self._report()
        if job.lockstep:
            what = f"reducing the gradients of job {job.name!r}"
            coordinator.ask(
                job.uid, "reduce", priority=coordinator.Priority.REDUCE, what=what, note=report
            )
        else:
            self._deliver(report[0])

    def _drop_cleared(self) -> None:
        """``zero_grad`` may have come after a backward under `no_sync`."""
        for slot in self._job.slots if self._deferred else ():
            if self._used >> slot.index & 1 and not slot.store.has_grad(slot):
                self._used ^= 1 << slot.index

    def _report(self) -> list[Any]:
        job = self._job
        for store in job.stores:
            store.flush_grads()
        return [self._used, job.buffers.signature(), job.mesh_store.reducer.report()]

    @torch.no_grad()
    def _serve(self, request: coordinator.Request) -> None:
        """A trainer that ran no backward takes part with no gradients."""
        job = self._job
        job.gradients.settle()
        reports = request.notes or coordinator.everyone().share_object(self._report(), "reducing")
        masks, signatures, details = zip(*reports, strict=True)
        used = 0
        for mask in masks:
            used |= mask
        job.mesh_store.reducer.finish(used, details)
        self._deliver(used)
        if len(set(signatures)) == 1:
            job.buffers.broadcast("backward")

    def _deliver(self, used: int) -> None:
        job = self._job
        self._used, self._deferred = 0, False
        for store in job.stores:
            if store is not job.mesh_store:
                store.finish_grads([slot for slot in store.slots if used >> slot.index & 1])
