"""Holds a job's dynamic tables: hashes them over workers, trains them there, and moves them."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from nbdist import comm
from nbdist._torch import autograd
from nbdist.plan import Resolved, Served
from nbdist.ps.ledger import Factor
from nbdist.ps.pinned import upload
from nbdist.ps.staleness import StalenessClient
from nbdist.ps.tables import DynamicEmbedding
from nbdist.ps.tables.anchor import Local, register
from nbdist.ps.tables.gradient import RowGradient, summed
from nbdist.ps.tables.hosted import HostedLink, TableHost, batched
from nbdist.ps.tables.pending import TableGradient
from nbdist.ps.tables.rules import RowOptimizer
from nbdist.ps.tables.table import ShardedTable
from nbdist.sharding import coordinator
from nbdist.sharding.agreement import attempt
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Content, ContentSpec, Move, ParamGroup, Slot, Store

Carried = Sequence[RowGradient | None]
"""Each trainer's part of a gradient that has to outlive a move or a change of mode."""


@dataclass(eq=False)
class SharedBinding:
    """Binds a module to a table on the workers."""

    job: JobState
    slot: Slot
    table: ShardedTable
    links: list[HostedLink]
    pending: TableGradient
    on_grad: Callable[[Slot], None]
    on_read: Callable[[], None]

    def __post_init__(self) -> None:
        self.anchor = self.slot.param

    @cached_property
    def device(self) -> torch.device:
        """It is first read in a lookup, when the anchor has left ``meta``."""
        return self.anchor.device

    @property
    def trained(self) -> bool:
        with autograd.unintercepted():
            return self.anchor.requires_grad

    def before_lookup(self) -> None:
        self.on_read()
        self.table.casting = self.table.param_dtype is not None and self.job.computing
        self.table.catch_up()

    def add(self, gradient: RowGradient) -> None:
        self.job.check_open()
        self.on_grad(self.slot)
        self.pending.add(gradient)

    def claim(self, optimizer: Optimizer) -> None:
        if optimizer not in self.job.optimizers and self.slot.param.requires_grad:
            raise RuntimeError(
                f"{self.slot.name} is a distributed table, which only the optimizer given to "
                "nbdist.distribute() can train. Give it a parameter group in that one."
            )

    def close(self) -> None:
        for link in self.links:
            link.close()


