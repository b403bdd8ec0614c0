"""Puts the user's own DDP, FSDP2 and DTensor models back in step after a failure."""

import gc
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbdist._torch import comm as private
from nbdist.comm import groups
from nbdist.comm.groups import Group
from nbdist.compat import attribution, optimizer_hooks, user_groups
from nbdist.compat.attribution import Callers, DdpReplica
from nbdist.rpc import serializer
from nbdist.runtime import state, step_timer, waits
from nbdist.runtime.membership import world


class _Built(Counter[tuple[Any, ...]]):
    """How many DDP models were made at each point in a group's calls."""


def install() -> list[private.Undo]:
    return private.patch_ddp(_register, _before_forward)


def _before_forward(ddp: Any) -> None:
    step_timer.timer().forward_begins()
    attribution.expect_buckets(ddp)


def _register(ddp: Any) -> None:
    if ddp in state(Callers).replicas:
        state(Callers).replicas[ddp].layout = None
    elif (group := user_groups.describe(ddp.process_group)) is not None:
        # Making one is collective, so the group has had the same number of calls on every rank.
        moment = (
            group.members,
            group.name,
            world().epoch,
            waits.call_counts().get(group.stream, 0),
        )
        state(_Built)[moment] += 1
        state(Callers).replicas[ddp] = DdpReplica((*moment, state(_Built)[moment]))


def begin_cell() -> None:
    for one in (*state(Callers).replicas.values(), *optimizer_hooks.progress().values()):
        one.active = False  # type: ignore[attr-defined]


def repair() -> None:
    """All trainers call this, once their groups work again."""
    for root in private.fsdp_roots():
        private.reset_fsdp(root)
    here = world()
    units: dict[tuple[Any, ...], Any] = {}
    active = set()
    for ddp, replica in state(Callers).replicas.items():
        units[replica.key] = ddp
        active |= {replica.key} if replica.active else set()
    for optimizer, progress in optimizer_hooks.progress().items():
        spoiled, progress.spoiled = progress.spoiled, False
        progress.torn |= spoiled
        progress.active |= spoiled  # the GPU may have been cells behind
        if len(progress.ranks) > 1 and progress.active:
            members = tuple(f"trainer{rank}" for rank in progress.ranks)
            shapes = [tuple(p.shape) for p in _parameters(optimizer)]
            key: tuple[Any, ...] = (members, type(optimizer).__name__, repr(shapes))
            while key in units:  # a twin
                key = (*key, "again")
            units[key] = optimizer
            active.add(key)
    reports = groups.group(here.trainers, "recovery").share_object((set(units), active), "recovery")
    held = {name: keys for name, (keys, _) in zip(here.trainers, reports, strict=True)}
    wanted = [key for key in units if any(key in active for _, active in reports)]
    found = Companions() if wanted else None
    for key in sorted(wanted, key=repr):
        # A replacement lacks the model, but the survivors' copies must still agree.
        group = groups.group([name for name in key[0] if key in held[name]], "recovery")
        assert found is not None
        if isinstance(units[key], Optimizer):
            _repair_shards(units[key], group, found)
        else:
            _repair_replicas(units[key], group, found)


class Companions:
    """The optimizers, schedulers and gradient scalers that exist. Nothing else points to them."""

    def __init__(self) -> None:
        bases = (Optimizer, LRScheduler, torch.amp.GradScaler)
        everything = gc.get_objects()
        wanted = {kind for kind in set(map(type, everything)) if issubclass(kind, bases)}
        self._objects = [one for one in everything if type(one) in wanted]

    def optimizers(self, parameters: Sequence[torch.Tensor]) -> list[tuple[Any, Optimizer]]:
        """Those of ``parameters``, each with a key by which other trainers can find their own."""
        position, found = {id(one): i for i, one in enumerate(parameters)}, []
        for one in self._objects:
            if isinstance(one, Optimizer) and hasattr(one, "param_groups"):
                owned = tuple(position.get(id(parameter), -1) for parameter in _parameters(one))
                # An optimizer that wraps another, as Accelerate's does, shares its state.
                if max(owned, default=-1) >= 0 and "param_groups" in vars(one):
                    found.append(((type(one).__name__, owned), one))
        return found

    def schedulers(self, optimizer: Optimizer) -> list[LRScheduler]:
        own = [
            one
            for one in self._objects
            if isinstance(one, LRScheduler)
            and getattr(getattr(one, "optimizer", None), "param_groups", 0)
            is optimizer.param_groups
        ]
        inner = {id(child) for one in own for child in private.inner_schedulers(one)}
        outer = [one for one in own if id(one) not in inner]
        return sorted(outer, key=lambda one: (type(one).__name__, epoch_of(one)))

    def scalers(self) -> list[torch.amp.GradScaler]:
        return [s for s in self._objects if isinstance(s, torch.amp.GradScaler) and s.is_enabled()]


