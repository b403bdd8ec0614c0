"""What runs in place of an optimizer's update."""

import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nbdist import comm
from nbdist._torch.optimizers import StepInterposer
from nbdist.job.handler import HeldState
from nbdist.job.kept import KeptAliases
from nbdist.job.step_count import StepCounter
from nbdist.plan import Layout, PlanError, Served
from nbdist.ps import ServerError, optimizers
from nbdist.sharding import coordinator, parameter
from nbdist.sharding.agreement import Agreement
from nbdist.sharding.mesh_store import MeshStore
from nbdist.sharding.owners import OwnedTensors, owners
from nbdist.sharding.reshard import movers
from nbdist.sharding.state import JobState
from nbdist.sharding.store import ParamGroup, Slot
from nbdist.sharding.unsharded import UnshardedCache


class Stepper:
    """``settle`` hands the stores what the job's hooks hold. ``stepped`` follows each step.

    Only the update itself sees shards. Hooks, and whatever wraps ``step``, see whole tensors.
    """

    def __init__(
        self,
        state: JobState,
        mesh_store: MeshStore,
        unsharded: UnshardedCache,
        agreement: Agreement,
        kept: KeptAliases,
        reaches: Mapping[Optimizer, str],
        settle: Callable[[], None],
        stepped: Callable[[], None],
    ) -> None:
        self._state, self._mesh_store, self._unsharded = state, mesh_store, unsharded
        self._agreement, self._kept, self._reaches = agreement, kept, reaches
        self._settle, self._stepped = settle, stepped
        self._counter = StepCounter(state)
        self._warned = self._ended = False
        self._known: dict[Optimizer, list[Slot]] = {}
        self._held: list[tuple[Slot, Optimizer]] = []
        self._unscattered: tuple[int, OwnedTensors] | None = None
        self._taken: set[tuple[int, Optimizer]] = set()
        self._handles: list[Any] = []
        self._updates: dict[Optimizer, Callable[[], Any]] = {}
        for optimizer in state.optimizers:
            vars(optimizer)["_nbdist_managed"] = True
            interposer = StepInterposer(optimizer, partial(self._step, optimizer), self.after_hooks)
            self._updates[optimizer] = interposer.without_hooks
            self._handles += [
                interposer,
                optimizer.register_state_dict_post_hook(self._gather_state, prepend=True),
                optimizer.register_load_state_dict_post_hook(self._scatter_state, prepend=True),
            ]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        for optimizer in self._state.optimizers:
            vars(optimizer)["_nbdist_managed"] = False

    def recover(self) -> None:
        """*Together.* Deliver what owners have computed, and forget a step that is half taken."""
        self._ended = False
        self._state.stepped.clear()
        version, owned = self._unscattered or (0, None)
        if owned is not None and owned.wholes and version == self._state.version:
            owned.scatter(self._agreement, "an interrupted step")
        self._unscattered = None

    def skip(self, taken: Collection[Optimizer]) -> None:
        """These optimizers made their update of this step in the job that was resumed."""
        self._taken = {(self._state.step, optimizer) for optimizer in taken}

    def taken(self) -> set[Optimizer]:
        """The optimizers that have made their update of the step that is under way."""
        state = self._state
        return state.stepped | {one for step, one in self._taken if step == state.step}

    def is_vote(self, what: str) -> bool:
        return what in map(self._describe, self._state.optimizers)

    def unscattered(self) -> Collection[Slot]:
        """The slots whose shards have yet to get the update that an owner has made."""
        version, owned = self._unscattered or (0, None)
        return owned.wholes if owned is not None and version == self._state.version else ()

    def _step(
        self, optimizer: Optimizer, update: Callable[..., Any], *given: Any, **kwargs: Any
    ) -> Any:
        self._state.check_open()
        if self._unsharded.pinned:
            raise RuntimeError("optimizer.step() can't run inside job.gathered(). Leave it first.")
        self._state.run_after_step()
        args, results = list(given), []
        closure = args[0] if args and callable(args[0]) else kwargs.get("closure")

        def local_step() -> None:
            results.append(update(*args, **kwargs))

        if self._taken and (self._state.step, optimizer) in self._taken:
            self._taken.remove((self._state.step, optimizer))
            self._state.stepped.add(optimizer)
            return None if closure is None else torch.enable_grad()(closure)()
        if closure is not None and self._reaches[optimizer] == "model":
            # Such as L-BFGS. It calls the closure as it likes, so this can't be shielded.
            local_step()
            self._commit(optimizer, lambda: None)
            return results[0]
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            if "closure" in kwargs:
                kwargs["closure"] = lambda: loss
            else:
                args[0] = lambda: loss
        self._commit(optimizer, local_step)
        return results[0]

    def follow(
        self, optimizer: Optimizer, options: list[dict[str, Any]], scaling: dict[str, Any]
    ) -> None:
        """Under `Job.join`: update this trainer's shards as the others do. No hook is run."""
        self._state.run_after_step()
        for live, given in zip(optimizer.param_groups, options, strict=True):
            live.update(given)
        sharded = any(s in self._mesh_store.shards for s, one in self._held if one is optimizer)
        with _using(optimizer, self._state.groups(optimizer), scaling):
            self._commit(optimizer, self._updates[optimizer] if sharded else lambda: None)

    def after_hooks(self) -> None:
        ended, self._ended = self._ended, False
        if ended:
            if self._state.join is not None:
                self._state.join.step_ends()
            if self._state.autosave is not None:
                self._state.autosave()
            self._stepped()

    def _commit(self, optimizer: Optimizer, local_step: Callable[[], None]) -> None:
        state = self._state
        self._settle()
        self._kept.check()
        groups = state.groups(optimizer)
        slots = [slot for group in groups for slot in group.slots]
        if slots != self._known.get(optimizer):
            self._check_added(optimizer, slots)
            self.mark_held_state()
        amp = {k: v for k, v in vars(optimizer).items() if k in ("grad_scale", "found_inf")}
        if state.join is not None:
            state.join.updating(optimizer, amp)
        skipped = self._unscale_for_fused(optimizer, slots)
        what, ends_step = self._describe(optimizer), self._counter.would_end(optimizer)
        owned = self._gather_on_owners(optimizer, slots, what)

        unreachable: list[ServerError] = []

        def compare(fingerprints: list[int]) -> None:
            self._mesh_store.writes.agree()
            if len(set(fingerprints)) > 1:
                groups[:] = self._follow_trainer0(groups)
            groups[:] = _broadcast_device_options(groups)

        def change() -> None:
            self._unscattered = None if owned is None else (state.version, owned)
            self._kept.outdate(slots)
            for store in state.stores if not skipped else ():
                try:
                    store.commit(state.step, groups)
                except ServerError as error:  # all that survives must be at one step
                    unreachable.append(error)
            for store in state.stores if ends_step and not unreachable else ():
                store.end_step()
            held = [slot.param for slot, holder in self._held if holder is optimizer]
            exposed = self._mesh_store.exposed(optimizer, owned.wholes if owned else {})
            guard = optimizers.guard(optimizer, self._sharded_names(optimizer))
            with _using(optimizer, groups, amp), parameter.suspended(held), exposed, guard:
                local_step()
            self._counter.count(optimizer, ends_step)

        if state.lockstep:
            self._agreement.commit(what, change, _fingerprint(groups), compare)
        else:
            with comm.shield():
                change()
        if unreachable:
            raise unreachable[0]
        if owned is not None:
            owned.scatter(self._agreement, what)
        self._unscattered, self._ended = None, ends_step
        self._kept.refresh()

    def _sharded_names(self, optimizer: Optimizer) -> Iterator[tuple[int, str]]:
        for slot, holder in self._held:
            if holder is optimizer and slot in self._mesh_store.shards:
                yield id(slot.param), slot.name

    def _describe(self, optimizer: Optimizer) -> str:
        every = self._state.optimizers
        which = f" of {type(optimizer).__name__} (optimizers[{every.index(optimizer)}])"
        return f"optimizer.step(){which * (len(every) > 1)} of job {self._state.name!r}"

    def _gather_on_owners(
        self, optimizer: Optimizer, slots: list[Slot], what: str
    ) -> OwnedTensors | None:
        if self._reaches[optimizer] == "element":
            return None
        mesh, state = self._mesh_store.mesh, self._state
        shards = {slot for slot in self._mesh_store.shards if mesh.count(slot.layout.axes) > 1}
        if shards.isdisjoint(slots):
            return None
        own = [slot.index for slot in slots if slot in shards and slot.store.has_grad(slot)]
        if any(theirs != own for theirs in coordinator.together(what, own)):
            raise RuntimeError(
                f"The trainers disagree about which tensors have a gradient at {what}. Call "
                "zero_grad() alike on all of them."
            )
        self._mesh_store.writes.agree()
        due = [state.slots[index] for index in own]
        others = [slot for slot in shards if slot.info.requires_grad and not slot.info.elementwise]
        holders = {slot.name: slot.layout.holders(mesh) for slot in shards}
        owner = owners({slot.info for slot in (*due, *others)}, mesh.size, holders)
        return OwnedTensors(self._mesh_store, due, owner)

    def _unscale_for_fused(self, optimizer: Optimizer, slots: list[Slot]) -> bool:
        """`GradScaler` leaves unscaling and skipping to a fused optimizer; servers need both."""
        found_inf = getattr(optimizer, "found_inf", None)
        if found_inf is None:
            return False
        served = [slot for slot in slots if slot.store is not self._mesh_store]
        scale = getattr(optimizer, "grad_scale", None)
        if served and scale is not None:
            factor = 1 / float(scale)
            for slot in served:
                if slot.store.has_grad(slot):
                    slot.store.scale_grad(slot, factor)
        return bool(served and found_inf)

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
        return [replace(group, options=group.options | change) for group, change in pairs]

    def _gather_state(self, optimizer: Any, saved: dict[str, Any]) -> None:
        entries = saved["state"]
        for key in [key for key, entry in entries.items() if isinstance(entry, HeldState)]:
            held, copies = entries[key], self._kept.optimizer_state
            entries[key] = held.whole() if self._state.closed else copies.read(held.slot)
            if not entries[key]:
                del entries[key]

    def _scatter_state(self, optimizer: Any) -> None:
        for group in self._state.groups(optimizer):
            for slot in (slot for slot in group.slots if slot.intercepted):
                self._kept.optimizer_state.forget(slot)
                slot.store.write_state(slot, dict(optimizer.state.pop(slot.param, {})))
                optimizer.state[slot.param] = HeldState(self._state, slot)
        self.mark_held_state()

    def mark_held_state(self) -> None:
        state, self._held = self._state, []
        state.index_optimizers()
        for optimizer in state.optimizers:
            slots = [slot for group in state.groups(optimizer) for slot in group.slots]
            self._known[optimizer] = slots
            self._held += [(slot, optimizer) for slot in slots if slot.intercepted]
        for slot, optimizer in self._held:
            optimizer.state[slot.param] = HeldState(state, slot)

    def take_replaced_state(self) -> None:
        """Follow ``optimizer.state.clear()``, and entries that the user has removed or set."""
        replaced = [
            (slot, optimizer)
            for slot, optimizer in self._held
            if type(optimizer.state.get(slot.param)) is not HeldState
        ]
        remaining = {s for group in self._state.groups() for s in group.slots} if replaced else ()
        for slot, optimizer in replaced:
            self._kept.optimizer_state.forget(slot)
            slot.store.write_state(slot, dict(optimizer.state.get(slot.param, {})))
            if slot in remaining:
                optimizer.state[slot.param] = HeldState(self._state, slot)

    def _check_added(self, optimizer: Optimizer, slots: list[Slot]) -> None:
        """``add_param_group`` may have given the optimizer a tensor that it can't update there."""
        name, reach = type(optimizer).__name__, self._reaches[optimizer]
        others = (group for group in self._state.groups() if group.optimizer is not optimizer)
        taken = {slot for group in others for slot in group.slots}
        for slot in slots:
            if slot in taken:
                raise ValueError(f"{slot.name} is in two of the job's optimizers. Keep it in one.")
            where = slot.placement
            whole = isinstance(where, Layout) or (
                isinstance(where, Served) and len(where.blocks) == 1
            )
            placed_without = self._state.optimizer_of(slot) is not optimizer
            if isinstance(where, Served) and placed_without and len(self._reaches) > 1:
                raise PlanError(
                    f"{slot.name} went to its server before it was given to {name}. Replicate it "
                    "with job.apply(), and then place it there again."
                )
            if slot.intercepted and not (reach == "element" or (reach == "tensor" and whole)):
                raise PlanError(
                    f"{name} is not element-wise, so it can't update {slot.name} where that is "
                    "now. Replicate it first, with job.apply()."
                )


@contextmanager
def _using(optimizer: Optimizer, groups: list[ParamGroup], amp: dict[str, Any]) -> Iterator[None]:
    """Give the optimizer the options that were voted on, which a late commit needs too."""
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


def _broadcast_device_options(groups: list[ParamGroup]) -> list[ParamGroup]:
    """Comparing options that are tensors on a GPU would wait for it, so all take trainer0's."""
    followed = []
    for group in groups:
        copies = {key: value.clone() for key, value in group.options.items() if _on_device(value)}
        for copy in copies.values():
            movers().broadcast(copy, 0, None).wait()
        followed.append(replace(group, options=group.options | copies) if copies else group)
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
