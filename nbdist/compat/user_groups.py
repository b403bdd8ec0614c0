"""The groups that `torch.distributed` knows, kept usable through failures.

Models hold on to their groups, so those objects stay. One that a failure has broken gets a
substitute with new connections, and the interposer sends its calls there.
"""

import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nbdist._torch import comm as private
from nbdist.comm.checker import CollectiveChecker
from nbdist.comm.communicator import CONNECT_TIMEOUT, Communicator, rendezvous
from nbdist.runtime import state
from nbdist.runtime.membership import world


class _UserGroups(weakref.WeakKeyDictionary[dist.ProcessGroup, "UserGroup"]):
    pass


class UserGroup(Communicator):
    """What nbdist keeps beside one of the user's groups."""

    def __init__(self, group: dist.ProcessGroup, ranks: Sequence[int], timeout: timedelta) -> None:
        self.name, self.timeout = group.group_name, timeout
        super().__init__(f"torch/{self.name}", _trainers(ranks), group.rank())
        self.backends = private.backends(group)
        self.kinds = {device: backend.name() for device, backend in self.backends.items()}
        self.rebuildable = set(self.kinds.values()) <= {"gloo", "nccl"}
        self.substitute: dist.ProcessGroup | None = None
        self.boxed: Any = None
        state(_UserGroups)[group] = self
        if self.rebuildable:
            self.register()

    def build(self, store: dist.Store) -> dict[str, Any]:
        size = len(self.members)
        group = private.build_group(store, self.me, size, self.name, self.kinds, CONNECT_TIMEOUT)
        private.set_timeout(private.backends(group).values(), self.timeout)
        self.substitute, self.boxed = group, private.box_group(group)
        return private.backends(group)

    def holders(self) -> list[Any]:
        found, self.substitute, self.boxed = [self.substitute, self.boxed], None, None
        return found

    def lose(self, member: str) -> None:
        super().lose(member)
        private.clear_dtensor_caches()


def describe(group: dist.ProcessGroup) -> UserGroup | None:
    """None for a group that isn't of the trainers, such as one with a fake backend."""
    known = state(_UserGroups).get(group)
    if known is None:
        try:
            ranks = dist.get_process_group_ranks(group)
        except (KeyError, ValueError, RuntimeError):
            return None
        if dist.get_backend(group) == "fake" or max(ranks) >= len(world().trainers):
            return None
        known = UserGroup(group, ranks, private.FOREVER)
    return known


def in_use(group: dist.ProcessGroup) -> dist.ProcessGroup:
    known = state(_UserGroups).get(group)
    return group if known is None or known.substitute is None else known.substitute


def create(
    build: Callable[[dist.Store, timedelta], dist.ProcessGroup],
    ranks: Sequence[int],
    name: str,
    timeout: timedelta,
) -> dist.ProcessGroup:
    """Make a group with its other members. The wait for them can be interrupted and diagnosed."""
    made: list[dist.ProcessGroup] = []

    def connect(store: dist.Store, calls: CollectiveChecker) -> None:
        made.append(group := build(store, CONNECT_TIMEOUT))
        known = UserGroup(group, ranks, timeout)
        private.set_timeout(known.backends.values(), timeout)
        if known.rebuildable:
            known.opened(calls, known.backends)

    members = _trainers(ranks)
    rendezvous(f"torch/{name}", members, f"new_group of {', '.join(members)}", connect)
    return made[0]


def adopt_unconnected(group: dist.ProcessGroup) -> None:
    """Know a replacement worker's default group, which only ever works through substitutes."""
    known = UserGroup(group, range(group.size()), private.FOREVER)
    known.problem = "This worker has not joined the others yet."


def forget(group: dist.ProcessGroup) -> None:
    """The user is destroying ``group``."""
    if (known := state(_UserGroups).pop(group, None)) is not None:
        known.unregister()
        if known.substitute is not None:
            known.substitute.shutdown()


def forget_all() -> None:
    state(_UserGroups).clear()


def _trainers(ranks: Sequence[int]) -> tuple[str, ...]:
    return tuple(f"trainer{rank}" for rank in ranks)