class TableStore(Store):
    """In "sync" mode the trainers share one gradient. Otherwise each steps with its own."""

    def __init__(
        self, job: JobState, on_grad: Callable[[Slot], None], staleness: StalenessClient
    ) -> None:
        super().__init__()
        self.job, self._on_grad, self._staleness = job, on_grad, staleness
        self._hosts: dict[str, TableHost] = {}
        self._held: dict[Slot, SharedBinding] = {}
        self._staged: dict[Slot, SharedBinding] = {}
        self._carried: dict[Slot, Carried] = {}
        self._rank = cast(int, comm.world().rank)
        self._trainers = len(comm.world().workers.trainers)
        self._mode = "sync"
        self._generation = 0

    @property
    def lockstep(self) -> bool:
        return self._mode == "sync" and bool(self.slots)

    def table(self, slot: Slot) -> ShardedTable:
        return self._held[slot].table

    def shards(self, slot: Slot) -> list[tuple[str, str]]:
        """The worker that hosts each of a table's shards, and its key there."""
        return [(link.worker, link.key) for link in self._held[slot].links]

    # Moves

    def quiesce(self) -> None:
        if self._held:
            coordinator.together(f"pausing the tables of job {self.job.name!r}")
            for shared in self._held.values():
                shared.table.catch_up()
            self.settle()
            pending = {slot: shared.pending for slot, shared in self._held.items()}
            self._carry({slot: one.own() if one.exists else None for slot, one in pending.items()})

    def specs(self, slots: Sequence[Slot]) -> list[ContentSpec]:
        return [ContentSpec() for _ in slots]

    def export(self, slot: Slot, spec: ContentSpec) -> Content | None:
        return Content(self.read(slot)) if self._rank == 0 else None

    def stage(self, moves: Sequence[Move], resolved: Resolved) -> None:
        bindings = {move.slot: _module(move.slot)._bound() for move in moves}
        saved = {move.slot: move.source.saved_table(move.slot) for move in moves}
        old = {slot: saved[slot] or binding.table for slot, binding in bindings.items()}
        own = [(bindings[slot].table.spec, old[slot].progress(), uuid.uuid4().hex) for slot in old]
        agreed = list(zip(moves, _everyone(own)[0], strict=True))

        def copy() -> None:
            for (slot, placement, *_), (spec, progress, key) in agreed:
                assert isinstance(placement, Served)
                table = ShardedTable(spec, (), self._rank)
                pending = self._new_pending(table)
                hooks = self._on_grad, self._staleness.reading
                shared = SharedBinding(self.job, slot, table, [], pending, *hooks)
                self._staged[slot] = shared
                for index, block in enumerate(placement.blocks):
                    host = self._host(block.device.worker)
                    shared.links.append(HostedLink(host, block, f"{key}/{index}", spec, slot.name))
                    shared.links[-1].confirm()
                table.links = tuple(shared.links)
                if not isinstance(bindings[slot], Local):
                    table.receive(key, progress, old[slot].chunks(self._rank, self._trainers))
                elif self._rank == 0:
                    table.receive(key, progress, old[slot].chunks())

        def install() -> None:
            for move, (_, progress, key) in agreed if self._rank == 0 else ():
                self._staged[move.slot].table.install(key, progress)

        what = f"moving {', '.join(slot.name for slot in old)}"
        attempt(what, copy)
        attempt(what, install)
        local = {}
        for slot, binding in bindings.items():
            if saved[slot] is not None:
                self._carried.pop(slot, None)
            elif isinstance(binding, Local):
                local[slot] = binding.total()
        if local:
            self._carry(local)

    def abandon(self) -> None:
        while self._staged:
            self._staged.popitem()[1].close()
        self._close_idle_hosts()

    def release(self, slot: Slot) -> None:
        if (shared := self._held.pop(slot, None)) is not None:
            shared.close()

    def adopt(self, slot: Slot) -> None:
        module = _module(slot)
        shared = self._held[slot] = self._staged.pop(slot)
        old = module._binding
        self._restart(shared, old.pending.unsent if isinstance(old, SharedBinding) else [])
        module._binding = shared
        register(slot.param, shared)

    def arrange(self, resolved: Resolved) -> None:
        for slot, shared in self._held.items():
            table = shared.table
            if table.param_dtype is not slot.param_dtype:
                table.prefetched.clear()
            table.param_dtype, table.reduce_dtype = slot.param_dtype, slot.reduce_dtype
        if resolved.plan.ps_mode != self._mode:
            self._mode = resolved.plan.ps_mode
            self._generation += 1
            for shared in self._held.values():
                self._restart(shared, shared.pending.unsent)
        self._carried.clear()
        self._close_idle_hosts()
        self._staleness.arrange(self, resolved, list(self._hosts))

    def localize(self, slot: Slot) -> None:
        """*Together.* Give each trainer's module a whole table of its own."""
        self.quiesce()
        shared = self._held[slot]
        table = ShardedTable.local(shared.table.spec, slot.param.device)
        attempt(
            f"collecting {slot.name}",
            lambda: table.restore(shared.table.progress(), shared.table.chunks()),
        )
        _module(slot)._binding = local = Local(slot.param, table)
        if (gradient := self._mean(self._carried.pop(slot))) is not None:
            local.add(gradient._replace(values=gradient.values.to(slot.param.device)))

    def _host(self, worker: str) -> TableHost:
        if worker not in self._hosts:
            self._hosts[worker] = TableHost(worker, self.job.uid)
        return self._hosts[worker]

    def _close_idle_hosts(self) -> None:
        used = {link.worker for shared in self._held.values() for link in shared.links}
        for worker in self._hosts.keys() - used:
            self._hosts.pop(worker).handle.close()

    def _carry(self, own: dict[Slot, RowGradient | None]) -> None:
        on_host = [one and one._replace(values=one.values.cpu()) for one in own.values()]
        self._carried.update(zip(own, zip(*_everyone(on_host), strict=True), strict=True))

    def _mean(self, carried: Carried) -> RowGradient | None:
        parts = [part for part in carried if part is not None]
        return summed(parts).scaled(1 / self._trainers) if parts else None

    def _new_pending(self, table: ShardedTable) -> TableGradient:
        if self._mode == "sync":
            return TableGradient(table, (self._generation, -1), self._trainers)
        return TableGradient(table, (self._generation, self._rank), 1)

    def _restart(self, shared: SharedBinding, unsent: Sequence[RowGradient]) -> None:
        """Begin a new account of the gradient, with what `quiesce` found in the old."""
        shared.pending = pending = self._new_pending(shared.table)
        if carried := self._carried.get(shared.slot):
            gradient = self._mean(carried) if self._mode == "sync" else carried[self._rank]
            if gradient is not None:
                pending.replace(gradient)
        for part in unsent:
            pending.add(part)

    # The anchor has no value and no state: a table's state_dict holds its rows and slots.

    def read(self, slot: Slot) -> Tensor:
        return torch.empty(0, dtype=slot.param.dtype, device=slot.param.device)

    def write(self, slot: Slot, value: Tensor) -> None:
        pass

    def read_state(self, slot: Slot) -> dict[str, Any]:
        return {}

    def write_state(self, slot: Slot, state: dict[str, Any]) -> None:
        pass

    # Gradients

    def add_grad(self, slot: Slot, grad: Tensor, sync: bool) -> None:
        """The anchor's own gradient, as from a penalty on all parameters, is empty."""

    def flush_grads(self) -> None:
        with batched(lazily=True):
            waits = [wait for shared in self._held.values() for wait in shared.pending.flush()]
        for wait in waits:
            wait()

    def finish_grads(self, used: Sequence[Slot]) -> None:
        touched, lockstep = set(used), self.lockstep
        for slot, shared in self._held.items():
            shared.pending.finish(slot in touched and (lockstep or shared.pending.exists))

    def has_grad(self, slot: Slot) -> bool:
        return slot in self._held and self._held[slot].pending.exists

    def read_grad(self, slot: Slot) -> Tensor:
        return upload(self._held[slot].pending.read().values, slot.param.device)

    def write_grad(self, slot: Slot, grad: Tensor | None) -> None:
        shared = self._held[slot]
        if grad is None:
            shared.pending.clear(exists=False)
            return
        current = shared.pending.read()
        if grad.shape != current.values.shape:
            raise ValueError(
                f"The gradient of {slot.name} has one row per touched key, so its shape is "
                f"{tuple(current.values.shape)} now, not {tuple(grad.shape)}. Edit it in place."
            )
        shared.pending.replace(current._replace(values=grad.detach().clone()))
        shared.pending.deliver()

    def scale_grad(self, slot: Slot, factor: Tensor | float) -> None:
        self._held[slot].pending.scale(Factor(factor))

    def zero_grad(self, slot: Slot) -> None:
        self._held[slot].pending.clear(exists=True)

    def grad_norms(self, slots: Sequence[Slot], order: float) -> Tensor:
        with batched():
            waits = [self._held[slot].pending.start_norm(order) for slot in slots]
        return upload(torch.stack([wait() for wait in waits]), slots[0].param.device)

    # Steps

    def start_forward(self) -> None:
        self._staleness.start_forward()

    def commit(self, step: int, groups: Sequence[ParamGroup]) -> None:
        due = []
        for group in groups if self._held else ():
            if pending := [self._held[s].pending for s in group.slots if self.has_grad(s)]:
                options = group.options
                if self._mode == "geo":  # As a dense parameter gets the mean of trainers' changes.
                    options = {**options, "lr": options["lr"] / self._trainers}
                rule = RowOptimizer.of(group.optimizer, options)
                due += [(one, rule) for one in pending]
        for one, _ in due:
            one.deliver()
        with batched():
            for one, rule in due:
                one.commit(rule)
        if self._mode != "sync":
            # Whoever learns that this step has returned must find it on the shards.
            with suppress(comm.Aborted):
                self._await_hosts()

    def is_overtaken(self, slot: Slot) -> bool:
        """Whether another trainer has stepped the table more often than this one."""
        return self._held[slot].pending.is_overtaken()

    def end_step(self) -> None:
        self._staleness.finish(self)

    def settle(self) -> None:
        self._staleness.finish(self)
        self._await_hosts()

    def _await_hosts(self) -> None:
        """Wait until the shards have run all that this trainer posted, and raise what failed."""
        for wait in [host.sync() for host in self._hosts.values() if host.unanswered]:
            wait()

    def recover(self) -> None:
        self._carried.clear()
        if self._held:
            self.settle()
            own = self._generation, *(shared.table.tick for shared in self._held.values())
            generation, *ticks = map(max, zip(*_everyone(own), strict=True))
            self._generation = generation + 1
            for shared, tick in zip(self._held.values(), ticks, strict=True):
                shared.table.tick, shared.table.prefetched = tick, []
                self._restart(shared, [])

    def close(self) -> None:
        for slot in list(self._held):
            self.release(slot)
        self.abandon()
        self._staleness.close()


def _module(slot: Slot) -> DynamicEmbedding:
    return cast(DynamicEmbedding, slot.module)


def _everyone(mine: Any) -> list[Any]:
    return coordinator.everyone().share_object(mine, "agreeing on the tables")
