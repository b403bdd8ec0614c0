"""The store for parameters on the trainers' mesh: replicated, or in shards."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nbdist import comm
from nbdist.plan import Layout, Mesh, Placement, Resolved
from nbdist.sharding import coordinator, parameter
from nbdist.sharding.coordinator import Priority, Request
from nbdist.sharding.flat import layout_of, tile_shape
from nbdist.sharding.gather import Gatherer
from nbdist.sharding.reduce import Reducer
from nbdist.sharding.reshard import LocalShard, Resharder, cut, is_elementwise, movers, own_copy
from nbdist.sharding.store import Content, Slot, Store
from nbdist.sharding.tiles import Tiles, tiles_of, whole_on

if TYPE_CHECKING:
    from nbdist.job.job import Job


class MeshStore(Store):
    """A replicated slot is *plain*: the parameter holds its own value, gradient and state."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.movers = movers()
        self.rank = self.movers.rank
        self.mesh = Mesh((("dp", self.movers.size),), ("dp",))
        self.shards: dict[Slot, LocalShard] = {}
        self._staged: dict[Slot, tuple[LocalShard, bool]] = {}
        self._leaves: dict[Slot, Tensor] = {}
        coordinator.offer(job.uid, "gather", lambda request: self.gatherer.serve(request))
        coordinator.offer(job.uid, "whole", self._serve_whole)
        coordinator.offer(job.uid, "norms", self._serve_norms)

    @cached_property
    def gatherer(self) -> Gatherer:
        return Gatherer(self)

    @cached_property
    def reducer(self) -> Reducer:
        return Reducer(self)

    @property
    def lockstep(self) -> bool:
        return bool(self.shards) or any(slot.param.requires_grad for slot in self.slots)

    def is_plain(self, slot: Slot) -> bool:
        return slot not in self.shards

    def local(self, slot: Slot) -> Tensor:
        """What this trainer stores."""
        return self.shards[slot].value if slot in self.shards else slot.param.detach()

    def shard(self, slot: Slot) -> LocalShard:
        """The slot's shard; for a plain slot, a view of the parameter as one."""
        if slot in self.shards:
            return self.shards[slot]
        holders = [0] if slot.placement is None else range(self.movers.size)
        state = self.job.optimizer.state.get(slot.param, {}) if self.job.optimizer else {}
        return LocalShard(
            self._whole_on(holders, slot), slot.param.detach(), slot.param.grad, state
        )

    # Moves

    def keeps(self, slot: Slot, resolved: Resolved) -> bool:
        if resolved.mesh == self.mesh:
            return True
        return self.shard(slot).tiles == tiles_of(layout_of(slot), slot.info.shape, resolved.mesh)

    def export(self, slot: Slot) -> Content | None:
        shard = self.shard(slot)
        whole = Resharder(slot.name, shard.tiles, self._whole_on([0], slot)).shard(shard)
        return Content(whole.value, whole.grad, whole.state) if self.rank == 0 else None

    def stage(self, slot: Slot, placement: Placement, resolved: Resolved) -> None:
        assert isinstance(placement, Layout)
        plain = resolved.mesh.count(placement.axes) == 1
        tiles = tiles_of(placement, slot.info.shape, resolved.mesh)
        if read_tile := getattr(slot.store, "read_tile", None):  # a checkpoint
            value, state = read_tile(slot, tiles[self.rank])
            self._staged[slot] = LocalShard(tiles, value, None, state), plain
            return
        if slot.store is self:
            source = self.shard(slot)
        else:
            content = slot.store.export(slot) or Content(torch.empty(0, dtype=slot.param.dtype))
            value = content.value.to(slot.param.device)
            grad = None if content.grad is None else content.grad.to(value.device)
            source = LocalShard(self._whole_on([0], slot), value, grad, _near(content.state, value))
        shard = Resharder(slot.name, source.tiles, tiles).shard(source)
        self._staged[slot] = replace(shard, value=shard.value.contiguous()), plain

    def abandon(self) -> None:
        self._staged.clear()

    def release(self, slot: Slot) -> None:
        self.shards.pop(slot, None)
        self._reset()

    def adopt(self, slot: Slot) -> None:
        shard, plain = self._staged.pop(slot)
        if plain:
            parameter.fill(slot, shard.value, shard.grad)
            if self.job.optimizer and shard.state:
                self.job.optimizer.state[slot.param] = shard.state
        else:
            self.shards[slot] = shard
        self._reset()

    def arrange(self, resolved: Resolved) -> None:
        self.mesh = resolved.mesh
        self._reset()

    # Values

    def read(self, slot: Slot) -> Tensor:
        if self.is_plain(slot):
            return slot.param.detach()
        if self.mesh.count(layout_of(slot).only(self.mesh.model).axes) == 1:
            return self.gatherer.tile(slot)
        self.job.unsharded.sweep()
        return self._ask_whole(slot, "value", Priority.VALUE)

    def tile(self, slot: Slot) -> Tensor:
        """The tile for a compiled program; its gradient is taken as joined."""
        gathered = self.gatherer.covers(slot)
        value = self.gatherer.tile(slot).detach() if gathered else self.local(slot)
        if not (slot.param.requires_grad and torch.is_grad_enabled()):
            return value
        leaf = self._leaves.get(slot)
        if leaf is None or not (gathered or leaf.data_ptr() == value.data_ptr()):
            shape = tile_shape(slot, self.mesh, self.rank)
            leaf = parameter.placeholder(value, shape) if gathered else value.detach()
            leaf.requires_grad_().register_post_accumulate_grad_hook(
                lambda leaf: self._take_joined(slot, leaf)
            )
            self._leaves[slot] = leaf
        return parameter.attach(leaf, value, slot.param) if gathered else leaf

    def write(self, slot: Slot, value: Tensor) -> None:
        self.gatherer.forget(slot)
        self.local(slot).copy_(self._mine(slot, value))

    def read_state(self, slot: Slot) -> dict[str, Any]:
        return self._ask_whole(slot, "state", Priority.VALUE)

    def write_state(self, slot: Slot, state: dict[str, Any]) -> None:
        self.shards[slot].state = {
            key: own_copy(self._mine(slot, entry)) if is_elementwise(entry, slot.param) else entry
            for key, entry in state.items()
        }

    # Gradients

    def add_grad(self, slot: Slot, grad: Tensor, sync: bool) -> None:
        self.reducer.add_own(slot, grad, sync)

    def add_reduced(self, slot: Slot, grad: Tensor) -> None:
        shard = self.shards[slot]
        shard.grad = grad if shard.grad is None else shard.grad.add_(grad)

    def has_grad(self, slot: Slot) -> bool:
        reducer = self.reducer
        return self.shard(slot).grad is not None or slot in reducer.pending or slot in reducer.own

    def read_grad(self, slot: Slot) -> Tensor:
        return self._ask_whole(slot, "grad", Priority.RESULT)

    def write_grad(self, slot: Slot, grad: Tensor | None) -> None:
        self.reducer.pending.pop(slot, None)
        self.reducer.own.pop(slot, None)
        self.shards[slot].grad = None if grad is None else own_copy(self._mine(slot, grad))

    def zero_grad(self, slot: Slot) -> None:
        self.write_grad(slot, None)
        self.shards[slot].grad = torch.zeros_like(self.local(slot))

    def scale_grad(self, slot: Slot, factor: Tensor | float) -> None:
        reducer = self.reducer
        for grad in self.shards[slot].grad, reducer.pending.get(slot), reducer.own.get(slot):
            if grad is not None:
                grad.mul_(factor)

    def grad_norms(self, slots: Sequence[Slot], order: float) -> Tensor:
        what = f"taking the norm of the gradient of {slots[0].name}"
        norms = coordinator.ask(self.job.uid, "norms", order, priority=Priority.RESULT, what=what)
        return torch.stack([norms[slot] for slot in slots])

    # Steps

    def start_forward(self) -> None:
        self.gatherer.start_pass()

    @contextmanager
    def exposed(self) -> Iterator[None]:
        """Inside, the optimizer sees each sharded parameter as this trainer's shard of it."""
        state = self.job.optimizer.state
        self.gatherer.clear()
        outside = {}
        try:
            for slot, shard in self.shards.items():
                param = slot.param
                outside[slot] = param.data, state.pop(param, None)
                param.data = shard.value
                param.grad = shard.grad
                if shard.state:
                    state[param] = shard.state
            yield
        finally:
            for slot, (placeholder, stand_in) in outside.items():
                param, shard = slot.param, self.shards[slot]
                shard.value, shard.grad, shard.state = param.data, param.grad, state.pop(param, {})
                param.grad = None
                param.data = placeholder
                if stand_in is not None:
                    state[param] = stand_in

    def recover(self, replaced: frozenset[str]) -> None:
        self._reset()
        for slot in self.slots:
            if self.is_plain(slot):
                slot.param.grad = None
            else:
                self.shards[slot].grad = None

    def copy_replicas(self, source: int) -> None:
        """*Together.* Make the replicated parameters and their state equal those of ``source``."""
        for slot in filter(self.is_plain, self.slots):
            shard = self.shard(slot)
            mover = Resharder(slot.name, self._whole_on([source], slot), shard.tiles, source=source)
            shard.value.copy_(mover.tensor(shard.value, "parameter"))
            self.job.optimizer.state[slot.param] = mover.state(shard.state, shard.value)

    def memory(self) -> dict[tuple[Any, str], int]:
        held: dict[tuple[Any, str], int] = {}
        for slot in list(self.slots):
            shard = self.shard(slot)
            tensors = [("parameter", shard.value), ("gradient", shard.grad)]
            for kind, tensor in tensors + [("optimizer", v) for v in list(shard.state.values())]:
                if isinstance(tensor, Tensor):
                    key = tensor.device, kind
                    size = (tensor.coalesce().values() if tensor.is_sparse else tensor).nbytes
                    held[key] = held.get(key, 0) + size
        return held

    def _reset(self) -> None:
        self._leaves.clear()
        for built in "gatherer", "reducer":
            self.__dict__.pop(built, None)

    def _whole_on(self, ranks: Sequence[int], slot: Slot) -> Tiles:
        return whole_on(ranks, slot.info.shape, self.movers.size)

    def _mine(self, slot: Slot, whole: Tensor) -> Tensor:
        tile = layout_of(slot).ranges(slot.info.shape, self.mesh, self.rank)
        return cut(whole.to_dense(), tile)

    def _take_joined(self, slot: Slot, leaf: Tensor) -> None:
        if self._leaves.get(slot) is not leaf:
            raise RuntimeError(
                f"{slot.name} was moved after the forward that this backward belongs to. "
                "Run the forward again."
            )
        grad, leaf.grad = leaf.grad, None
        if grad is not None:
            backward = self.job.backward
            with backward.lock:
                backward.arrived(slot)
                self.reducer.add_joined(slot, grad.detach(), backward.sync)

    def _ask_whole(self, slot: Slot, part: str, priority: Priority) -> Any:
        what = f"gathering {slot.name}" + {"grad": ".grad", "state": "'s state"}.get(part, "")
        phase = self.job.forward.phase or "other"
        return coordinator.ask(
            self.job.uid, "whole", slot.index, part, phase, priority=priority, what=what
        )

    @torch.no_grad()
    def _serve_whole(self, request: Request) -> Any:
        index, part, phase = request.args
        self.job.unsharded.write_back(quick=True)
        slot = self.job.slots[index]
        shard = self.shards[slot]
        mover = Resharder(
            slot.name, shard.tiles, self._whole_on(range(self.movers.size), slot), phase
        )
        if part == "state":
            return mover.state(shard.state, shard.value)
        if part == "value":
            local, kind = shard.value, "parameter"
        else:
            local = torch.zeros_like(shard.value) if shard.grad is None else shard.grad
            kind = "gradient"
        whole = mover.tensor(local, kind)
        return whole.clone() if whole is local else whole

    @torch.no_grad()
    def _serve_norms(self, request: Request) -> dict[Slot, Tensor]:
        (order,) = request.args
        slots = [slot for slot in self.slots if slot in self.shards]
        device = comm.world().device
        parts = []
        for slot in slots:
            grad = self.shards[slot].grad
            if grad is None or not grad.numel():
                parts.append(torch.zeros((), dtype=torch.float64, device=device))
            else:
                dtype = torch.promote_types(grad.dtype, torch.float32)
                norm = torch.linalg.vector_norm(grad, order, dtype=dtype)
                parts.append(norm.to(device, torch.float64))
        norms = torch.stack(parts)
        if math.isinf(order):
            norms = norms.nan_to_num(math.inf, math.inf)  # a maximum may lose NaN
            self.movers.all_reduce(norms, None, op="max").wait()
        else:
            copies = [self.mesh.size // self.mesh.count(layout_of(slot).axes) for slot in slots]
            sums = norms**order / norms.new_tensor(copies)
            self.movers.all_reduce(sums, None).wait()
            norms = sums ** (1 / order)
        return dict(zip(slots, norms.unbind(), strict=True))


def _near(state: dict[str, Any], value: Tensor) -> dict[str, Any]:
    return {k: v.to(value.device) if is_elementwise(v, value) else v for k, v in state.items()}
