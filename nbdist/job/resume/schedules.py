"""A job's learning-rate schedulers and `GradScaler`, which nothing of the job points to."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from nbdist.checkpoint.loading import update_group
from nbdist.compat.repair import Companions, epoch_of
from nbdist.rpc import serializer


class SavedSchedules(NamedTuple):
    schedulers: list[list[tuple[str, dict[str, Any]]]]
    """For each optimizer, its schedulers' classes and states."""
    scaler: dict[str, Any] | None


class Schedules:
    """It holds what it finds: running a cell again rebinds the old ones before they are read."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._schedulers: list[list[Any]] = [[] for _ in optimizers]
        self._scaler: torch.amp.GradScaler | None = None
        self._due: tuple[bytes, list[dict[str, Any]]] | None = None
        self._loaded: weakref.WeakSet[Any] = weakref.WeakSet()
        self._searched = False

    def find(self) -> None:
        """Search the heap, and give those that are new the state that is due."""
        self._schedulers, self._scaler = [], None
        found, self._searched = Companions(), True
        self._schedulers = [found.schedulers(one) for one in self._optimizers]
        scalers = found.scalers()  # of several, there is no telling which is this job's
        self._scaler = scalers[0] if len(scalers) == 1 else None
        if self._due is not None:
            self._load(serializer.loads(self._due[0], "visit"), self._due[1])

    def resume(self, saved: bytes, groups: list[dict[str, Any]]) -> None:
        """The cell may build its schedulers later, so this holds until `conclude`."""
        self._due = saved, groups
        self.find()

    def conclude(self) -> None:
        """Training has begun."""
        due, self._due = self._due, None
        saved = serializer.loads(due[0], "visit").schedulers if due else ()
        for own, theirs in zip(self._schedulers, saved, strict=False):
            if own and _kinds(own) != [kind for kind, _ in theirs]:
                warnings.warn(
                    f"{type(own[0]).__name__} starts from its first step: the job that was resumed "
                    "had no such scheduler, or it was gone. Pass resume=True from the first run "
                    "on, or set the schedule from job.step.",
                    stacklevel=1,
                )

    def catch_up(self, step: int) -> None:
        """The loop was cut off just after an update. Step those that count steps, and missed it."""
        for one in (one for own in self._known() for one in own):
            missed = getattr(one, "last_epoch", 0) == step - 1 > 0
            if missed and not isinstance(one, ReduceLROnPlateau):
                with warnings.catch_warnings(action="ignore"):
                    one.step()

    def progress(self) -> int:
        return sum(epoch_of(one) for own in self._known() for one in own)

    def save(self) -> bytes:
        if self._due is not None and not any(self._schedulers):
            return self._due[0]
        states = [[(type(one).__name__, one.state_dict()) for one in own] for own in self._known()]
        scaler = None if self._scaler is None else self._scaler.state_dict()
        return serializer.dumps(SavedSchedules(states, scaler))

    def forget(self) -> None:
        self._schedulers, self._scaler, self._due = [[] for _ in self._optimizers], None, None
        self._searched = False

    def _known(self) -> list[list[Any]]:
        if not self._searched:
            self.find()
        return self._schedulers

    def _load(self, saved: SavedSchedules, groups: list[dict[str, Any]]) -> None:
        options = iter(groups)
        rows = zip(self._optimizers, self._schedulers, saved.schedulers, strict=True)
        for optimizer, own, theirs in rows:
            pairs = list(zip(optimizer.param_groups, options, strict=False))
            if _kinds(own) == [kind for kind, _ in theirs] and set(own) - set(self._loaded):
                for one, (_, state) in zip(own, theirs, strict=True):
                    one.load_state_dict(state)
                    self._loaded.add(one)
                for live, kept in pairs:  # building a scheduler has set the rate
                    update_group(live, kept)
        if saved.scaler and self._scaler is not None and self._scaler not in self._loaded:
            self._scaler.load_state_dict(saved.scaler)
            self._loaded.add(self._scaler)


def _kinds(schedulers: Sequence[Any]) -> list[str]:
    return [type(one).__name__ for one in schedulers]
