"""What a loop does to the stores, so that a trainer whose own loop has ended can repeat it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from nbdist import comm
from nbdist.rpc import serializer
from nbdist.sharding import coordinator
from nbdist.sharding.reshard import movers
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot
from nbdist.traffic import Label

_CHANGES = ("write", "write_state", "write_grad", "zero_grad", "scale_grad", "scale_grads")
"""The methods of a `Store` that each trainer calls by itself, and all alike."""


class JournalEntry(NamedTuple):
    job: str
    method: str
    target: Any
    """The index of a slot or of an optimizer, or a tuple of slots' indices."""
    number: int
    """Counts the entries that are alike so far. Trainers may order unlike ones differently."""
    args: Any


class Journal:
    """It lasts from the latest exchange at which all trainers were at the same place."""

    def __init__(self) -> None:
        self._entries: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        self._counts: Counter[tuple[Any, ...]] = Counter()
        self._paused = False

    def watch(self, job: JobState) -> None:
        """The stores' methods are shadowed, so that no loop outside `Job.join` pays for this."""
        for store in job.stores:
            for method in _CHANGES:
                vars(store).setdefault(method, partial(self._call, job, getattr(store, method)))

    def unwatch(self, job: JobState) -> None:
        for store in job.stores:
            for method in _CHANGES:
                vars(store).pop(method, None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def clear(self) -> None:
        self._entries.clear()
        self._counts.clear()

    def add(self, job: JobState, method: str, target: Any, *args: Any) -> None:
        if job.lockstep and not self._paused:
            self._counts[key := (job.uid, method, target)] += 1
            kept = (one.detach().clone() if isinstance(one, torch.Tensor) else one for one in args)
            self._entries[*key, self._counts[key]] = tuple(kept)

    def repeat(self, job: JobState, entry: JournalEntry) -> None:
        several = isinstance(entry.target, tuple)
        slots = [job.slots[index] for index in (entry.target if several else [entry.target])]
        with torch.no_grad():
            getattr(slots[0].store, entry.method)(slots if several else slots[0], *entry.args)

    def compare(self, joined: Sequence[int]) -> list[JournalEntry] | None:
        """*Together.* What this trainer is to repeat; None if none of ``joined`` has anything."""
        everyone = coordinator.everyone()
        keys = everyone.share_object(list(self._entries), "comparing loops")
        active = [rank for rank in range(everyone.size) if rank not in joined] or joined
        leader = max(active, key=lambda rank: len(keys[rank]))
        common = set.intersection(*(set(keys[rank]) for rank in joined))
        due = [key for key in keys[leader] if key not in common]
        if not due:
            return None
        sent = _broadcast([self._entries[key] for key in due if everyone.rank == leader], leader)
        return [
            JournalEntry._make((*key, args))
            for key, args in zip(due, sent, strict=True)
            if everyone.rank in joined and key not in self._entries
        ]

    def _call(
        self, job: JobState, change: Callable[..., None], slots: Slot | Sequence[Slot], *args: Any
    ) -> None:
        target = slots.index if isinstance(slots, Slot) else tuple(slot.index for slot in slots)
        if target != ():
            self.add(job, change.__name__, target, *args)
        with self.paused():  # one change may be made of others
            change(slots, *args)


def _broadcast(value: Any, root: int) -> Any:
    """The outline goes as a control message, and the tensors through the meter."""
    group, device = movers(), comm.world().device
    outline, tensors = serializer.split_message(value)
    blanks = [(one.shape, one.dtype, one.is_cpu) for one in tensors]
    outline, blanks = coordinator.everyone().share_object((outline, blanks), "following a loop")[
        root
    ]
    if group.rank != root:
        tensors = [torch.empty(s, dtype=d, device="cpu" if cpu else device) for s, d, cpu in blanks]
    for tensor in tensors:
        group.broadcast(tensor, root, Label("other", "other", (("(join)", tensor.nbytes),))).wait()
    return serializer.join(outline, tensors)
