"""Step boundaries: the points at which a training loop can be paused, read and edited.

Passing one costs no communication. Each worker only counts, and whoever wants all of them paused
at the same place compares the counts from outside.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from nbdist.runtime import step_timer
from nbdist.runtime.worker_state import state


class Position(NamedTuple):
    """How far a cell has come: its optimizer steps, and forwards since the last of them."""

    steps: int = 0
    forwards: int = 0


Watcher = Callable[[bool, bool], None]


class _Boundaries:
    watcher: Watcher | None = None


def reached(lockstep: bool = True, stepped: bool = True) -> None:
    """Pass a boundary. Requests from the notebook may run before this returns.

    ``stepped`` is false at the start of a forward in a loop that does not step. A trainer that does
    not keep pace with the others passes ``lockstep=False``, and pauses at its own next boundary.
    """
    watcher = state(_Boundaries).watcher
    if watcher is not None and threading.current_thread() is threading.main_thread():
        if stepped:
            step_timer.timer().step_ends()
        watcher(lockstep, stepped)


def watch(watcher: Watcher) -> None:
    """Call ``watcher(lockstep, stepped)`` at each boundary, plain optimizers' steps included."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from nbdist._torch.comm import untraced

    own = state(_Boundaries)
    if own.watcher is None:
        register_optimizer_step_post_hook(untraced(_after_step))
    own.watcher = watcher


def _after_step(optimizer: Any, *_: object) -> None:
    if not getattr(optimizer, "_nbdist_managed", False):
        reached()
