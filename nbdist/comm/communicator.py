"""Gloo and NCCL connections among trainers, nbdist's own and the user's, kept through failures.

An abort pauses a communicator that has nothing in flight, and closes any other. In recovery the
members vote: one that all have paused after the same calls is kept, and the rest are rebuilt.
"""

import hashlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from nbdist.comm import checker, nccl_abort, pending
from nbdist.comm.checker import CollectiveChecker
from nbdist.comm.gloo_drain import drain, sever
from nbdist.runtime import state, threads
from nbdist.runtime.deadlock import Wait
from nbdist.runtime.interrupts import Aborted, Mismatch, check_aborted, shield
from nbdist.runtime.membership import poll, world
from nbdist.runtime.waits import Describe, blocked_on, call_counts, count_call

# Members that have agreed to connect do so at once, unless one dies just then.
CONNECT_TIMEOUT = timedelta(seconds=30)
ADVICE = "Every member of a group must make the same calls, in the same order, with equal sizes."
_ABANDONED = "A collective was abandoned: a worker failed, or the cell was interrupted."


class _Communicators:
    def __init__(self) -> None:
        self.every: weakref.WeakValueDictionary[int, Communicator] = weakref.WeakValueDictionary()
        self.closing: list[threading.Thread] = []


class StreamPlace(NamedTuple):
    """A call's place on one stream, which it shares with ``peers``."""

    stream: str
    number: int
    peers: tuple[int, ...]


