"""Tells those who have copied a tensor that a user's collective may change it.

A collective counts no new version, so autograd goes on to use the new values of a saved tensor.
"""

from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakSet

from nbdist.runtime.worker_state import state


class CopyHolder(Protocol):
    def changing(self, tensors: Sequence[Any]) -> None: ...


class _CopyHolders(WeakSet[CopyHolder]):
    pass


def subscribe(holder: CopyHolder) -> None:
    """For as long as ``holder`` lives."""
    state(_CopyHolders).add(holder)


def announce(tensors: Sequence[Any]) -> None:
    if holders := state(_CopyHolders):
        for holder in list(holders):
            holder.changing(tensors)
