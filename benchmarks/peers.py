"""Keeping a peer's processes out of the way while nbdist is timed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import psutil


@contextmanager
def suspended(pids: Iterable[int]) -> Iterator[None]:
    """Torch RPC's threads spin while they are idle, which would be charged to the other side."""
    processes = [psutil.Process(pid) for pid in pids]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()
