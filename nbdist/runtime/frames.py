"""The main thread's stack, read from any thread, and the source of cells."""

import gc
import linecache
import sys
import threading
from types import FrameType

_lock = threading.RLock()


def main_stack() -> list[FrameType]:
    """The main thread's frames, innermost first.

    Python 3.11 may collect garbage while it makes a frame object. If a finalizer then lets the main
    thread return from that frame, the object points at freed memory. So collection is held off.
    """
    with _lock:
        collecting, stack = gc.isenabled(), []
        try:
            gc.disable()
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            while frame is not None:
                stack.append(frame)
                frame = frame.f_back
        finally:
            if collecting:
                gc.enable()
    return stack


def undate_cells() -> None:
    """In `linecache`, a cell is told from a file by having no time. IPython 7 gives it one."""
    cells = getattr(linecache, "_ipython_cache", {})
    for name, (size, time, *rest) in list(cells.items()):
        if time is not None:
            cells[name] = (size, None, *rest)
            linecache.cache[name] = cells[name]
