"""Calls a trainer out of a user's collective, to serve a peer that needs it before it gets there.

``if rank == 0: save(model.state_dict())`` and then ``dist.barrier()`` would deadlock: trainer0 asks
for gathers, and the others wait for it in the barrier. So a trainer whose request has gone
unanswered for a moment *rings*: it puts its counts of calls in the store. One that has waited for a
moment in a user's collective looks there. It serves the request only if the peer has yet to make
that call, which proves that neither could go on. A step that waits for nobody does none of this.
"""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from nbdist.runtime import waits
from nbdist.runtime.deadlock import rings_for
from nbdist.runtime.membership import world
from nbdist.runtime.worker_state import state

_PATIENCE = 0.1
"""Seconds that a request waits before it rings. Each ring makes a file store longer."""
_SLOW, _QUICK = 0.02, 0.0005
"""Seconds between two looks."""
_QUICK_FOR = 1.0
"""A request is seldom alone, so for this many seconds after one, both sides are quick."""
_EXCHANGES = "doorbell"
_USERS = "torch/"
"""It is in the name of every stream of a user's group."""


@dataclass
class _Doorbell:
    serve: Callable[[str], None] | None = None
    evaluating: bool = False
    used_at: float = -_QUICK_FOR
    rings: tuple[int, bytes] = (0, b"")
    notes: dict[str, Any] = field(default_factory=dict)


def install(serve: Callable[[str], None] | None) -> None:
    """``serve(what)`` takes part in one exchange, for a trainer that waits in ``what``."""
    state(_Doorbell).serve = serve


def set_evaluating(evaluating: bool) -> None:
    """All trainers say so at the same exchange."""
    state(_Doorbell).evaluating = evaluating


def is_installed() -> bool:
    """Whether this thread may serve. It must be the cell's, or one of autograd's."""
    thread = threading.current_thread()
    own = thread is threading.main_thread() or thread.name.startswith("Dummy")
    return own and state(_Doorbell).serve is not None


def is_evaluating() -> bool:
    return state(_Doorbell).evaluating


def answered() -> None:
    """Some trainer has left a user's collective for the exchange that has just ended."""
    state(_Doorbell).used_at = time.monotonic()


class Ringer:
    """Counts one exchange. Call it while that waits: it returns how long to sleep at most."""

    __slots__ = ("_due", "_rung")

    def __init__(self) -> None:
        waits.count_call(_EXCHANGES)
        self._due, self._rung = 0.0, False

    def __call__(self) -> float:
        now = time.monotonic()
        self._due = self._due or now + (0 if _pause() == _QUICK else _PATIENCE)
        if now >= self._due:
            self.ring()
        return 0.25 if self._rung else self._due - now

    def ring(self) -> None:
        if not self._rung:
            self._rung, here = True, world()
            calls = waits.call_counts().items()
            note = {key: count for key, count in calls if _USERS in key or key == _EXCHANGES}
            here.store.set(_key(here.name), json.dumps(note))
            here.store.add(_key("rings"), 1)


def serving(describe: waits.Describe) -> waits.Describe:
    """The same waits, marked as ones from which `answer` is called."""
    return lambda: [replace(wait, serves=True) for wait in describe()]


def answer(describe: waits.Describe) -> float:
    """Serve a peer that has rung, and that these waits are for. Returns when to look again."""
    own, here = state(_Doorbell), world()
    if own.serve is None or not here.store.check([_key("rings")]):
        return _SLOW
    rings = here.epoch, here.store.get(_key("rings"))
    if rings != own.rings:
        rung = (name for name in here.trainers if here.store.check([_key(name)]))
        own.notes, own.rings = {n: json.loads(here.store.get(_key(n))) for n in rung}, rings
    upcoming = waits.call_counts().get(_EXCHANGES, 0) + 1
    for wait in describe():
        for name, calls in own.notes.items():
            if calls[_EXCHANGES] == upcoming and rings_for(name, calls, wait):
                own.serve(wait.what)
                return _QUICK
    return _pause()


def _pause() -> float:
    return _QUICK if time.monotonic() - state(_Doorbell).used_at < _QUICK_FOR else _SLOW


def _key(name: str) -> str:
    return f"nbdist/{world().epoch}/doorbell/{name}"
