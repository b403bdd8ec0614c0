"""Who may use which workers when, and mending the process groups between runs."""

import contextlib
from collections.abc import Collection, Iterator

from nbdist.cluster.errors import BusyError, WorkerError
from nbdist.cluster.hub import Hub, WorkerReply
from nbdist.cluster.run import Run, Stopped
from nbdist.cluster.selectors import abbreviate
from nbdist.worker import requests

_RECOVERY_SECONDS = 60


class Schedule:
    """Cells run in the order given, each once all its workers are free.

    Apart from those, one *holder* at a time may keep workers from starting anything: a request
    that runs at a step boundary, a stop, or a recovery.
    """

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.runs: list[Run] = []
        self.holder: Run | None = None
        self.epoch = 0
        self.broken = False  # a failure may have left collectives unpaired
        self.replaced: set[str] = set()
        self._held: Collection[str] = ()

    def occupant(self, worker: str) -> Run | None:
        """The run that has started on a worker, and not let go of it yet."""
        return next((r for r in self.runs if r.state != "queued" and worker in r.workers), None)

    def check_free(self, workers: Collection[str]) -> None:
        """Raise `BusyError` unless a cell could start on these workers now."""

        def in_the_way() -> list[Run]:
            return [run for run in self.runs if not set(run.workers).isdisjoint(workers)]

        self.hub.wait(lambda: not any(run.state == "stopping" for run in in_the_way()), 5)
        for run in in_the_way()[:1]:
            busy = abbreviate(name for name in run.workers if name in workers)
            if run.done:
                raise BusyError(stuck_advice(run))
            raise BusyError(
                f"{busy} still busy with {run.title}. Wait for it with %dist_wait, stop it with "
                "%dist_interrupt, or add --queue to run this cell after it."
            )

    def add(self, run: Run, queue: bool) -> None:
        with self.hub.lock:
            if not queue:
                self.check_free(run.workers)
            self.runs.append(run)

    def remove(self, run: Run) -> None:
        with self.hub.lock:
            self.runs.remove(run)
            self.hub.changed.notify_all()

    def is_next(self, run: Run) -> bool:
        earlier = self.runs[: self.runs.index(run)]
        return all(set(other.workers).isdisjoint(run.workers) for other in earlier)

    def await_turn(self, run: Run) -> None:
        """Wait until ``run`` may start. Call this under the hub's lock, and start it there too."""
        self.hub.wait(
            lambda: (
                run.stop_requests or (self.is_next(run) and set(self._held).isdisjoint(run.workers))
            )
        )
        if run.stop_requests:
            raise Stopped
        run.state = "running"

    @contextlib.contextmanager
    def hold(self, run: Run, workers: Collection[str]) -> Iterator[None]:
        if self.holder is run:
            yield
            return
        with self.hub.lock:
            self.hub.wait(lambda: self.holder is None)
            self.holder, self._held = run, workers
        try:
            yield
        finally:
            with self.hub.lock:
                self.holder, self._held = None, ()
                self.hub.changed.notify_all()

    def others_use_trainers(self, run: Run, paused: Collection[str] = ()) -> bool:
        return any(
            self.occupant(name) not in (None, run)
            for name in self.hub.trainers
            if name not in paused
        )

    def abort(self, workers: Collection[str]) -> list[WorkerReply]:
        """Release whatever these workers wait in. Their groups are useless until `mend`."""
        self.broken = True
        return [self.hub.request(w, "ask", requests.abort) for w in self.hub.alive(workers)]

    def mend(self, run: Run, paused: Collection[str] = ()) -> None:
        """Replace broken groups, if all workers live and all trainers are free or ``paused``."""
        hub = self.hub
        if not self.broken or self.others_use_trainers(run, paused):
            return
        with self.hold(run, hub.names):
            for attempts_left in (1, 0):
                ready = len(hub.alive(hub.names)) == len(hub.names)
                if not (self.broken and ready) or self.others_use_trainers(run, paused):
                    return
                if (problem := self._recover(run)) and not attempts_left and not hub.dead():
                    raise problem

    def _recover(self, run: Run) -> WorkerError | None:
        hub = self.hub
        aborts = self.abort(hub.names)
        hub.wait(lambda: all(reply.done for reply in aborts), _RECOVERY_SECONDS)
        self.epoch += 1
        # A server may be running a cell of its own, so it recovers on another thread.
        replies = [
            hub.request(
                name, "task" if name in hub.trainers else "ask", requests.recover,
                self.epoch, frozenset(self.replaced), output=run.output,
            )
            for name in hub.names
        ]  # fmt: skip
        hub.wait(
            lambda: all(r.done for r in replies) or any(r.failure for r in replies),
            _RECOVERY_SECONDS,
        )
        if all(reply.done and not reply.failure for reply in replies):
            self.broken = False
            self.replaced.clear()
            return None
        failed = next((r for r in replies if r.failure), None)
        culprit = failed or next(reply for reply in replies if not reply.done)
        reason = culprit.failure.traceback if culprit.failure else "It did not answer."
        self.abort(hub.names)
        hub.wait(lambda: all(reply.done for reply in replies), 5)
        return WorkerError(
            f"{culprit.worker} could not rejoin the others. %dist_restart --all starts afresh.\n"
            + reason,
            culprit.worker,
        )


def stuck_advice(run: Run) -> str:
    stuck = [name for name, reply in run.replies.items() if not reply.done]
    if not stuck:
        return f"The workers are still recovering from {run.title}. %dist_wait waits for that."
    return (
        f"{abbreviate(stuck)} still busy with {run.title}: it caught the interrupt, or is in code "
        "that can't be interrupted. Wait with %dist_wait, try again with %dist_interrupt, or "
        f"replace it with %dist_restart --on {','.join(stuck)}."
    )
