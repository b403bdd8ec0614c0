"""A model and its optimizers, distributed under a plan."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from nbdist import comm
from nbdist._torch import dynamo
from nbdist.job import checks, completing
from nbdist.job.adoption import Adopter
from nbdist.job.backward import Backward
from nbdist.job.buffers import Buffers
from nbdist.job.compiling import Compilation
from nbdist.job.experts import Experts
from nbdist.job.forward import Forward
from nbdist.job.handler import SlotHandler
from nbdist.job.joining import Join
from nbdist.job.kept import KeptAliases
from nbdist.job.lazy_entries import LazyEntries
from nbdist.job.log import Log
from nbdist.job.model_axes import ModelAxes
from nbdist.job.moves import Mover
from nbdist.job.resume import salvage
from nbdist.job.resume.readiness import Readiness
from nbdist.job.step import Stepper
from nbdist.job.survey import Survey, Target, survey, target
from nbdist.plan import JobInfo, Layout, Placement, Plan, PlanError, Resolved
from nbdist.sharding import coordinator, parameter, precision
from nbdist.sharding.agreement import Agreement
from nbdist.sharding.mesh_store import MeshStore
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot, Store
from nbdist.sharding.unsharded import UnshardedCache

if TYPE_CHECKING:
    from nbdist.checkpoint import Checkpointer
    from nbdist.checkpoint.pretrained.loading import LoadingInfo


class Job:
    """What `nbdist.distribute` returns. Training itself needs none of its methods.

    Call `apply`, `gathered`, `save`, `save_pretrained`, `load` and `close` on every trainer.
    """

    def __init__(self, name: str, uid: str, found: Survey, first: Target, example: Any) -> None:
        self.name, self.model, self._reaches = name, found.model, found.reaches
        self.optimizers = tuple(found.reaches)
        self.on_detach: list[Callable[[], None]] = []
        """What undoes others' changes to the model, once it is left to itself."""
        self.info: JobInfo | None = None
        """The plan in force as plain data, which other threads may read."""
        self.loading_info: LoadingInfo | None = None
        """With ``weights=``, the ``missing_keys`` and ``unexpected_keys`` of the files."""
        self.state = state = JobState(
            name, uid, found.model, self.optimizers, plan=first.resolved.plan
        )
        state.index_optimizers()
        self.unsharded = unsharded = UnshardedCache()
        self.mesh_store = mesh_store = MeshStore(state, unsharded)
        self._stores: dict[str, Store] = {}
        parts = zip(found.infos, found.params, found.owners, strict=True)
        state.slots = [Slot(index, *part, mesh_store) for index, part in enumerate(parts)]
        state.stores, mesh_store.slots = [mesh_store], list(state.slots)

        self.agreement, self.curves, self.buffers = Agreement(), Log(), Buffers(found.model)
        self.readiness = Readiness(state, self.buffers)
        self.backward = Backward(state, mesh_store, self.buffers)
        self.gradients = self.backward.gradients
        self.compilation = Compilation(state)
        hooks: Any = self.backward.add_joined, lambda: self.apply(self.plan)
        self.model_axes = axes = ModelAxes(
            state, mesh_store, unsharded, self.compilation.scope, *hooks
        )
        self.experts = Experts(state, mesh_store, unsharded, axes.tile)
        self.kept = kept = KeptAliases(state, mesh_store, unsharded, self.gradients)
        around = self._prepare_forward, lambda: self.adopter.after_forward()
        self.forward = Forward(state, mesh_store, unsharded, axes, example, *around, self.detach)
        self.stepper = None
        if self.optimizers:
            hooks = self._prepare_step, self.forward.stepped
            self.stepper = Stepper(
                state, mesh_store, unsharded, self.agreement, kept, self._reaches, *hooks
            )
        self.lazy_entries = lazy = LazyEntries(uid)

        def handler_for(slot: Slot) -> SlotHandler:
            partitioned = partial(self._is_partitioned, slot)
            return SlotHandler(state, unsharded, self.gradients, partitioned, lazy, slot)

        callbacks = self._store_for, handler_for, self._quiesce, self._rehook
        self.mover = Mover(state, self.agreement, kept, first, *callbacks)
        self.adopter: Adopter = Adopter(
            state, self.mover, self.agreement, self.survey, self._apply, self._hook_members
        )
        self._metered = comm.meter.memory_source(self._memory)
        comm.meter.jobs.add(uid)

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"step {self.step}, {self.plan!r}"
        return f"<Job {self.name!r}: {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("A Job stays on its trainer. Pull its model, or job.state_dict().")

    @property
    def optimizer(self) -> Any:
        """The optimizer, or None. Several come as a list."""
        return list(self.optimizers) if self.optimizers[1:] else next(iter(self.optimizers), None)

    @property
    def step(self) -> int:
        """How many steps this trainer has taken. One ends when all optimizers have stepped."""
        return self.state.step

    @step.setter
    def step(self, step: int) -> None:
        self.state.set_step(step)

    @property
    def version(self) -> int:
        """How many plans have been put in force."""
        return self.state.version

    @property
    def closed(self) -> str | None:
        """Why the job has ended, if it has."""
        return self.state.closed

    @property
    def plan(self) -> Plan:
        """The plan in force. It holds only the pins."""
        return self.state.plan

    @property
    def placements(self) -> dict[str, Any]:
        """Where each parameter is, pinned or inferred, in the form that a plan uses."""
        return {name: placement.spec for name, placement in self.mover.target.placements.items()}

    @property
    def stage_of(self) -> dict[str, tuple[int, ...]]:
        """The stages that hold each parameter, for those that live on stages."""
        placed = self.mover.target.placements.items()
        return {name: one.stages for name, one in placed if isinstance(one, Layout) and one.stages}

    @property
    def tokens_per_expert(self) -> dict[str, list[int]]:
        """For each stack that is split by expert, all trainers' tokens in its latest call."""
        return dict(self.experts.loads)

    def apply(self, plan: Plan | None) -> None:
        """Move to ``plan``, with gradients and optimizer state. A refused plan changes nothing."""
        self.state.check_open()
        if self.state.phase or self.unsharded.pinned:
            raise PlanError("A plan can't change inside forward, backward or job.gathered().")
        self.mover.quiesce()
        self._apply(self.survey(), plan)

    def _apply(self, found: Survey, plan: Plan | None) -> None:
        new = target(found, plan, comm.world().workers, None)
        digest = zlib.crc32(new.resolved.plan.to_json().encode())
        if len(set(coordinator.together(f"job.apply() of job {self.name!r}", digest))) > 1:
            raise PlanError("The trainers were given different plans. Give each the same one.")
        if new.resolved.taped:
            new = completing.complete(found, plan, completing.choose_example(self.forward.example))
        checks.check(found, new)
        self.place(found, new)

    def log(self, **values: Any) -> None:
        """Record numbers, such as ``loss=loss``, against the current step for the live plots."""
        self.curves.add(self.step, values)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> Tensor:
        """Clip by the norm of all of the model's gradients, and return that norm."""
        self.state.check_open()
        params = [slot.param for slot in self.state.slots]
        return nn.utils.clip_grad_norm_(params, max_norm, norm_type, error_if_nonfinite)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of a backward in here stay on this trainer until the next one outside."""
        before, self.state.sync = self.state.sync, False
        try:
            yield
        finally:
            self.state.sync = before

    @contextmanager
    def join(self) -> Iterator[None]:
        """Inside, trainers may run out of batches at different steps, as under DDP's ``join``."""
        self.state.check_open()
        parts = self.mesh_store, self.unsharded, self.backward, self.stepper, self.buffers
        with Join(self.state, *parts).joining():
            yield

    def state_dict(self) -> dict[str, Any]:
        """Copies of the whole tensors on the CPU, under their original names.

        After a death it gives those that are kept, and warns of any that are lost.
        """
        if kept := salvage.of_ended(self.state):
            return kept.state_dict()
        self.state.check_open()
        self.refresh()
        with dynamo.originals(self.model):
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
        self.state.check_open()
        self.refresh()
        self.unsharded.pinned += 1
        try:
            for slot in self.state.intercepted:
                if slot.info.kind != "table":
                    slot.param.detach()
            if self.state.lockstep:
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
        if kept := salvage.of_ended(self.state):
            from nbdist.job.resume import saving

            saving.save(kept, folder, extra)
        else:
            self.checkpointer.save(folder, extra)

    def load(self, folder: Any, extra: Any = None, *, weights_only: bool = False) -> Any:
        """Load a checkpoint that was saved under any plan. A failure leaves the job as it was."""
        return self.checkpointer.load(folder, extra, weights_only=weights_only)

    def save_pretrained(self, folder: Any) -> None:
        """Write the weights as transformers does; for a peft model, the adapter alone."""
        from nbdist.checkpoint.pretrained import saving

        self.state.check_open()
        self.refresh()
        self.mover.quiesce()
        saving.save(self.state, folder)

    def autosave(self, folder: Any, every: int, extra: Any = None, *, resume: bool = True) -> Any:
        """Save every so many steps, after resuming from ``folder`` if it holds a checkpoint."""
        return self.checkpointer.autosave(folder, every, extra, resume=resume)

    def close(self) -> None:
        """End the job and free its server state. Model and optimizer are whole and plain again."""
        if self.closed:
            return
        self.state.run_after_step()
        self.model_axes.unread.fetch_held()
        with self.adopter.closing():
            self.mover.quiesce()
        dense = [slot for slot in self.state.intercepted if slot.info.kind != "table"]
        for slot in self.state.intercepted:
            if slot.info.kind == "table":
                slot.store.localize(slot)
        whole: dict[str, Placement] = {s.name: Layout.replicated(s.param.dim()) for s in dense}
        plain = Resolved(Plan(), self.mesh_store.mesh, {}, {}, {})

        def finish() -> None:
            self.end("it was closed")
            self.detach()

        self.mover.move(Target(plain, self.mover.target.placements | whole), dense, finish)

    # What follows is for `distribute` and the registry of jobs.

    @cached_property
    def checkpointer(self) -> "Checkpointer":
        from nbdist.checkpoint import Checkpointer  # Distributed Checkpoint is slow to import

        return Checkpointer(self.state, self.mover)

    def survey(self) -> Survey:
        """The model and its optimizers as they are now."""
        return survey(self.model, self.optimizers, self._reaches)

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
                self.state.uid,
            )
            self.adopter.note()

        if new.resolved.run:
            self._store("served")
        self.mover.move(new, self.state.slots, publish)
        self._metered.publish(now=True)

    def refresh(self) -> None:
        """Hand in what user code has changed, and drop copies that servers may have outrun."""
        if not self.unsharded.pinned:
            self.unsharded.release_all()
        self.kept.optimizer_state.write_back()
        for store in self.state.stores:
            store.settle()

    def end(self, reason: str) -> None:
        """Free all that the job holds, without its peers. Using the model then raises."""
        if self.closed:
            return
        self.state.closed = reason
        self.model_axes.stop()
        self.model_axes.unread.clear()
        self.unsharded.discard_all()
        for slot in self.state.slots:
            precision.stop_casting(slot.param)
        self.gradients.forget()
        self.readiness.close()
        for store in self.state.stores:
            store.abandon()
            for slot in store.slots:
                store.release(slot)
            store.close()
        coordinator.withdraw(self.state.uid)
        self.backward.remove()
        self._metered.close()
        comm.meter.jobs.discard(self.state.uid)

    def detach(self) -> None:
        """After `end`: leave the model and the optimizer to themselves."""
        self.experts.remove()
        self.forward.recompute(())
        self.forward.remove()
        while self.on_detach:
            self.on_detach.pop()()
        self.compilation.remove()
        if self.stepper:
            self.stepper.remove()
        for slot in self.state.intercepted:
            if slot.info.kind == "table":
                empty = torch.empty(0, dtype=slot.param.dtype, device=slot.param.device)
                parameter.fill(slot, empty, None)
                if optimizer := self.state.optimizer_of(slot):
                    optimizer.state.pop(slot.param, None)

    def _prepare_forward(self) -> None:
        self._metered.publish()
        self.backward.forget_failed()
        trains = torch.is_grad_enabled() and not self.unsharded.pinned
        self.model_axes.behind = self.adopter.before_forward(trains)
        if self.state.join is not None:
            self.state.join.start_forward()
        self.backward.before_forward()
        if trains:
            self.readiness.forward_begins()
        self.unsharded.write_back()
        self.kept.optimizer_state.write_back()
        for store in self.state.stores:
            store.start_forward()

    def _settle(self) -> None:
        """Hand the stores what user code has done to weights, gradients and optimizer state."""
        self.unsharded.release_all()
        self.backward.reduce_deferred()
        self.gradients.settle()
        if self.stepper:
            self.stepper.take_replaced_state()
        self.kept.optimizer_state.write_back()

    def _prepare_step(self) -> None:
        self.adopter.before_step()
        self._settle()

    def _quiesce(self) -> None:
        self.backward.forget_failed()
        self.adopter.before_move()
        self._settle()

    def _rehook(self, new: Target) -> None:
        self.model_axes.arrange(new)
        self.experts.arrange(new)
        self.forward.recompute(new.resolved.recompute)
        self.compilation.arrange()
        self.readiness.moved()
        if self.stepper:
            self.stepper.mark_held_state()
        if self.info is not None:
            self.adopter.note()

    def _is_partitioned(self, slot: Slot) -> bool:
        return self.model_axes.is_active() or slot in self.experts.slots

    def _hook_members(self) -> None:
        self.buffers.find(self.model)
        self.compilation.arrange()
        self.backward.install()

    def _store_for(self, slot: Slot, placement: Placement) -> Store:
        if isinstance(placement, Layout):
            return self.mesh_store
        return self._store("table" if slot.info.kind == "table" else "served")

    def _store(self, kind: str) -> Store:
        """Most jobs need no servers, so their stores are loaded on first use."""
        if kind not in self._stores:
            state, on_grad = self.state, self.backward.arrived
            if kind == "table":
                from nbdist.ps.tables.store import TableStore

                self._stores[kind] = TableStore(state, on_grad, self._staleness)
            else:
                from nbdist.ps.dense.store import ServedStore

                self._stores[kind] = ServedStore(
                    state, self.unsharded, on_grad, self.gradients.settle, self._staleness
                )
            state.stores.append(self._stores[kind])
        return self._stores[kind]

    @cached_property
    def _staleness(self) -> Any:
        from nbdist.ps.staleness import StalenessClient

        return StalenessClient(self.state)

    def _memory(self) -> dict[tuple[Any, str], int]:
        total: Counter[tuple[Any, str]] = Counter()
        for store in list(self.state.stores):
            total.update(store.memory())
        return total


