"""The curves of `Job.log`."""

import threading
from array import array
from typing import Any

from torch import Tensor

_POINTS = 1 << 16
_LAG = 64


class Log:
    """Thread-safe and bounded: a full curve keeps every second point of its older half."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: list[tuple[str, int, Any]] = []
        self._curves: dict[str, tuple[array[int], array[float]]] = {}

    def add(self, step: int, values: dict[str, Any]) -> None:
        entries = [(name, step, _scalar(name, value)) for name, value in values.items()]
        with self._lock:
            self._recent += entries
            # Reading a GPU tensor waits for its device, so that is done in batches.
            if len(self._recent) >= _LAG:
                self._read_recent()

    def curves(self) -> dict[str, tuple[list[int], list[float]]]:
        with self._lock:
            self._read_recent()
            return {name: (list(x), list(y)) for name, (x, y) in self._curves.items()}

    def _read_recent(self) -> None:
        recent, self._recent = self._recent, []
        for name, step, value in recent:
            number = float(value)
            steps, values = self._curves.setdefault(name, (array("q"), array("d")))
            steps.append(step)
            values.append(number)
            if len(steps) > _POINTS:
                del steps[1 : _POINTS // 2 : 2], values[1 : _POINTS // 2 : 2]


def _scalar(name: str, value: Any) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item() if value.is_cpu else value.detach().clone()
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
        raise TypeError(
            f"job.log takes one number per name, but {name} is a {type(value).__name__}{shape}. "
            "Reduce it first, with .mean() for example."
        ) from None
