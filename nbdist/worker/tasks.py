"""The main thread's loop: running tasks, pausing them at step boundaries, and stopping them."""

import gc
import queue
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from nbdist import comm
from nbdist.runtime import snapshots, step_timer
from nbdist.runtime.boundary import Position
from nbdist.worker import failures
from nbdist.worker.messages import CellProgress, Failure
from nbdist.worker.streams import Streams

_MOST_PUT_OFF = 5


@dataclass
class Task:
    """A function that the notebook wants run on the main thread."""

    id: int
    function: Callable[..., Any]
    args: tuple[Any, ...]
    is_cell: bool = False
    position: Position = field(default_factory=Position)
    lockstep: bool = True
    pause_at: Position | None = None  # pause at the first boundary from here on
    steps_only: bool = False  # ... that is the end of a step
    paused: bool = False
    armed: bool = False  # KeyboardInterrupt may be raised now
    interrupt_due: bool = False
    signalled: bool = False
    put_off: int = 0
    interrupted: bool = False
    winding_down: bool = False  # stop when this iteration of the training loop ends

    def must_pause(self) -> bool:
        if self.pause_at is None or (self.steps_only and self.position.forwards):
            return False
        return self.position >= self.pause_at


class Tasks:
    """`serve` runs on the main thread. The link's thread calls the other public methods."""

    def __init__(self, send: Callable[[tuple[Any, ...]], None], streams: Streams) -> None:
        self._send, self._streams = send, streams
        self._inbox: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._known: dict[int, Task] = {}
        self._stack: list[Task] = []  # a cell, and above it whatever runs while that is paused
        self._answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._leaving = False
        self._epoch = 0
        self.prompting = False
        self.last_error: BaseException | None = None

    @property
    def busy(self) -> bool:
        return bool(self._known)

    @property
    def interrupted(self) -> bool:
        """Whether the task that runs has been asked to stop."""
        return any(task.interrupted for task in self._stack[-1:])

    @property
    def paused_at(self) -> Position | None:
        """In a request that runs inside a cell: how far that cell has come."""
        return self._stack[0].position if len(self._stack) > 1 else None

    def submit(self, task: Task) -> None:
        self._known[task.id] = task
        self._inbox.put(task)

    def pause(self, id: int, at: Position | None, steps_only: bool = False) -> CellProgress | None:
        """Have a task pause at a boundary, or with ``at=None`` go on. None if it has ended."""
        if (task := self._known.get(id)) is None:
            return None
        with self._lock:
            task.pause_at, task.steps_only = at, steps_only
            if task.paused and not task.must_pause():
                task.paused = False
                self._inbox.put(None)
            position, paused = task.position, task.paused
        return CellProgress(position, paused, task.lockstep, not paused and self.blocked())

    def blocked(self) -> bool:
        """Whether the main thread waits for another worker."""
        return any(wait.blocked for wait in comm.wait_state().waits)

    def wait_state(self) -> "comm.WaitState":
        return comm.wait_state()

    def wind_down(self, id: int) -> None:
        """Let a paused task finish this iteration of its loop, and interrupt it then."""
        if task := self._known.get(id):
            task.winding_down = task.interrupted = True
            self.pause(id, None)

    def interrupt(self, id: int) -> None:
        """Raise KeyboardInterrupt in a task, as soon as that is safe."""
        if task := self._known.get(id):
            task.signalled = False
            task.interrupt_due = task.interrupted = True
            self.pause(id, None)
            self.nudge()

    def nudge(self) -> None:
        """Signal the main thread if it owes an interrupt. A signal can be lost, so this recurs."""
        for task in self._stack[-1:]:
            # A handler that is not ours gets the signal once, as it would in a local cell.
            if task.interrupt_due and task.armed:
                if task.signalled and signal.getsignal(signal.SIGINT) != self._on_signal:
                    return
                task.signalled = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def answer(self, text: str | None) -> None:
        """Give `prompt` its answer; None is the end of input."""
        self._answers.put(text)

    def leave(self) -> None:
        """Stop what runs, and return from `serve`."""
        self._leaving = True
        for id in list(self._known):
            self.interrupt(id)
        self._inbox.put(None)

    def serve(self) -> None:
        """Run tasks until told to `leave`."""
        sys.unraisablehook = self._on_unraisable
        while not self._leaving:
            signal.signal(signal.SIGINT, self._on_signal)  # a cell may have replaced it
            self._run_next()
            if self._epoch != comm.world().epoch:
                # Old tracebacks hold the replaced groups, with their threads, in reference cycles.
                self._epoch = comm.world().epoch
                gc.collect()

    def prompt(self, prompt: object = "", password: bool = False) -> str:
        """`input`, through the notebook."""
        while not self._answers.empty():
            self._answers.get()
        self._streams.publish("input", (str(prompt), password))
        try:
            self.prompting = True
            text = self._answers.get()
        finally:
            self.prompting = False
        if text is None:
            raise EOFError("The notebook has no input to give.")
        return text

    def at_boundary(self, lockstep: bool, stepped: bool) -> None:
        """Count a boundary, and serve the notebook there if it wants this one."""
        if len(self._stack) != 1:
            return
        task = self._stack[0]
        armed, task.armed = task.armed, False
        with self._lock:
            steps, forwards = task.position
            task.position = Position(steps + 1, 0) if stepped else Position(steps, forwards + 1)
            task.lockstep = lockstep
            task.paused = paused = task.must_pause()
        if paused:
            self._send(("paused",))
            self._stay_paused(task)
            step_timer.timer().drop_step()
            if task.winding_down and not task.interrupt_due:
                _interrupt_at_next_iteration(sys._getframe())
        if armed:
            self._arm(task)

    def _stay_paused(self, task: Task) -> None:
        import torch

        # Requests must not inherit the loop's no_grad or autocast.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(comm.world().device.type, enabled=False),
        ):
            while task.paused:
                self._run_next()

    def _run_next(self) -> None:
        if (task := self._inbox.get()) is None:
            return
        outer = self._streams.begin(task.id)
        step_timer.timer().drop_step(None if self._stack else task.id)
        self._stack.append(task)
        snapshots.set_idle(False)
        value, failure = self._attempt(task)
        self._stack.pop()
        snapshots.set_idle(not self._stack)
        self._streams.flush()
        if self._stack or not task.is_cell:
            self._streams.task = outer  # a cell keeps the output of the threads that it leaves
        del self._known[task.id]
        reply(self._send, task.id, value, failure)

    def _attempt(self, task: Task) -> tuple[Any, Failure | None]:
        import torch

        from nbdist._torch.autograd import leave_torn_modes

        grad_enabled = torch.is_grad_enabled()
        try:
            try:
                self._arm(task)
                return task.function(*task.args), None
            finally:
                task.armed = False
        except BaseException as error:
            leave_torn_modes(error, grad_enabled)
            failure = failures.describe(error, task.interrupted)
            if not failure.secondary and len(self._stack) == 1:
                self.last_error = error
            return None, failure
        finally:
            if task.winding_down and sys.gettrace() is _trace_nothing:
                sys.settrace(None)

    def _arm(self, task: Task) -> None:
        task.armed = True
        if task.interrupt_due:
            self._on_signal()

    def _on_signal(self, number: int = 0, frame: FrameType | None = None) -> None:
        for task in self._stack[-1:]:
            if task.interrupt_due and task.armed:
                if task.put_off < _MOST_PUT_OFF and _at_edge_of_with(frame):
                    task.put_off += 1  # `nudge` signals again
                    return
                task.interrupt_due = False
                raise KeyboardInterrupt

    def _on_unraisable(self, event: Any) -> None:
        """Try again if the interrupt fell into a destructor, where Python drops it."""
        if event.exc_type is KeyboardInterrupt and self._stack:
            self._stack[-1].interrupt_due = True
        else:
            sys.__unraisablehook__(event)


