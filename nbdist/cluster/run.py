"""A piece of work on the cluster, as its caller sees it."""

import getpass
import re
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from nbdist.cluster.errors import ClusterError, WorkerError
from nbdist.cluster.hub import Hub, WorkerReply
from nbdist.cluster.output import Output
from nbdist.cluster.screen import current_screen
from nbdist.cluster.selectors import abbreviate
from nbdist.worker.tasks import Tasks

_QUITS = re.compile(r"(?i)\(?i?pdb[)>] *(q|quit|exit)\s*")


class Run:
    """A cell that runs, or has run, on some workers.

    ``done`` turns true when it ends for any reason. ``error`` is then what `wait` raises, if
    anything, and ``interrupted`` says whether it was stopped on request.
    """

    def __init__(
        self, hub: Hub, workers: tuple[str, ...], title: str, background: bool = False
    ) -> None:
        self.workers, self.title, self.background = workers, title, background
        self.done = False
        self.error: BaseException | None = None
        self.interrupted = False
        self.debugger_quit = False  # that is how it was interrupted
        self.value: Any = None
        self.reported = False  # its error has been raised to somebody
        self.state = "queued"  # then "running", and "stopping" after a failure
        self.replies: dict[str, WorkerReply] = {}
        self.pings: list[WorkerReply] = []  # to the other workers, which its recovery needs
        self.stop_requests = 0
        self.waiters = 0
        self.output = Output(workers, current_screen())
        self._hub = hub

    def __repr__(self) -> str:
        ending = "failed" if self.error else "interrupted" if self.interrupted else "finished"
        state = ending if self.done else self.state
        return f"<Run of {self.title} on {abbreviate(self.workers)}: {state}>"

    @property
    def stragglers(self) -> list[str]:
        """The workers that it is waiting for."""
        return [one.worker for one in (*self.replies.values(), *self.pings) if not one.done]

    @property
    def summary(self) -> str:
        """One line on how it stands; after a failure, with the cause."""
        error, place = self.error, " in the background" * self.background
        if error is None:
            ending = "was interrupted" if self.interrupted else "has finished"
            return f"{self.title} {ending if self.done else f'is {self.state}'}{place}."
        cause = str(error) or type(error).__name__
        if isinstance(error, WorkerError) and error.kind not in ("", "Died", "Deadlock"):
            cause = f"{error.worker} raised {error.kind}: {error.message}"
        return f"{self.title} failed{place}: {cause.splitlines()[0][:300].rstrip('.: ')}."

    def wait(self, timeout: float | None = None) -> "Run":
        """Wait for the end, and raise the run's `WorkerError` if it failed.

        After ``timeout`` seconds this raises `TimeoutError`, and the run goes on. Meanwhile, the
        workers' ``input()`` and debugger prompts are put to you, and the stop button stops the run.
        """
        self.waiters += 1
        try:
            self._attend(timeout)
        except KeyboardInterrupt:
            self.interrupt()
            raise Interrupted from None
        finally:
            self.waiters -= 1
        if self.error is not None:
            self.reported = True
            raise self.error.with_traceback(None)
        return self

    def interrupt(self) -> None:
        """Stop the run, or take it out of the queue, and wait until it has ended."""
        self.request_stop()
        self._hub.wait(lambda: self.done)

    def request_stop(self) -> None:
        """`interrupt` without the wait."""
        self.stop_requests += 1
        self._hub.notify()

    def start(self, work: Callable[[], Any], then: Callable[[], None]) -> None:
        """Do ``work`` on a thread of its own, where the stop button can't tear it."""

        def supervise() -> None:
            error = None
            try:
                self.value = work()
            except Stopped:
                self.interrupted = True
            except BaseException as raised:
                error = raised
            then()
            self.end(error)

        try:
            threading.Thread(target=supervise, name="nbdist-run", daemon=True).start()
        except KeyboardInterrupt:
            self.request_stop()
            raise

    def end(self, error: BaseException | None, note: str = "") -> None:
        """Let the waiters go. Only the first call counts."""
        if self.done:
            return
        if self._hub.closing and error is not None:  # the workers were told to leave
            error, self.interrupted = None, True
        if self.background and error is not None:
            note = f"{type(error).__name__}: {error}\n{note}".rstrip()
        if note:
            self.say(note)
        self.error, self.done = error, True
        self._hub.notify()

    def say(self, text: str) -> None:
        """Show a remark under the run's cell."""
        self._hub.show(self.output, lambda: self.output.note(text))

    def _attend(self, timeout: float | None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        prompts = self.output.prompts

        def asked_by(worker: str | None = None) -> bool:
            return self.state != "stopping" and any(worker in (None, p[0]) for p in list(prompts))

        while True:
            left = None if deadline is None else max(0, deadline - time.monotonic())
            if not self._hub.wait(lambda: self.done or asked_by(), left):
                raise TimeoutError(f"{self.title} is still {self.state} after {timeout:g} s.")
            if self.done:
                return
            worker = prompts[0][0]
            # Stay with one worker's debugger while it keeps asking. Quitting it ends the others'.
            while not self.done and asked_by(worker):
                quits = _QUITS.fullmatch(self._answer(worker))
                patience = 10 if quits else 0.5 if prompts else 0
                self._hub.wait(lambda: self.done or asked_by(worker), patience)  # noqa: B023

    def _answer(self, worker: str) -> str:
        """Put a worker's prompt to the user. Returns the prompt with its answer."""
        found = next(p for p in list(self.output.prompts) if p[0] == worker)
        self.output.prompts.remove(found)
        _, prompt, password = found
        try:
            text = (getpass.getpass if password else input)(f"[{worker}] {prompt}")
        except (EOFError, OSError, NotImplementedError):  # nobody is there to answer
            text = None
        self._hub.request(worker, "control", Tasks.answer, text)
        return f"{prompt}{text}"


class FailedCell(NamedTuple):
    """The latest run that ended badly. Workers' exceptions from before it are not for debugging."""

    title: str
    raised: tuple[str, ...]  # the workers that raised an exception of their own, in order
    ending: str

    @staticmethod
    def of(run: Run, error: Exception) -> "FailedCell":
        replies = sorted(run.replies.values(), key=lambda reply: reply.arrived)
        failures = {reply.worker: reply.failure for reply in replies if reply.failure}
        raised = [w for w, one in failures.items() if not one.secondary and one.kind != "Died"]
        endings = {"Deadlock": "ended in a deadlock", "Died": "lost a worker", None: "was stopped"}
        ending = endings.get(getattr(error, "kind", None), "failed")
        return FailedCell(run.title, tuple(raised), ending)

    def choose(self, worker: str | None) -> str:
        """The worker to debug: by default, the one that raised first."""
        if not self.raised:
            raise ClusterError(
                f"{self.title} {self.ending}, with no exception to debug. To look around, put "
                "breakpoint() in the cell and run it again."
            )
        if worker is not None and worker not in self.raised:
            raise ClusterError(
                f"{worker} raised no exception in {self.title}. {abbreviate(self.raised)} did."
            )
        return worker or self.raised[0]


class Stopped(Exception):
    """Ends a run's work when it was asked to stop."""


class Interrupted(KeyboardInterrupt):
    """The stop button, without a traceback through nbdist's own frames."""

    def _render_traceback_(self) -> list[str]:
        return ["\x1b[31mKeyboardInterrupt\x1b[0m"]


Interrupted.__name__ = "KeyboardInterrupt"  # the name under which front ends know it
