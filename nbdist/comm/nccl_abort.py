"""Ending NCCL's kernels after a failure, without spoiling an update that is queued behind them.

Any call into CUDA or NCCL may raise or hang by then, so each runs on a thread with a deadline.
"""

import contextlib
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from nbdist.comm import pending
from nbdist.runtime import state, threads
from nbdist.runtime.membership import started, world

_ABORT_SECONDS = 10


class _Update(NamedTuple):
    reached: Callable[[], bool]
    seconds: float
    spoiled: Callable[[], None] | None


class _Protected(deque[_Update]):
    """Updates that the GPU is not known to have reached, oldest first."""

    def __init__(self) -> None:
        self.lock = threading.Lock()


def protect(seconds: float = 10, spoiled: Callable[[], None] | None = None) -> None:
    """Have an abort first wait for the collectives that the GPU's stream has been given so far.

    The host runs ahead of the GPU, so an update may be queued behind a reduction that an abort
    would cut short. If that takes over ``seconds``, or the GPU fails, it is cut short, and
    ``spoiled`` is called on the aborting thread. Any number of calls may be outstanding.
    """
    if started() and world().nccl and not torch.cuda.is_current_stream_capturing():
        forget_reached()
        event = torch.cuda.current_stream(world().device).record_event()
        state(_Protected).append(_Update(event.query, seconds, spoiled))


def forget_reached() -> None:
    updates = state(_Protected)
    while updates and (first := updates[0]).reached():
        with updates.lock:
            if updates and updates[0] is first:
                updates.popleft()


def spoil() -> None:
    """Tell the protected updates that the GPU has not reached that NCCL is being aborted."""
    updates = state(_Protected)
    with updates.lock:
        callbacks = [updates.popleft().spoiled for _ in range(len(updates))]
    for callback in filter(None, callbacks):
        try:
            callback()
        except Exception:  # the abort must go on
            traceback.print_exc()


def gpu_drains(seconds: float) -> bool:
    """Wait until no collective is left on the GPU: ``seconds``, or longer for protected updates."""
    updates, began, drained = state(_Protected), time.monotonic(), threading.Event()
    device = world().device

    def patience() -> float:
        return max([seconds, *(one.seconds for one in list(updates))])

    def watch() -> None:
        with contextlib.suppress(Exception):  # after a CUDA error, every query raises
            while time.monotonic() < began + patience():
                forget_reached()
                over = all(one.on_host or one.work.is_completed() for one in pending.every())
                # The default stream shows calls that nbdist never saw, as in a CUDA graph.
                if over and not updates and torch.cuda.default_stream(device).query():
                    drained.set()
                    return
                time.sleep(0.002)

    threads.join([threads.spawn("nbdist-abort", watch)], patience() + 0.5)
    return drained.is_set()


def abort_together(backends: Sequence[Any]) -> None:
    """One abort may wait for another communicator's kernel, so all run at once.

    `ncclGroupStart` can't do that: it is local to a thread, and PyTorch aborts on one of its own.
    """
    aborts = [threads.spawn("nbdist-abort", backend.abort) for backend in backends]
    if not threads.join(aborts, _ABORT_SECONDS):
        print(
            f"nbdist: NCCL has not stopped on {world().name} after {_ABORT_SECONDS} seconds. If "
            f"its GPU stays busy, replace it: %dist_restart --on {world().name}.",
            file=sys.stderr,
        )
