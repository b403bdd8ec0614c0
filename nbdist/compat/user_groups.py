"""The groups that `torch.distributed` knows, kept usable through failures.

Models hold on to their groups, so those objects stay. After a failure each gets a substitute with
new connections, and the interposer sends its calls there.
"""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nbdist._torch import comm as private
from nbdist.comm import checker, groups, pending
from nbdist.comm.gloo_drain import drain, sever
from nbdist.comm.nccl import nccl_backends
from nbdist.runtime.deadlock import Wait
from nbdist.runtime.interrupts import Aborted, shield
from nbdist.runtime.membership import poll, world
from nbdist.runtime.waits import blocked_on, count_call

# Members that have agreed to connect do so at once, unless one dies just then.
_CONNECT = timedelta(seconds=30)

_known: "weakref.WeakKeyDictionary[dist.ProcessGroup, UserGroup]" = weakref.WeakKeyDictionary()
_closing: list[threading.Thread] = []


class UserGroup:
    """What nbdist keeps beside one of the user's groups."""

    def __init__(self, group: dist.ProcessGroup, ranks: Sequence[int], timeout: timedelta) -> None:
        self.name, self.timeout = group.group_name, timeout
        self.members = tuple(f"trainer{rank}" for rank in ranks)
        self.me, self.stream = group.rank(), f"torch/{self.name}"
        self.others = tuple(i for i in range(len(ranks)) if i != self.me)
        self.backends = private.backends(group)
        self.kinds = {device: backend.name() for device, backend in self.backends.items()}
        self.substitute: dist.ProcessGroup | None = None
        self.boxed: Any = None
        self.checker: checker.CollectiveChecker | None = None
        self.problem: str | None = None  # why it can't be used
        self.lost = False
        # Held while launching, so that a close sees every call that got past the checks.
        self.launching = threading.RLock()

    def opened(self, calls: checker.CollectiveChecker, backends: dict[str, Any]) -> None:
        self.checker, self.backends, self.problem = calls, backends, None
        for backend in {id(b): b for b in backends.values() if b.name() == "nccl"}.values():
            # Left to the first call, connecting would wait for the others, and can't be aborted.
            backend.eager_connect_single_device(world().device)
            nccl_backends.append(backend)

    def close(self, problem: str, patience: float = 2) -> None:
        """Refuse further calls, and disconnect in the background. See `drain` for ``patience``."""
        calls, self.checker = self.checker, None
        self.problem = self.problem or problem
        if calls is None:
            return
        calls.set_state(checker.CLOSED)
        gloo = next((b for b in self.backends.values() if b.name() == "gloo"), None)
        if gloo is not None and self.others:
            closer = threading.Thread(
                target=self._disconnect,
                args=(gloo, calls, patience),
                name="nbdist-close",
                daemon=True,
            )
            closer.start()
            _closing.append(closer)

    def retire(self) -> None:
        """Free the closed backends. That joins their threads, so it is left to another thread."""
        remains = [self.backends, self.substitute, self.boxed]
        self.backends, self.substitute, self.boxed = {}, None, None

        def free() -> None:
            while remains:  # the backends last: only their own wrappers let go of the GIL
                remains.pop()

        thread = threading.Thread(target=free, name="nbdist-free", daemon=True)
        thread.start()
        thread.join(0.5)

    def _disconnect(self, gloo: Any, calls: checker.CollectiveChecker, patience: float) -> None:
        if self.launching.acquire(timeout=1):
            self.launching.release()
        flying = [one for one in pending.every() if one.group is self and not one.is_over()]
        drain(flying, calls, patience)
        sever(gloo, self.others, flying)


def describe(group: dist.ProcessGroup) -> UserGroup | None:
    """None for a group that isn't of the trainers, such as one with a fake backend."""
    known = _known.get(group)
    if known is None:
        try:
            ranks = dist.get_process_group_ranks(group)
        except (KeyError, ValueError, RuntimeError):
            return None
        if dist.get_backend(group) == "fake" or max(ranks) >= len(world().trainers):
            return None
        known = _known[group] = UserGroup(group, ranks, private.FOREVER)
    return known


