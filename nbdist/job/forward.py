"""What runs in place of ``model(...)``."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from torch import Tensor

from nbdist import spmd
from nbdist._torch import autograd
from nbdist.runtime import boundary
from nbdist.sharding import coordinator, parameter, saved

if TYPE_CHECKING:
    from nbdist.job.job import Job


@dataclass(eq=False)
class _Graph:
    """Lives as long as the autograd graph of one forward."""

    owner: Forward
    outlived: set[str] = field(default_factory=set)
    """The jobs that have taken a step since."""


_graphs: WeakSet[_Graph] = WeakSet()


class Forward:
    def __init__(self, job: Job, example: Any) -> None:
        self._job = job
        self._inner = autograd.wrap_call(job.model, self)
        self._slots = {alias: slot for slot in job.slots for alias in slot.info.aliases}
        self._depth = self._since_step = 0
        self.example = example
        """The outline of a batch, for completing plans: the first that trains, else the first."""
        self._example_trains = example is not None
        self.executor: spmd.Executor | None = None
        coordinator.offer(job.uid, "forward", lambda request: request.notes)

    @staticmethod
    def job_of(model: torch.nn.Module) -> Job | None:
        """The job, open or ended, that runs this model."""
        call = autograd.wrapped_call(model)
        return call._job if isinstance(call, Forward) else None

    @property
    def phase(self) -> str | None:
        """Which pass is running, if any."""
        return "backward" if autograd.in_backward() else "forward" if self._depth else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        job = self._job
        job.check_open()
        if self._depth:
            return self._eager(*args, **kwargs)
        if not autograd.in_backward():  # checkpointing runs a forward again in there
            self._start(args, kwargs)
        compiled = self._is_compiled()
        self._depth += 1
        try:
            with saved.regathering(job):
                call = self.executor if compiled and self.executor else self._eager
                output = call(*args, **kwargs)
        finally:
            self._depth -= 1
        if torch.is_grad_enabled():
            self._watch(output)
        return output

    def tile(self, name: str) -> Tensor:
        """A parameter as a compiled program uses it."""
        job, slot = self._job, self._slots[name]
        if slot.store is job.mesh_store:
            job.unsharded.write_back(quick=True)  # the forward may have changed the parameter
            return job.mesh_store.tile(slot)
        # Each member of the model group pushes the group's gradient, so each pushes its share.
        whole, mesh = parameter.whole(slot.param), job.resolved.mesh
        if whole.requires_grad:
            whole.register_hook(lambda g: None if g is None else g / mesh.count(mesh.model))
        return whole

    def graphs_used(self) -> None:
        for graph in list(_graphs):
            if graph.owner is self:
                _graphs.discard(graph)

    def stepped(self) -> None:
        """A step is a boundary, unless another job is between its forward and its backward."""
        job = self._job
        self._since_step = 0
        self.graphs_used()
        waiting = [graph for graph in _graphs if job.uid not in graph.outlived]
        for graph in waiting:
            graph.outlived.add(job.uid)
        if not waiting:
            boundary.reached(job.lockstep, stepped=True)

    def reset(self) -> None:
        """After a recovery. The executor may have been stopped in the middle of a handshake."""
        self._depth = self._since_step = 0
        self.graphs_used()
        self.stop_executor()

    def stop_executor(self) -> None:
        executor, self.executor = self.executor, None
        if executor is not None:
            executor.close()

    def remove(self) -> None:
        autograd.wrap_call(self._job.model, self._inner)

    def _eager(self, *args: Any, **kwargs: Any) -> Any:
        return (self._inner or autograd.plain_call(self._job.model))(*args, **kwargs)

    def _start(self, args: Any, kwargs: Any) -> None:
        job = self._job
        job.rest()
        job.backward.forget_failed()
        trains = torch.is_grad_enabled() and job.model.training
        if self.example is None or (trains and not self._example_trains):
            self.example, self._example_trains = spmd.abstract(args, kwargs), trains
        self._since_step += 1
        if self._since_step > 2 and not _graphs and not job.unsharded.pinned:
            boundary.reached(job.lockstep, stepped=False)
        job.buffers.apply()
        job.unsharded.write_back()
        for store in job.stores:
            store.start_forward()

    def _is_compiled(self) -> bool:
        """Model axes need all trainers. One that is alone runs eagerly, on gathered weights."""
        job, mesh = self._job, self._job.resolved.mesh
        if mesh.count(mesh.model) == 1 or job.unsharded.pinned:
            return False
        job.unsharded.sweep()
        what = f"starting a forward of job {job.name!r}"
        priority = (
            coordinator.Priority.VALUE if autograd.in_backward() else coordinator.Priority.RESULT
        )
        gatherer, lent = job.mesh_store.gatherer, job.unsharded.transient()
        held = [slot.index for slot in job.slots if slot in lent], gatherer.state()
        note = zlib.crc32(repr(held).encode())
        notes = coordinator.ask(job.uid, "forward", priority=priority, what=what, note=note)
        if notes is None:
            return False
        if len(set(notes)) > 1:
            # A trainer in the program's collectives can't serve a gather, so all must need the
            # same ones. One that has read tensors alone would need fewer.
            for key in lent:
                job.unsharded.end(key)
            gatherer.start_afresh()
        if self.executor is None:
            if job.target.completion is None:
                job.apply(job.plan)
            completion = job.target.completion
            self.executor = spmd.Executor(
                job.model, job.resolved, completion, self.tile, coordinator.among
            )
        return True

    def _watch(self, output: Any) -> None:
        for leaf in [output] if isinstance(output, Tensor) else autograd.leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                _graphs.add(leaf.grad_fn.metadata.setdefault(self._job.uid, _Graph(self)))  # type: ignore[attr-defined]
                return
