"""Requests that run at a step boundary, inside whatever cell is running."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, TypeVar

from nbdist.cluster.errors import WorkerError
from nbdist.cluster.execution import Execution, Requests
from nbdist.cluster.pause import Pause
from nbdist.cluster.run import Run, Stopped
from nbdist.cluster.schedule import Schedule
from nbdist.cluster.selectors import abbreviate

T = TypeVar("T")


class PausedCall:
    """Holds ``run.workers`` at a boundary, for as many requests as its work needs.

    With ``company``, the other trainers are held too where that costs no extra wait: they may have
    to serve their shards.
    """

    def __init__(self, schedule: Schedule, run: Run, timeout: float | None, company: bool) -> None:
        self._schedule, self._hub, self._run = schedule, schedule.hub, run
        self._timeout, self._company = timeout, company
        self._deadline = float("inf") if timeout is None else time.monotonic() + timeout
        self.workers: tuple[str, ...] = run.workers

    @property
    def has_all_trainers(self) -> bool:
        return set(self._hub.trainers) <= set(self.workers)

    def execute(self, requests: Requests) -> dict[str, Any]:
        return Execution(self._schedule, self._run, requests, held=self.workers).result()

    def do(self, work: "Callable[[PausedCall], T]") -> T:
        """Call ``work`` once all workers are idle or paused."""
        hub, schedule = self._hub, self._schedule
        while True:  # a cell that fails meanwhile needs the workers, so this starts over
            self._mend()
            with contextlib.ExitStack() as undo:
                with hub.lock:
                    while not hub.wait(self._settled, 0.1):
                        self._check_patience([w for w in self.workers if schedule.occupant(w)])
                    self.workers = self._choose()
                    undo.enter_context(schedule.hold(self._run, self.workers))
                    cells = {w: cell for w in self.workers if (cell := schedule.occupant(w))}
                    replies = [cell.replies[name] for name, cell in cells.items()]
                pause = Pause(hub, replies, same_cell=len(set(cells.values())) <= 1)
                undo.callback(pause.resume)
                reached = pause.reach(lambda: self._in_trouble() or self._out_of_patience())
                if reached and not self._in_trouble():
                    return work(self)
                self._check_patience(pause.missing)

    def _mend(self) -> None:
        """A death, or a recovery that failed, leaves one due. The work may do without it."""
        try:
            self._schedule.mend(self._run)
        except WorkerError as problem:
            self._run.say(str(problem))

    def _in_trouble(self) -> bool:
        """Whether a cell has failed, and is not cleared away yet."""
        return any(
            (run.state == "stopping" or any(reply.failure for reply in run.replies.values()))
            and not (run.done and set(run.workers).isdisjoint(self._run.workers))
            for run in list(self._schedule.runs)
        )

    def _settled(self) -> bool:
        """No cell is about to start or stop on the workers, and nobody else holds any."""
        schedule = self._schedule
        starting = any(run.state == "queued" and schedule.is_next(run) for run in schedule.runs)
        return schedule.holder is None and not starting and not self._in_trouble()

    def _choose(self) -> tuple[str, ...]:
        hub, occupant, asked = self._hub, self._schedule.occupant, self._run.workers
        complete = len(hub.alive(hub.trainers)) == len(hub.trainers)
        if not self._company or set(asked).isdisjoint(hub.trainers) or not complete:
            return asked
        cells = {None, *map(occupant, asked)}
        return tuple(
            w for w in hub.names if w in asked or (w in hub.trainers and occupant(w) in cells)
        )

    def _out_of_patience(self) -> bool:
        return self._run.stop_requests > 0 or time.monotonic() > self._deadline

    def _check_patience(self, missing: list[str]) -> None:
        if self._run.stop_requests:
            raise Stopped
        if self._out_of_patience():
            cell = next(filter(None, map(self._schedule.occupant, missing)), self._schedule.holder)
            where = f" in {cell.title}" if cell else ""
            raise TimeoutError(
                f"{self._run.title} was cancelled, and nothing has changed: "
                f"{abbreviate(missing or self.workers)} reached no step boundary{where} within "
                f"{self._timeout:g} s. Allow more with timeout=, or use %dist_wait or "
                "%dist_interrupt."
            )
