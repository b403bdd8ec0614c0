"""How one thread learns about tensors that another thread trains.

PyTorch releases the GIL while ``p.grad = None`` frees the old gradient, and a thread that reads
``p.grad`` just then corrupts the heap. So only the thread that trains reads live tensors, and it
publishes what it found. The main thread lends its tensors to the others while it is idle.
"""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from nbdist.runtime.worker_state import state

Value = TypeVar("Value")
# A training loop reads at most once a second, and for at most a 500th of its time.
_LEAST_REST, _REST_PER_WORK = 1.0, 500


class _Snapshots:
    def __init__(self) -> None:
        self.every: weakref.WeakSet[Snapshot[Any]] = weakref.WeakSet()
        self.lock = threading.RLock()  # keeps the main thread idle
        self.idle = False
        self.changed = 0.0  # when the main thread last began or ended a task


class Snapshot(Generic[Value]):
    """The latest result of ``read``. Its owner is the main thread, until another publishes it."""

    def __init__(self, read: Callable[[], Value], initial: Value) -> None:
        self._read, self._value = read, initial
        self._taken = self._due = 0.0
        self.owner = threading.main_thread()

    def publish(self, now: bool = False) -> None:
        """Call this at each step, on the thread that trains. It reads only now and then."""
        own, thread, began = state(_Snapshots), threading.current_thread(), time.monotonic()
        if now or thread is not self.owner or began >= self._due or self._taken < own.changed:
            with own.lock:
                own.every.add(self)
                self.owner, self._value, self._taken = thread, self._read(), began
            self._due = began + max(_LEAST_REST, _REST_PER_WORK * (time.monotonic() - began))

    def value(self) -> Value:
        """Thread-safe. It is up to date unless its owner is at work on another thread."""
        with state(_Snapshots).lock:
            if _may_read(self.owner):
                self._value = self._read()
            return self._value


def set_idle(idle: bool) -> None:
    """Say whether the main thread is leaving all tensors alone."""
    own = state(_Snapshots)
    with own.lock:
        own.idle, own.changed = idle, time.monotonic()


@contextmanager
def borrow_tensors() -> Iterator[bool]:
    """Gives whether no other thread trains, so that the block may read any tensor."""
    own = state(_Snapshots)
    with own.lock:
        if all(map(_may_read, {threading.main_thread(), *(one.owner for one in own.every)})):
            yield True
            return
    yield False


def _may_read(owner: threading.Thread) -> bool:
    if not owner.is_alive():
        owner = threading.main_thread()
    idle = owner is threading.main_thread() and state(_Snapshots).idle
    return idle or owner is threading.current_thread()
