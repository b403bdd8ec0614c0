"""Closing a gloo group that has calls in flight.

Gloo has no abort, and a thread whose connection closes in the middle of a message never wakes. So
the members first let their messages arrive, and only then disconnect.
"""

import contextlib
import ctypes
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from nbdist.comm.checker import CLOSED, DRAINED, OPEN, CollectiveChecker
from nbdist.comm.pending import Launched

_DRAIN_SECONDS = 10
_UNUSED_TAG = 0x6E626469


def drain(flying: Sequence[Launched], checker: CollectiveChecker, patience: float) -> None:
    """Return once nothing moves. Members that haven't closed the group get ``patience`` seconds."""
    began = time.monotonic()
    for one in flying:
        # A member that was stopped just before its launch takes its post back.
        while one.matched() and not one.ends_within(timedelta(milliseconds=10)):
            if time.monotonic() - began > _DRAIN_SECONDS:
                break
    # A call that only some members have launched moves its first messages, and then stalls.
    unsure = len(checker.states()) > 2 or 0 in checker.states()  # 0: on another host
    partial = unsure and not all(one.is_over() for one in flying)
    if partial:
        _await_stillness()
    checker.set_state(DRAINED)
    while True:
        states, waited = checker.states(), time.monotonic() - began
        if not (OPEN in states and waited < patience) and not (
            CLOSED in states and waited < _DRAIN_SECONDS
        ):
            break
        time.sleep(0.002)
    if partial:
        _await_stillness()


def sever(backend: Any, peers: Sequence[int], flying: Sequence[Launched]) -> None:
    """A receive that times out closes all of a group's connections, and fails its calls."""
    for peer in peers:  # where a connection is closed already, the receive fails at once instead
        with contextlib.suppress(RuntimeError):
            nothing = torch.empty(1, device="cpu")
            backend.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
    if not all(
        one.transfer or one.ends_within(timedelta(seconds=_DRAIN_SECONDS)) for one in flying
    ):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))  # freeing it would hang


def _await_stillness() -> None:
    """Wait until none of gloo's threads has had work for a while, however busy the machine is."""
    deadline, still = time.monotonic() + 1, 0
    while still < 5 and time.monotonic() < deadline:
        time.sleep(0.004)
        still = 0 if _gloo_is_runnable() else still + 1


def _gloo_is_runnable() -> bool:
    for path in Path("/proc/self/task").glob("*/stat"):  # only Linux says
        with contextlib.suppress(OSError):
            name, _, rest = path.read_text().rpartition(") ")
            if "gloo" in name and rest.startswith("R"):
                return True
    return False
