"""How much of each device's memory holds parameters, gradients and optimizer state."""

import re
import resource
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from nbdist.runtime.membership import world
from nbdist.runtime.snapshots import Snapshot
from nbdist.runtime.worker_state import state

Sizes = Mapping[tuple[Any, str], int]


class MemorySource(Snapshot[Sizes]):
    """Counts in this worker's memory until it is closed, or called."""

    def __init__(self, read: Callable[[], Sizes], thread_safe: bool) -> None:
        super().__init__(read, {})
        self._thread_safe = thread_safe
        state(_Sources).append(self)

    def value(self) -> Sizes:
        if not self._thread_safe:
            return super().value()
        for _ in range(3):
            try:
                return self._read()
            except RuntimeError:  # another thread changed a dict that it was reading
                continue
        return self._read()

    def close(self) -> None:
        if self in state(_Sources):
            state(_Sources).remove(self)

    __call__ = close


class _Sources(list[MemorySource]):
    pass


def memory_source(source: Callable[[], Sizes], thread_safe: bool = False) -> MemorySource:
    """Count ``source()``, bytes by device and kind. It is a `Snapshot` unless ``thread_safe``."""
    return MemorySource(source, thread_safe)


def measure() -> dict[tuple[str, str], int]:
    """Bytes by device ("cpu", "cuda:1") and kind. "peak" is of the whole process."""
    here = world()
    found: Counter[tuple[str, str]] = Counter()
    for source in list(state(_Sources)):
        for (device, kind), size in source.value().items():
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
