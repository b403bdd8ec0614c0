"""Seeing one request through on several workers: to its end, or to a clean stop.

After a failure the order is: let the others finish if they soon can, interrupt the rest, release
their collectives, and give everybody new process groups.
"""

import signal
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from nbdist.cluster.errors import WorkerError
from nbdist.cluster.hub import WorkerReply
from nbdist.cluster.pause import Pause
from nbdist.cluster.run import Run, Stopped
from nbdist.cluster.schedule import ANSWER_SECONDS, Schedule, stuck_advice
from nbdist.cluster.selectors import abbreviate
from nbdist.runtime.deadlock import WaitState, diagnose
from nbdist.worker.tasks import Tasks

Requests = Mapping[str, tuple[Any, ...]]  # per worker: a function, then its arguments

_LOOK_SECONDS = 0.4  # between two looks for a deadlock
_GRACE_SECONDS = 0.5  # for the others to finish, or to reach a step boundary
_REPORT_SECONDS = 1.6  # from a failure to its report, even if a worker won't stop


class Execution:
    """Runs ``requests`` for ``run``.

    With ``held``, those workers are idle or paused in a cell that must come to no harm: they are
    stopped only if they really are stuck.
    """

    def __init__(
        self, schedule: Schedule, run: Run, requests: Requests, held: Collection[str] = ()
    ) -> None:
        self._schedule, self._hub, self._run, self._held = schedule, schedule.hub, run, held
        self._already_dead = {peer.name for peer in self._hub.dead()}
        self._deadlock: str | None = None
        self._looked: dict[str, WaitState] = {}
        self._was_idle: set[str] = set()
        id = self._hub.new_id()  # by which workers know that they are in the same cell
        self._replies = run.replies = {
            name: self._hub.request(name, "task", *request, output=run.output, id=id)
            for name, request in requests.items()
        }

    def result(self) -> dict[str, Any]:
        """Each worker's value. Raises `WorkerError`, or `Stopped` after an interrupt."""
        while not self._hub.wait(self._decided, _LOOK_SECONDS):
            if self._look_for_deadlock():
                break
        if not self._unfinished() and not self._failed():
            return {name: reply.value for name, reply in self._replies.items()}
        self._run.debugger_quit = self._debugger_quit()
        if self._unfinished() or not self._held:
            self._stop()
        self._hub.explain_deaths()
        raise self._error() or Stopped

    def _unfinished(self) -> list[WorkerReply]:
        return [reply for reply in self._replies.values() if not reply.done]

    def _failed(self) -> list[WorkerReply]:
        failed = (reply for reply in self._replies.values() if reply.failure)
        return sorted(failed, key=lambda reply: reply.arrived)

    def _debugger_quit(self) -> bool:
        return any(reply.failure and reply.failure.kind == "BdbQuit" for reply in self._failed())

    def _deaths(self) -> list[Any]:
        return [peer for peer in self._hub.dead() if peer.name not in self._already_dead]

    def _decided(self) -> bool:
        if not self._unfinished() or self._run.stop_requests or self._deaths():
            return True
        return not self._held and bool(self._failed())

    def _look_for_deadlock(self) -> bool:
        hub, run, schedule = self._hub, self._run, self._schedule
        if schedule.holder not in (None, run):  # what the workers do now is the holder's business
            self._looked = {}
            return False
        attended = run.waiters > 0 or not run.background

        def idle(name: str) -> bool:
            if name in self._replies:
                return self._replies[name].done
            if name in self._held:
                return True
            # While the notebook is free, its next cell may yet make the missing call.
            return attended and not any(
                name in other.workers and schedule.is_next(other) for other in schedule.runs
            )

        with hub.lock:
            is_idle = {name for name in hub.trainers if idle(name)}
        states = hub.poll(hub.trainers, "control", Tasks.wait_state, timeout=_LOOK_SECONDS)
        verdict = diagnose(self._looked, states, is_idle & self._was_idle)
        self._looked, self._was_idle = states, is_idle
        if verdict and any(f" {reply.worker} waits" in verdict for reply in self._unfinished()):
            self._deadlock = verdict
        return self._deadlock is not None

    def _stop(self) -> None:
        hub, run, schedule = self._hub, self._run, self._schedule
        on_request = run.stop_requests > 0 and not self._failed()
        deadline = time.monotonic() + _REPORT_SECONDS * (2 if on_request else 1)
        run.state = "stopping"
        hub.notify()
        pinged = time.monotonic()
        if any(name in hub.trainers for name in self._replies):
            run.pings = hub.ping(name for name in hub.names if name not in self._replies)
        with schedule.hold(run, run.workers):  # an edit that has begun is finished first
            if on_request and not self._held:
                self._wind_down()
            elif not (self._deadlock or self._held or self._debugger_quit()):
                self._let_others_finish()
            self._interrupt()
            if any(name in hub.trainers for name in self._replies):
                schedule.broken = True
                if not schedule.others_use_trainers(run, self._held) or self._deaths():
                    schedule.abort(hub.names)
                elif blocked := self._blocked():
                    schedule.abort(blocked)
        self._await_stragglers(deadline, pinged + ANSWER_SECONDS)
        try:
            schedule.mend(run, self._held)
        except WorkerError as problem:
            run.say(str(problem))
        if on_request and not run.done and self._error() is None:
            run.say(f"Interrupted on {abbreviate(self._replies)}{self._where()}")

    def _blocked(self) -> list[str]:
        names = [reply.worker for reply in self._unfinished()]
        answers = self._hub.poll(names, "control", Tasks.blocked, timeout=0.2)
        return [name for name, blocked in answers.items() if blocked]

    def _let_others_finish(self) -> None:
        over, was_blocked = _after(_GRACE_SECONDS), False
        while not self._hub.wait(lambda: not self._unfinished(), 0.03) and not over():
            blocked = len(self._blocked()) == len(self._unfinished())
            if blocked and was_blocked:
                return
            was_blocked = blocked

    def _wind_down(self) -> None:
        """Stop a training loop at the end of one and the same iteration, if that comes soon."""
        pause = Pause(self._hub, self._unfinished())
        soon, late = _after(_GRACE_SECONDS), _after(3 * _GRACE_SECONDS)

        def give_up() -> bool:
            progress = pause.progress.values()
            if any(p.paused for p in progress):  # one has made the step, so the others will
                return late()
            return soon() or (bool(progress) and not any(any(p.position) for p in progress))

        if pause.reach(give_up):
            for reply in self._unfinished():
                self._hub.request(reply.worker, "control", Tasks.wind_down, reply.id)
            self._hub.wait(lambda: not self._unfinished(), _GRACE_SECONDS)

    def _interrupt(self) -> None:
        for reply in self._unfinished():
            self._hub.request(reply.worker, "control", Tasks.interrupt, reply.id)

    def _await_stragglers(self, deadline: float, answered_by: float) -> None:
        """The run ends on time, naming them. Its workers stay taken until they come, or die."""
        hub, run = self._hub, self._run
        requests = run.stop_requests

        def has_news() -> bool:
            return run.stragglers != waiting or run.stop_requests > requests

        while waiting := run.stragglers:
            due = deadline if self._unfinished() else answered_by
            left = None if run.done else max(0.3, due - time.monotonic())
            if not hub.wait(has_news, left):
                run.interrupted = self._error() is None
                run.end(self._error(), stuck_advice(run))
            elif run.stop_requests > requests:
                requests = run.stop_requests
                self._interrupt()
                for reply in self._unfinished():
                    hub.launcher.send_signal(reply.worker, signal.SIGINT)

    def _where(self) -> str:
        """The line of the cell at which the first worker stopped."""
        for reply in self._replies.values():
            lines = reply.failure.traceback.splitlines() if reply.failure else []
            for index, line in reversed(list(enumerate(lines[:-1]))):
                if line.startswith('  File "<'):
                    number = line.split(", line ")[-1].split(",")[0]
                    return f"; {reply.worker} was at line {number}: {lines[index + 1].strip()}"
        return "."

    def _error(self) -> WorkerError | None:
        """The failure that came first, with what happened to the other workers."""
        deaths = self._deaths()
        failed = [r for r in self._failed() if r.failure and r.failure.kind != "Died"]
        causes = [reply for reply in failed if reply.failure and not reply.failure.secondary]
        if deaths and (not causes or deaths[0].died < causes[0].arrived + 0.2):
            return deaths[0].error()
        if not causes and self._deadlock:
            waiter = next(name for name in self._replies if f" {name} waits" in self._deadlock)
            text = f"{self._deadlock}\nThe cell was stopped; variables are kept."
            return WorkerError(text, waiter, "Deadlock", self._deadlock)
        if not causes and (self._run.stop_requests or self._debugger_quit() or not failed):
            return None
        error = report(causes or failed[:1])
        named = {reply.worker for reply in causes or failed[:1]}
        if stopped := [reply.worker for reply in failed if reply.worker not in named]:
            error.args = (f"{error}\n\nStopped because of that: {abbreviate(stopped)}.",)
        for peer in deaths:
            error.args = (f"{error}\n{peer.error()}",)
        return error


def report(failed: list[WorkerReply]) -> WorkerError:
    """The first reply's traceback, and a line for each different failure among the others."""
    groups: dict[tuple[str, str], list[str]] = {}
    for reply in failed:
        assert reply.failure is not None
        groups.setdefault((reply.failure.kind, reply.failure.message), []).append(reply.worker)
    worker, first = failed[0].worker, failed[0].failure
    assert first is not None
    if first.kind == "Died":
        return WorkerError(first.traceback, worker, first.kind, first.message)
    alike = groups.pop((first.kind, first.message))[1:]
    lines = [f"{worker} raised {first.kind}", first.traceback]
    if alike:
        lines.append(f"\nThe same on {abbreviate(alike)}.")
    for (kind, message), workers in groups.items():
        lines.append(f"\nThen {abbreviate(workers)} raised {kind}: {message[:300]}")
    return WorkerError("\n".join(lines), worker, first.kind, first.message)


def _after(seconds: float) -> Callable[[], bool]:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() > deadline
