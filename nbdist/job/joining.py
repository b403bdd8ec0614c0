"""`Job.join`: a trainer that has run out of batches follows the others' loop until all have.

Under DDP it only has to add zeros to their all-reduces. Here it also holds shards, which the loop
clips, zeroes and steps on each trainer by itself. So inside the context every trainer keeps a
`Journal` of what its loop does to the stores, and at each exchange the joined ones repeat what they
have missed. Their replicated parameters are copied from a trainer that has stepped.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from nbdist import comm, runtime
from nbdist.compat import repair
from nbdist.job.backward import Backward
from nbdist.job.buffers import Buffers
from nbdist.job.journal import Journal, JournalEntry
from nbdist.job.step import Stepper
from nbdist.sharding import coordinator
from nbdist.sharding.coordinator import Priority, Request, Service
from nbdist.sharding.mesh_store import MeshStore
from nbdist.sharding.state import JobState
from nbdist.sharding.unsharded import UnshardedCache

_TOGETHER = ("update", "end_step")
"""Entries that a joined trainer repeats at the same time as the others make them."""


@dataclass
class _Joins:
    """One for all jobs that are inside `Job.join`, since a loop may train several."""

    jobs: dict[str, "Join"] = field(default_factory=dict)
    journal: Journal = field(default_factory=Journal)
    joined: set[int] = field(default_factory=set)
    missed: list[JournalEntry] = field(default_factory=list)

    def met(self) -> None:
        self.journal.clear()
        for job in self.jobs.values():
            self.journal.watch(job.state)  # a move may have added a store

    def catch_up(self, joined: Sequence[int], reducing: bool) -> bool:
        self.joined.update(joined)
        missed = self.journal.compare(joined)
        if missed is not None:
            self.missed = missed
        elif reducing and comm.world().rank in joined:
            for job in self.jobs.values():
                job.drop_gradients()
        return missed is not None

    def follow(self, what: str) -> None:
        while not coordinator.serve_until_all_join(what):
            missed, self.missed = self.missed, []
            for entry in missed:
                self.jobs[entry.job].repeat(entry)
                if entry.method in _TOGETHER:
                    break  # what follows it in the journal is a part of it
        self.joined.clear()
        self.journal.clear()

    @property
    def last_active(self) -> int:
        return max(set(range(len(comm.world().trainers))) - self.joined)


class Join:
    """One job's part. The job calls the methods of `JoinHooks` while `joining` is entered."""

    def __init__(
        self,
        state: JobState,
        mesh_store: MeshStore,
        unsharded: UnshardedCache,
        backward: Backward,
        stepper: Stepper | None,
        buffers: Buffers,
    ) -> None:
        self.state, self._mesh_store, self._backward = state, mesh_store, backward
        self._unsharded, self._stepper, self._buffers = unsharded, stepper, buffers
        self._all = runtime.state(_Joins)
        self._updates = self._forwards = 0
        """Of this trainer's own loop."""
        self._following = False
        self._buffers_due = bool(buffers.named()) and state.lockstep
        self._sync_buffers = Service(state.uid, self._serve_buffers, Priority.RESULT)

    @contextmanager
    def joining(self) -> Iterator[None]:
        state, every = self.state, self._all
        if state.join is not None:
            raise RuntimeError(f"Job {state.name!r} is inside job.join() already. Enter it once.")
        self._buffers.forget()
        try:
            state.join = every.jobs[state.uid] = self
            every.journal.watch(state)
            coordinator.set_joining(every)
            yield
            state.check_open()
            for job in every.jobs.values():
                job._hand_in()
            every.follow(f"the end of job.join() of job {state.name!r}")
            self._finish()
        finally:
            state.join = None
            every.journal.unwatch(state)
            every.jobs.pop(state.uid, None)
            for job in every.jobs.values():
                job._following = False
            if not every.jobs:
                coordinator.set_joining(None)
                every.joined.clear()
                every.journal.clear()

    # What the job reports

    def start_forward(self) -> None:
        self._forwards += 1
        if self._buffers_due:
            self.sync_buffers()

    def sync_buffers(self) -> None:
        self._sync_buffers.request(what=f"starting a forward of job {self.state.name!r}")

    def reducing(self, used: int) -> None:
        """DDP averages all that ``.grad`` holds, so older gradients shrink as trainers join."""
        self._buffers_due = bool(self._buffers.named())
        if not self._all.joined:
            return
        share = 1 - len(self._all.joined) / len(comm.world().trainers)
        for slot in (slot for slot in self.state.intercepted if used >> slot.index & 1):
            if slot.store is self._mesh_store:
                if (grad := self._mesh_store.shards[slot].grad) is not None:
                    grad.mul_(share)
            elif self._following and slot.info.kind != "table":
                with self._all.journal.paused():
                    slot.store.write_grad(slot, None)  # its server then takes that same share

    def updating(self, optimizer: Optimizer, scaling: dict[str, Any]) -> None:
        state = self.state
        self._updates += not self._following
        options = [group.options for group in state.groups(optimizer)]
        self._all.journal.add(state, "update", state.optimizers.index(optimizer), options, scaling)

    def step_ends(self) -> None:
        """A save, a pull or an edit may come next, and each reads every trainer's replicas."""
        if self._all.joined and self.state.lockstep:
            self._all.journal.add(self.state, "end_step", None)
            coordinator.together(f"the end of a step of job {self.state.name!r}")
            with torch.no_grad():
                self._mesh_store.copy_replicas(self._all.last_active, frozen_too=False)

    # What a joined trainer does

    def repeat(self, entry: JournalEntry) -> None:
        if entry.method not in _TOGETHER:
            self._all.journal.repeat(self.state, entry)
            return
        assert self._stepper is not None
        if entry.method == "end_step":
            self._stepper.after_hooks()
        else:
            self._drop_replicated_gradients()
            self._stepper.follow(self.state.optimizers[entry.target], *entry.args)

    def drop_gradients(self) -> None:
        """This trainer adds zeros. As under DDP, what `Job.no_sync` has left here is lost."""
        self._drop_replicated_gradients()
        if not self.state.unsynced:
            return
        reducer, mesh = self._mesh_store.reducer, self._mesh_store.mesh
        if mesh.count(mesh.model) > 1:
            raise RuntimeError(
                f"{comm.world().name} ran out of batches after a backward under job.no_sync(). "
                "job.join() would leave that gradient out, but a model axis has mixed it with the "
                "others'. Run each trainer's last backward outside no_sync()."
            )
        reducer.pending.clear()
        with self._all.journal.paused():
            for slot in self.state.intercepted:
                if slot.store is not self._mesh_store:
                    slot.store.write_grad(slot, None)
        self._backward.reset()

    def _drop_replicated_gradients(self) -> None:
        for slot in filter(self._mesh_store.is_plain, self._mesh_store.slots):
            slot.param.grad = None

    def _hand_in(self) -> None:
        """What the loop has done must be in the journal, or it would be done a second time."""
        self._unsharded.release_all()
        self._backward.gradients.settle()
        self._following = True

    @torch.no_grad()
    def _finish(self) -> None:
        """As DDP does, all take the model of the last trainer to join."""
        if not self.state.lockstep:
            return
        everyone = coordinator.everyone()
        reports = everyone.share_object((self._updates, self._forwards), "leaving job.join()")
        last = max(range(everyone.size), key=lambda rank: (reports[rank], rank))
        if len({updates for updates, _ in reports}) > 1:
            self._mesh_store.copy_replicas(last)
            repair.follow_schedules(self.state.optimizers, everyone, last)
        self._broadcast_buffers(last)
        self._buffers.apply()

    def _serve_buffers(self, request: Request) -> None:
        """Inside its ``join``, DDP takes the buffers of the highest rank that has a batch."""
        self._buffers_due = False
        self._broadcast_buffers(self._all.last_active)

    def _broadcast_buffers(self, root: int) -> None:
        signatures = coordinator.everyone().share_object(self._buffers.signature(), "joining")
        if len(set(signatures)) == 1:
            self._buffers.broadcast("forward", root)
