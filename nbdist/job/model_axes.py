"""Runs a job's forward split along its model axes, on the tiles that its stores hold."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nbdist import spmd
from nbdist._torch import autograd, tensors, tracing
from nbdist._torch.compiler import CompileScope
from nbdist.job.survey import Target
from nbdist.sharding import coordinator, parameter
from nbdist.sharding.coordinator import Priority, Request, Service
from nbdist.sharding.flat import tile_shape
from nbdist.sharding.mesh_store import MeshStore
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot
from nbdist.sharding.unsharded import UnshardedCache
from nbdist.spmd.pipeline.executor import PipelineExecutor
from nbdist.spmd.pipeline.unread import UnreadOutputs


class ModelAxes:
    """``add_grad`` takes a tile's gradient. ``complete`` completes a plan that had no example."""

    def __init__(
        self,
        state: JobState,
        mesh_store: MeshStore,
        unsharded: UnshardedCache,
        scope: CompileScope,
        add_grad: Callable[[Slot, Tensor | None], None],
        complete: Callable[[], None],
    ) -> None:
        self._state, self._store, self._unsharded = state, mesh_store, unsharded
        self._scope, self._add_grad, self._complete = scope, add_grad, complete
        self._slots: dict[str, Slot] = {}
        self.behind = False
        """Whether the model has changed in a way that the job has not yet taken in."""
        self._target: Target | None = None
        self._leaves: dict[Slot, Tensor] = {}
        self._hooked: dict[Slot, bool] = {}
        """Whether it had hooks in forward. Then only other trainers' ops on it were recorded."""
        self.executor: spmd.Executor | None = None
        self._start = Service(state.uid, self._serve_start, Priority.RESULT)
        self._restart = Service(state.uid, self._serve_restart, Priority.VALUE)
        self._read_output = Service(state.uid, self._serve_output, Priority.VALUE)
        self.unread = UnreadOutputs(self._request_output)

    def is_active(self) -> bool:
        return self.executor is not None

    def arrange(self, target: Target) -> None:
        self.stop()
        self._target = target
        self._slots = {alias: slot for slot in self._state.slots for alias in slot.info.aliases}

    def stop(self) -> None:
        self._leaves.clear()
        self._hooked.clear()
        executor, self.executor = self.executor, None
        if executor is not None:
            executor.close()

    def start_forward(self) -> spmd.Executor | None:
        """Model axes need all trainers. One that is alone runs eagerly, on gathered weights."""
        state, unsharded = self._state, self._unsharded
        if not (self._target and self._target.resolved.taped) or unsharded.pinned or self.behind:
            return None
        unsharded.sweep()
        held = unsharded.transient()
        start = partial(
            (self._restart if autograd.in_backward() else self._start).request,
            what=f"starting a forward of job {state.name!r}",
            note=(
                zlib.crc32(repr([s.index for s in state.slots if s in held]).encode()),
                state.mode,
            ),
            begins=state.mode,
        )
        notes = start()
        while self._store.mesh.staged and notes and len({mode[-1] for _, mode in notes}) > 1:
            # Some trainers have gone back to training, and wait for the rest to end `generate`.
            self._store.gatherer.free_all()
            notes = start() if torch.is_grad_enabled() else None
        if notes is None:
            return None
        if not autograd.in_backward():
            self._store.writes.agree()
        if len({mode for _, mode in notes}) > 1:
            self._store.gatherer.free_all()  # no pass has begun, which would have aligned these
        if len(set(notes)) > 1:
            # A trainer in the program's collectives can't serve a gather, so all must need the
            # same ones. One that has read tensors alone would need fewer.
            for slot in held:
                unsharded.release(slot)
        if self.executor is None:
            assert self._target is not None
            if self._target.completion is None:
                self._complete()
                return self.start_forward()
            _check_nodes(state.slots)
            self.executor = self._new_executor(self._target)
        return self.executor

    def _new_executor(self, target: Target) -> spmd.Executor:
        common = (
            self._state.model,
            target.resolved,
            target.completion,
            self.tile,
            coordinator.among,
        )
        if target.resolved.stages:
            return PipelineExecutor(*common, self._scope, self.unread)
        buckets = self._store.buckets
        regathered = buckets.tiles if buckets.reshards_after_forward else None
        return spmd.Executor(*common, scope=self._scope, buckets=regathered)

    def _serve_start(self, request: Request) -> list[Any] | None:
        return request.notes

    def _serve_restart(self, request: Request) -> list[Any] | None:
        """Checkpointing runs the forward again, while other trainers may be in their backward."""
        return request.notes

    def _request_output(self, *args: Any, what: str) -> None:
        if self._state.closed:
            raise RuntimeError(
                f"This output was left on its stage, and job {self._state.name!r} has ended: "
                f"{self._state.closed}. Run the forward again."
            )
        with coordinator.lock():
            self._read_output.request(*args, what=what)

    def _serve_output(self, request: Request) -> None:
        self.unread.serve(*request.args)

    def tile(self, name: str) -> Tensor:
        """A parameter as a partitioned program uses it."""
        slot, store = self._slots[name], self._store
        served = slot.store is not store
        self._hooked[slot] = tracing.has_gradient_hooks(slot.param)
        if served or (store.mesh.staged and not slot.layout.stages):
            # Each trainer that computes with it has the group's gradient, so each gives its share.
            whole = parameter.whole(slot.param) if served else slot.param[...]
            members = store.mesh.count(store.mesh.within_stage)
            if whole.requires_grad:
                whole.register_hook(partial(self._share_grad, slot, members))
            return whole
        self._unsharded.write_back(quick=True)  # the forward may have changed the parameter
        gathered = slot.name in store.buckets.tiles
        copied = gathered or slot.param_dtype is not None
        if gathered:
            value = store.tile(slot).detach()
        else:
            value = store.local_cast(slot) if copied else store.local(slot)
        with autograd.unintercepted():
            if not (slot.param.requires_grad and torch.is_grad_enabled()):
                return value
        leaf = self._leaves.get(slot)
        if leaf is None or not (copied or leaf.data_ptr() == value.data_ptr()):
            shape = tile_shape(slot, store.mesh, store.rank)
            leaf = parameter.placeholder(store.local(slot), shape) if copied else value.detach()
            leaf.requires_grad_().register_post_accumulate_grad_hook(partial(self._on_grad, slot))
            self._leaves[slot] = leaf
        return parameter.attach(leaf, value, slot.param) if copied else leaf

    def _on_grad(self, slot: Slot, leaf: Tensor) -> None:
        if self._leaves.get(slot) is not leaf:
            raise RuntimeError(
                f"{slot.name} was moved after the forward that this backward belongs to. "
                "Run the forward again."
            )
        grad, leaf.grad = leaf.grad, None
        if grad is not None:
            self._check_hooks(slot)
            self._add_grad(slot, grad)

    def _share_grad(self, slot: Slot, members: int, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        self._check_hooks(slot)
        self._add_grad(slot, None)
        return grad / members

    def _check_hooks(self, slot: Slot) -> None:
        _check_nodes([slot])
        if not self._hooked.get(slot, True) and tracing.has_gradient_hooks(slot.param):
            raise RuntimeError(
                f"{slot.name} was given a gradient hook between forward and backward. Under a "
                "model axis it would not see this trainer's gradient. Add it before the forward."
            )


def _check_nodes(slots: Sequence[Slot]) -> None:
    """A program's gradients go to leaves of its own."""
    with autograd.unintercepted():
        held = [slot.name for slot in slots if tensors.has_held_accumulator(slot.param)]
    if held:
        raise RuntimeError(
            f"Your code holds the AccumulateGrad node of {held[0]}, which a model axis passes "
            "by. Use the parameter's register_hook() or register_post_accumulate_grad_hook()."
        )
