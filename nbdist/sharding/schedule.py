"""A pass's gathers, reductions and frees, in order. The job runs this data; the planner reads it.

A schedule is built from *events*, which are what the model does:

- ``use``: code reads a parameter in this bucket, or backward unpacks one that was saved;
- ``grad``: this parameter's gradient has been computed;
- ``end``: the model's forward returns, or a backward under ``no_sync`` does.

It keeps the uses and ends, by which a trainer finds its place, and adds ``gather``, ``free`` and
``reduce``.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from nbdist.sharding.buckets import WINDOW, Buckets

_REMEMBERED_PASSES = 8
_OUTLIER = 4
"""A pass with this many times the uses of one of the last two is not expected again."""


class Action(NamedTuple):
    """``target`` is a bucket's index, a gradient's name, or the names that are reduced together."""

    op: Literal["use", "grad", "end", "gather", "free", "reduce"]
    job: str
    target: Any = None
    phase: str = ""


Actions = tuple[Action, ...]


def to_free(window: Collection[int]) -> list[int]:
    """The least recently used buckets of ``window``, which must go before another comes."""
    return list(window)[: max(0, len(window) + 1 - WINDOW)]


def build(
    events: Sequence[Action],
    buckets: Mapping[str, Buckets],
    resident: Mapping[str, Sequence[int]] | None = None,
) -> Actions:
    """The schedule for ``events``, when each job's ``resident`` buckets are gathered already.

    Each gather is prefetched: it starts when the one before it is first used. Each reduction
    starts with the last of its gradients.
    """
    last = {event: position for position, event in enumerate(events) if event.op == "grad"}
    reductions = {}
    for job, own in buckets.items():
        order = [event.target for event in sorted(last, key=last.__getitem__) if event.job == job]
        for names in own.reductions(order):
            reductions[last[Action("grad", job, names[-1])]] = Action("reduce", job, names)

    windows = {job: list((resident or {}).get(job, ())) for job in buckets}
    actions: list[Action] = []
    prefetch_at = None
    for position, event in enumerate(events):
        if event.op == "grad":
            actions += [reductions[position]] if position in reductions else []
            continue
        window = windows[event.job]
        if event.op == "use" and event.target in window:
            window.append(window.pop(window.index(event.target)))
        elif event.op == "use":
            for bucket in to_free(window):
                window.remove(bucket)
                actions.append(Action("free", event.job, bucket))
            window.append(event.target)
            gather = event._replace(op="gather")
            actions.insert(len(actions) if prefetch_at is None else prefetch_at, gather)
            prefetch_at = len(actions) + 1
        actions.append(event)
    return tuple(actions)


class PassHistory:
    """The events of the latest passes of one kind, on all trainers."""

    def __init__(self) -> None:
        self.events: Actions = ()
        """What the next pass may do: every branch that was taken lately."""
        self._passes: deque[Actions] = deque(maxlen=_REMEMBERED_PASSES)
        self._misses = 0

    @property
    def predictable(self) -> bool:
        """If not, a replay would mostly gather in vain, and trainers ask for each bucket."""
        return self._misses < 2

    def add(self, seen: Sequence[Actions]) -> None:
        """Take in what each trainer did in one pass."""
        unusual = [events for events in seen if events != self.events]
        missed = bool(self._passes) and not all(_covers(self.events, one) for one in unusual)
        self._misses = self._misses + 1 if missed else 0
        self._passes.appendleft(merge(seen) if unusual else self.events)
        if unusual:
            uses = [sum(event.op == "use" for event in one) for one in self._passes]
            most = _OUTLIER * min(uses[:2])
            self.events = merge(one for one, n in zip(self._passes, uses, strict=True) if n <= most)


def merge(sequences: Iterable[Actions]) -> Actions:
    """The first sequence, with what only others have put in after the event that it follows."""
    first, *others = dict.fromkeys(sequences)
    merged = list(_numbered(first))
    for other in others:
        known, previous = set(merged), None
        added: dict[Any, list[tuple[Action, int]]] = {}
        for event in _numbered(other):
            if event in known:
                previous = event
            else:
                added.setdefault(previous, []).append(event)
        merged = added.get(None, []) + [e for one in merged for e in (one, *added.get(one, ()))]
    return tuple(event for event, _ in merged)


def _numbered(events: Actions) -> Iterator[tuple[Action, int]]:
    counts: Counter[Action] = Counter()
    for event in events:
        counts[event] += 1
        yield event, counts[event]


def _covers(expected: Actions, events: Actions) -> bool:
    """Whether a trainer that only skips ahead in ``expected`` finds each of its uses."""
    rest = iter(expected)
    return all(event in rest for event in events if event.op == "use")
