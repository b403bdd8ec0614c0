"""What this worker is waiting for, readable from another thread."""

import itertools
import linecache
import os
import re
import sysconfig
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import FrameType

from nbdist.runtime.deadlock import Wait, WaitState
from nbdist.runtime.frames import main_stack

# Calls made so far in this epoch, by stream. A stream is a group's collectives, or the transfers
# from one member to another.
calls: dict[str, int] = {}
# Functions that list calls which are outstanding, though no thread is known to wait for them.
outstanding: list[Callable[[], Iterable[Wait]]] = []

Describe = Callable[[], Iterable[Wait]]
_current: dict[int, "blocked_on"] = {}
_serials = itertools.count(1)
_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *{sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")},
    "<frozen",
    "<eval_with_key",
)


class blocked_on:
    """Mark this thread as waiting. ``describe`` runs only if somebody asks for what."""

    __slots__ = ("_outer", "describe", "serial")

    def __init__(self, describe: Describe) -> None:
        self.describe = describe
        self.serial = next(_serials)

    def __enter__(self) -> None:
        thread = threading.get_ident()
        self._outer = _current.get(thread)
        _current[thread] = self

    def __exit__(self, *exception: object) -> None:
        if self._outer is None:
            _current.pop(threading.get_ident(), None)
        else:
            _current[threading.get_ident()] = self._outer


def waiting(what: str, on: Sequence[str] = (), served: bool = False) -> blocked_on:
    """Show a wait in the status table, and to deadlock diagnosis.

    ``on`` are the workers whose cells must still do something before it can end; it is read when
    the state is, so a list may shrink meanwhile. Pass ``served`` if their background threads
    answer instead: such a wait is never a deadlock.
    """
    return blocked_on(lambda: [Wait(what, tuple(on), served=served)])


def count_call(stream: str) -> int:
    calls[stream] = number = calls.get(stream, 0) + 1
    return number


def forget() -> None:
    """Start a new epoch."""
    calls.clear()
    _current.pop(threading.get_ident(), None)


def wait_state() -> WaitState:
    """What the running cell waits for. Thread-safe."""
    main = threading.main_thread().ident or 0
    # Autograd's device threads work for the cell, and are the only ones that Python didn't start.
    background = {t.ident for t in threading.enumerate() if not t.name.startswith("Dummy")} - {main}
    waits = [
        replace(wait, serial=block.serial)
        for thread, block in _current.copy().items()
        if thread not in background
        for wait in block.describe()
    ]
    waits += [wait for source in outstanding for wait in source()]
    line = user_line(main_stack()) if waits else ""
    return WaitState(tuple(replace(wait, line=wait.line or line) for wait in waits), calls.copy())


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
