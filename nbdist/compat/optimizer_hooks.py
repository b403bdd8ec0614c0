"""Hooks around the steps of plain optimizers: count them, and keep the stop button out of them."""

import sys
import weakref
from collections import Counter
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbdist._torch import comm as private
from nbdist.comm import groups, meter, nccl_abort
from nbdist.compat.attribution import Callers
from nbdist.runtime import interrupts, state
from nbdist.runtime.membership import world
from nbdist.runtime.snapshots import Snapshot

# Device, kind and bytes of each tensor, under a key by which optimizers that share it agree.
Held = dict[tuple[int, str], tuple[torch.device, str, int]]


@dataclass
class OptimizerProgress:
    """How far one optimizer has got on this trainer."""

    ranks: tuple[int, ...]  # who holds the other shards of its DTensors; empty if it has none
    steps: int = 0
    ready: bool = False  # its gradients are final, and it was waiting for the other shards
    torn: bool = False  # a step has begun, and not ended
    spoiled: bool = False  # a step that was queued on the GPU used an aborted reduction
    active: bool = False  # in the current cell
    held: Snapshot[Held] | None = None


class _Optimizers:
    def __init__(self) -> None:
        self.progress = weakref.WeakKeyDictionary[Optimizer, OptimizerProgress]()
        self.catching_up = False
        self.outermost: FrameType | None = None


def progress() -> weakref.WeakKeyDictionary[Optimizer, OptimizerProgress]:
    return state(_Optimizers).progress


def install() -> list[private.Undo]:
    return [
        register_optimizer_step_pre_hook(_before).remove,
        register_optimizer_step_post_hook(_after).remove,
    ]


def reset() -> None:
    """Forget a step that an exception ended."""
    state(_Optimizers).outermost, state(Callers).updating = None, False
    interrupts.unshield_frame()


def catch_up(optimizer: Optimizer) -> None:
    """Take the step that the other shards have taken already."""
    state(_Optimizers).catching_up = True
    try:
        optimizer.step()
    finally:
        state(_Optimizers).catching_up = False


def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling() or getattr(optimizer, "_nbdist_managed", False):
        return
    every, frame = state(_Optimizers), sys._getframe(1)
    if every.outermost is not None and interrupts.is_running(every.outermost, frame):
        return  # one optimizer's step calls another's
    if (own := every.progress.get(optimizer)) is None:
        held = Snapshot[Held](partial(_held, weakref.ref(optimizer)), {})
        own = every.progress[optimizer] = OptimizerProgress(_mesh(optimizer), held=held)
    own.active = True
    # A closure runs forward and backward inside the step, which must stay interruptible.
    plain = not any(callable(one) for one in (*args[1:], *kwargs.values()))
    if world().interactive and plain:
        if len(own.ranks) > 1 and not every.catching_up:
            # Shards have no copy to be restored from, so none is updated until all can be.
            own.ready = True
            groups.group(own.ranks, "step").share(b"", "optimizer.step()")
        interrupts.shield_frame(frame)
        own.ready, own.torn = False, True
        # Without that exchange, a peer may never have launched the reduction before this step.
        patience = 10 if len(own.ranks) > 1 else 0.5
        nccl_abort.protect(patience, lambda: setattr(own, "spoiled", True))
    every.outermost, state(Callers).updating = frame, plain


def _after(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling() or sys._getframe(1) is not state(_Optimizers).outermost:
        return
    own = progress()[optimizer]
    own.steps, own.torn = own.steps + 1, False
    meter.count_step(id(optimizer))
    if own.held is not None:
        own.held.publish()
    reset()


def _mesh(optimizer: Optimizer) -> tuple[int, ...]:
    meshes = {
        id(mesh): mesh
        for group in optimizer.param_groups
        for parameter in group["params"]
        if type(parameter).__name__ == "DTensor" and (mesh := parameter.device_mesh) is not None
    }
    spans = [set(mesh.mesh.flatten().tolist()) for mesh in meshes.values()]
    widest = max(spans, key=len, default=set())
    # Unless one mesh holds all the others, trainers would not agree on who takes part.
    holds_all = all(span <= widest for span in spans)
    return tuple(sorted(widest)) if widest and holds_all and world().rank in widest else ()


def memory() -> Counter[tuple[torch.device, str]]:
    """The bytes held by models that a plain optimizer has stepped. Thread-safe."""
    found: Held = {}
    for optimizer, own in list(progress().items()):
        if own.held is not None and not getattr(optimizer, "_nbdist_managed", False):
            found |= own.held.value()
    sizes: Counter[tuple[torch.device, str]] = Counter()
    for device, kind, size in found.values():
        sizes[device, kind] += size
    return sizes


def _held(reference: weakref.ref[Optimizer]) -> Held:
    found: Held = {}
    if (optimizer := reference()) is None:
        return found
    for parameter in (one for group in optimizer.param_groups for one in group["params"]):
        if type(parameter).__module__.startswith("nbdist."):
            continue  # a job has taken it over, and reading it would gather it
        tensors = [(parameter, "parameter", parameter), (parameter, "gradient", parameter.grad)]
        tensors += [(one, "optimizer", one) for one in optimizer.state.get(parameter, {}).values()]
        for key, kind, one in tensors:
            if isinstance(one, torch.Tensor):
                found[id(key), kind] = one.device, kind, private.local_bytes(one)
    return found