def reply(
    send: Callable[[tuple[Any, ...]], None], id: int, value: Any, failure: Failure | None
) -> None:
    """Answer a request, even if its value can't be pickled."""
    try:
        send(("reply", id, value, failure))
    except Exception as error:
        send(("reply", id, None, failures.describe(error)))


def _at_edge_of_with(frame: FrameType | None) -> bool:
    """An interrupt there could leave ``no_grad`` or another mode on, for good, on one trainer."""
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("__enter__", "__exit__") and code is not comm.shield.__exit__.__code__:
            return True
        frame = frame.f_back
    return False


def _trace_nothing(*_: object) -> None:
    return None


def _interrupt_at_next_iteration(frame: FrameType | None) -> None:
    """Raise KeyboardInterrupt when one of the user's frames on this stack jumps backwards.

    The rest of the loop's body (``zero_grad``, a scheduler, a scaler) then still runs everywhere.
    """
    if sys.gettrace() is not None:  # a debugger is at work
        raise KeyboardInterrupt

    def watch(start: int) -> Callable[..., Any]:
        def trace(frame: FrameType, event: str, _: object) -> Any:
            if event == "line" and frame.f_lasti < start:
                raise KeyboardInterrupt
            return trace

        return trace

    libraries = failures.folders_of("torch", "nbdist")
    while frame is not None and frame.f_code.co_name != "run_code":
        if not frame.f_code.co_filename.startswith(libraries):
            frame.f_trace = watch(frame.f_lasti)
        frame = frame.f_back
    sys.settrace(_trace_nothing)
