"""What runs in place of ``optimizer.step()``."""

import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from nbdist import comm
from nbdist._torch import autograd
from nbdist.job.handler import HeldState
from nbdist.plan import PlanError, Served
from nbdist.sharding import coordinator, parameter
from nbdist.sharding.agreement import Agreement
from nbdist.sharding.mesh_store import MeshStore
from nbdist.sharding.reshard import movers
from nbdist.sharding.state import JobState
from nbdist.sharding.store import ParamGroup, Slot
from nbdist.sharding.unsharded import UnshardedCache


class Stepper:
    """``settle`` hands the stores what the job's hooks hold. ``stepped`` follows each step."""

    def __init__(
        self,
        state: JobState,
        mesh_store: MeshStore,
        unsharded: UnshardedCache,
        agreement: Agreement,
        reach: str,
        settle: Callable[[], None],
        stepped: Callable[[], None],
    ) -> None:
        self._state, self._mesh_store, self._unsharded = state, mesh_store, unsharded
        self._agreement, self._reach = agreement, reach
        self._settle, self._stepped = settle, stepped
        optimizer = state.optimizer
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
        self._state.optimizer._nbdist_managed = False
        self._removed = True

    def _step(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        state, optimizer = self._state, self._state.optimizer
        state.check_open()
        if self._unsharded.pinned:
            raise RuntimeError("optimizer.step() can't run inside job.gathered(). Leave it first.")
        # The user's hooks run out here, where they see whole tensors and not shards.
        before, after = autograd.step_hooks(optimizer)
        args = (optimizer, *args)
        for hook in before:
            args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)
        result = self._update(list(args[1:]), dict(kwargs))
        for hook in after:
            hook(optimizer, args, kwargs)
        self._stepped()
        return result

    def _update(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        state = self._state
        closure = args[0] if args and callable(args[0]) else kwargs.get("closure")
        results = []

        def local_step() -> None:
            with autograd.step_hooks_lifted(state.optimizer):
                results.append(self._inner(*args, **kwargs))

        if closure is not None and self._reach == "model":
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
        state = self._state
        self._settle()
        skipped = self._unscale_for_fused()
        groups = state.groups()
        if sum(len(group.slots) for group in groups) != self._known:
            self._check_added(groups)
            self.mark_held_state()
        amp = {k: v for k, v in vars(state.optimizer).items() if k in ("grad_scale", "found_inf")}

        def compare(fingerprints: list[int]) -> None:
            if len(set(fingerprints)) > 1:
                groups[:] = self._follow_trainer0(groups)
            groups[:] = _broadcast_device_options(groups)

        def change() -> None:
            for store in state.stores if not skipped else ():
                store.commit(state.step, groups)
            held = [slot.param for slot in state.intercepted]
            with self._using(groups, amp), parameter.suspended(held), self._mesh_store.exposed():
                local_step()
            state.set_step(state.step + 1)

        if state.lockstep:
            what = f"optimizer.step() of job {state.name!r}"
            self._agreement.commit(what, change, _fingerprint(groups), compare)
        else:
            with comm.shield():
                change()

    def _unscale_for_fused(self) -> bool:
        """`GradScaler` leaves unscaling and skipping to a fused optimizer; servers need both."""
        state = self._state
        found_inf = getattr(state.optimizer, "found_inf", None)
        served = [slot for slot in state.intercepted if slot.store is not self._mesh_store]
        if found_inf is None or not served:
            return False
        scale = getattr(state.optimizer, "grad_scale", None)
        if scale is not None:
            factor = 1 / float(scale)
            for slot in served:
                if slot.store.has_grad(slot):
                    slot.store.scale_grad(slot, factor)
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
        optimizer = self._state.optimizer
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
        entries = saved["state"]
        for key in [key for key, entry in entries.items() if isinstance(entry, HeldState)]:
            entries[key] = entries[key].whole()
            if not entries[key]:
                del entries[key]

    def _scatter_state(self, optimizer: Any) -> None:
        state = self._state
        for slot in state.intercepted:
            slot.store.write_state(slot, dict(optimizer.state.pop(slot.param, {})))
        self.mark_held_state()

    def mark_held_state(self) -> None:
        state = self._state
        slots = [slot for group in state.groups() for slot in group.slots]
        self._known = len(slots)
        self._held = [slot for slot in slots if slot.intercepted]
        for slot in self._held:
            state.optimizer.state[slot.param] = HeldState(state, slot)

    def take_replaced_state(self) -> None:
        """Follow ``optimizer.state.clear()``, and entries that the user has removed or set."""
        entries = self._state.optimizer.state
        for slot in self._held:
            if type(entries.get(slot.param)) is not HeldState:
                slot.store.write_state(slot, dict(entries.get(slot.param, {})))
                entries[slot.param] = HeldState(self._state, slot)

    def _check_added(self, groups: list[ParamGroup]) -> None:
        """``add_param_group`` may have given the optimizer a tensor that the plan has split."""
        state = self._state
        for slot in (slot for group in groups for slot in group.slots):
            whole = isinstance(slot.placement, Served) and len(slot.placement.blocks) == 1
            suits = self._reach == "element" or (self._reach == "tensor" and whole)
            if slot.intercepted and not suits:
                raise PlanError(
                    f"{type(state.optimizer).__name__} is not element-wise, so it can't update "
                    f"{slot.name} where that is now. Replicate it first, with job.apply()."
                )


def _broadcast_device_options(groups: list[ParamGroup]) -> list[ParamGroup]:
    """Comparing options that are tensors on a GPU would wait for it, so all take trainer0's."""
    followed = []
    for group in groups:
        copies = {key: value.clone() for key, value in group.options.items() if _on_device(value)}
        for copy in copies.values():
            movers().broadcast(copy, 0, None).wait()
        followed.append(ParamGroup(group.options | copies, group.slots) if copies else group)
    return followed


def _on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def _plain(value: Any) -> Any:
    """A hyperparameter as comparable data. Objects, whose reprs hold addresses, count as equal."""
    if isinstance(value, Tensor):
        return "a tensor" if _on_device(value) else value.tolist()
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value if isinstance(value, int | float | str) else None


def _fingerprint(groups: Sequence[ParamGroup]) -> int:
    options = [[_plain(value) for value in group.options.values()] for group in groups]
    return zlib.crc32(repr(options).encode())
