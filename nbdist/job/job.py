"""A model and its optimizer, distributed under a plan."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from nbdist import comm
from nbdist.job import checks, completing, moves
from nbdist.job.backward import Backward
from nbdist.job.buffers import Buffers
from nbdist.job.forward import Forward
from nbdist.job.log import Log
from nbdist.job.step import Stepper
from nbdist.job.survey import Survey, Target, survey, target
from nbdist.plan import JobInfo, Layout, Placement, Plan, PlanError, Resolved
from nbdist.sharding import coordinator, parameter
from nbdist.sharding.agreement import Agreement
from nbdist.sharding.gradient import Gradients
from nbdist.sharding.mesh_store import MeshStore
from nbdist.sharding.store import ParamGroup, Slot, Store
from nbdist.sharding.unsharded import UnshardedCache


class Job:
    """What `nbdist.distribute` returns. Training itself needs none of its methods.

    Call `apply`, `gathered`, `save`, `load` and `close` on every trainer.
    """

    def __init__(
        self, name: str, uid: str, found: Survey, optimizer: Any, first: Target, example: Any
    ) -> None:
        self.name, self.uid = name, uid
        self.model, self.optimizer, self.reach = found.model, optimizer, found.reach
        self.step = 0
        """How many optimizer steps this trainer has taken."""
        self.version = 0
        self.target = first
        self.closed: str | None = None
        """Why the job has ended, if it has."""
        self.info: JobInfo | None = None
        """The plan in force as plain data, which other threads may read."""
        self.mesh_store = MeshStore(self)
        self._stores: dict[str, Store] = {"mesh": self.mesh_store}
        parts = zip(found.infos, found.params, found.owners, strict=True)
        self.slots = [Slot(i, *part, self.mesh_store) for i, part in enumerate(parts)]
        self.mesh_store.slots = list(self.slots)
        self.intercepted: list[Slot] = []
        self.on_rest: list[Callable[[], None]] = []
        """Called once a step is wholly over: at the next forward, or the end of the cell."""
        self.agreement, self.unsharded, self.curves = Agreement(), UnshardedCache(), Log()
        self.buffers = Buffers(self.model)
        self.gradients = Gradients(self)
        self.backward = Backward(self)
        self.forward = Forward(self, example)
        self.stepper = Stepper(self) if optimizer is not None else None
        self._stop_metering = comm.meter.memory_source(self._memory)
        comm.meter.jobs.add(uid)

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"step {self.step}, {self.plan!r}"
        return f"<Job {self.name!r}: {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("A Job stays on its trainer. Pull its model, or job.state_dict().")

    @property
    def plan(self) -> Plan:
        """The plan in force. It holds only the pins."""
        return self.resolved.plan

    @property
    def placements(self) -> dict[str, Any]:
        """Where each parameter is, pinned or inferred, in the form that a plan uses."""
        return {name: placement.spec for name, placement in self.target.placements.items()}

    def apply(self, plan: Plan | None) -> None:
        """Move to ``plan``, with gradients and optimizer state. A refused plan changes nothing."""
        self.check_open()
        if self.forward.phase or self.unsharded.pinned:
            raise PlanError("A plan can't change inside forward, backward or job.gathered().")
        found = survey(self.model, self.optimizer, self.reach)
        if list(map(id, found.params)) != [id(slot.param) for slot in self.slots]:
            raise PlanError(
                "The model's parameters have changed since nbdist.distribute(). Call that again."
            )
        moves.quiesce(self)
        new = target(found, plan, comm.world().workers, None)
        digest = zlib.crc32(new.resolved.plan.to_json().encode())
        if len(set(coordinator.together(f"job.apply() of job {self.name!r}", digest))) > 1:
            raise PlanError("The trainers were given different plans. Give each the same one.")
        if new.resolved.mesh.count(new.resolved.mesh.model) > 1:
            new = completing.complete(found, plan, completing.choose_example(self.forward.example))
        checks.check(found, self.optimizer, new)
        self.place(found, new)

    def log(self, **values: Any) -> None:
        """Record numbers, such as ``loss=loss``, against the current step for the live plots."""
        self.curves.add(self.step, values)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> Tensor:
        """Clip by the norm of all of the model's gradients, and return that norm."""
        self.check_open()
        params = [slot.param for slot in self.slots]
        return nn.utils.clip_grad_norm_(params, max_norm, norm_type, error_if_nonfinite)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of a backward in here stay on this trainer until the next one outside."""
        before, self.backward.sync = self.backward.sync, False
        try:
            yield
        finally:
            self.backward.sync = before

    def state_dict(self) -> dict[str, Any]:
        """Copies of the whole tensors on the CPU, under their original names."""
        self.check_open()
        self.refresh()
        state = self.model.state_dict(keep_vars=True)
        copies: dict[int, Tensor] = {}
        for name, value in state.items():
            if isinstance(value, Tensor):
                if id(value) not in copies:
                    copies[id(value)] = value.detach().to("cpu", copy=True)
                state[name] = copies[id(value)]
        return state

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Hold every parameter whole, so that one trainer may use the model alone."""
        self.check_open()
        self.refresh()
        self.unsharded.pinned += 1
        try:
            for slot in self.intercepted:
                if slot.info.kind != "table":
                    slot.param.detach()
            if self.lockstep:
                coordinator.together(f"job.gathered() of job {self.name!r}")
            yield
        finally:
            self.unsharded.pinned -= 1
        self.unsharded.write_back()
        self.unsharded.sweep()

    def staleness(self) -> dict[str, dict[int, int]]:
        """Per parameter, this trainer's async pushes counted by how many updates they missed."""
        served: Any = self._store("served")
        return served.staleness()

    def save(self, folder: Any, extra: Any = None) -> None:
        """Write a checkpoint. ``extra`` maps names to further objects, such as a scheduler."""
        _checkpoints().save(self, folder, extra)

    def load(self, folder: Any, extra: Any = None, *, weights_only: bool = False) -> Any:
        """Load a checkpoint that was saved under any plan. A failure leaves the job as it was."""
        return _checkpoints().load(self, folder, extra, weights_only=weights_only)

    def autosave(self, folder: Any, every: int, extra: Any = None, *, resume: bool = True) -> Any:
        """Save every so many steps, after resuming from ``folder`` if it holds a checkpoint."""
        return _checkpoints().autosave(self, folder, every, extra, resume=resume)

    def close(self) -> None:
        """End the job and free its server state. Model and optimizer are whole and plain again."""
        if self.closed:
            return
        self.rest()
        moves.quiesce(self)
        dense = [slot for slot in self.intercepted if slot.info.kind != "table"]
        for slot in self.intercepted:
            if slot.info.kind == "table":
                slot.store.localize(slot)
        whole: dict[str, Placement] = {s.name: Layout.replicated(s.param.dim()) for s in dense}
        plain = Resolved(Plan(), self.resolved.mesh, {}, {}, {})

        def finish() -> None:
            self.end("it was closed")
            self.detach()

        moves.move(self, Target(plain, self.target.placements | whole), dense, finish)

    # What follows is for the parts of the job, and for its stores.

    @property
    def resolved(self) -> Resolved:
        return self.target.resolved

    @property
    def stores(self) -> list[Store]:
        return list(self._stores.values())

    @property
    def lockstep(self) -> bool:
        return any(store.lockstep for store in self._stores.values())

    def groups(self) -> list[ParamGroup]:
        return self.stepper.groups() if self.stepper else []

    def is_intercepted(self, slot: Slot) -> bool:
        return slot.store is not self.mesh_store or not self.mesh_store.is_plain(slot)

    def store_for(self, slot: Slot, placement: Placement) -> Store:
        if isinstance(placement, Layout):
            return self.mesh_store
        return self._store("table" if slot.info.kind == "table" else "served")

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError(
                f"This model belongs to job {self.name!r}, which has ended: {self.closed}."
            )

    def place(self, found: Survey, new: Target) -> None:
        """*Together.* Put a checked plan in force."""

        def publish() -> None:
            if self.info is not None and self.info.plan != self.plan:
                comm.meter.set_step(self.step)
                comm.meter.mark(_summary(self.info, new))
            self.info = JobInfo(
                self.name,
                self.step,
                self.plan,
                self.version,
                self.step,
                found.infos,
                found.modules,
                comm.world().workers,
                dict(new.placements),
                {name: new.why(name) for name in new.placements},
                self.uid,
            )

        if new.resolved.run:
            self._store("served")
        moves.move(self, new, self.slots, publish)
        comm.memory.take_stock()

    def set_step(self, step: int) -> None:
        self.step = step
        comm.meter.set_step(step)

    def rest(self) -> None:
        for callback in list(self.on_rest):
            callback()

    def refresh(self) -> None:
        """Hand in what user code has changed, and drop copies that servers may have outrun."""
        if not self.unsharded.pinned:
            self.unsharded.end_all()
        for store in self.stores:
            store.settle()

    def end(self, reason: str) -> None:
        """Free all that the job holds, without its peers. Using the model then raises."""
        if self.closed:
            return
        self.closed = reason
        self.forward.stop_executor()
        self.unsharded.cancel_all()
        self.gradients.forget()
        for store in self.stores:
            store.abandon()
            for slot in store.slots:
                store.release(slot)
            store.close()
        coordinator.withdraw(self.uid)
        self.backward.remove()
        self._stop_metering()
        comm.meter.jobs.discard(self.uid)

    def detach(self) -> None:
        """After `end`: leave the model and the optimizer to themselves."""
        self.forward.remove()
        if self.stepper:
            self.stepper.remove()
        for slot in self.intercepted:
            if slot.info.kind == "table":
                empty = torch.empty(0, dtype=slot.param.dtype, device=slot.param.device)
                parameter.fill(slot, empty, None)
                if self.optimizer:
                    self.optimizer.state.pop(slot.param, None)

    def _store(self, kind: str) -> Store:
        """Most jobs need no servers, so their stores are loaded on first use."""
        if kind not in self._stores:
            if kind == "table":
                from nbdist.job.tables import TableStore

                self._stores[kind] = TableStore(self)
            else:
                from nbdist.job.served import ServedStore

                self._stores[kind] = ServedStore(self)
        return self._stores[kind]

    def _memory(self) -> dict[tuple[Any, str], int]:
        total: dict[tuple[Any, str], int] = {}
        for store in self.stores:
            for key, size in store.memory().items():
                total[key] = total.get(key, 0) + size
        return total


def _summary(old: JobInfo, new: Target) -> str:
    """A few words on an edit, for the mark on a plot."""
    plan = new.resolved.plan
    if (plan.mesh or None) != (old.plan.mesh or None):
        return "mesh " + " × ".join(f"{axis}={size}" for axis, size in new.resolved.mesh.axes)
    if plan.ps_mode != old.plan.ps_mode:
        return f"{plan.ps_mode} mode"
    moved = [
        name for name, placement in new.placements.items() if placement != old.placements[name]
    ]
    if not moved:
        return "new plan"
    placement = new.placements[moved[0]]
    where = ", ".join(placement.axes) if isinstance(placement, Layout) else placement.spec
    more = f" +{len(moved) - 1}" if len(moved) > 1 else ""
    return f"{moved[0][-22:]}{more} → {where or 'replicated'}"


def _checkpoints() -> Any:
    """Distributed Checkpoint takes a second to import."""
    return import_module("nbdist.checkpoint")
