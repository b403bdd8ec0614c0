"""The one object that holds a worker's mutable state. Each package hangs its own parts on it."""

import threading
from typing import Any, TypeVar

Part = TypeVar("Part")


class WorkerState:
    """One instance of each class of state, made without arguments when it is first asked for."""

    def __init__(self) -> None:
        self._parts: dict[type, Any] = {}
        self._making = threading.RLock()

    def get(self, kind: type[Part]) -> Part:
        """This worker's instance of ``kind``. Thread-safe, and it works before `start` too."""
        if (part := self._parts.get(kind)) is None:
            with self._making:
                if (part := self._parts.get(kind)) is None:
                    part = self._parts[kind] = kind()
        return part

    def discard(self, kind: type) -> None:
        """Have the next `get` make a new instance of ``kind``."""
        self._parts.pop(kind, None)


_WORKER = WorkerState()
state, discard = _WORKER.get, _WORKER.discard
