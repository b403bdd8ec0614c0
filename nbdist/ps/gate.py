"""Bounds staleness in async mode, by limiting how many steps may overlap any one step."""

import threading
from concurrent.futures import Future

from nbdist.ps import server


class Gate:
    """A trainer enters before it pulls, and leaves once its update is applied.

    Only overlapping steps can make each other stale, so no push has to be dropped. A trainer that
    has finished is not inside, and holds nobody up.
    """

    def __init__(self, bound: int) -> None:
        self._bound = bound
        self._overlaps: dict[str, int] = {}
        self._waiting: dict[str, Future[None]] = {}
        self._lock = threading.Lock()

    def enter(self) -> Future[None]:
        return self._change(entering=True)

    def leave(self) -> None:
        self._change(entering=False)

    def _change(self, entering: bool) -> Future[None]:
        name, admitted = server.caller(), []
        future: Future[None] = Future()
        with self._lock:
            self._overlaps.pop(name, None)
            self._waiting.pop(name, None)
            if entering:
                self._waiting[name] = future
            while self._waiting and all(n < self._bound for n in self._overlaps.values()):
                first = next(iter(self._waiting))
                self._overlaps = {other: n + 1 for other, n in self._overlaps.items()}
                self._overlaps[first] = len(self._overlaps)
                admitted.append(self._waiting.pop(first))
        for one in admitted:
            one.set_result(None)
        return future
