"""Blocking exchanges in which trainers agree on what no schedule has foreseen.

Each trainer makes one request, and all serve those of the highest priority together. A trainer
that waits for something else keeps serving the others, so one may read a sharded tensor alone.
One that waits in a user's collective is fetched by `runtime.doorbell`.
One coordinator covers all jobs of a trainer.
"""

import threading
import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch

from nbdist import comm, runtime
from nbdist.runtime import doorbell, waits
from nbdist.sharding.scheduler import Progress, Scheduler


class Priority(IntEnum):
    """Lower is served first."""

    BUCKET = 0
    """Gathering or reducing a bucket, which a schedule may do instead."""
    VALUE = 1
    """Reading another value: the asker may be in the middle of forward or backward."""
    REDUCE = 2
    """Finishing a backward, once no trainer is still computing gradients."""
    RESULT = 3
    """Reading gradients or starting a forward, once gradients are reduced."""
    TOGETHER = 4
    """Not served: every trainer must ask for it itself."""
    AMONG = 5
    """Not served: some trainers wait for each other, in the middle of forward or backward."""
    WAITING = 6
    """No request: the trainer has come from a user's collective, to serve one exchange."""
    JOINED = 7
    """No request: the trainer has run out of batches, under `Job.join`."""


_RINGS = frozenset({Priority.BUCKET, Priority.VALUE, Priority.RESULT, Priority.WAITING})
"""What a trainer may be called out of a user's collective for: none of it needs its gradients."""


class Request(NamedTuple):
    """What a service is called with, on every trainer."""

    args: tuple[Any, ...]
    mine: bool
    notes: list[Any] | None
    """Each trainer's note if all of them made this request, else None."""
    asker: int = 0
    """The lowest rank that made it."""


class _Message(NamedTuple):
    priority: int
    service: Hashable
    args: tuple[Any, ...]
    what: str
    note: Any
    begins: int | None
    """The kind of pass that the sender is about to run, if any."""


class Joining(Protocol):
    """What takes part in each exchange under `Job.join`."""

    def met(self) -> None:
        """All trainers have made the same request, and none has joined."""

    def catch_up(self, joined: Sequence[int], reducing: bool) -> bool:
        """*Together.* Whether the ``joined`` have something to do before any request is served."""


@dataclass
class _Coordinator:
    services: dict[Any, Callable[[Request], Any]] = field(default_factory=dict)
    scheduler: Scheduler = field(default_factory=Scheduler)
    lock: Any = field(default_factory=threading.RLock)
    kind_of_pass: int | None = None
    joining: "Joining | None" = None


def scheduler() -> Scheduler:
    return runtime.state(_Coordinator).scheduler


def lock() -> Any:
    """Autograd runs hooks on one thread for each device. They hold this to use the scheduler."""
    return runtime.state(_Coordinator).lock


def everyone() -> comm.Group:
    return comm.group(range(len(comm.world().workers.trainers)), "coordinator")


class Service:
    """A function that any trainer may have all trainers run. It may use collectives."""

    def __init__(self, job_uid: str, serve: Callable[[Request], Any], priority: Priority) -> None:
        self._key, self._priority = (job_uid, serve.__qualname__), priority
        runtime.state(_Coordinator).services[self._key] = serve
        doorbell.install(_serve_once)

    def request(self, *args: Any, what: str, note: Any = None, begins: Hashable = None) -> Any:
        """Return the result on this trainer. ``args`` are plain data.

        If all trainers give the same ``begins``, they start a pass of that kind.
        """
        kind = None if begins is None else _kind((self._key, begins))
        return _exchange(_Message(int(self._priority), self._key, args, what, note, kind))


def withdraw(job_uid: str) -> None:
    """Forget an ended job's services and schedules."""
    state = runtime.state(_Coordinator)
    state.services = {key: serve for key, serve in state.services.items() if key[0] != job_uid}
    state.scheduler.attach(job_uid, None)
    if not state.services:
        doorbell.install(None)
        doorbell.set_evaluating(False)


def together(what: str, note: Any = None) -> list[Any]:
    """Wait until all trainers are at ``what``, and return their notes."""
    return _exchange(_Message(int(Priority.TOGETHER), what, (), what, note, None))


def among(ranks: Sequence[int], data: bytes, what: str) -> list[bytes]:
    """Like `Group.share` among ``ranks``, but it serves the gathers that any of them still need."""
    notes = _exchange(_Message(int(Priority.AMONG), what, tuple(ranks), what, data, _kind(what)))
    return [notes[rank] for rank in ranks]


