"""How much of each device's memory holds parameters, gradients and optimizer state."""

import re
import resource
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from nbdist.comm.interrupts import subscribe
from nbdist.comm.membership import world

MemorySource = Callable[[], Mapping[tuple[Any, str], int]]
_sources: list[MemorySource] = []


def memory_source(source: MemorySource) -> Callable[[], None]:
    """Count ``source()``, bytes by device and kind, in this worker's memory.

    It is called from another thread. Returns a function that cancels this.
    """
    return subscribe(_sources, source)


def measure() -> dict[tuple[str, str], int]:
    """Bytes by device ("cpu", "cuda:1") and kind. "peak" is of the whole process."""
    here = world()
    found: Counter[tuple[str, str]] = Counter()
    for source in list(_sources):
        for (device, kind), size in _read(source).items():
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


def _read(source: MemorySource) -> Mapping[tuple[Any, str], int]:
    for _ in range(3):
        try:
            return source()
        except RuntimeError:  # training changed a dict that it was reading
            continue
    return source()
