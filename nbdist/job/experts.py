"""Runs the stacks of experts that a plan splits, on the tiles that the mesh store holds.

Each call begins with one exchange, which carries the sizes of its all-to-all. If some trainer is
not making the same call, the others run the module as it is, on gathered weights.
"""

import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nbdist import comm, spmd
from nbdist._torch import autograd, calls, dynamo, tensors, tracing
from nbdist.job.survey import Target
from nbdist.sharding import coordinator
from nbdist.sharding.coordinator import Priority, Request, Service
from nbdist.sharding.mesh_store import MeshStore
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot
from nbdist.sharding.unsharded import UnshardedCache
from nbdist.spmd.moe.calls import ExpertCall, ExpertForward
from nbdist.spmd.moe.dispatch import AllToAll, Load, Routes, Tile
from nbdist.spmd.moe.stacks import expert_axes

_Notes = dict[int, tuple[int, Load]]
"""By rank: how many calls the trainer has counted, and where its tokens go."""


@dataclass(eq=False)
class _SplitStack:
    """The wrapper of one module's call. Its hooks see this trainer's own tokens, as under DDP."""

    name: str
    forward: ExpertForward
    slots: dict[str, Slot]
    """By the names that the parameters have in the module."""
    axes: tuple[str, ...]
    run: Callable[..., Any]
    dispatched: bool = False
    """Whether tokens travelled in the latest forward that a checkpoint may repeat."""
    reported: set[str] = field(default_factory=set)
    why_eager = "its tokens travel to the experts by all-to-all"

    def __call__(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        return calls.with_forward(self.forward.module, partial(self.run, self), call, args, kwargs)


class Experts:
    """``tile(name)`` gives this trainer's piece of a parameter along the model axes."""

    def __init__(
        self,
        state: JobState,
        mesh_store: MeshStore,
        unsharded: UnshardedCache,
        tile: Callable[[str], Tensor],
    ) -> None:
        self._state, self._store, self._unsharded, self._tile = state, mesh_store, unsharded, tile
        self._undo: list[Callable[[], None]] = []
        self._calls = 0
        self._evaluated = False
        """Whether some trainer came to the latest exchange under `torch.no_grad`."""
        self._meet = Service(state.uid, self._serve_meeting, Priority.VALUE)
        self.slots: set[Slot] = set()
        """Of the stacks that are split."""
        self.loads: dict[str, list[int]] = {}
        """How many tokens of all trainers each expert got, in its stack's latest all-to-all."""

    def arrange(self, target: Target) -> None:
        self.remove()
        resolved, slots = target.resolved, {id(slot.param): slot for slot in self._state.slots}
        with dynamo.originals(self._state.model) as model:
            modules = dict(model.named_modules()) if resolved.experts else {}
        for name, params in resolved.experts.items():
            # While a change to the model is being taken in, the plan's names may be out of date.
            if name not in modules or (forward := ExpertForward.of(modules[name])) is None:
                continue
            own = {k: slots.get(id(p)) for k, p in modules[name].named_parameters()}
            placed = {
                k: s for k, s in own.items() if s and s.placement == resolved.pins.get(s.name)
            }
            if tuple(slot.name for slot in placed.values()) == params:
                axes = expert_axes(resolved.pins[params[0]], resolved.mesh)
                stack = _SplitStack(name, forward, placed, axes, self._forward)
                self._undo.append(calls.wrap(forward.module, stack, innermost=True))
                self.slots.update(placed.values())
        if self._undo:
            dynamo.forget_graphs()

    def remove(self) -> None:
        if self._undo:
            dynamo.forget_graphs()
        while self._undo:
            self._undo.pop()()
        self.slots, self.loads = set(), {}

    def _forward(self, stack: _SplitStack, /, *args: Any, **kwargs: Any) -> Any:
        self._state.check_open()
        module, again = stack.forward.module, autograd.in_backward()
        result = None
        if stack.dispatched if again else not self._unsharded.pinned:
            call = stack.forward.bind(args, kwargs)
            if call is None:
                self._report(stack, "its arguments are in no form that spmd.experts() lists")
            elif obstacle := self._obstacle(stack):
                self._report(stack, obstacle)
            else:
                result = self._dispatch(stack, call, again)
        if not again and (torch.is_grad_enabled() or module.training):
            stack.dispatched = result is not None
        return module.forward(*args, **kwargs) if result is None else result

    def _obstacle(self, stack: _SplitStack) -> str | None:
        """Tiles have gradients of their own, which pass the parameter by."""
        own = dict(stack.forward.module.named_parameters())
        slots = stack.slots
        if own.keys() != slots.keys() or any(own[k] is not s.param for k, s in slots.items()):
            return "its parameters have been replaced or parametrized"
        if tracing.transforms_active():
            return "it is inside a torch.func transform"
        for slot in slots.values():
            with autograd.unintercepted():
                if tracing.has_gradient_hooks(slot.param) or tensors.has_held_accumulator(
                    slot.param
                ):
                    return f"{slot.name} has a gradient hook"
            if slot.param_dtype and not self._state.computing:
                return "param_dtype applies only inside model(...)"
        return None

    def _dispatch(self, stack: _SplitStack, call: ExpertCall, again: bool) -> Tensor | None:
        """None if the tokens can't travel."""
        store, slots = self._store, stack.slots.values()
        mesh, rank, written = store.mesh, store.rank, store.writes.values
        self._unsharded.write_back(quick=True)
        if not again and not written.keys().isdisjoint(slots):
            # What all trainers have written alike goes into the shards at any exchange.
            self._meet.request("written", what=f"storing what was written to {stack.name}")
            if not written.keys().isdisjoint(slots):
                self._report(stack, "the trainers have written different values to it")
                return None
        routes = Routes(stack.name, call, mesh.count(stack.axes))
        # A trainer that is in an all-to-all serves no gathers, so these come first.
        tiles = [Tile(s.name, s.param, self._tile(s.name), s.reduce_dtype) for s in slots]
        self._calls += 1
        note = self._calls, routes.load
        notes = self._share_again(stack, note) if again else self._share(stack, call, tiles, note)
        if notes is None:
            return None
        peers = mesh.peers(rank, stack.axes)
        replicas = mesh.peers(rank, [axis for axis in mesh.model if axis not in stack.axes])
        regathers = store.buckets.reshards_after_forward and any(
            slot.name in store.buckets.tiles for slot in slots
        )
        meet = partial(self._meet_in_backward, stack.name, notes[min(notes)][0], regathers)
        groups = comm.group(peers, "experts"), comm.group(replicas, "experts")
        transfers = AllToAll(stack.name, *groups, [notes[peer][1] for peer in peers], meet)
        return transfers.run(call, routes, tiles)

    def _share(
        self, stack: _SplitStack, call: ExpertCall, tiles: list[Tile], note: Any
    ) -> _Notes | None:
        """Trainers make the same call if it would take the same collectives."""
        state, grad, device = self._state, torch.is_grad_enabled(), call.tokens.device.type
        rows = (one for one in (call.tokens, call.weights) if one is not None)
        kind = (
            [(str(one.dtype), one.shape[-1], grad and one.requires_grad) for one in rows],
            [tile.value.requires_grad for tile in tiles],
            torch.is_autocast_enabled(device) and str(torch.get_autocast_dtype(device)),
        )
        what, begins = f"sending tokens to {stack.name}", (stack.name, state.mode)
        while True:  # one that trains waits for those that evaluate by themselves
            self._evaluated = False
            args = stack.name, repr(kind), grad
            notes = self._meet.request(*args, what=what, note=note, begins=begins)
            if not (grad and self._evaluated):
                break
        if notes is None:
            if grad and state.join is None:
                self._report(stack, "another trainer is not making the same call")
            return None
        counts = zip(*(load.experts for _, load in notes), strict=True)
        self.loads[stack.name] = loads = list(map(sum, counts))
        # With no token anywhere, only the module knows whether its weights get a gradient.
        return dict(enumerate(notes)) if any(loads) else None

    def _share_again(self, stack: _SplitStack, note: Any) -> _Notes:
        """A checkpoint must repeat what the forward did, so this waits for the others."""
        return self._among(f"recomputing {stack.name}", stack.name, note)

    def _meet_in_backward(self, name: str, number: int, regathers: bool, computed: bool) -> None:
        """The experts' own backward needs the other trainers only to gather tiles again."""
        if regathers or not computed:
            self._among(f"the backward of {name}" + ", its end" * computed, number, None)

    def _among(self, what: str, tag: Any, note: Any) -> dict[int, Any]:
        ranks = self._store.mesh.peers(self._store.rank, self._store.mesh.model)
        head = f"{what} {tag}\n".encode()
        with coordinator.lock():
            messages = coordinator.among(ranks, head + pickle.dumps(note), what)
        if not all(message.startswith(head) for message in messages):
            raise RuntimeError(
                f"Trainers that share experts are out of step: another is not at {what}. They "
                "must all call backward on the results of the same forwards, in the same order."
            )
        return {r: pickle.loads(m[len(head) :]) for r, m in zip(ranks, messages, strict=True)}

    def _serve_meeting(self, request: Request) -> list[Any] | None:
        self._evaluated |= request.args[-1] is False
        return request.notes

    def _report(self, stack: _SplitStack, reason: str) -> None:
        if reason not in stack.reported:
            stack.reported.add(reason)
            fallback = spmd.Fallback(stack.name, "forward", reason)
            warnings.warn(f"{fallback}.", spmd.FallbackWarning, stacklevel=1)
