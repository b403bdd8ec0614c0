"""The whole optimizer state that ``optimizer.state_dict()`` gathers.

PyTorch hands out the live state there. So changes to these copies are written back, and a copy
that a step has outdated raises when it is used: to refresh it, each step would have to gather all.
Only one that code has made views of, which can't be told to raise, is refreshed.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from nbdist._torch import autograd, tensors, tracing
from nbdist.sharding import parameter
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot
from nbdist.sharding.unsharded import digest


class OutdatedState(Tensor):
    _nbdist_name: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if parameter.is_metadata(func):
            with autograd.unintercepted():
                return func(*args, **kwargs or {})
        first = next(one for one in autograd.leaves((args, kwargs)) if isinstance(one, cls))
        raise RuntimeError(
            f"This optimizer state of {first._nbdist_name} came from optimizer.state_dict() before "
            "the last step, and is out of date. Call state_dict() again, or keep "
            "copy.deepcopy(optimizer.state_dict()) if you want the old values."
        )

    def __repr__(self, **kwargs: Any) -> str:  # type: ignore[override]
        return f"<outdated optimizer state of {self._nbdist_name}>"


class _StateCopy:
    """``entries`` is the dict that code was given."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries = entries
        self.own = [leaf.detach() for leaf in autograd.leaves(entries) if _is_dense(leaf)]
        self._given = [weakref.ref(leaf) for leaf in autograd.leaves(entries) if _is_dense(leaf)]
        self._seen = self._look()

    def given(self) -> list[Tensor]:
        """The gathered tensors that code still holds."""
        return [tensor for ref in self._given if (tensor := ref()) is not None]

    def has_views(self) -> bool:
        ours = {id(one): one for one in (*self.own, *self.given(), *self.tensors())}
        expected = Counter(tensors.storage_users(one)[0] for one in ours.values())
        return any(users > expected[key] for key, users in map(tensors.storage_users, self.own))

    def tensors(self) -> list[Tensor]:
        return list(filter(_is_dense, autograd.leaves(self.entries)))

    def has_changed(self) -> bool:
        """Since this was last asked."""
        (outline, digests), self._seen = self._seen, self._look()
        return outline != self._seen[0] or not all(map(torch.equal, digests, self._seen[1]))

    def is_held(self) -> bool:
        if sys.getrefcount(self.entries) > 2:  # the attribute, and the argument
            return True
        self.entries = tracing.tree_map_only(Tensor, Tensor.detach, self.entries)
        return any(tensors.storage_users(tensor)[1] > 2 for tensor in self.own)

    def _look(self) -> tuple[str, list[Tensor]]:
        outline = tracing.tree_map_only(Tensor, _outline, self.entries)
        return repr(outline), list(map(digest, self.tensors()))


class StateCopies:
    def __init__(self, state: JobState) -> None:
        self._state = state
        self._copies: dict[Slot, _StateCopy] = {}
        self._outdated: dict[Slot, _StateCopy] = {}

    def read(self, slot: Slot) -> dict[str, Any]:
        """Trainers that are not in lockstep change the state at any time, so they read it anew."""
        if slot in self._copies:
            self._write_back(slot)
        entries = slot.store.read_state(slot)
        if slot in self._copies and self._state.lockstep:
            return self._copies[slot].entries
        if entries and slot.info.kind != "table":
            with torch.inference_mode(False):
                self._copies[slot] = _StateCopy(entries := _cloned(entries))
        return entries

    def write_back(self) -> None:
        """Hand the stores what code has changed, and free the copies that it no longer holds."""
        for slot in list(self._copies):
            self._write_back(slot)
            if not self._copies[slot].is_held():
                del self._copies[slot]

    def forget(self, slot: Slot) -> None:
        """The slot's state was replaced, so what code holds of it stands alone from now on."""
        self._copies.pop(slot, None)
        self._outdated.pop(slot, None)

    def expire(self, slots: Collection[Slot]) -> None:
        for slot in [slot for slot in slots if slot in self._copies] if self._copies else ():
            if not slot.store.has_grad(slot):
                continue
            if self._copies[slot].has_views():
                self._outdated[slot] = self._copies.pop(slot)
                continue
            for tensor in self._copies.pop(slot).given():
                tensors.forbid_pointers(tensor)
                tensor.__class__, vars(tensor)["_nbdist_name"] = OutdatedState, slot.name

    def aliased(self) -> list[Slot]:
        return [slot for slot, copy in self._copies.items() if copy.has_views()]

    @torch.no_grad()
    def refresh(self) -> None:
        for slot, copy in list(self._outdated.items()):
            new = slot.store.read_state(slot)
            for key in copy.entries.keys() & new.keys():
                if _is_dense(copy.entries[key]):
                    copy.entries[key].copy_(new[key])
                else:
                    copy.entries[key] = new[key]
            copy.has_changed()
            self._copies[slot] = self._outdated.pop(slot)

    def moved(self, slots: Collection[Slot], loading: bool) -> None:
        for slot in [slot for slot in self._copies if slot in slots]:
            if loading:
                self.forget(slot)
            elif not slot.intercepted and (optimizer := self._state.optimizer_of(slot)):
                entries = self._copies.pop(slot).entries
                if self._state.lockstep:
                    optimizer.state[slot.param] = entries

    def _write_back(self, slot: Slot) -> None:
        if (copy := self._copies[slot]).has_changed():
            slot.store.write_state(slot, _cloned(copy.entries))


def _cloned(entries: dict[str, Any]) -> dict[str, Any]:
    return tracing.tree_map_only(Tensor, Tensor.clone, dict(entries))


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout is torch.strided and leaf.numel() > 0


def _outline(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.dtype, tensor.is_sparse and autograd.version(tensor)
