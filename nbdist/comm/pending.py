"""Calls to gloo and NCCL that have been launched, and waiting for them so that one can stop.

A thread blocked in gloo ignores signals, and if a connection closes in the middle of a message it
never wakes. So a helper thread does that wait, and the caller waits for the helper.
"""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from nbdist.comm import meter
from nbdist.runtime.deadlock import Wait
from nbdist.runtime.interrupts import Aborted, aborted, check_aborted
from nbdist.runtime.waits import Describe, blocked_on

_backend_wait = dist.Work.wait
_launched: dict[int, "Launched"] = {}
_idle_helpers: list[queue.SimpleQueue["Launched | None"]] = []
_lock = threading.Lock()


@dataclass(eq=False)
class Launched:
    """A backend's `Work`, with what it takes to describe, meter and drain it."""

    work: Any
    describe: Describe
    on_host: bool  # waiting for it blocks the host, as on gloo
    entry: meter.Entry | None = None
    group: Any = None
    matched: Callable[[], bool] = bool  # whether every peer is known to have launched it too
    transfer: bool = False
    storages: tuple[int, ...] = ()
    then: Callable[["Launched"], None] | None = None
    error: Exception | None = None
    _ended: threading.Event | None = None

    def watch(self) -> threading.Event:
        """Have a helper wait for the work. It does so once: gloo can't wait twice for a send."""
        with _lock:
            if self._ended is None:
                self._ended = threading.Event()
                inbox = _idle_helpers.pop() if _idle_helpers else _new_helper()
                inbox.put(self)
        return self._ended

    def wait(self, releasable: bool) -> None:
        began = time.perf_counter()
        with blocked_on(self.describe):
            if releasable and self.on_host and (self._ended or not self.work.is_completed()):
                ended = self.watch()
                while not ended.wait(0.02):
                    check_aborted("A collective")
                if self.error is None and not self.transfer and self.work.is_completed():
                    _backend_wait(self.work)  # orders this thread's CUDA stream after it
            else:
                try:
                    _backend_wait(self.work)
                except RuntimeError as error:
                    self.error = error
        drop(self)
        if self.error is not None:
            check_aborted("A collective")
            if (
                releasable
                and "gloo/transport" in str(self.error)
                and "Timed" not in str(self.error)
            ):
                raise Aborted("The connection to another trainer was lost.") from self.error
            raise self.error
        if self.then is not None:
            self.then(self)
        if self.entry is not None:
            meter.waited(self.entry, time.perf_counter() - began)

    def is_over(self) -> bool:
        return self._ended.is_set() if self._ended is not None else self.work.is_completed()


def _new_helper() -> "queue.SimpleQueue[Launched | None]":
    inbox: queue.SimpleQueue[Launched | None] = queue.SimpleQueue()

    def serve() -> None:
        with torch.inference_mode():  # a work may copy its result into any kind of tensor
            while (launched := inbox.get()) is not None:
                try:
                    _backend_wait(launched.work)
                except Exception as error:
                    launched.error = error.with_traceback(None)
                ended, launched = launched._ended, None
                _idle_helpers.append(inbox)
                assert ended is not None
                ended.set()

    threading.Thread(target=serve, name="nbdist-wait", daemon=True).start()
    return inbox


def track(launched: Launched) -> None:
    # A work keeps its tensors alive, so let go of it soon. Works end roughly in order.
    for key, earlier in list(_launched.items())[:8]:
        if not earlier.transfer and earlier.work.is_completed():
            _launched.pop(key, None)
    _launched[id(launched.work)] = launched


def find(work: Any) -> Launched | None:
    return _launched.get(id(work))


def drop(launched: Launched) -> None:
    _launched.pop(id(launched.work), None)


def every() -> list[Launched]:
    return list(_launched.values())


def waits() -> Iterator[Wait]:
    """Calls that hold the cell up sooner or later. A receive on gloo may be for a later cell."""
    for one in every():
        if not (one.transfer and one.on_host) and not one.is_over():
            yield from (replace(wait, blocked=False) for wait in one.describe())


def settle(seconds: float) -> None:
    """Give the GPU time to finish its collectives: the peers still need this worker's part."""
    deadline = time.monotonic() + seconds
    for one in every():
        while not (one.on_host or aborted() or one.is_over() or time.monotonic() > deadline):
            time.sleep(0.005)


def forget() -> None:
    _launched.clear()
    with _lock:
        while _idle_helpers:
            _idle_helpers.pop().put(None)