def set_joining(joining: Joining | None) -> None:
    runtime.state(_Coordinator).joining = joining


def serve_until_all_join(what: str) -> bool:
    """True once all trainers are here. False if `Joining.catch_up` has found something to do."""
    return _exchange(_Message(int(Priority.JOINED), "join", (), what, None, None))


def _serve_once(waits_in: str) -> None:
    what = f"serving the others from {waits_in}"
    with lock():
        _exchange(_Message(int(Priority.WAITING), "waiting", (), what, None, None))


def _kind(label: Hashable) -> int:
    """A pass that follows another without a break is told apart by that one's kind too."""
    state = runtime.state(_Coordinator)
    before = state.kind_of_pass if state.scheduler.in_pass else None
    return zlib.crc32(repr((before, label)).encode())


def _share(own: _Message, scheduler: Scheduler) -> list[tuple[_Message, Progress]]:
    ringer, rings = doorbell.Ringer(), own.priority in _RINGS
    waits.set_asking(rings)
    try:
        if rings and scheduler.replaying:
            ringer.ring()  # at once, since playing the rest of the schedule waits for the others
        return everyone().share_object(
            (own, scheduler.report()), own.what, ringer if rings else None
        )
    finally:
        waits.set_asking(False)


def _exchange(own: _Message) -> Any:
    state = runtime.state(_Coordinator)
    while True:
        messages, reports = zip(*_share(own, state.scheduler), strict=True)
        priorities = [message.priority for message in messages]
        first = min(priorities)
        waiting = {message.args for message in messages if message.priority == Priority.AMONG}
        met = [
            ranks for ranks in waiting if all(messages[r].priority == Priority.AMONG for r in ranks)
        ]
        if met:
            first = min(first, Priority.VALUE)  # they are still computing, so nothing later is due
        unanimous = all(message[:3] == own[:3] for message in messages)

        state.scheduler.catch_up(reports, backward_ended=first == Priority.REDUCE)
        if Priority.WAITING in priorities:
            doorbell.answered()
            if first == Priority.REDUCE:
                raise RuntimeError(_out_of_step(messages))
        if Priority.JOINED in priorities and state.joining is not None:
            joined = [rank for rank, one in enumerate(priorities) if one == Priority.JOINED]
            if state.joining.catch_up(joined, first == Priority.REDUCE):
                if own.priority >= Priority.WAITING:
                    return False
                continue
        elif unanimous and state.joining is not None:
            state.joining.met()
        if first == Priority.BUCKET:
            pairs = zip(reports, priorities, strict=True)
            state.scheduler.reduce_ready([one for one, p in pairs if p != Priority.JOINED])
        if own.begins is not None and all(message.begins == own.begins for message in messages):
            state.kind_of_pass = own.begins
            if own.priority != Priority.AMONG:
                doorbell.set_evaluating(not torch.is_grad_enabled())
            state.scheduler.begin_pass(own.begins, reports)
            if first == Priority.BUCKET and state.scheduler.replaying:
                return None
        elif first != Priority.BUCKET:
            state.scheduler.end_pass()

        notes = [message.note for message in messages]
        if first in (Priority.REDUCE, Priority.TOGETHER):
            doorbell.set_evaluating(False)
        if first == Priority.TOGETHER and unanimous:
            return notes
        if first >= Priority.WAITING:
            return unanimous
        if first == Priority.TOGETHER or (waiting and first > Priority.VALUE):
            raise RuntimeError(_out_of_step(messages))
        answer = None
        for service, args in dict.fromkeys(m[1:3] for m in messages if m.priority == first):
            mine = (service, args) == own[1:3]
            asker = next(rank for rank, m in enumerate(messages) if m[1:3] == (service, args))
            request = Request(args, mine, notes if unanimous else None, asker)
            result = state.services[service](request)
            answer = result if mine else answer
        if own.priority == Priority.AMONG and own.args in met:
            return notes
        if own.priority in (first, Priority.WAITING):
            return answer


def _out_of_step(messages: Sequence[_Message]) -> str:
    places: dict[str, list[str]] = {}
    for rank, message in enumerate(messages):
        places.setdefault(message.what, []).append(f"trainer{rank}")
    where = "; ".join(f"{', '.join(names)} at {what}" for what, names in places.items())
    return (
        f"The trainers are out of step: {where}. Make this call on every trainer, and give each "
        "the same number of batches, or run the loop inside job.join()."
    )
