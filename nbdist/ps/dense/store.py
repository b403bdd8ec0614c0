"""The `Store` of parameters that are in blocks on servers, or on trainers that serve them."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from nbdist import comm
from nbdist.plan import Resolved, Served
from nbdist.ps import optimizers, unit
from nbdist.ps.dense import rows, staging
from nbdist.ps.dense.geo import LocalCopy
from nbdist.ps.dense.servers import Servers
from nbdist.ps.dense.staleness import StalenessClient
from nbdist.ps.dense.tensor import ServedTensor
from nbdist.ps.prediction import mode_of
from nbdist.ps.remote.placed import PlacedModules
from nbdist.ps.route import ask
from nbdist.sharding import coordinator
from nbdist.sharding.reshard import spec_of
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Content, ContentSpec, Move, ParamGroup, Slot, Store
from nbdist.sharding.unsharded import UnshardedCache


class ServedStore(Store):
    def __init__(
        self,
        job: JobState,
        unsharded: UnshardedCache,
        on_grad: Callable[[Slot], None],
        settle_grads: Callable[[], None],
    ) -> None:
        super().__init__()
        self.job, self._unsharded = job, unsharded
        self._exported: dict[Slot, Content | None] = {}
        self.served: dict[Slot, ServedTensor] = {}
        self._copies: dict[Slot, LocalCopy] = {}
        self._staged: dict[Slot, tuple[ServedTensor, LocalCopy | None]] = {}
        self._servers, self._staleness, self._modules = (
            Servers(job),
            StalenessClient(job),
            PlacedModules(self, on_grad, settle_grads),
        )
        self._sync = True
        # Counted from the last plan or recovery: after async mode, job.step differs by trainer.
        self._steps = 0
        self._local_steps = 0
        self._options: dict[Slot, unit.Options] | None = None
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
        for slot in slots:
            served, options = self.served[slot], self._options_of(slot)
            self._exported[slot] = staging.download(served, self._holder(slot), options)
        contents = [self._exported[slot] for slot in slots]
        own = [one and spec_of(one.value, one.grad, one.state) for one in contents]
        return coordinator.everyone().share_object(own, "describing what moves")[0]

    def export(self, slot: Slot, spec: ContentSpec) -> Content | None:
        return self._exported.pop(slot)

    def stage(self, moves: Sequence[Move], resolved: Resolved) -> None:
        for move in moves:
            self._stage(move, resolved)

    def _stage(self, move: Move, resolved: Resolved) -> None:
        slot, placement = move.slot, move.placement
        assert isinstance(placement, Served)
        content, optimizer = move.content(), self.job.optimizer
        parts = self._servers.parts(slot, placement)
        served = ServedTensor(slot, parts, mode_of(placement, resolved.plan))
        self._staged[slot] = served, None
        recipe = optimizers.Recipe.of(optimizer) if optimizer else None
        staging.upload(served, content, recipe, self._options_of(slot))
        if served.mode == "geo":
            self._staged[slot] = served, LocalCopy(served, recipe, self._options_of(slot))

    def abandon(self) -> None:
        while self._staged:
            self._servers.retire(self._staged.popitem()[1][0])
        self._servers.keep(self.served.values())
        self._options = None

    def release(self, slot: Slot) -> None:
        self._copies.pop(slot, None)
        if (served := self.served.pop(slot, None)) is not None and not self.job.closed:
            self._servers.retire(served)

    def adopt(self, slot: Slot) -> None:
        self.served[slot], copy = self._staged.pop(slot)
        if copy is not None:
            self._copies[slot] = copy

    def quiesce(self) -> None:
        self._options = None
        if comm.world().rank == 0:
            for copy in self._copies.values():
                copy.hand_in_state()
        self.settle()
        if self.slots and not self._sync:
            coordinator.together(f"a pause of job {self.job.name!r}")

    def arrange(self, resolved: Resolved) -> None:
        self._sync, self._options = resolved.plan.ps_mode == "sync", None
        self._steps = 0
        self._servers.keep(self.served.values())
        self._staleness.arrange(resolved, self._servers.workers)
        self._modules.arrange(resolved)

    # Values

    def start_forward(self) -> None:
        if self._staleness.start_forward():
            self._unsharded.release_all()
            self._forget(self.served.values())

    def read(self, slot: Slot) -> Tensor:
        self._staleness.reading()
        copy, served = self._copies.get(slot), self.served[slot]
        if copy is None or copy.outdated:
            self._servers.prefetch(served)
        return self._holder(slot).read(self.job.phase or "forward")

    def write(self, slot: Slot, value: Tensor) -> None:
        self._holder(slot).write(value, self._stamp(slot, "value"))

    def read_state(self, slot: Slot) -> dict[str, Any]:
        self._options = None
        options = self._options_of(slot) or ({}, {})
        return unit.state_on(slot.param.device, self._holder(slot).read_state("update"), options[0])

    def write_state(self, slot: Slot, state: dict[str, Any]) -> None:
        self._holder(slot).write_state(state, self._stamp(slot, "state"))

    def intercept(self, slot: Slot, func: Any, args: Any, kwargs: Any) -> Any:
        if slot in self._copies:
            return NotImplemented
        self._staleness.reading()
        self._unsharded.release(slot)
        return rows.look_up(self.served[slot], func, args, kwargs)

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

    def write_grad(self, slot: Slot, grad: Tensor | None) -> None:
        self._holder(slot).write_grad(grad)

    def scale_grad(self, slot: Slot, factor: Tensor | float) -> None:
        self._holder(slot).scale_grad(factor)

    def zero_grad(self, slot: Slot) -> None:
        self.scale_grad(slot, 0.0)

    def grad_norms(self, slots: Sequence[Slot], order: float) -> Tensor:
        """Where a clipping factor also scales replicas, all trainers must find the same one."""
        if self._sync or not self.job.lockstep:
            return self._norms(slots, order)
        norms = self._norms_of_all.request(order, what="reading gradient norms")
        positions = {slot: position for position, slot in enumerate(self.slots)}
        return norms[[positions[slot] for slot in slots]]

    # Steps

    def commit(self, step: int, groups: Sequence[ParamGroup]) -> None:
        if not self.served:
            return
        settings = optimizers.settings(self.job.optimizer)
        options = [(optimizers.hyperparameters(group.options), settings) for group in groups]
        due = []
        for index, group in enumerate(groups):
            for slot in group.slots:
                if slot in self._copies:
                    self._copies[slot].step(options[index])
                elif slot in self.served and (factor := self.served[slot].commit()) is not None:
                    due += [(part, index, factor) for part in self.served[slot].parts]
        self._servers.commit(self._steps, options, due)
        self._steps += 1
        self._local_steps += 1
        exchanging = bool(self._copies) and self._local_steps >= self.job.plan.geo_steps
        if exchanging:
            self._exchange()
        if exchanging or (due and not self._sync):
            # Whoever learns that this step has returned must find it on the servers.
            with contextlib.suppress(comm.Aborted):
                self._servers.sync()
        self._staleness.finish()

    def settle(self) -> None:
        if not self._sync:
            self._exchange()
        self._forget(self.served.values())
        self._staleness.finish()
        unchecked = [served for served in self.served.values() if served.unchecked]
        for served in unchecked:
            served.unchecked = False
        for answer in ask([(part, "check") for served in unchecked for part in served.parts]):
            answer.result()

    def recover(self, replaced: frozenset[str]) -> None:
        self._modules.reset()
        self._servers.check_alive(replaced)
        self._staleness.finish()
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
            for copy in self._copies.values():
                copy.hand_in_state()
            self._exchange()
        return self._servers.map_blocks(self.served.values(), function, args)

    def staleness(self) -> dict[str, dict[int, int]]:
        """Per parameter, this trainer's async pushes by how many updates each had missed."""
        parts = [part for served in self.served.values() for part in served.parts]
        counts: dict[str, Counter[int]] = {part.name: Counter() for part in parts}
        for answer in ask([(part, "staleness") for part in parts]):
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

    def before_remote_use(self, slots: Sequence[Slot]) -> None:
        """The module's host is about to use these slots, so it needs this trainer's changes."""
        self._staleness.reading()
        for slot in slots:
            self._unsharded.release(slot)
        self._servers.flush()

    def _holder(self, slot: Slot) -> ServedTensor | LocalCopy:
        return self._copies.get(slot) or self.served[slot]

    def _options_of(self, slot: Slot) -> unit.Options | None:
        if self._options is None:
            settings = optimizers.settings(self.job.optimizer) if self.job.optimizer else {}
            self._options = {}
            for group in self.job.groups():
                options = optimizers.hyperparameters(group.options), settings
                self._options.update(dict.fromkeys(group.slots, options))
        return self._options.get(slot)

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

    def _norms(self, slots: Sequence[Slot], order: float) -> Tensor:
        there = [self.served[slot] for slot in slots if slot not in self._copies]
        answers = iter(ask([(part, "norm", order) for served in there for part in served.parts]))
        norms = {slot: unit.norm(self._copies[slot].grad, order) for slot in self._copies}
        for served in there:
            own = [answer.result() for answer in itertools.islice(answers, len(served.parts))]
            norms[served.slot] = served.norm(own, order)
        return torch.tensor([norms[slot] for slot in slots], dtype=torch.float64, device="cpu")

    def _largest_norms(self, request: coordinator.Request) -> Tensor:
        own = self._norms(self.slots, request.args[0]).tolist()
        every = coordinator.everyone().share_object(own, "reading gradient norms")
        return torch.tensor(every, dtype=torch.float64, device="cpu").amax(0)
