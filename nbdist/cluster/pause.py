"""Bringing running cells to a halt at the same step boundary, with no collective.

Each worker is told a position, and pauses at its first boundary from there on. The position is
raised until it is one that nobody has passed.
"""

import time
from collections.abc import Callable

from nbdist.cluster.hub import Hub, WorkerReply
from nbdist.runtime.boundary import Position
from nbdist.worker.messages import CellProgress
from nbdist.worker.tasks import Tasks

_PATIENCE = 0.25  # seconds without headway before another kind of boundary is tried
_COUPLED = 2  # loops whose step counts differ by more don't wait for each other


class Pause:
    """Pauses the tasks of ``replies``; `resume` must follow."""

    def __init__(self, hub: Hub, replies: list[WorkerReply], same_cell: bool = True) -> None:
        self._hub, self._replies = hub, replies
        self._together = same_cell
        self._steps_only = True
        self._targets = {reply.worker: Position() for reply in replies}
        self._asked: dict[str, WorkerReply] = {}
        self._patience, self._since = _PATIENCE, time.monotonic()
        self.progress: dict[str, CellProgress] = {}

    @property
    def missing(self) -> list[str]:
        """The workers that have neither paused nor finished."""
        paused = {name for name, progress in self.progress.items() if progress.paused}
        return [r.worker for r in self._replies if not r.done and r.worker not in paused]

    def reach(self, give_up: Callable[[], object]) -> bool:
        """Wait until all have paused or finished. False if ``give_up()`` comes first."""
        hub = self._hub
        while not give_up():
            pauses = hub.pauses
            if not self._ask() or self._negotiate():
                continue
            if not self.missing:
                return True
            hub.wait(lambda: hub.pauses != pauses or not self.missing or give_up(), 0.05)  # noqa: B023
        return False

    def resume(self) -> None:
        for reply in self._replies:
            if not reply.done:
                self._hub.request(reply.worker, "control", Tasks.pause, reply.id, None)

    def _ask(self) -> bool:
        """Send the targets, and learn where everybody is. False while an answer is outstanding."""
        self._asked = self._asked or {
            r.worker: self._hub.request(
                r.worker, "control", Tasks.pause, r.id, self._targets[r.worker], self._steps_only
            )
            for r in self._replies
            if not r.done
        }
        if not self._hub.wait(lambda: all(reply.done for reply in self._asked.values()), 0.05):
            return False
        self.progress = {name: reply.value for name, reply in self._asked.items() if reply.value}
        self._asked = {}
        return True

    def _negotiate(self) -> bool:
        """Adjust the targets. Returns whether they changed."""
        everyone = list(self.progress.values())
        if not everyone:
            return False
        before = dict(self._targets), self._steps_only
        running = [progress for progress in everyone if not progress.paused]
        steps = [progress.position.steps for progress in everyone]
        if self._together and (
            max(steps) - min(steps) > _COUPLED or not all(p.lockstep for p in everyone)
        ):
            self._together = False
            self._targets = dict.fromkeys(self._targets, Position())
        elif running and time.monotonic() - self._since > self._patience:
            self._try_another_way(running)
        elif self._together:
            common = max(*map(self._earliest, everyone), *self._targets.values())
            self._targets = dict.fromkeys(self._targets, common)
        return (self._targets, self._steps_only) != before

    def _earliest(self, progress: CellProgress) -> Position:
        steps, forwards = progress.position
        if progress.paused:
            return progress.position
        return Position(steps + 1, 0) if self._steps_only else Position(steps, forwards + 1)

    def _try_another_way(self, running: list[CellProgress]) -> None:
        self._since = time.monotonic()
        paused = {name: p for name, p in self.progress.items() if p.paused}
        held_up = paused and all(progress.blocked for progress in running)
        if self._steps_only and not paused and any(p.position.forwards for p in running):
            self._steps_only = False  # a loop that does not step
            self._targets = dict.fromkeys(self._targets, Position())
        elif held_up and not self._steps_only:  # they make different numbers of forwards
            self._steps_only = True
            self._patience *= 2
        elif held_up and self._together:  # their counts differ, as after a spell in async mode
            self._together = False
            self._targets = dict.fromkeys(self._targets, Position())
        elif held_up:  # the others need more from those that have paused
            for name, progress in paused.items():
                self._targets[name] = Position(progress.position.steps + 1, 0)
