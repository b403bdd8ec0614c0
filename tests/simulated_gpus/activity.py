"""What this process has asked of its simulated GPUs. Real GPUs have no counterpart of this."""

import os
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest

SIMULATED = "SIMULATED_GPUS" in os.environ
needs_simulator = pytest.mark.skipif(not SIMULATED, reason="Run it with scripts/on-simulated-gpus.")


class Collective(NamedTuple):
    name: str  # such as "all_reduce", "all_gather", "reduce_scatter", "broadcast", "send", "recv"
    communicator: int
    nbytes: int  # of the input or the output, whichever is larger


class Communicator(NamedTuple):
    number: int
    group_name: str
    size: int
    for_pair: bool  # made for a send or a receive outside a batch
    blocking: bool
    open: bool  # neither aborted nor shut down


@dataclass
class Activity:
    launches: Counter = field(default_factory=Counter)  # kernels and copies, by op
    collectives: list = field(default_factory=list)
    communicators: list = field(default_factory=list)


def so_far():
    """All that has happened since the process began."""
    import torch  # noqa: F401 (it loads the simulator)

    native = __import__("_simulated_cuda")
    return Activity(
        Counter(native.launch_counts()),
        [Collective(*one) for one in native.collectives()],
        [Communicator(*one) for one in native.communicators()],
    )


@contextmanager
def recording():
    """Gives an `Activity` that holds, once the block has ended, what all threads did in it."""
    before, during = so_far(), Activity()
    try:
        yield during
    finally:
        after = so_far()
        during.launches = after.launches - before.launches
        during.collectives = after.collectives[len(before.collectives) :]
        during.communicators = after.communicators[len(before.communicators) :]
