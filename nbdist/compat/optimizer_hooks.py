"""Hooks around the steps of plain optimizers: count them, and keep the stop button out of them."""

import sys
import threading
import weakref
from collections import Counter
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbdist._torch import comm as private
from nbdist.comm import groups, meter, nccl
from nbdist.compat import attribution
from nbdist.runtime import interrupts
from nbdist.runtime.membership import world


@dataclass
class OptimizerProgress:
    """How far one optimizer has got on this trainer."""

    ranks: tuple[int, ...]  # who holds the other shards of its DTensors; empty if it has none
    steps: int = 0
    ready: bool = False  # its gradients are final, and it was waiting for the other shards
    torn: bool = False  # a step has begun, and not ended
    active: bool = False  # in the current cell
    aside: bool = False  # it last stepped outside the main thread, so its tensors can't be read


progress: "weakref.WeakKeyDictionary[Optimizer, OptimizerProgress]" = weakref.WeakKeyDictionary()
_interactive = False
_catching_up = False
_outermost: FrameType | None = None


def install(interactive: bool) -> list[private.Undo]:
    global _interactive
    _interactive = interactive
    return [
        register_optimizer_step_pre_hook(_before).remove,
        register_optimizer_step_post_hook(_after).remove,
    ]


def reset() -> None:
    """Forget a step that an exception ended."""
    global _outermost
    _outermost, attribution.updating = None, False
    interrupts.let_go()


def catch_up(optimizer: Optimizer) -> None:
    """Take the step that the other shards have taken already."""
    global _catching_up
    _catching_up = True
    try:
        optimizer.step()
    finally:
        _catching_up = False


def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    global _outermost
    if torch.compiler.is_compiling() or getattr(optimizer, "_nbdist_managed", False):
        return
    frame = sys._getframe(1)
    if _outermost is not None and interrupts.is_running(_outermost, frame):
        return  # one optimizer's step calls another's
    own = progress.get(optimizer) or progress.setdefault(
        optimizer, OptimizerProgress(_mesh(optimizer))
    )
    own.active, own.aside = True, threading.current_thread() is not threading.main_thread()
    # A closure runs forward and backward inside the step, which must stay interruptible.
    plain = not any(callable(one) for one in (*args[1:], *kwargs.values()))
    if _interactive and plain:
        if len(own.ranks) > 1 and not _catching_up:
            # Shards have no copy to be restored from, so none is updated until all can be.
            own.ready = True
            groups.group(own.ranks, "step").share(b"", "optimizer.step()")
        interrupts.hold(frame)
        own.ready, own.torn = False, True
        # Without that meeting, a peer may never have started the reduction that this step follows.
        nccl.protect(10 if len(own.ranks) > 1 else 0.5, lambda: setattr(own, "torn", True))
    _outermost, attribution.updating = frame, plain


def _after(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling() or sys._getframe(1) is not _outermost:
        return
    own = progress[optimizer]
    own.steps, own.torn = own.steps + 1, False
    meter.count_step(id(optimizer))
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
    """The bytes held by models that a plain optimizer has stepped on the main thread."""
    found: dict[int, tuple[str, Any]] = {}
    for optimizer, own in list(progress.items()):
        if own.aside or getattr(optimizer, "_nbdist_managed", False):
            continue
        for parameter in (one for group in optimizer.param_groups for one in group["params"]):
            if type(parameter).__module__.startswith("nbdist."):
                continue  # a job has taken it over, and reading it would gather it
            state = [("optimizer", one) for one in optimizer.state.get(parameter, {}).values()]
            for kind, one in [("parameter", parameter), ("gradient", parameter.grad), *state]:
                found[id(one)] = kind, one
    sizes: Counter[tuple[torch.device, str]] = Counter()
    for kind, one in found.values():
        if isinstance(one, torch.Tensor):
            sizes[one.device, kind] += private.local_bytes(one)
    return sizes
