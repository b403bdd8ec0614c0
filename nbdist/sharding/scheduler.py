"""Runs schedules, so that all trainers launch the same collectives in the same order.

A *pass* begins at an exchange of the coordinator, and lasts until the next. Its schedule is built
from what passes of its kind did before. A trainer that skips a layer still launches that layer's
collectives. One that needs something else first plays the rest of the schedule, so that nobody
waits for it, and then asks.

Replicated gradients outside any pass have a standing schedule that needs no exchange to begin.
Nobody waits for those all-reduces before the next exchange, so trainers catch up there.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from nbdist.sharding import schedule
from nbdist.sharding.gather import Gatherer
from nbdist.sharding.reduce import Reducer
from nbdist.sharding.schedule import Action, Actions, PassHistory

_MOST_EVENTS = 1 << 16
_MOST_HISTORIES = 1024


class Writes(Protocol):
    """See `PendingWrites`."""

    def report(self) -> Any: ...
    def confirm(self, reports: Sequence[Any]) -> None: ...


class Collectives(NamedTuple):
    """What carries out the actions of one job."""

    gatherer: Gatherer
    reducer: Reducer
    writes: Writes


class Progress(NamedTuple):
    """What a trainer tells the others at each exchange."""

    events: Actions | None
    """In the pass, since the last exchange; None if exactly as expected."""
    standing_events: Actions | None
    standing_position: int
    windows: dict[str, tuple[int, ...]]
    ready: dict[str, list[str]]
    """For each job that is in backward, the gradients that are computed and not yet sent."""
    writes: dict[str, Any]
    """For each job, what has been written here and is not yet in the shards."""


class _Replay:
    """A place in one schedule, and a record of the events that really happen."""

    def __init__(self, jobs: dict[str, Collectives]) -> None:
        self._jobs, self.history = jobs, PassHistory()
        self._built: tuple[Actions, Actions] = (), ()
        self.actions: Actions = ()
        self.expected: frozenset[Action] = frozenset()
        self.position = 0
        self.events: list[Action] = []
        self._seen: dict[int, Actions] = {}

    def start(self, resident: dict[str, tuple[int, ...]] | None = None) -> None:
        events = self.history.events if self.history.predictable else ()
        if events != self._built[0]:
            buckets = {uid: job.gatherer.buckets for uid, job in self._jobs.items()}
            self._built = events, schedule.build(events, buckets, resident)
            self.expected = frozenset(events)
        self.actions, self.position = self._built[1], 0

    def play(self, stop: int) -> None:
        while self.position < stop:
            op, uid, target, phase = self.actions[self.position]
            if op == "gather":
                self._jobs[uid].gatherer.launch(target, phase)
            elif op == "use":
                self._jobs[uid].gatherer.wait(target)
            elif op == "free":
                self._jobs[uid].gatherer.free(target)
            elif op == "reduce":
                self._jobs[uid].reducer.launch(target)
            self.position += 1

    def play_ready(self) -> None:
        """Launch the prefetch, and the reductions whose gradients have come."""
        while self.position < len(self.actions):
            op, uid, target, _ = self.actions[self.position]
            if op != "gather" and (op != "reduce" or not self._jobs[uid].reducer.is_ready(target)):
                return
            self.play(self.position + 1)

    def play_through(self, event: Action, may_skip: bool) -> None:
        """Go past ``event`` if it is still to come; unless ``may_skip``, only if it is next."""
        for position in range(self.position, len(self.actions)):
            if self.actions[position] == event:
                self.play(position + 1)
                self.play_ready()
                return
            if not may_skip and self.actions[position].op == "use":
                return

    def record(self, event: Action) -> None:
        if len(self.events) < _MOST_EVENTS:
            self.events.append(event)

    def take_events(self) -> Actions | None:
        events, self.events = tuple(self.events), []
        return None if events == self.history.events else events

    def collect(self, reported: Sequence[Actions | None]) -> None:
        for rank, events in enumerate(reported):
            events = self.history.events if events is None else events
            self._seen[rank] = (self._seen.get(rank, ()) + events)[:_MOST_EVENTS]

    def learn(self, even_from_nothing: bool = True) -> None:
        seen, self._seen = list(self._seen.values()), {}
        if any(seen) or (seen and even_from_nothing):
            self.history.add(seen)


class Scheduler:
    """One for all jobs of a trainer, since their passes may interleave."""

    def __init__(self) -> None:
        self._jobs: dict[str, Collectives] = {}
        self.reset()

    def reset(self) -> None:
        """Forget every schedule. All trainers do so at the same exchange, or in a recovery."""
        self._replays: dict[Hashable, _Replay] = {}
        self._pass, self._standing = _Replay(self._jobs), _Replay(self._jobs)
        self.last_use: Action | None = None
        self.reports: Sequence[Progress] = ()
        """Those of the latest exchange."""
        self.in_pass = False
        """Whether this trainer is still in the pass that the last exchange began or continued."""

    def attach(self, uid: str, collectives: Collectives | None) -> None:
        """A job's buckets have changed; with None, the job has ended."""
        self._jobs.pop(uid, None)
        if collectives is not None:
            self._jobs[uid] = collectives
        self.reset()

    @property
    def replaying(self) -> bool:
        return self._pass.position < len(self._pass.actions)

    def expects(self, event: Action) -> bool:
        return self.replaying and event in self._pass.expected

    # What the model does

    def use(self, event: Action, needed: bool = True) -> bool:
        """Play up to this use of a bucket. False if it is ``needed``, and has to be asked for."""
        gatherer = self._jobs[event.job].gatherer
        resident = event.target in gatherer.window
        if resident and event == self.last_use:
            return True
        self._pass.play_through(event, may_skip=not resident)
        if event.target in gatherer.window:
            gatherer.wait(event.target)
        elif needed:
            return False
        if self.in_pass and event != self.last_use:
            self._pass.record(event)
            self.last_use = event
        return True

    def grad(self, event: Action, replicated: bool) -> None:
        if self.in_pass or replicated:
            replay = self._pass if self.in_pass else self._standing
            replay.record(event)
            replay.play_ready()

    def ended(self, uid: str, phase: str) -> None:
        """Launch what this trainer skipped in ``phase``, before its loop waits for others."""
        if self.in_pass:
            self._pass.play_through(event := Action("end", uid, None, phase), may_skip=True)
            self._pass.record(event)

    def leave_pass(self) -> None:
        self._pass.play(len(self._pass.actions))
        self.in_pass, self.last_use = False, None

    # At an exchange

    def report(self) -> Progress:
        self._pass.play(len(self._pass.actions))
        jobs = self._jobs.items()
        return Progress(
            self._pass.take_events(),
            self._standing.take_events(),
            self._standing.position,
            {uid: tuple(job.gatherer.window) for uid, job in jobs if job.gatherer.window},
            {uid: list(job.reducer.ready) for uid, job in jobs if job.reducer.in_backward},
            {uid: report for uid, job in jobs if (report := job.writes.report())},
        )

    def catch_up(self, reports: Sequence[Progress], backward_ended: bool) -> None:
        self.reports = reports
        self._pass.collect([report.events for report in reports])
        self._standing.collect([report.standing_events for report in reports])
        self._standing.play(max(report.standing_position for report in reports))
        if backward_ended:  # and its reductions connect the communicators, which blocks
            self._standing.learn(even_from_nothing=False)
        self._standing.start()
        for uid, job in self._jobs.items():
            if not any(uid in report.ready for report in reports):
                job.reducer.discard()
            job.writes.confirm([report.writes.get(uid) for report in reports])

    def reduce_ready(self, reports: Sequence[Progress]) -> None:
        """Without a schedule, reduce the gradients that every trainer has computed by now."""
        for uid, (gatherer, reducer, _) in sorted(self._jobs.items()):
            first, *others = (report.ready.get(uid, []) for report in reports)
            everywhere = set(first).intersection(*others)
            for names in gatherer.buckets.reductions(n for n in first if n in everywhere):
                reducer.launch(names)

    def end_pass(self) -> None:
        self._pass.learn()
        self._pass, self.in_pass, self.last_use = _Replay(self._jobs), False, None

    def begin_pass(self, kind: Hashable, reports: Sequence[Progress]) -> None:
        """All trainers start from the same buckets, so that all need the same gathers."""
        self.end_pass()
        windows = reports[0].windows
        if any(report.windows != windows for report in reports):
            windows = {}
            for job in self._jobs.values():
                job.gatherer.free_all()
        key = kind, tuple(sorted(windows.items()))
        if key not in self._replays:
            if len(self._replays) >= _MOST_HISTORIES:
                self._replays.clear()
            self._replays[key] = _Replay(self._jobs)
        self._pass, self.in_pass = self._replays[key], True
        self._pass.start(windows)