def in_use(group: dist.ProcessGroup) -> dist.ProcessGroup:
    known = _known.get(group)
    return group if known is None or known.substitute is None else known.substitute


def create(
    build: Callable[[dist.Store, timedelta], dist.ProcessGroup],
    ranks: Sequence[int],
    name: str,
    timeout: timedelta,
) -> dist.ProcessGroup:
    """Make a group with its other members. The wait for them can be interrupted and diagnosed."""
    made: list[dist.ProcessGroup] = []

    def connect(store: dist.Store, calls: checker.CollectiveChecker) -> None:
        made.append(group := build(store, _CONNECT))
        private.set_timeout(group, timeout)
        _known[group] = known = UserGroup(group, ranks, timeout)
        if set(known.kinds.values()) <= {"gloo", "nccl"}:
            known.opened(calls, known.backends)

    _meet(name, tuple(f"trainer{rank}" for rank in ranks), connect)
    return made[0]


def adopt_unconnected(group: dist.ProcessGroup) -> None:
    """Know a replacement worker's default group, which only ever works through substitutes."""
    _known[group] = known = UserGroup(group, range(group.size()), private.FOREVER)
    known.problem = "This worker has not joined the others yet."


def forget(group: dist.ProcessGroup) -> None:
    """The user is destroying ``group``."""
    known = _known.get(group)
    if known is not None:
        for backend in known.backends.values():
            if backend in nccl_backends:
                nccl_backends.remove(backend)
        if known.substitute is not None:
            known.substitute.shutdown()
        del _known[group]


def close_all(patience: float = 2) -> None:
    for known in list(_known.values()):
        known.close(
            "A collective was abandoned: a worker failed, or the cell was interrupted.", patience
        )


def await_closed() -> None:
    deadline = time.monotonic() + 1.5
    while _closing:
        _closing.pop().join(max(0, deadline - time.monotonic()))


def forget_all() -> None:
    _known.clear()


def reconnect_all() -> None:
    """Give a substitute to each group that all of its members still have. All trainers call it."""
    here = world()
    mine = {
        (known.name, known.members): known
        for known in _known.values()
        if not known.lost and set(known.kinds.values()) <= {"gloo", "nccl"}
    }
    reports = groups.group(here.trainers, "recovery").share_object(
        (set(mine), private.group_count()), "recovery"
    )
    private.set_group_count(max(count for _, count in reports))
    private.forget_coalescing()
    held = {name: keys for name, (keys, _) in zip(here.trainers, reports, strict=True)}
    for key, known in sorted(mine.items(), key=lambda item: item[0]):
        known.retire()
        if missing := [member for member in known.members if key not in held[member]]:
            known.lost = True
            known.problem = (
                f"{missing[0]} does not have this process group: it was restarted, or failed "
                "while the group was being made. Run the cell that makes the group or mesh again."
            )
            private.clear_dtensor_caches()
        else:
            _reconnect(known)


def _reconnect(known: UserGroup) -> None:
    def connect(store: dist.Store, calls: checker.CollectiveChecker) -> None:
        size = len(known.members)
        group = private.build_group(store, known.me, size, known.name, known.kinds, _CONNECT)
        private.set_timeout(group, known.timeout)
        known.substitute, known.boxed = group, private.box_group(group)
        known.opened(calls, private.backends(group))

    _meet(known.name, known.members, connect)


def _meet(
    name: str,
    members: tuple[str, ...],
    connect: Callable[[dist.Store, checker.CollectiveChecker], None],
) -> None:
    """Call ``connect``, which can't be interrupted, on all members or on none."""
    here = world()
    stream = f"new_group/{name}/{','.join(members)}"
    number = count_call(stream)
    store = dist.PrefixStore(f"nbdist/{here.epoch}/{stream}/{number}", here.store)
    what = f"new_group of {', '.join(members)}"
    path = here.private_dir / f"calls-{here.epoch}-{name}-{members[0]}-{number}"
    calls = checker.CollectiveChecker(path, members.index(here.name), len(members))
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