class Communicator:
    """Launch a call while holding ``launching``, so that an abort sees every call that began."""

    def __init__(self, stream: str, members: tuple[str, ...], me: int) -> None:
        self.stream, self.members, self.me = stream, members, me
        self.others = tuple(i for i in range(len(members)) if i != me)
        self.backends: dict[str, Any] = {}  # by type of device
        self.nccl: list[Any] = []  # those that an abort may have to end
        self.checker: CollectiveChecker | None = None
        self.problem: str | None = None  # why it can't be used
        self.failed = False  # a backend has raised, so its state is unknown
        self.lost = False  # it can't be rebuilt
        self.launching = threading.RLock()
        self._unlaunched: list[StreamPlace] = []  # posted for the call that is being made
        self._made = 0, 0  # what `_progress` counted in earlier epochs

    def build(self, store: dist.Store) -> dict[str, Any]:
        """Make new backends, together with the other members."""
        raise NotImplementedError

    def connect(self, what: str) -> None:
        def join(store: dist.Store, calls: CollectiveChecker) -> None:
            self.opened(calls, self.build(store))

        rendezvous(self.stream, self.members, what, join)

    def register(self) -> None:
        """Take part in aborts and recoveries."""
        state(_Communicators).every[id(self)] = self

    def unregister(self) -> None:
        state(_Communicators).every.pop(id(self), None)

    def opened(self, calls: CollectiveChecker, backends: dict[str, Any]) -> None:
        self.checker, self.backends, self.problem, self.failed = calls, backends, None, False
        self.nccl = list({id(b): b for b in backends.values() if b.name() == "nccl"}.values())
        self._made, self._unlaunched = (0, 0), []
        self.register()
        with self.calling(list):
            for backend in self.nccl:
                # Left to the first call, connecting would wait for the others beyond any abort.
                backend.eager_connect_single_device(world().device)

    def check_usable(self, what: str) -> None:
        if self.lost:
            raise RuntimeError(self.problem)
        check_aborted(what)
        if self.problem is not None:
            raise Aborted(self.problem)
        if self.checker is not None and max(self.checker.states()) >= checker.CLOSED:
            raise Aborted(f"{what} was abandoned: another member has left the group.")

    def announce(self, signature: str) -> StreamPlace:
        """Count a collective, and refuse it if a peer has made a different one in its place."""
        place = StreamPlace(self.stream, count_call(self.stream), self.others)
        if (calls := self.checker) is not None:
            self._unlaunched.append(place)
            calls.post(place.stream, place.number, signature)
            for peer, theirs in calls.read(*place).items():
                if not checker.same(signature, theirs):
                    me, other = self.members[self.me], self.members[peer]
                    self.refuse(f"{me} called {signature}, but {other} called {theirs}.", place)
        return place

    def pair_stream(self, peer: int, sending: bool, tag: object) -> str:
        src, dst = (self.me, peer) if sending else (peer, self.me)
        return f"{self.stream}/{src}>{dst}/{tag}"

    def compare_sizes(self, place: StreamPlace, sending: bool, size: int, exact: bool) -> None:
        """Refuse a transfer that doesn't fit its receiver's tensor, or isn't ``exact``."""
        if (calls := self.checker) is not None:
            self._unlaunched.append(place)
            calls.post(place.stream, place.number, str(size))
            for peer, theirs in calls.read(*place).items():
                ends = [(self.members[self.me], size), (self.members[peer], int(theirs))]
                (sender, sent), (receiver, room) = ends if sending else ends[::-1]
                if sent > room or (exact and sent < room):
                    self.refuse(f"{sender} sends {sent} bytes, but {receiver} expects {room}.")

    def matched(self, *places: StreamPlace) -> Callable[[], bool]:
        """Gives whether every peer is known to have reached these places."""
        calls = self.checker
        return lambda: (
            calls is not None
            and all(len(calls.read(*place)) == len(place.peers) for place in places)
        )

    def refuse(self, problem: str, *places: StreamPlace) -> NoReturn:
        self.withdraw(places)
        self.close(f"An earlier call on this group failed: {problem}")
        raise Mismatch(f"{problem} {ADVICE}")

    def withdraw(self, places: Iterable[StreamPlace]) -> None:
        for place in places:
            call_counts()[place.stream] = place.number - 1
            if (calls := self.checker) is not None:
                calls.withdraw(place.stream, place.number)

    @contextmanager
    def calling(
        self, describe: Describe, places: Sequence[StreamPlace] = (), timed: bool = True
    ) -> Iterator[None]:
        """Surrounds a call into a backend, which is to launch the calls at ``places``."""
        if self.nccl:
            nccl_abort.forget_reached()
        try:
            with blocked_on(describe, timed):
                if places:
                    self._unlaunched = []
                yield
        except Exception as error:
            self.failed = True
            self.withdraw(places)
            if isinstance(error, dist.DistBackendError):  # PyTorch has aborted NCCL by itself
                nccl_abort.spoil()
            check_aborted("A collective")
            raise

    def close(self, problem: str, patience: float = 2) -> None:
        """Refuse further calls, and disconnect gloo in the background. See `drain`."""
        calls, self.checker = self.checker, None
        self.problem = self.problem or problem
        if calls is None:
            return
        calls.set_state(checker.CLOSED)
        gloo = next((b for b in self.backends.values() if b.name() == "gloo"), None)
        if gloo is None or not self.others:
            calls.set_state(checker.DRAINED)
            return

        def disconnect() -> None:
            self._launches_end(1)
            flying = [one for one in self._on_gloo() if not one.is_over()]
            drain(flying, calls, patience)
            sever(gloo, self.others, flying)

        state(_Communicators).closing.append(threads.spawn("nbdist-close", disconnect))

    def holders(self) -> list[Any]:
        """Give up whatever else refers to the backends."""
        return []

    def retire(self, seconds: float = 0.5) -> None:
        """Free the closed backends. That joins their threads, so it is left to another thread."""
        remains, self.backends = [self.backends, *self.holders()], {}

        def free() -> None:
            while remains:  # the backends last: only their own wrappers let go of the GIL
                remains.pop()

        threads.join([threads.spawn("nbdist-free", free)], seconds)

    def lose(self, member: str) -> None:
        self.lost = True
        self.unregister()
        self.problem = (
            f"{member} does not have this process group: it was restarted, or failed "
            "while the group was being made. Run the cell that makes the group or mesh again."
        )

    def _on_gloo(self) -> list[pending.Launched]:
        return [one for one in pending.every() if one.communicator is self and one.on_host]

    def _launches_end(self, seconds: float) -> bool:
        if ended := self.launching.acquire(timeout=seconds):
            self.launching.release()
        return ended

    def _pause(self) -> bool:
        """Tell the others that this member launches nothing more, if it has nothing on gloo."""
        if ended := self._launches_end(0.2):
            self._withdraw_unlaunched()
        idle = ended and all(one.is_over() and one.ends_within(None) for one in self._on_gloo())
        if (calls := self.checker) is not None and idle and not self.failed:
            calls.set_state(checker.PAUSED)
        return idle and not self.failed and self.problem is None

    def _withdraw_unlaunched(self) -> None:
        """A signal's handler may raise between a post and its launch. Peers would wait for it."""
        places, self._unlaunched = self._unlaunched, []
        if (calls := self.checker) is not None:
            for place in places:
                self.failed = True
                calls.withdraw(place.stream, place.number)

    def _progress(self) -> tuple[int, int] | None:
        """Its collectives, and its sends less its receives; None if it is closed."""
        counts, sent = call_counts(), f"{self.stream}/{self.me}>"
        balance = sum(
            count if stream.startswith(sent) else -count
            for stream, count in counts.items()
            if stream.startswith(f"{self.stream}/")
        )
        self._made = self._made[0] + counts.get(self.stream, 0), self._made[1] + balance
        return None if self.problem or self.failed else self._made


