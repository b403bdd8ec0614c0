"""The `Store` of parameters that are in blocks on servers, or on trainers that serve them."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from nbdist import comm
from nbdist.plan import Resolved, Served
from nbdist.ps import optimizers, unit
from nbdist.ps.dense import rows, staging
from nbdist.ps.dense.block import HostedBlock
from nbdist.ps.dense.geo import LocalCopy
from nbdist.ps.dense.leaving import Leaving, describe
from nbdist.ps.dense.servers import Servers
from nbdist.ps.dense.tensor import ServedTensor
from nbdist.ps.ledger import Factor
from nbdist.ps.pinned import download, upload
from nbdist.ps.prediction import mode_of
from nbdist.ps.remote.placed import PlacedModules
from nbdist.ps.route import ask
from nbdist.ps.staleness import StalenessClient
from nbdist.sharding import coordinator
from nbdist.sharding.precision import CastOf, overwritten
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Content, ContentSpec, Move, ParamGroup, Slot, Store
from nbdist.sharding.tiles import Tile, whole_tile
from nbdist.sharding.unsharded import UnshardedCache


class ServedStore(Store):
    def __init__(
        self,
        job: JobState,
        unsharded: UnshardedCache,
        on_grad: Callable[[Slot], None],
        settle_grads: Callable[[], None],
        staleness: StalenessClient,
    ) -> None:
        super().__init__()
        self.job, self._unsharded = job, unsharded
        self._leaving: dict[Slot, Leaving] = {}
        self.served: dict[Slot, ServedTensor] = {}
        self._copies: dict[Slot, LocalCopy] = {}
        self._staged: dict[Slot, tuple[ServedTensor, LocalCopy | None]] = {}
        self._servers, self._staleness = Servers(job), staleness
        self._turn = 0
        self._modules = PlacedModules(
            job, self.served, self._before_remote_use, on_grad, settle_grads
        )
        self._sync = True
        self._param_dtype: str | None = None
        # Counted from the last plan or recovery: after async mode, job.step differs by trainer.
        self._steps = 0
        self._local_steps = 0
        # Async trainers write at different times, so each numbers its writes to tell copies apart.
        self._writes: Counter[tuple[Slot, str]] = Counter()
        self._norms_of_all = coordinator.Service(
            job.uid, self._largest_norms, coordinator.Priority.RESULT
        )

    @property
    def lockstep(self) -> bool:
        return self._sync and bool(self.slots)

    # Moves

    def keeps(self, slot: Slot, resolved: Resolved) -> bool:
        assert isinstance(slot.placement, Served)
        return self.served[slot].mode == mode_of(slot.placement, resolved.plan)

    def specs(self, slots: Sequence[Slot]) -> list[ContentSpec]:
        options = self._options()
        self._leaving = {
            slot: Leaving(self.served[slot], self._holder(slot), options.get(slot))
            for slot in slots
        }
        return describe(list(self._leaving.values()))

    def export(self, slot: Slot, spec: ContentSpec) -> Content | None:
        whole = whole_tile(slot.info.shape)
        return self._leaving[slot].read(whole, spec) if comm.world().rank == 0 else None

    def read_shard(self, slot: Slot, tile: Tile) -> Content:
        return self._leaving[slot].read(tile, self._leaving[slot].spec)

    def stage(self, moves: Sequence[Move], resolved: Resolved) -> None:
        options, pairs = self._options(), []
        # A tensor that no optimizer holds may be given to one later, by add_param_group.
        built = {optimizer: optimizers.Recipe.of(optimizer) for optimizer in self.job.optimizers}
        sole = next(iter(built.values())) if len(built) == 1 else None
        holders = ((move.slot, self.job.optimizer_of(move.slot)) for move in moves)
        recipes = {slot: built[holder] if holder else sole for slot, holder in holders}
        for move in moves:
            assert isinstance(move.placement, Served)
            parts = self._servers.parts(move.slot, move.placement)
            served = ServedTensor(move.slot, parts, mode_of(move.placement, resolved.plan))
            self._staged[move.slot] = served, None
            pairs.append((move, served))
        leaving = {move.slot: self._leaving[move.slot] for move in moves if move.source is self}
        staging.create_blocks(pairs, leaving, recipes, options)
        for move, served in pairs:
            if served.mode == "geo":
                copy = LocalCopy(served, recipes[move.slot], options.get(move.slot))
                self._staged[move.slot] = served, copy

    def abandon(self) -> None:
        while self._staged:
            self._servers.retire(self._staged.popitem()[1][0])
        self._servers.keep(self.served.values())
        self._leaving = {}

    def release(self, slot: Slot) -> None:
        self._copies.pop(slot, None)
        if (served := self.served.pop(slot, None)) is not None and not self.job.closed:
            self._servers.retire(served)

    def adopt(self, slot: Slot) -> None:
        self.served[slot], copy = self._staged.pop(slot)
        if copy is not None:
            self._copies[slot] = copy

    def quiesce(self) -> None:
        if comm.world().rank == 0:
            self.hand_in_state()
        self.settle()
        if self.slots and not self._sync:
            coordinator.together(f"a pause of job {self.job.name!r}")

    def hand_in_state(self) -> None:
        """In geo mode, one trainer gives the servers its optimizer state."""
        for copy in self._copies.values():
            copy.hand_in_state()

    def arrange(self, resolved: Resolved) -> None:
        self._sync, self._leaving = resolved.plan.ps_mode == "sync", {}
        self._steps = 0
        if resolved.plan.param_dtype != self._param_dtype:
            self._param_dtype = resolved.plan.param_dtype
            for served in self.served.values():
                served.forget()
        self._servers.keep(self.served.values())
        self._staleness.arrange(self, resolved, self._servers.workers)
        self._modules.arrange(resolved)

    # Values

    def start_forward(self) -> None:
        self._staleness.start_forward()
        if self._turn != self._staleness.turns:
            self._turn = self._staleness.turns
            self._unsharded.release_all()
            self._forget(self.served.values())

    def read(self, slot: Slot) -> Tensor:
        if slot.param_dtype and slot not in self._copies:  # what is prefetched and kept is cast
            self._staleness.reading()
            return self.read_once(slot)
        return self._read(slot)

    def read_cast(self, slot: Slot) -> Tensor:
        copy = self._copies.get(slot)
        return self._read(slot) if copy is None else copy.cast(self._read(slot))

    def _read(self, slot: Slot) -> Tensor:
        self._staleness.reading()
        copy, served = self._copies.get(slot), self.served[slot]
        if copy is None or copy.outdated:
            self._servers.prefetch(served)
        return self._holder(slot).read(self.job.phase or "forward")

    def read_once(self, slot: Slot) -> Tensor:
        if slot in self._copies:
            return super().read_once(slot)
        value = self.served[slot].fetch(HostedBlock.pull, kind="parameter", phase="other")
        return value.to(slot.param.device, copy=True)

    def write(self, slot: Slot, value: Tensor) -> None:
        if value.dtype is not slot.dtype:
            value = overwritten(slot, self.read(slot), value)
        self._holder(slot).write(value, self._stamp(slot, "value"))

    def read_state(self, slot: Slot) -> dict[str, Any]:
        options = self._options().get(slot, ({}, {}))
        return unit.state_on(slot.param.device, self._holder(slot).read_state("update"), options[0])

    def write_state(self, slot: Slot, state: dict[str, Any]) -> None:
        self._holder(slot).write_state(state, self._stamp(slot, "state"))

    def intercept(self, slot: Slot, func: Any, args: Any, kwargs: Any) -> Any:
        if slot in self._copies:
            return NotImplemented
        self._staleness.reading()
        self._release(slot)
        dtype = slot.param_dtype if self.job.computing else None
        return rows.look_up(self.served[slot], dtype, func, args, kwargs)

    # Gradients

    def add_grad(self, slot: Slot, grad: Tensor, sync: bool) -> None:
        self._holder(slot).add_grad(grad, sync)

    def flush_grads(self) -> None:
        for served in self.served.values():
            served.flush_grad()

    def finish_grads(self, used: Sequence[Slot]) -> None:
        with comm.shield():
            for slot in used:
                self._holder(slot).finish_grad(self._steps)
            self._servers.flush()

    def has_grad(self, slot: Slot) -> bool:
        return self._holder(slot).has_grad

    def read_grad(self, slot: Slot) -> Tensor:
        return self._holder(slot).read_grad("backward")

    def own_grad(self, slot: Slot) -> Tensor:
        return self._holder(slot).own_grad()

    def write_grad(self, slot: Slot, grad: Tensor | None) -> None:
        self._holder(slot).write_grad(grad)

    def scale_grad(self, slot: Slot, factor: Tensor | float) -> None:
        self.scale_grads([slot], factor)

    def scale_grads(self, slots: Sequence[Slot], factor: Tensor | float) -> None:
        shared = Factor(factor)
        for slot in slots:
            self._holder(slot).scale_grad(shared)

    def zero_grad(self, slot: Slot) -> None:
        self.scale_grad(slot, 0.0)

    def grad_norms(self, slots: Sequence[Slot], order: float) -> Tensor:
        """Where a clipping factor also scales replicas, all trainers must find the same one."""
        if self._sync or not self.job.lockstep:
            norms = torch.tensor(self._norms(slots, order), dtype=torch.float64, device="cpu")
        else:
            positions = {slot: position for position, slot in enumerate(self.slots)}
            norms = self._norms_of_all.request(order, what="reading gradient norms")
            norms = norms[[positions[slot] for slot in slots]]
        return upload(norms, slots[0].param.device) if slots else norms

    # Steps

    def commit(self, step: int, groups: Sequence[ParamGroup]) -> None:
        if not self.served:
            return
        options = list(map(_options_of, groups))
        due = []
        for index, group in enumerate(groups):
            for slot in group.slots:
                if slot in self._copies:
                    self._copies[slot].step(options[index])
                elif slot in self.served and (factor := self.served[slot].commit()) is not None:
                    due += [(part, index, factor) for part in self.served[slot].parts]
        self._servers.commit(self._steps, options, due)
        self._steps += 1
        if due and not self._sync:
            self._await_servers()

    def end_step(self) -> None:
        self._local_steps += bool(self.served)
        if self._copies and self._local_steps >= self.job.plan.geo_steps:
            self._exchange()
            self._await_servers()
        self._staleness.finish(self)

    def _await_servers(self) -> None:
        """Whoever learns that this step has returned must find it on the servers."""
        with contextlib.suppress(comm.Aborted):
            self._servers.sync()

    def settle(self) -> None:
        if not self._sync:
            self._exchange()
        self._forget(self.served.values())
        self._staleness.finish(self)
        unchecked = [served for served in self.served.values() if served.unchecked]
        for served in unchecked:
            served.unchecked = False
        for answer in ask(
            [(part, HostedBlock.check) for served in unchecked for part in served.parts]
        ):
            answer.result()

    def recover(self) -> None:
        self._modules.reset()
        self._staleness.finish(self)
        self._steps = 0
        self._writes.clear()
        for copy in self._copies.values():
            copy.write_grad(None)
        for served in self.served.values():
            served.reset()
        if self.served:
            self._servers.reset(self.served.values())

    def map_blocks(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Run ``function(blocks, *args)`` on each worker that has blocks, and return the results.

        Each block is ``(parameter's name, first row, value, optimizer state)``.
        """
        if self._copies:  # only trainer0 calls this, and a periodic save does not quiesce
            self.hand_in_state()
            self._exchange()
        return self._servers.map_blocks(self.served.values(), function, args)

    def staleness(self) -> dict[str, dict[int, int]]:
        """Per parameter, this trainer's async pushes by how many updates each had missed."""
        parts = [part for served in self.served.values() for part in served.parts]
        counts: dict[str, Counter[int]] = {part.name: Counter() for part in parts}
        for answer in ask([(part, HostedBlock.staleness) for part in parts]):
            counts[answer.part.name].update(answer.result())
        return {name: dict(sorted(count.items())) for name, count in counts.items() if count}

    def memory(self) -> dict[tuple[str, str], int]:
        total: Counter[tuple[str, str]] = Counter()
        for copy in list(self._copies.values()):
            for kind, size in copy.memory().items():
                total[comm.world().device_name(copy.served.device), kind] += size
        return dict(total)

    def close(self) -> None:
        self._modules.close()
        self._staleness.close()
        self._servers.close()

    def _before_remote_use(self, slots: Sequence[Slot]) -> None:
        """The module's host is about to use these slots, so it needs this trainer's changes."""
        self._staleness.reading()
        for slot in slots:
            self._release(slot)
        self._servers.flush()

    def _release(self, slot: Slot) -> None:
        self._unsharded.release(slot)
        self._unsharded.release(CastOf(slot))

    def _holder(self, slot: Slot) -> ServedTensor | LocalCopy:
        return self._copies.get(slot) or self.served[slot]

    def _options(self) -> dict[Slot, unit.Options]:
        options: dict[Slot, unit.Options] = {}
        for group in self.job.groups():
            common = _options_of(group)
            options |= {slot: _narrowed(common, slot.name) for slot in group.slots}
        return options

    def _stamp(self, slot: Slot, what: str) -> tuple[int, int]:
        self._writes[slot, what] += 1
        return comm.world().epoch, self._writes[slot, what]

    def _exchange(self) -> None:
        with comm.shield():
            self._local_steps = 0
            for copy in self._copies.values():
                copy.exchange()
            self._servers.flush()

    @staticmethod
    def _forget(tensors: Iterable[ServedTensor]) -> None:
        for served in tensors:
            if served.slot.param.requires_grad:
                served.forget()

    def _norms(self, slots: Sequence[Slot], order: float) -> list[float]:
        there = [self.served[slot] for slot in slots if slot not in self._copies]
        answers = iter(
            ask([(part, HostedBlock.norm, order) for served in there for part in served.parts])
        )
        local = {slot: unit.norm(self._copies[slot].grad, order) for slot in self._copies}
        on_gpu = {slot: norm for slot, norm in local.items() if isinstance(norm, Tensor)}
        norms = local | dict(zip(on_gpu, download(*on_gpu.values()), strict=True))
        for served in there:
            own = [float(next(answers).result()) for _ in served.parts]
            norms[served.slot] = served.norm(own, order)
        return [float(norms[slot]) for slot in slots]

    def _largest_norms(self, request: coordinator.Request) -> Tensor:
        own = self._norms(self.slots, request.args[0])
        every = coordinator.everyone().share_object(own, "reading gradient norms")
        return torch.tensor(every, dtype=torch.float64, device="cpu").amax(0)


def _options_of(group: ParamGroup) -> unit.Options:
    params = ((slot.name, slot.param) for slot in group.slots)
    return optimizers.hyperparameters(group.options), optimizers.settings(group.optimizer, params)


def _narrowed(options: unit.Options, name: str) -> unit.Options:
    """Each block gets its own in a message, so leave out what is about other parameters."""
    if not (every := options[1].get(optimizers.ATTRIBUTES)):
        return options
    return options[0], {**options[1], optimizers.ATTRIBUTES: {name: every.get(name, {})}}
