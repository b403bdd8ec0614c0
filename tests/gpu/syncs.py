"""Counting the times that the host waits for the GPU, on real and on simulated ones.

CUDA's debug mode misses ``Event.synchronize`` and non-blocking copies of pageable memory. The
simulator counts those too.
"""

import warnings
from contextlib import contextmanager

import torch


@contextmanager
def sync_debug_mode(mode):
    """With "error", a host sync in the block raises, on any thread."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def host_syncs():
    """Gives a list that holds, once the block has ended, "file:line: message" for each sync."""
    syncs = []
    with warnings.catch_warnings(record=True) as caught, sync_debug_mode("warn"):
        warnings.simplefilter("always")
        yield syncs
    syncs += [
        f"{one.filename}:{one.lineno}: {one.message}"
        for one in caught
        if "called a synchronizing CUDA operation" in str(one.message)
    ]
