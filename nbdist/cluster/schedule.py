"""Who may use which workers when, and mending the process groups between runs."""

import contextlib
import shutil
from collections.abc import Collection, Iterator

from nbdist.cluster.errors import BusyError, WorkerError
from nbdist.cluster.hub import Hub, WorkerReply
from nbdist.cluster.run import Run, Stopped
from nbdist.cluster.selectors import abbreviate
from nbdist.worker import requests

ANSWER_SECONDS = 3.2
"""After so long, a worker that has not answered a ping counts as frozen."""
_RECOVERY_SECONDS = 60
_ROOM_BYTES = 1 << 20  # for the files through which workers meet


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
        self._absent: frozenset[str] = frozenset()  # the dead that the living have done without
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
        """Replace broken groups, if all trainers are free or ``paused``.

        After a death the living recover by themselves, and set aside what survives of their jobs.
        """
        hub = self.hub

        def is_due() -> bool:
            ready = all(peer.address or peer.death for peer in hub.peers.values())
            wanted = self.broken or self._dead() != self._absent
            return ready and wanted and not self.others_use_trainers(run, paused)

        if not is_due():
            return
        with self.hold(run, hub.names):
            failures = 0
            while is_due():
                self.check_room()
                self._check_answers()
                dead = self._dead()
                if (problem := self._recover(run, dead)) is None:
                    return
                failures += dead == self._dead()  # a further death is no reason to give up
                if failures == 2:
                    raise problem

    def check_room(self) -> None:
        """A write that fails halfway would spoil the store in which workers meet, for good."""
        folder = getattr(self.hub.launcher, "folder", None)
        if folder is not None and shutil.disk_usage(folder).free < _ROOM_BYTES:
            raise WorkerError(
                f"The disk that holds {folder} is full, and the workers need a little of it to "
                "rejoin each other. Free some space, and run the next cell. Variables and jobs "
                "are kept meanwhile."
            )

    def _dead(self) -> frozenset[str]:
        return frozenset(peer.name for peer in self.hub.dead())

    def _check_answers(self) -> None:
        pings = self.hub.ping(self.hub.names)
        self.hub.wait(lambda: all(ping.done for ping in pings), 3 * ANSWER_SECONDS)
        if silent := [ping.worker for ping in pings if not ping.done]:
            raise WorkerError(_frozen_advice(silent), silent[0])

    def _recover(self, run: Run, dead: frozenset[str]) -> WorkerError | None:
        hub = self.hub
        aborts = self.abort(hub.names)
        hub.wait(lambda: all(reply.done for reply in aborts), _RECOVERY_SECONDS)
        self.epoch += 1
        # A server may be running a cell of its own, so it recovers on another thread.
        replies = [
            hub.request(
                name, "task" if name in hub.trainers else "ask", requests.recover,
                self.epoch, frozenset(self.replaced), dead, output=run.output,
            )
            for name in hub.names if name not in dead
        ]  # fmt: skip
        hub.wait(
            lambda: all(r.done for r in replies) or any(r.failure for r in replies),
            _RECOVERY_SECONDS,
        )
        if all(reply.done and not reply.failure for reply in replies):
            self.broken, self._absent = False, dead
            if not dead.issuperset(hub.trainers):  # or nobody has taken note of them
                self.replaced.clear()
            for peer in hub.dead():
                peer.aftermath = None
            return None
        failed = next((r for r in replies if r.failure), None)
        culprit = failed or next(reply for reply in replies if not reply.done)
        reason = culprit.failure.traceback if culprit.failure else "It did not answer."
        self.abort(hub.names)
        hub.wait(lambda: all(reply.done for reply in replies), 5)
        return WorkerError(
            f"{culprit.worker} could not rejoin the others. Variables are kept, and the next cell "
            "tries again, so remove the cause below if you can. Otherwise, pull what only that "
            f"worker holds, and replace it: %dist_restart --on {culprit.worker}.\n{reason}",
            culprit.worker,
        )


def _frozen_advice(workers: list[str]) -> str:
    return (
        f"{abbreviate(workers)} does not answer: it is frozen, or in a call that holds the GIL. "
        "If it goes on, nothing is lost, and %dist_wait waits for that. %dist_restart --on "
        f"{','.join(workers)} replaces it, and loses what it alone holds."
    )


def stuck_advice(run: Run) -> str:
    if silent := [ping.worker for ping in run.pings if not ping.done]:
        return _frozen_advice(silent)
    if not (stuck := run.stragglers):
        return f"The workers are still recovering from {run.title}. %dist_wait waits for that."
    return (
        f"{abbreviate(stuck)} still busy with {run.title}: it caught the interrupt, or is in code "
        "that can't be interrupted. Wait with %dist_wait, try again with %dist_interrupt, or "
        f"replace it with %dist_restart --on {','.join(stuck)}."
    )
