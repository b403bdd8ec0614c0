"""Holds a job's dynamic tables: hashes them over workers, trains them there, and moves them."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from nbdist import comm
from nbdist.plan import Resolved, Served
from nbdist.ps.tables import DynamicEmbedding
from nbdist.ps.tables.anchor import Local, register
from nbdist.ps.tables.gradient import RowGradient, summed
from nbdist.ps.tables.hosted import HostedLink
from nbdist.ps.tables.pending import Pending
from nbdist.ps.tables.rules import Rule
from nbdist.ps.tables.table import Table
from nbdist.sharding import coordinator
from nbdist.sharding.agreement import attempt
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Content, ContentSpec, Move, ParamGroup, Slot, Store

Carried = list[RowGradient | None]
"""Each trainer's part of a gradient that has to outlive a move or a change of mode."""


@dataclass(eq=False)
class SharedBinding:
    """Binds a module to a table on the workers."""

    job: JobState
    slot: Slot
    table: Table
    links: list[HostedLink]
    pending: Pending
    on_grad: Callable[[Slot], None]

    def add(self, gradient: RowGradient) -> None:
        self.job.check_open()
        self.on_grad(self.slot)
        self.pending.add(gradient)

    def claim(self, optimizer: Optimizer) -> None:
        if optimizer is not self.job.optimizer and self.slot.param.requires_grad:
            raise RuntimeError(
                f"{self.slot.name} is a distributed table, which only the optimizer given to "
                "nbdist.distribute() can train. Give it a parameter group in that one."
            )

    def sync(self) -> None:
        """Wait until the shards have run all that this trainer posted, and raise what failed."""
        for wait in [link.sync() for link in self.links if link.unanswered]:
            wait()

    def close(self) -> None:
        for link in self.links:
            link.close()


