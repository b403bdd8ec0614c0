"""What this worker is waiting for, readable from another thread."""

import itertools
import linecache
import os
import re
import sysconfig
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import FrameType

from nbdist.runtime.deadlock import Wait, WaitState
from nbdist.runtime.frames import main_stack
from nbdist.runtime.interrupts import subscribe
from nbdist.runtime.step_timer import StepTimer
from nbdist.runtime.worker_state import state

Describe = Callable[[], Iterable[Wait]]
# How long the main thread must stay on one instruction to count as waiting for the GPU.
_STILL_SECONDS = 0.3
_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *{sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")},
    "<frozen",
    "<eval_with_key",
)


class _Waits:
    def __init__(self) -> None:
        self.calls: dict[str, int] = {}
        self.current: dict[int, blocked_on] = {}  # by thread
        self.serials = itertools.count(1)
        self.outstanding: list[Describe] = []
        self.asking = False
        self.timer = state(StepTimer)
        self.stillness: tuple[object, float] = (None, 0.0)  # where the cell was, and since when


class blocked_on:
    """Mark this thread as waiting. ``describe`` runs only if somebody asks for what.

    Unless ``timed`` is false, as for a call that only launches, it is a part of the step's "wait".
    """

    __slots__ = ("_current", "_outer", "_timer", "describe", "serial")

    def __init__(self, describe: Describe, timed: bool = True) -> None:
        own = state(_Waits)
        self._timer = own.timer if timed else None
        self.describe, self.serial, self._current = describe, next(own.serials), own.current

    def __enter__(self) -> None:
        thread = threading.get_ident()
        self._outer = self._current.get(thread)
        if self._timer and not (self._outer is None and self._timer.wait_begins()):
            self._timer = None
        self._current[thread] = self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._outer is None:
            self._current.pop(threading.get_ident(), None)
        else:
            self._current[threading.get_ident()] = self._outer
        if self._timer and failure is None:
            self._timer.wait_ends()


def waiting(what: str, on: Sequence[str] = (), served: bool = False) -> blocked_on:
    """Show a wait in the status table, and to deadlock diagnosis.

    ``on`` are the workers whose cells must still do something before it can end; it is read when
    the state is, so a list may shrink meanwhile. Pass ``served`` if their background threads
    answer instead: such a wait is never a deadlock.
    """
    return blocked_on(lambda: [Wait(what, tuple(on), served=served)])


def set_asking(asking: bool) -> None:
    """Say whether what this trainer waits for is that the others serve a request."""
    state(_Waits).asking = asking


def report_outstanding(source: Describe) -> Callable[[], None]:
    """``source`` lists launched calls that no thread is known to wait for. Returns a canceller."""
    return subscribe(state(_Waits).outstanding, source)


def call_counts() -> dict[str, int]:
    """Calls in this epoch by stream: a group's collectives, or one member's sends to another."""
    return state(_Waits).calls


def count_call(stream: str) -> int:
    calls = state(_Waits).calls
    calls[stream] = number = calls.get(stream, 0) + 1
    return number


def forget() -> None:
    """Start a new epoch."""
    state(_Waits).calls.clear()
    state(_Waits).asking = False
    state(_Waits).current.pop(threading.get_ident(), None)


def wait_state() -> WaitState:
    """What the running cell waits for. Thread-safe."""
    own, main = state(_Waits), threading.main_thread().ident or 0
    # Autograd's device threads work for the cell, and are the only ones that Python didn't start.
    background = {t.ident for t in threading.enumerate() if not t.name.startswith("Dummy")} - {main}
    waits = [
        replace(wait, serial=block.serial)
        for thread, block in own.current.copy().items()
        if thread not in background
        for wait in block.describe()
    ]
    launched, calls = [wait for source in own.outstanding for wait in source()], own.calls.copy()
    if not waits and not launched:
        return WaitState((), calls)
    stack = main_stack()
    if not waits and stack and _is_still((id(stack[0]), stack[0].f_lasti, launched, calls)):
        # A host sync such as `x.item()` can't be seen. But it is what holds a thread still while
        # the GPU's stream waits for a collective, and on gloo that same call would have blocked.
        syncing = stack[0].f_code.co_name == "synchronize"
        launched = [replace(wait, blocked=wait.holds_stream or syncing) for wait in launched]
    line = user_line(stack)
    every = tuple(replace(wait, line=wait.line or line) for wait in (*waits, *launched))
    return WaitState(every, calls, own.asking)


def _is_still(where: object) -> bool:
    own, now = state(_Waits), time.monotonic()
    if own.stillness[0] != where:
        own.stillness = where, now
    return now - own.stillness[1] >= _STILL_SECONDS


def user_line(stack: Sequence[FrameType]) -> str:
    """The innermost line of ``stack`` that is not in a library."""
    frame = next((one for one in stack if not one.f_code.co_filename.startswith(_LIBRARIES)), None)
    if frame is None:
        return ""
    path, number = frame.f_code.co_filename, frame.f_lineno
    in_cell = path.startswith("<") or re.search(r"(^|/)\d+\.py$", path)
    where = f"line {number}" if in_cell else f"{os.path.basename(path)}, line {number}"
    source = linecache.getline(path, number).strip()
    return f"{where}: {source}" if source else where