def rendezvous(
    name: str,
    members: tuple[str, ...],
    what: str,
    connect: Callable[[dist.Store, CollectiveChecker], None],
) -> None:
    """Call ``connect``, which can't be interrupted, on all members or on none."""
    here, stream = world(), f"connect/{name}/{','.join(members)}"
    here.check_alive(members)
    number = count_call(stream)
    key = hashlib.sha256(f"{here.epoch}/{stream}/{number}".encode()).hexdigest()[:24]
    store = dist.PrefixStore(f"nbdist/{key}", here.store)
    calls = CollectiveChecker(
        here.private_dir / f"calls-{key}", members.index(here.name), len(members), here.epoch
    )
    decision = "cancel"
    try:
        with blocked_on(lambda: [Wait(what, members, stream, number)]):
            store.set(here.name, "")
            poll(lambda: store.check(list(members)), what)
        decision = "go"
    finally:
        with shield():
            agreed = store.compare_set("decision", "", decision) == b"go"
            if agreed:
                connect(store, calls)
            calls.unlink()
    if not agreed:
        raise Aborted(f"{what} was abandoned by another member.")


def every() -> list[Communicator]:
    found = (reference() for reference in state(_Communicators).every.valuerefs())
    return [one for one in found if one is not None]


def abort_all() -> None:
    """Close the communicators that have calls in flight. A busy GPU takes all of NCCL's along."""
    busy = [one for one in every() if not one._pause()]
    for one in busy:
        one.close(_ABANDONED)
    on_gpu = [one for one in every() if one.nccl]
    if on_gpu and not nccl_abort.gpu_drains(0.25):
        nccl_abort.spoil()
        busy += on_gpu
    close(busy)


def close(communicators: Sequence[Communicator], patience: float = 2) -> None:
    doomed: list[Any] = []
    for one in communicators:
        one.close(_ABANDONED, patience)
        doomed, one.nccl = doomed + one.nccl, []
    nccl_abort.abort_together(doomed)


def await_closed(seconds: float = 1.5) -> None:
    closing = state(_Communicators).closing
    threads.join([closing.pop() for _ in range(len(closing))], seconds)


def progress() -> dict[tuple[Any, ...], tuple[int, int] | None]:
    """This trainer's vote for `rebuild`. Take it after the abort, before calls are counted anew."""
    return {(one.stream, one.members): one._progress() for one in every()}


def rebuild(votes: dict[str, dict[tuple[Any, ...], tuple[int, int] | None]]) -> None:
    """Keep, rebuild or give up each communicator. All trainers call it, with everyone's vote."""
    stale: list[tuple[Communicator, list[str]]] = []
    for one in sorted(every(), key=lambda one: (one.stream, one.members)):
        key = one.stream, one.members
        made = [vote for member in one.members if (vote := votes[member].get(key)) is not None]
        counts, balance = {count for count, _ in made}, sum(sent for _, sent in made)
        if len(made) < len(one.members) or len(counts) > 1 or balance:
            stale.append((one, [member for member in one.members if key not in votes[member]]))
        elif one.checker is not None:
            one.checker.resume(world().epoch)
    close([one for one, _ in stale])
    await_closed()
    for one, missing in stale:
        one.retire()
        if missing:
            one.lose(missing[0])
        else:
            one.connect("recovery")
