"""Blocking exchanges in which trainers agree on what no schedule has foreseen.

Each trainer makes one request, and all serve those of the highest priority together. A trainer
that waits for something else keeps serving the others, so one may read a sharded tensor alone.
One coordinator covers all jobs of a trainer.
"""

import threading
import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from nbdist import comm, runtime
from nbdist.sharding.scheduler import Scheduler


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


class Request(NamedTuple):
    """What a service is called with, on every trainer."""

    args: tuple[Any, ...]
    mine: bool
    notes: list[Any] | None
    """Each trainer's note if all of them made this request, else None."""


class _Message(NamedTuple):
    priority: int
    service: Hashable
    args: tuple[Any, ...]
    what: str
    note: Any
    begins: int | None
    """The kind of pass that the sender is about to run, if any."""


@dataclass
class _Coordinator:
    services: dict[Any, Callable[[Request], Any]] = field(default_factory=dict)
    scheduler: Scheduler = field(default_factory=Scheduler)
    lock: Any = field(default_factory=threading.RLock)
    kind_of_pass: int | None = None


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


def together(what: str, note: Any = None) -> list[Any]:
    """Wait until all trainers are at ``what``, and return their notes."""
    return _exchange(_Message(int(Priority.TOGETHER), what, (), what, note, None))


def among(ranks: Sequence[int], data: bytes, what: str) -> list[bytes]:
    """Like `Group.share` among ``ranks``, but it serves the gathers that any of them still need."""
    notes = _exchange(_Message(int(Priority.AMONG), what, tuple(ranks), what, data, _kind(what)))
    return [notes[rank] for rank in ranks]


def _kind(label: Hashable) -> int:
    """A pass that follows another without a break is told apart by that one's kind too."""
    state = runtime.state(_Coordinator)
    before = state.kind_of_pass if state.scheduler.in_pass else None
    return zlib.crc32(repr((before, label)).encode())


def _exchange(own: _Message) -> Any:
    state, group = runtime.state(_Coordinator), everyone()
    while True:
        sent = group.share_object((own, state.scheduler.report()), own.what)
        messages, reports = zip(*sent, strict=True)
        first = min(message.priority for message in messages)
        waiting = {message.args for message in messages if message.priority == Priority.AMONG}
        met = [
            ranks for ranks in waiting if all(messages[r].priority == Priority.AMONG for r in ranks)
        ]
        if met:
            first = min(first, Priority.VALUE)  # they are still computing, so nothing later is due
        unanimous = all(message[:3] == own[:3] for message in messages)

        state.scheduler.catch_up(reports, backward_ended=first == Priority.REDUCE)
        if first == Priority.BUCKET:
            state.scheduler.reduce_ready(reports)
        if own.begins is not None and all(message.begins == own.begins for message in messages):
            state.kind_of_pass = own.begins
            state.scheduler.begin_pass(own.begins, reports)
            if first == Priority.BUCKET and state.scheduler.replaying:
                return None
        elif first != Priority.BUCKET:
            state.scheduler.end_pass()

        notes = [message.note for message in messages]
        if first == Priority.TOGETHER and unanimous:
            return notes
        if first == Priority.TOGETHER or (waiting and first > Priority.VALUE):
            raise RuntimeError(_out_of_step(messages))
        answer = None
        for service, args in dict.fromkeys(m[1:3] for m in messages if m.priority == first):
            mine = (service, args) == own[1:3]
            result = state.services[service](Request(args, mine, notes if unanimous else None))
            answer = result if mine else answer
        if own.priority == Priority.AMONG and own.args in met:
            return notes
        if own.priority == first:
            return answer


def _out_of_step(messages: Sequence[_Message]) -> str:
    places: dict[str, list[str]] = {}
    for rank, message in enumerate(messages):
        places.setdefault(message.what, []).append(f"trainer{rank}")
    where = "; ".join(f"{', '.join(names)} at {what}" for what, names in places.items())
    return (
        f"The trainers are out of step: {where}. Make this call on every trainer, and give each "
        "the same number of batches."
    )
