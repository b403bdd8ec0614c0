"""Calls to gloo and NCCL that have been launched, and waiting for them so that one can stop.

A thread blocked in gloo ignores signals, so it waits in short slices. Gloo's sends, receives and
reduce-scatter can be neither polled nor waited for with a time limit: a helper thread waits there.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist

from nbdist.comm import meter
from nbdist.runtime import doorbell, state, threads
from nbdist.runtime.deadlock import Wait
from nbdist.runtime.interrupts import Aborted, check_aborted, shield
from nbdist.runtime.membership import started, world
from nbdist.runtime.waits import Describe, blocked_on

_UNPATCHED_WAIT = dist.Work.wait
_SLICE = timedelta(milliseconds=20)


class _InFlight(dict[int, "Launched"]):
    """By the id of the backend's work, oldest first."""

    def __init__(self) -> None:
        self.watching = threading.Lock()


class StreamMark:
    """Stands in for NCCL's `Work` once the current stream waits for it, and holds no tensors."""

    def __init__(self, device: torch.device) -> None:
        event = torch.cuda.current_stream(device).record_event()
        self.is_completed = event.query
        self.wait = lambda: torch.cuda.current_stream(device).wait_event(event)


@dataclass(eq=False)
class Launched:
    """A backend's work, with what it takes to describe, meter and drain it. It is a `Work`."""

    work: Any
    describe: Describe
    on_host: bool  # waiting for it blocks the host, as on gloo
    communicator: Any
    entry: meter.Entry | None = None
    matched: Callable[[], bool] = bool  # whether every peer is known to have launched it too
    transfer: bool = False
    opaque: bool = False  # only a helper thread can learn of its end
    holds_stream: bool = False
    is_users: bool = False  # a wait for it on the host answers the doorbell
    storages: tuple[int, ...] = ()
    then: Callable[[], object] | None = None
    error: Exception | None = None
    _ended: threading.Event | None = None
    _epoch: int = field(default_factory=lambda: world().epoch)

    def wait(self) -> None:
        if not self.on_host:
            check_aborted("A collective")
            with self.communicator.calling(self.describe):
                self.work.wait()
            self.stream_waits()
            return
        began = time.perf_counter()
        serves = self.is_users and doorbell.is_installed()
        limit = _SLICE if serves or world().interactive else None
        with blocked_on(doorbell.serving(self.describe) if serves else self.describe):
            while not self.ends_within(limit):
                check_aborted("A collective")
                if serves:  # to gloo, less than a millisecond means no limit
                    limit = timedelta(seconds=max(doorbell.answer(self.describe), 0.001))
        drop(self)
        if self.error is not None:
            check_aborted("A collective")
            if "gloo/transport" in str(self.error) and "Timed" not in str(self.error):
                raise Aborted("The connection to another trainer was lost.") from self.error
            raise self.error
        then, self.then = self.then, None
        if then is not None:
            then()
        if self.entry is not None:
            meter.waited(self.entry, time.perf_counter() - began)

    def done(self) -> bool:
        return self.ends_within(timedelta()) if self.opaque else self.is_over()

    def ends_within(self, limit: timedelta | None) -> bool:
        """Wait for a call on gloo. If it failed, ``error`` says how."""
        if self.opaque:
            return self._watch().wait(None if limit is None else limit.total_seconds())
        try:
            _UNPATCHED_WAIT(self.work, *([] if limit is None else [limit]))
        except RuntimeError:
            if not self.work.is_completed():
                return False
            self._finish()  # it may have ended just after the slice did
        return True

    def is_over(self) -> bool:
        if self.opaque:
            return self._ended is not None and self._ended.is_set()
        with contextlib.suppress(RuntimeError):  # after a CUDA error, nothing can be queried
            return self.work.is_completed()
        return False

    def stream_waits(self) -> None:
        """Let go of NCCL's work, which would keep its tensors until the GPU has caught up."""
        if not isinstance(self.work, StreamMark):
            drop(self)
            self.work, self.holds_stream, self.storages = StreamMark(world().device), True, ()
            track(self)

    def _finish(self) -> None:
        try:
            for work in self.work if isinstance(self.work, list) else [self.work]:
                _UNPATCHED_WAIT(work)
        except Exception as error:
            self.error = error.with_traceback(None)
            # An abandoned call may fail only after its communicator has new backends.
            self.communicator.failed |= started() and world().epoch == self._epoch

    def _watch(self) -> threading.Event:
        """Have a helper wait for the work. It does so once: gloo can't wait twice for a send."""

        def wait(ended: threading.Event) -> None:
            with torch.inference_mode():  # a work may copy its result into any kind of tensor
                self._finish()
            ended.set()

        with shield(), state(_InFlight).watching:
            if self._ended is None:
                self._ended = threading.Event()
                threads.spawn("nbdist-wait", partial(wait, self._ended))
        return self._ended


def track(launched: Launched) -> None:
    if not launched.on_host and torch.cuda.is_current_stream_capturing():
        return  # a CUDA graph's events can't be queried
    in_flight = state(_InFlight)
    # A work keeps its tensors alive, so let go of it soon. Works end roughly in order.
    for earlier in list(islice(in_flight.values(), 4)):
        if not earlier.opaque and earlier.is_over():
            drop(earlier)
    in_flight[id(launched.work)] = launched


def find(work: Any) -> Launched | None:
    return state(_InFlight).get(id(work))


def drop(launched: Launched) -> None:
    state(_InFlight).pop(id(launched.work), None)


def every() -> list[Launched]:
    return list(state(_InFlight).values())


def waits() -> Iterator[Wait]:
    """Calls that hold the cell up sooner or later. A receive on gloo may be for a later cell."""
    for one in every():
        if not (one.transfer and one.on_host) and not one.is_over():
            for wait in one.describe():
                yield replace(wait, blocked=False, holds_stream=one.holds_stream)


def forget() -> None:
    state(_InFlight).clear()
