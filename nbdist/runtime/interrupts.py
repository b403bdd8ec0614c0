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
from nbdist.runtime.worker_state import state

Recovery = Callable[[frozenset[str]], None]


class Aborted(RuntimeError):
    """A wait was released because of something that happened on another worker."""


class Mismatch(RuntimeError):
    """The members of a group called different collectives, or passed different sizes."""


class _Aborts:
    def __init__(self) -> None:
        self.aborted = False
        self.lock = threading.RLock()
        self.on_abort: list[Callable[[], None]] = []
        self.on_recovery: list[Recovery] = []
        self.reader, self.writer = os.pipe()


class _Shields:
    def __init__(self) -> None:
        self.depths: dict[int, int] = {}  # by thread
        self.outer_handler: Any = None
        self.deferred = False
        self.holder: FrameType | None = None


def aborted() -> bool:
    """Whether this worker is between an abort and its recovery."""
    return state(_Aborts).aborted


def check_aborted(what: str = "A wait") -> None:
    """Raise `Aborted` between an abort and its recovery."""
    if state(_Aborts).aborted:
        raise Aborted(f"{what} was abandoned: a worker failed, or the cell was interrupted.")


def abort_descriptor() -> int:
    """Readable from an abort until the next recovery, for waits that poll descriptors."""
    return state(_Aborts).reader


def on_abort(callback: Callable[[], None]) -> Callable[[], None]:
    """Have `abort` call ``callback``, from any thread. Returns a function that cancels this."""
    return subscribe(state(_Aborts).on_abort, callback)


def on_recovery(callback: Recovery) -> Callable[[], None]:
    """Have `recover` call ``callback`` with the replaced workers, once groups work again.

    Callbacks run in the order given. Returns a function that cancels this.
    """
    return subscribe(state(_Aborts).on_recovery, callback)


def recovered(replaced: frozenset[str]) -> None:
    for callback in list(state(_Aborts).on_recovery):
        callback(replaced)


def subscribe(callbacks: list[Any], callback: Any) -> Callable[[], None]:
    def cancel() -> None:
        if callback in callbacks:
            callbacks.remove(callback)

    callbacks.append(callback)
    return cancel


def abort(grace: float = 1.0) -> None:
    """Release every wait on this worker, and refuse new ones until `recover`. Thread-safe.

    Shielded blocks on other threads first get ``grace`` seconds to end by themselves.
    """
    own, deadline = state(_Aborts), time.monotonic() + grace
    others = state(_Shields).depths.copy().keys() - {threading.get_ident()}
    while any(map(_shielded, others)) and time.monotonic() < deadline:
        time.sleep(0.001)
    with own.lock:
        if own.aborted:
            return
        own.aborted = True
        os.write(own.writer, b"!")
        for callback in list(own.on_abort):
            try:
                callback()
            except Exception:  # the other waits must still be released
                traceback.print_exc()


def resume() -> None:
    """Allow waits again."""
    own = state(_Aborts)
    with own.lock:
        if own.aborted:
            os.read(own.reader, 1)
            own.aborted = False


class shield:
    """Defer the stop button, and briefly an abort, until the block ends. Blocks nest.

    Only the main thread gets signals. On others, such as autograd's, it holds back the abort alone.
    """

    def __enter__(self) -> None:
        own, thread = state(_Shields), threading.get_ident()
        depth = own.depths.get(thread, 0)
        if not depth and thread == _main_thread():
            own.deferred = False
            # The public functions try each handler as an enum, which costs an exception a call.
            own.outer_handler = _signal.signal(signal.SIGINT, _defer)
        own.depths[thread] = depth + 1

    def __exit__(self, *exception: object) -> None:
        own, thread = state(_Shields), threading.get_ident()
        if own.depths.get(thread, 0) > 1:
            own.depths[thread] -= 1
            return
        own.depths.pop(thread, None)
        if thread == _main_thread() and _signal.getsignal(signal.SIGINT) is _defer:
            _signal.signal(signal.SIGINT, own.outer_handler or _signal.SIG_DFL)
            if own.deferred:
                signal.raise_signal(signal.SIGINT)


def shield_frame(frame: FrameType) -> None:
    """Shield until `unshield_frame` or the end of ``frame``: for a pair of hooks around a call."""
    if threading.get_ident() == _main_thread():
        unshield_frame()
        shield().__enter__()
        state(_Shields).holder = frame


def unshield_frame() -> None:
    own = state(_Shields)
    if own.holder is not None and threading.get_ident() == _main_thread():
        own.holder = None
        shield().__exit__()


def is_running(frame: FrameType, innermost: FrameType | None) -> bool:
    """Whether ``frame`` is on the stack that ends in ``innermost``."""
    while innermost is not None and innermost is not frame:
        innermost = innermost.f_back
    return innermost is not None


def _shielded(thread: int) -> bool:
    own = state(_Shields)
    depth, holder = own.depths.get(thread, 0), own.holder
    if holder is None or depth > 1 or thread != _main_thread():
        return depth > 0
    return holder in main_stack()


def _defer(*_: object) -> None:
    state(_Shields).deferred = True
    if not _shielded(_main_thread()):  # an exception ended the frame before its second hook
        unshield_frame()


def _main_thread() -> int:
    return threading.main_thread().ident or 0
