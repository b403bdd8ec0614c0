"""Releasing waits after a failure, and holding the stop button back during an update."""

import _signal  # type: ignore[import-not-found]
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbdist.runtime.frames import main_stack


class Aborted(RuntimeError):
    """A wait was released because of something that happened on another worker."""


class Mismatch(RuntimeError):
    """The members of a group called different collectives, or passed different sizes."""


_aborted = False
_callbacks: list[Callable[[], None]] = []
_lock = threading.RLock()
# Readable from an abort until the next recovery, for waits that poll descriptors.
ABORT_FD, _abort_writer = os.pipe()

_depth = 0
_outer_handler: Any = None
_deferred = False
_holder: FrameType | None = None


def aborted() -> bool:
    """Whether this worker is between an abort and its recovery."""
    return _aborted


def check_aborted(what: str = "A wait") -> None:
    """Raise `Aborted` between an abort and its recovery."""
    if _aborted:
        raise Aborted(f"{what} was abandoned: a worker failed, or the cell was interrupted.")


def on_abort(callback: Callable[[], None]) -> Callable[[], None]:
    """Have `abort` call ``callback``, from any thread. Returns a function that cancels this."""
    return subscribe(_callbacks, callback)


def subscribe(callbacks: list[Any], callback: Any) -> Callable[[], None]:
    def cancel() -> None:
        if callback in callbacks:
            callbacks.remove(callback)

    callbacks.append(callback)
    return cancel


def abort(grace: float = 1.0) -> None:
    """Release every wait on this worker, and refuse new ones until `recover`. Thread-safe.

    A shielded block first gets ``grace`` seconds to end by itself.
    """
    global _aborted
    deadline = time.monotonic() + grace
    while not _on_main_thread() and _shielded() and time.monotonic() < deadline:
        time.sleep(0.001)
    with _lock:
        if _aborted:
            return
        _aborted = True
        os.write(_abort_writer, b"!")
        for callback in list(_callbacks):
            try:
                callback()
            except Exception:  # the other waits must still be released
                traceback.print_exc()


def resume() -> None:
    """Allow waits again."""
    global _aborted
    with _lock:
        if _aborted:
            os.read(ABORT_FD, 1)
            _aborted = False


class shield:
    """Defer the stop button until the block ends. Blocks nest."""

    def __enter__(self) -> None:
        global _depth, _outer_handler, _deferred
        if not _on_main_thread():
            return
        if not _depth:
            _deferred = False
            # The public functions try each handler as an enum, which costs an exception a call.
            _outer_handler = _signal.signal(signal.SIGINT, _defer)
        _depth += 1

    def __exit__(self, *exception: object) -> None:
        global _depth
        if not _on_main_thread() or not _depth:
            return
        _depth -= 1
        if not _depth and _signal.getsignal(signal.SIGINT) is _defer:
            _signal.signal(signal.SIGINT, _outer_handler or _signal.SIG_DFL)
            if _deferred:
                signal.raise_signal(signal.SIGINT)


def hold(frame: FrameType) -> None:
    """Shield until `let_go`, or until ``frame`` has ended: for a pair of hooks around a call."""
    global _holder
    if _on_main_thread():
        let_go()
        shield().__enter__()
        _holder = frame


def let_go() -> None:
    global _holder
    if _holder is not None and _on_main_thread():
        _holder = None
        shield().__exit__()


def is_running(frame: FrameType, innermost: FrameType | None) -> bool:
    """Whether ``frame`` is on the stack that ends in ``innermost``."""
    while innermost is not None and innermost is not frame:
        innermost = innermost.f_back
    return innermost is not None


def _shielded() -> bool:
    holder = _holder
    if holder is None or _depth > 1:
        return _depth > 0
    return holder in main_stack()


def _defer(*_: object) -> None:
    global _deferred
    _deferred = True
    if not _shielded():
        let_go()


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
