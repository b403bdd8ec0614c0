"""Give a model built on the ``meta`` device its values, one module at a time.

Each module is initialised whole and placed before the next one is, so no trainer holds more than
its shards and one module.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from nbdist import comm
from nbdist._torch import autograd
from nbdist.job.moves import Mover
from nbdist.job.survey import Target
from nbdist.ps.optimizers import Recipe
from nbdist.sharding import parameter
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot


def is_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def check(model: nn.Module) -> None:
    """Raise, before anything changes, if some meta tensor has nothing to initialise it."""
    for prefix, module, initialisers in _walk(model, "", None):
        for name, tensor in _own(module) if not initialisers else ():
            if tensor.is_meta:
                raise _uninitialised(prefix + name, module)


@torch.no_grad()
def materialise(state: JobState, mover: Mover, target: Target) -> None:
    """*Together.* Afterwards the slots that were on meta have their placements."""
    device = comm.world().device
    waiting = {id(slot.param): slot for slot in state.slots if slot.param.is_meta}
    for slot in waiting.values():
        param = slot.param
        data = parameter.placeholder(torch.empty(0, dtype=param.dtype, device=device), param.shape)
        real = nn.Parameter(data, param.requires_grad)
        real.__class__ = type(param)
        vars(real).update(vars(param))
        torch.utils.swap_tensors(param, real)
    for prefix, module, initialisers in _walk(state.model, "", None):
        slots = [waiting.pop(id(p)) for p in module.parameters(recurse=False) if id(p) in waiting]
        for slot in slots:
            slot.param.data = _blank(slot.param, device)
        fresh: dict[str, Tensor] = {slot.name: slot.param for slot in slots}
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_meta:
                fresh[prefix + name] = autograd.own_buffers(module)[name] = _blank(buffer, device)
        if not fresh:
            continue
        _initialise(module, initialisers, fresh)
        for name, tensor in fresh.items():
            if tensor.isnan().any():
                raise _uninitialised(name, module)
        for slot in slots:
            _renew_state(state, slot)
        mover.quiesce()
        mover.move(target, slots)


def _initialise(
    module: nn.Module, initialisers: list[Callable[[], None]], fresh: dict[str, Tensor]
) -> None:
    """A module's tensors that already had values keep them: a tied weight, or a loaded one."""
    new = {id(tensor) for tensor in fresh.values()}
    kept = [(t, t.detach().clone()) for _, t in _own(module) if id(t) not in new]
    for initialise in initialisers:
        initialise()
    for tensor, value in kept:
        tensor.copy_(value)


def _walk(
    module: nn.Module, prefix: str, outer: Callable[[nn.Module], None] | None
) -> Iterator[tuple[str, nn.Module, list[Callable[[], None]]]]:
    """Children first, as constructors run. Hugging Face models initialise from the top."""
    outer = getattr(module, "_init_weights", outer)
    for name, child in module.named_children():
        yield from _walk(child, f"{prefix}{name}.", outer)
    steps = [autograd.initialiser(module), outer and partial(outer, module)]
    yield prefix, module, [step for step in steps if step is not None]


def _own(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _blank(like: Tensor, device: torch.device) -> Tensor:
    value = math.nan if like.is_floating_point() else 0
    return torch.full(like.shape, value, dtype=like.dtype, device=device)


def _renew_state(state: JobState, slot: Slot) -> None:
    """Some optimizers, such as Adagrad, make their state when they are built: on meta."""
    for group in (
        state.groups() if state.optimizer and state.optimizer.state.get(slot.param) else ()
    ):
        if slot in group.slots:
            rebuilt = Recipe.of(state.optimizer).build([slot.param], group.options)
            state.optimizer.state[slot.param] = rebuilt.state[slot.param]


def _uninitialised(name: str, module: nn.Module) -> ValueError:
    return ValueError(
        f"{name} is on the meta device, and nothing gives it a value. Add a reset_parameters() "
        f"method that sets it to {type(module).__name__}, or build that module on a real device."
    )
