"""From a trace to the events that a job would see, of which `nbdist.sharding.schedule` is built."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from nbdist.planner.trace import Event
from nbdist.planner.work_share import WorkShare
from nbdist.sharding import schedule
from nbdist.sharding.buckets import WINDOW, Buckets
from nbdist.sharding.schedule import Action

JOB = "planned"


def scheduled(
    events: Iterable[Event], buckets: Buckets, recorded: Collection[str]
) -> dict[int, Action]:
    """The job's events, in order, each by the position in the trace that it comes from.

    ``recorded`` names the parameters that are read as tiles; eager code reads the others.
    """
    found: dict[int, Action] = {}
    read_at: dict[str, int] = {}
    saves: dict[int, tuple[int, int]] = {}  # by ticket: where its tensor was read, and saved
    unpacks: dict[int, int] = {}  # tickets, by position
    for what, name, phase, ticket, at in events:
        whole = name in buckets.wholes and name not in recorded
        if what == "grad":
            if name in buckets.params:
                found[at] = Action("grad", JOB, name)
        elif what == "read" and (whole or name in buckets.tiles):
            read_at[name] = len(found)
            bucket = (buckets.wholes if whole else buckets.tiles)[name]
            found[at] = Action("use", JOB, bucket, phase)
        elif whole or name not in read_at or not buckets.reshards_after_forward:
            continue  # autograd keeps the tensor itself
        elif what == "save":
            saves[ticket] = read_at[name] if name in recorded else len(found), len(found)
        elif ticket in saves:
            unpacks[len(found)] = ticket
            found[at] = Action("use", JOB, buckets.tiles[name], phase)
    # It also keeps a tile that a program holds for so long that its bucket has been freed.
    if all(saved - read <= WINDOW for read, saved in saves.values()):
        return found
    frees = _frees(list(found.values())[: min(unpacks, default=0)], buckets)
    return {
        at: event
        for position, (at, event) in enumerate(found.items())
        if position not in unpacks
        or not any(event.target in frees.get(i, ()) for i in range(*saves[unpacks[position]]))
    }


def _frees(events: Sequence[Action], buckets: Buckets) -> dict[int, list[int]]:
    """The buckets that are freed at each of these events."""
    positions = iter([at for at, event in enumerate(events) if event.op == "use"])
    frees, freed = {}, []
    for action in schedule.build(events, {JOB: buckets}):
        if action.op == "free":
            freed.append(action.target)
        elif action.op == "use":
            frees[next(positions)], freed = freed, []
    return frees


def as_recorded(
    events: Sequence[Event], recorded: Collection[str], share: WorkShare
) -> Iterator[Event]:
    """The events as a program for model axes has them.

    Each fetches a tile once, and as late as it can: attention reads all its weights in one call,
    and a program takes those of the output projection only once it has used the others.
    """
    reads, waiting = Counter[tuple[str, str]](), []
    for event in events:
        if event.name in recorded and event.what == "read":
            if (event.name, event.phase, reads[event.name, event.phase]) in share.fetches:
                waiting.append(event)
            reads[event.name, event.phase] += 1
            continue
        due = len(waiting)
        if event.what == "save":
            layer = event.name.rpartition(".")[0]
            own = (i for i, one in enumerate(waiting) if one.name.rpartition(".")[0] == layer)
            due = max(own, default=-1) + 1
        yield from waiting[:due]
        del waiting[:due]
        if event.what == "grad" or event.name not in share.copied:
            yield event
    yield from waiting
