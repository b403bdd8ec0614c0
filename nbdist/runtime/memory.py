"""How much of each device's memory holds parameters, gradients and optimizer state.

PyTorch lets go of the GIL while ``p.grad = None`` frees the old gradient, and a thread that reads
``p.grad`` just then corrupts the heap. So while a cell runs, other threads get the figures that the
main thread took at a recent step boundary.
"""

import re
import resource
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from nbdist.runtime.interrupts import subscribe
from nbdist.runtime.membership import world

Sizes = Mapping[tuple[Any, str], int]
_LEAST_REST, _REST_PER_WORK = 1.0, 500


@dataclass(eq=False)
class _Source:
    read: Callable[[], Sizes]
    thread_safe: bool
    last: Sizes = field(default_factory=dict)


_sources: list[_Source] = []
_lock = threading.RLock()
_idle = False
_due = 0.0


def memory_source(source: Callable[[], Sizes], thread_safe: bool = False) -> Callable[[], None]:
    """Count ``source()``, bytes by device and kind, in this worker's memory.

    Unless ``thread_safe``, it is never called beside the main thread's work. Returns a function
    that cancels this.
    """
    return subscribe(_sources, _Source(source, thread_safe))


def set_idle(idle: bool) -> None:
    """Say whether the main thread is leaving all tensors alone."""
    global _idle, _due
    with _lock:
        _idle, _due = idle, 0.0


def take_stock(only_if_due: bool = False) -> None:
    """Read the sources that are not thread-safe, if this thread may."""
    global _due
    if only_if_due and time.monotonic() < _due:
        return
    with _lock:
        if _idle or threading.current_thread() is threading.main_thread():
            began = time.monotonic()
            for source in list(_sources):
                if not source.thread_safe:
                    source.last = _read(source)
            if only_if_due:
                _due = began + max(_LEAST_REST, _REST_PER_WORK * (time.monotonic() - began))


def measure() -> dict[tuple[str, str], int]:
    """Bytes by device ("cpu", "cuda:1") and kind. "peak" is of the whole process."""
    here = world()
    take_stock()
    found: Counter[tuple[str, str]] = Counter()
    for source in list(_sources):
        for (device, kind), size in (_read(source) if source.thread_safe else source.last).items():
            name = here.device_name(device) if isinstance(device, torch.device) else str(device)
            found[name.rpartition("/")[2], kind] += size
    found["cpu", "peak"] = _peak_resident()
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if peak := torch.cuda.max_memory_allocated(index):
            found[here.device_name(torch.device("cuda", index)), "peak"] = peak
    return dict(found)


def _peak_resident() -> int:
    status = Path("/proc/self/status")
    # On Linux, getrusage starts from the peak of the process that launched this one.
    if status.exists() and (match := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(match[1]) * 1024
    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return most if sys.platform == "darwin" else most * 1024


def _read(source: _Source) -> Sizes:
    for _ in range(3):
        try:
            return source.read()
        except RuntimeError:  # another thread changed a dict that it was reading
            continue
    return source.read()
