"""Where a trainer's steps spend their time.

A step is cut into laps, each named when it ends: what comes before a forward was "data", and what
comes before a backward was "forward". On a GPU, laps end at events on the compute stream, so they
are the GPU's times, and a wait counts only for as long as the GPU stood idle in it.
"""

import threading
import time
from collections import deque
from typing import Any, NamedTuple

from nbdist.runtime.worker_state import state

KEPT_STEPS = 1000
# Events are read long after they were recorded, so that the GPU has passed them.
_MOST_UNREAD = 512


class StepTimes(NamedTuple):
    """One trainer's latest steps, all of one cell."""

    cell: int
    steps: list[dict[str, float]]
    """Seconds by phase. A step lacks the phases that were over before timing began."""
    ended: int
    """How many steps the trainer has ever taken."""
    unread: int
    """How many of those its GPU has yet to finish."""
    hides_waits: bool
    """Whether some of its waits in this cell count as forward or backward."""


class _StepEnd(NamedTuple):
    cell: int


class StepTimer:
    """The thread that trains calls all but `report`. It does nothing until `start`."""

    def __init__(self) -> None:
        self.enabled = False
        self.timing = False  # a step is under way, and its start is known
        self._cuda: Any = None
        self._stream: Any = None
        self._cell = self._ended = 0
        self._hiding_cell: int | None = None
        self._in_forward = self._worked = False
        self._rest_is_wait = False
        self._unread: deque[tuple[Any, str | _StepEnd]] = deque()
        self._lock = threading.RLock()  # of all that follows
        self._latest: Any = None
        self._unnamed = 0.0
        self._step: dict[str, float] = {}
        self._steps: deque[dict[str, float]] = deque(maxlen=KEPT_STEPS)
        self._steps_cell = 0

    def start(self, on_gpu: bool) -> None:
        import torch

        self.enabled, self._cuda = True, torch.cuda if on_gpu else None

    def drop_step(self, cell: int | None = None) -> None:
        """What follows is not a part of the step under way. With ``cell``, that cell begins."""
        self.timing = self._in_forward = self._worked = False
        self._cell = self._cell if cell is None else cell

    def forward_begins(self) -> None:
        """Forwards that follow each other with no backward between are one."""
        if not self._in_forward and self._end_phase("data"):
            self._in_forward = self._worked = True

    def fsdp_forward_begins(self) -> None:
        """On a GPU, FSDP2 has its streams wait for each other where that can't be seen."""
        self.forward_begins()
        if self._cuda is not None and self.enabled:
            self._hiding_cell = self._cell

    def backward_begins(self) -> None:
        self._rest_is_wait = False
        self._end_phase("forward")

    def backward_waits(self) -> None:
        """The rest of this backward is a wait: DDP's, which it makes in C++."""
        if self.timing and trains():
            self._rest_is_wait = self._lap("backward")

    def backward_ends(self) -> None:
        waited, self._rest_is_wait = self._rest_is_wait, False
        if self._end_phase("wait" if waited else "backward"):
            self._in_forward, self._worked = False, True

    def step_ends(self) -> None:
        """A second optimizer's step, with no forward or backward before it, is no new step."""
        if self.timing and self._end_phase("update") and self._worked:
            self._in_forward = self._worked = False
            self._ended += 1
            self._take(None, _StepEnd(self._cell))

    def wait_begins(self) -> bool:
        """If this returns true, call `wait_ends` afterwards."""
        return self.timing and trains() and self._lap("")

    def wait_ends(self) -> None:
        if self.timing:
            self._lap("wait")

    def report(self, steps: int) -> StepTimes:
        """Thread-safe, and it never waits for the GPU."""
        with self._lock:
            self._read_events(keep=0)
            unread = sum(isinstance(name, _StepEnd) for _, name in self._unread.copy())
            cell, latest = self._steps_cell, list(self._steps)[-steps:]
            return StepTimes(cell, latest, self._ended, unread, self._hiding_cell == cell)

    def _end_phase(self, phase: str) -> bool:
        if not self.enabled or threading.current_thread() is not threading.main_thread():
            return False
        if self._cuda is not None and not self._cuda.is_current_stream_capturing():
            self._stream = self._cuda.current_stream()
        if lapped := self._lap(phase if self.timing else "start"):
            self.timing = True
        return lapped

    def _lap(self, name: str) -> bool:
        if self._cuda is None:
            self._take(time.perf_counter(), name)
        elif self._cuda.is_current_stream_capturing():  # a CUDA graph's events can't be read
            return False
        else:
            self._take(self._stream.record_event(self._cuda.Event(enable_timing=True)), name)
        return True

    def _take(self, stamp: Any, name: "str | _StepEnd") -> None:
        if self._cuda is None:
            with self._lock:
                self._count(stamp, name)
            return
        self._unread.append((stamp, name))
        if len(self._unread) > _MOST_UNREAD:
            with self._lock:
                self._read_events(keep=_MOST_UNREAD // 2)

    def _read_events(self, keep: int) -> None:
        while len(self._unread) > keep and ((event := self._unread[0][0]) is None or event.query()):
            self._count(*self._unread.popleft())

    def _count(self, stamp: Any, name: "str | _StepEnd") -> None:
        if isinstance(name, _StepEnd):
            if name.cell != self._steps_cell:
                self._steps.clear()
            self._steps.append(self._step)
            self._step, self._steps_cell = {}, name.cell
            return
        before, self._latest = self._latest, stamp
        if name == "start":
            self._step, self._unnamed = {}, 0.0
            return
        seconds = stamp - before if self._cuda is None else max(0, before.elapsed_time(stamp) / 1e3)
        if name != "wait":
            seconds, self._unnamed = seconds + self._unnamed, 0.0
        if name:
            self._step[name] = self._step.get(name, 0.0) + seconds
        else:  # the phase goes on after a wait
            self._unnamed = seconds


def timer() -> StepTimer:
    return state(StepTimer)


def report(steps: int) -> StepTimes:
    return timer().report(steps)


def trains() -> bool:
    """Whether this is the main thread, or one of autograd's, which Python did not start."""
    thread = threading.current_thread()
    return thread is threading.main_thread() or thread.name.startswith("Dummy")
