"""What runs in place of ``optimizer.step()``."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nbdist import comm
from nbdist._torch import autograd
from nbdist.job.handler import HeldState
from nbdist.plan import PlanError, Served
from nbdist.sharding import coordinator, parameter
from nbdist.sharding.store import ParamGroup, Slot

if TYPE_CHECKING:
    from nbdist.job.job import Job

_NOT_OPTIONS = ("params", "param_names")


class Stepper:
    def __init__(self, job: Job) -> None:
        self._job = job
        optimizer = job.optimizer
        self._slots = {id(slot.param): slot for slot in job.slots}
        self._inner = optimizer.step
        self._warned = self._removed = False
        self._known = 0
        self._held: list[Slot] = []

        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            return self._inner(*args, **kwargs) if self._removed else self._step(args, kwargs)

        # A scheduler marks the step that it has wrapped, and wraps only bound methods.
        vars(step).update(getattr(self._inner, "__dict__", {}))
        optimizer.step = MethodType(step, optimizer)
        optimizer._nbdist_managed = True
        self._handles = [
            optimizer.register_state_dict_post_hook(self._gather_state, prepend=True),
            optimizer.register_load_state_dict_post_hook(self._scatter_state, prepend=True),
        ]

    def remove(self) -> None:
        """The step stays in place and passes calls on, since a scheduler may have wrapped it."""
        for handle in self._handles:
            handle.remove()
        self._job.optimizer._nbdist_managed = False
        self._removed = True

    def groups(self) -> list[ParamGroup]:
        return [
            ParamGroup(
                {key: value for key, value in group.items() if key not in _NOT_OPTIONS},
                tuple(self._slots[id(p)] for p in group["params"] if id(p) in self._slots),
            )
            for group in self._job.optimizer.param_groups
        ]

    def _step(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        job, optimizer = self._job, self._job.optimizer
        job.check_open()
        if job.unsharded.pinned:
            raise RuntimeError("optimizer.step() can't run inside job.gathered(). Leave it first.")
        # The user's hooks run out here, where they see whole tensors and not shards.
        before, after = autograd.step_hooks(optimizer)
        args = (optimizer, *args)
        for hook in before:
            args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)
        result = self._update(list(args[1:]), dict(kwargs))
        for hook in after:
            hook(optimizer, args, kwargs)
        job.forward.stepped()
        return result

    def _update(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        job = self._job
        closure = args[0] if args and callable(args[0]) else kwargs.get("closure")
        results = []

        def local_step() -> None:
            with autograd.step_hooks_lifted(job.optimizer):
                results.append(self._inner(*args, **kwargs))

        if closure is not None and job.reach == "model":
            # Such as L-BFGS. It calls the closure as it likes, so this can't be shielded.
            local_step()
            self._commit(lambda: None)
            return results[0]
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            if "closure" in kwargs:
                kwargs["closure"] = lambda: loss
            else:
                args[0] = lambda: loss
        self._commit(local_step)
        return results[0]

    def _commit(self, local_step: Callable[[], None]) -> None:
        job = self._job
        job.unsharded.end_all()
        job.backward.catch_up()
        job.gradients.settle()
        self.take_replaced_state()
        skipped = self._unscale_for_fused()
        groups = self.groups()
        if sum(len(group.slots) for group in groups) != self._known:
            self._check_added(groups)
            self.mark_held_state()
        amp = {k: v for k, v in vars(job.optimizer).items() if k in ("grad_scale", "found_inf")}

        def compare(fingerprints: list[int]) -> None:
            if len(set(fingerprints)) > 1:
                groups[:] = self._follow_trainer0(groups)

        def change() -> None:
            for store in job.stores if not skipped else ():
                store.commit(job.step, groups)
            held = [slot.param for slot in job.intercepted]
            with self._using(groups, amp), parameter.suspended(held), job.mesh_store.exposed():
                local_step()
            job.set_step(job.step + 1)

        if job.lockstep:
            what = f"optimizer.step() of job {job.name!r}"
            job.agreement.commit(what, change, _fingerprint(groups), compare)
        else:
            with comm.shield():
                change()

    def _unscale_for_fused(self) -> bool:
        """`GradScaler` leaves unscaling and skipping to a fused optimizer; servers need both."""
        job = self._job
        found_inf = getattr(job.optimizer, "found_inf", None)
        served = [slot for slot in job.intercepted if slot.store is not job.mesh_store]
        if found_inf is None or not served:
            return False
        scale = getattr(job.optimizer, "grad_scale", None)
        for slot in served if scale is not None else ():
            if slot.store.has_grad(slot):
                slot.store.scale_grad(slot, 1 / float(scale))  # type: ignore[arg-type]
        return bool(found_inf)

    def _follow_trainer0(self, groups: list[ParamGroup]) -> list[ParamGroup]:
        mine = [{k: _plain(v) for k, v in group.options.items()} for group in groups]
        first = coordinator.everyone().share_object(mine, "comparing hyperparameters")[0]
        changes = [
            {key: value for key, value in theirs.items() if ours.get(key) != value}
            for ours, theirs in zip(mine, first, strict=True)
        ]
        if any(changes) and not self._warned:
            self._warned = True
            keys = ", ".join(sorted({key for change in changes for key in change}))
            warnings.warn(
                f"The optimizer's {keys} on {comm.world().name} differs from trainer0's, so "
                "trainer0's is used. A scheduler that missed a step or follows one trainer's "
                "loss does this.",
                stacklevel=2,
            )
        pairs = zip(groups, changes, strict=True)
        return [ParamGroup(group.options | change, group.slots) for group, change in pairs]

    @contextmanager
    def _using(self, groups: list[ParamGroup], amp: dict[str, Any]) -> Iterator[None]:
        """Give the optimizer the options that were voted on, which a late commit needs too."""
        optimizer = self._job.optimizer
        swapped = [
            (live, key, live.get(key), value)
            for live, group in zip(optimizer.param_groups, groups, strict=True)
            for key, value in group.options.items()
            if live.get(key) is not value
        ]
        missing = amp.keys() - vars(optimizer).keys()
        vars(optimizer).update(amp)
        for live, key, _, value in swapped:
            live[key] = value
        try:
            yield
        finally:
            for live, key, own, _ in swapped:
                live[key] = own
            for key in missing:
                delattr(optimizer, key)

    def _gather_state(self, optimizer: Any, saved: dict[str, Any]) -> None:
        state = saved["state"]
        for key in [key for key, entry in state.items() if isinstance(entry, HeldState)]:
            state[key] = state[key].whole()
            if not state[key]:
                del state[key]

    def _scatter_state(self, optimizer: Any) -> None:
        job = self._job
        for slot in job.intercepted:
            slot.store.write_state(slot, dict(optimizer.state.pop(slot.param, {})))
        self.mark_held_state()

    def mark_held_state(self) -> None:
        job = self._job
        slots = [slot for group in self.groups() for slot in group.slots]
        self._known = len(slots)
        self._held = list(filter(job.is_intercepted, slots))
        for slot in self._held:
            job.optimizer.state[slot.param] = HeldState(job, slot)

    def take_replaced_state(self) -> None:
        """Follow ``optimizer.state.clear()``, and entries that the user has removed or set."""
        state = self._job.optimizer.state
        for slot in self._held:
            if type(state.get(slot.param)) is not HeldState:
                slot.store.write_state(slot, dict(state.get(slot.param, {})))
                state[slot.param] = HeldState(self._job, slot)

    def _check_added(self, groups: list[ParamGroup]) -> None:
        """``add_param_group`` may have given the optimizer a tensor that the plan has split."""
        job = self._job
        for slot in (slot for group in groups for slot in group.slots):
            whole = isinstance(slot.placement, Served) and len(slot.placement.blocks) == 1
            suits = job.reach == "element" or (job.reach == "tensor" and whole)
            if job.is_intercepted(slot) and not suits:
                raise PlanError(
                    f"{type(job.optimizer).__name__} is not element-wise, so it can't update "
                    f"{slot.name} where that is now. Replicate it first, with job.apply()."
                )


def _plain(value: Any) -> Any:
    """A hyperparameter as comparable data. Objects, whose reprs hold addresses, count as equal."""
    if isinstance(value, Tensor):
        return value.tolist()
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value if isinstance(value, int | float | str) else None


def _fingerprint(groups: Sequence[ParamGroup]) -> int:
    options = [[_plain(value) for value in group.options.values()] for group in groups]
    return zlib.crc32(repr(options).encode())