def _repair_replicas(ddp: Any, group: Group, found: Companions) -> None:
    """Copy everything from the replica that got furthest, unless all got equally far."""
    private.renew_reducer(ddp)
    parameters = private.ddp_parameters(ddp)
    optimizers = found.optimizers(parameters)
    active = [(key, one) for key, one in optimizers if _progress(one).active]
    torn = any(_progress(one).torn for _, one in active)
    steps = sum(_progress(one).steps for _, one in active)
    reports = group.share_object((not torn, steps, _checksum(parameters)), "recovery")
    leader = max(range(group.size), key=lambda i: reports[i][:2])
    if len(set(reports)) > 1 or not reports[leader][0]:
        for tensor in (*parameters, *ddp.module.buffers()):
            group.broadcast(tensor, leader, None).wait()
    # Gradients that the ranks don't agree on are from a backward pass that was cut short.
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if len(set(group.share_object(_checksum(gradients), "recovery"))) > 1 or len(set(reports)) > 1:
        for parameter in parameters:
            parameter.grad = None
    listed = [(key, _progress(one).steps) for key, one in active]
    for key, taken in group.share_object(listed, "recovery")[leader]:
        candidates = [one for own_key, one in optimizers if own_key == key]
        optimizer = min(candidates, key=lambda o: abs(_progress(o).steps - taken), default=None)
        own = optimizer and (_progress(optimizer).steps, _progress(optimizer).torn)
        states = group.share_object(own, "recovery")
        if optimizer is None or None in states:
            continue
        if set(states) != {(taken, False)}:
            _copy_state(optimizer, group, leader)
            progress = optimizer_hooks.progress().setdefault(optimizer, _progress(optimizer))
            progress.steps, progress.torn = taken, False
        _align_schedules(optimizer, group, found)


def _repair_shards(optimizer: Optimizer, group: Group, found: Companions) -> None:
    """Nobody began a step before all were ready for it, so whoever is behind can take it now."""
    own = _progress(optimizer)
    latest = max(group.share_object(own.steps, "recovery"))
    if own.steps < latest and own.ready:
        optimizer_hooks.catch_up(optimizer)
    if own.torn or own.steps < latest:
        print(
            f"nbdist: optimizer.step() failed on {world().name}, whose shards may now be a step "
            "behind the others. Load a checkpoint if that matters.",
            file=sys.stderr,
        )
    own.steps, own.ready, own.torn = latest, False, False
    _align_schedules(optimizer, group, found)


def _copy_state(optimizer: Optimizer, group: Group, leader: int) -> None:
    """The state's outline travels as a pickle, and its tensors by broadcast."""
    parameters = _parameters(optimizer)
    states = [optimizer.state.get(parameter, {}) for parameter in parameters]
    outline, tensors = serializer.split(states if group.rank == leader else None)
    blanks = [(one.shape, one.dtype, one.is_cpu) for one in tensors]
    outline, blanks = group.share_object((outline, blanks), "recovery")[leader]
    if group.rank != leader:
        tensors = [
            torch.empty(shape, dtype=dtype, device="cpu" if on_cpu else world().device)
            for shape, dtype, on_cpu in blanks
        ]
    for tensor in tensors:
        group.broadcast(tensor, leader, None).wait()
    if group.rank != leader:
        optimizer.state.update(zip(parameters, serializer.join(outline, tensors), strict=True))


def follow_schedules(optimizers: Sequence[Optimizer], group: Group, leader: int) -> None:
    """*Together.* All take the hyperparameters, schedulers and gradient scaler of ``leader``."""
    found = Companions()
    for optimizer in optimizers:
        _align_schedules(optimizer, group, found, leader)


def _align_schedules(
    optimizer: Optimizer, group: Group, found: Companions, leader: int | None = None
) -> None:
    """Replicas with different learning rates or loss scales would drift apart from now on."""
    scalers = found.scalers()  # of several, there is no telling which is this optimizer's
    followers: list[Any] = [*found.schedulers(optimizer), *(scalers if len(scalers) == 1 else ())]
    settings = [{k: v for k, v in one.items() if k != "params"} for one in optimizer.param_groups]
    own = (sum(map(epoch_of, followers)), [type(one).__name__ for one in followers])
    try:
        saved = serializer.dumps((settings, [one.state_dict() for one in followers]))
    except Exception as error:  # the user's own classes; recovery must go on
        print(f"nbdist: could not compare the trainers' learning rates: {error}", file=sys.stderr)
        saved = b""
    reports = group.share_object((*own, saved), "recovery")
    furthest = max(reports, key=lambda report: report[0])
    _, kinds, theirs = furthest if leader is None else reports[leader]
    if theirs in (saved, b"") or kinds != own[1]:
        return
    settings, states = serializer.loads(theirs, "visit")
    for follower, one in zip(followers, states, strict=True):
        follower.load_state_dict(one)
    for param_group, values in zip(optimizer.param_groups, settings, strict=True):
        for name, value in values.items():
            if isinstance(param_group.get(name), torch.Tensor):
                param_group[name].copy_(value)
            else:
                param_group[name] = value


def epoch_of(scheduler: Any) -> int:
    inner = private.inner_schedulers(scheduler)
    return getattr(scheduler, "last_epoch", 0) + sum(map(epoch_of, inner))


def _progress(optimizer: Optimizer) -> optimizer_hooks.OptimizerProgress:
    return optimizer_hooks.progress().get(optimizer) or optimizer_hooks.OptimizerProgress(())


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _checksum(parameters: Sequence[torch.Tensor]) -> int:
    """Catches updates made without an optimizer. It adds bits, so that NaNs compare equal."""
    words = {8: torch.int64, 4: torch.int32, 2: torch.int16}
    dense = (one.coalesce().values() if one.is_sparse else one for one in parameters)
    sums = [
        one.detach().reshape(-1).view(words.get(one.itemsize, torch.uint8)).sum().item()
        for one in dense
    ]
    return hash(tuple(sums))
