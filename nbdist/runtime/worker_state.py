"""The one object that holds a worker's mutable state. Each package hangs its own parts on it."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

Part = TypeVar("Part")


class WorkerState(dict[type, Any]):
    """One instance of each class of state, made without arguments when it is first asked for."""

    def __init__(self) -> None:
        self._making = threading.RLock()

    def __missing__(self, kind: type) -> Any:
        with self._making:
            if kind not in self:
                self[kind] = kind()
            return self[kind]

    def discard(self, kind: type) -> None:
        """Have the next lookup make a new instance of ``kind``."""
        self.pop(kind, None)


_WORKER = WorkerState()
state: Callable[[type[Part]], Part] = _WORKER.__getitem__
"""This worker's instance of a class. Thread-safe, and it works before `start` too."""
discard = _WORKER.discard