def _summary(old: JobInfo, new: Target) -> str:
    """A few words on an edit, for the mark on a plot."""
    plan = new.resolved.plan
    if (plan.mesh or None) != (old.plan.mesh or None):
        return "mesh " + " × ".join(f"{axis}={size}" for axis, size in new.resolved.mesh.axes)
    if plan.stages != old.plan.stages:
        return f"stages at {', '.join(plan.stages)[-22:]}" if plan.stages else "no stages"
    if plan.microbatches != old.plan.microbatches:
        return f"{new.resolved.microbatches} microbatches"
    if plan.ps_mode != old.plan.ps_mode:
        return f"{plan.ps_mode} mode"
    if plan.param_dtype != old.plan.param_dtype:
        return f"compute in {plan.param_dtype or 'the stored dtype'}"
    if plan.reduce_dtype != old.plan.reduce_dtype:
        return f"reduce in {plan.reduce_dtype or plan.param_dtype or 'the stored dtype'}"
    if plan.recompute != old.plan.recompute:
        return f"recompute {', '.join(plan.recompute)[-22:] or 'nothing'}"
    moved = [
        name for name, placement in new.placements.items() if placement != old.placements.get(name)
    ]
    if not moved:
        return "new plan"
    placement = new.placements[moved[0]]
    where = ", ".join(placement.axes) if isinstance(placement, Layout) else placement.spec
    more = f" +{len(moved) - 1}" if len(moved) > 1 else ""
    return f"{moved[0][-22:]}{more} → {where or 'replicated'}"