class TableStore(Store):
    """In "sync" mode the trainers share one gradient. Otherwise each steps with its own."""

    def __init__(self, job: JobState, on_grad: Callable[[Slot], None]) -> None:
        super().__init__()
        self.job, self._on_grad = job, on_grad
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

    def table(self, slot: Slot) -> Table:
        return self._held[slot].table

    # Moves

    def quiesce(self) -> None:
        if self._held:
            coordinator.together(f"pausing the tables of job {self.job.name!r}")
        for slot, shared in self._held.items():
            shared.table.catch_up()
            shared.sync()
            self._carry(slot, shared.pending.own() if shared.pending.exists else None)

    def specs(self, slots: Sequence[Slot]) -> list[ContentSpec]:
        return [ContentSpec() for _ in slots]

    def export(self, slot: Slot, spec: ContentSpec) -> Content | None:
        return Content(self.read(slot)) if self._rank == 0 else None

    def stage(self, moves: Sequence[Move], resolved: Resolved) -> None:
        for move in moves:
            self._stage(move)

    def _stage(self, move: Move) -> None:
        slot, placement = move.slot, move.placement
        assert isinstance(placement, Served)
        binding = _module(slot)._bound()
        saved = move.source.saved_table(slot)
        old = binding.table if saved is None else saved
        first = (binding.table.spec, old.progress(), uuid.uuid4().hex)
        spec, progress, key = _everyone(first, slot)[0]
        links: list[HostedLink] = []
        table = Table(spec, (), self._rank)
        self._staged[slot] = SharedBinding(
            self.job, slot, table, links, self._new_pending(table), self._on_grad
        )

        def copy() -> None:
            for index, block in enumerate(placement.blocks):
                links.append(HostedLink(block.device, f"{key}/{index}", spec, slot.name))
            table.links = tuple(links)
            if not isinstance(binding, Local):
                table.receive(key, progress, old.chunks(self._rank, self._trainers))
            elif self._rank == 0:
                table.receive(key, progress, old.chunks())

        what = f"moving {slot.name}"
        attempt(what, copy)
        attempt(what, lambda: table.install(key, progress) if self._rank == 0 else None)
        if saved is not None:
            self._carried.pop(slot, None)
        elif isinstance(binding, Local):
            self._carry(slot, binding.total())

    def abandon(self) -> None:
        while self._staged:
            self._staged.popitem()[1].close()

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
        if resolved.plan.ps_mode != self._mode:
            self._mode = resolved.plan.ps_mode
            self._generation += 1
            for shared in self._held.values():
                self._restart(shared, shared.pending.unsent)
        self._carried.clear()

    def localize(self, slot: Slot) -> None:
        """*Together.* Give each trainer's module a whole table of its own."""
        self.quiesce()
        shared = self._held[slot]
        table = Table.local(shared.table.spec, slot.param.device)
        attempt(
            f"collecting {slot.name}",
            lambda: table.restore(shared.table.progress(), shared.table.chunks()),
        )
        _module(slot)._binding = local = Local(slot.param, table)
        if (gradient := self._mean(self._carried.pop(slot))) is not None:
            local.add(gradient._replace(values=gradient.values.to(slot.param.device)))

    def _carry(self, slot: Slot, own: RowGradient | None) -> None:
        self._carried[slot] = _everyone(own and own._replace(values=own.values.cpu()), slot)

    def _mean(self, carried: Carried) -> RowGradient | None:
        parts = [part for part in carried if part is not None]
        return summed(parts).scaled(1 / self._trainers) if parts else None

    def _new_pending(self, table: Table) -> Pending:
        if self._mode == "sync":
            return Pending(table, (self._generation, -1), self._trainers)
        return Pending(table, (self._generation, self._rank), 1)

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
        for shared in self._held.values():
            shared.pending.flush()

    def finish_grads(self, used: Sequence[Slot]) -> None:
        for slot, shared in self._held.items():
            shared.pending.finish(slot in used and (self.lockstep or shared.pending.exists))

    def has_grad(self, slot: Slot) -> bool:
        return slot in self._held and self._held[slot].pending.exists

    def read_grad(self, slot: Slot) -> Tensor:
        return self._held[slot].pending.read().values.to(slot.param.device)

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
        self._held[slot].pending.scale(float(factor))

    def zero_grad(self, slot: Slot) -> None:
        self._held[slot].pending.clear(exists=True)

    def grad_norms(self, slots: Sequence[Slot], order: float) -> Tensor:
        return torch.stack([self._held[slot].pending.norm(order) for slot in slots])

    # Steps

    def commit(self, step: int, groups: Sequence[ParamGroup]) -> None:
        for group in groups if self._held else ():
            for slot in filter(self.has_grad, group.slots):
                options = group.options
                if self._mode == "geo":  # As a dense parameter gets the mean of trainers' changes.
                    options = {**options, "lr": options["lr"] / self._trainers}
                self._held[slot].pending.commit(Rule.of(self.job.optimizer, options))
        if self._mode != "sync":
            # Whoever learns that this step has returned must find it on the shards.
            with suppress(comm.Aborted):
                self.settle()

    def settle(self) -> None:
        for shared in self._held.values():
            shared.sync()

    def recover(self, replaced: frozenset[str]) -> None:
        for slot, shared in self._held.items():
            if lost := sorted(replaced & {link.worker for link in shared.links}):
                raise RuntimeError(f"{', '.join(lost)} held rows of {slot.name}, which are lost.")
        self._carried.clear()
        for slot, shared in self._held.items():
            shared.sync()
            ticks, generations = zip(
                *_everyone((shared.table.tick, self._generation), slot), strict=True
            )
            shared.table.tick, self._generation = max(ticks), max(generations) + 1
            self._restart(shared, [])

    def close(self) -> None:
        self.abandon()
        for slot in list(self._held):
            self.release(slot)


def _module(slot: Slot) -> DynamicEmbedding:
    return cast(DynamicEmbedding, slot.module)


def _everyone(mine: Any, slot: Slot) -> list[Any]:
    return coordinator.everyone().share_object(mine, f"agreeing on {slot.name}")
