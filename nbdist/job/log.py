"""The curves of `Job.log`."""

import threading
from array import array
from collections import deque
from typing import Any

import torch
from torch import Tensor

_POINTS = 1 << 16


class Log:
    """Thread-safe and bounded: a full curve keeps every second point of its older half.

    A number on a GPU is copied to pinned memory, and read once an event says that it has arrived.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._arriving: deque[tuple[str, int, Any, torch.cuda.Event | None]] = deque()
        self._curves: dict[str, tuple[array[int], array[float]]] = {}

    def add(self, step: int, values: dict[str, Any]) -> None:
        entries = [(name, step, *_scalar(name, value)) for name, value in values.items()]
        with self._lock:
            self._arriving += entries
            self._take_arrived()

    def flush(self) -> None:
        """Wait for the numbers that are still on a GPU."""
        with self._lock:
            events = [event for *_, event in self._arriving if event is not None]
        for event in events:
            event.synchronize()

    def curves(self) -> dict[str, tuple[list[int], list[float]]]:
        with self._lock:
            self._take_arrived()
            return {name: (list(x), list(y)) for name, (x, y) in self._curves.items()}

    def _take_arrived(self) -> None:
        while self._arriving and ((event := self._arriving[0][3]) is None or event.query()):
            name, step, value, _ = self._arriving.popleft()
            steps, values = self._curves.setdefault(name, (array("q"), array("d")))
            steps.append(step)
            values.append(float(value))
            if len(steps) > _POINTS:
                del steps[1 : _POINTS // 2 : 2], values[1 : _POINTS // 2 : 2]


def _scalar(name: str, value: Any) -> tuple[Tensor | float, torch.cuda.Event | None]:
    if isinstance(value, Tensor) and value.is_cuda and value.numel() == 1:
        copy = torch.empty((), dtype=value.dtype, device="cpu", pin_memory=True)
        copy.copy_(value.detach().reshape(()), non_blocking=True)
        return copy, torch.cuda.current_stream(value.device).record_event()
    try:
        return float(value.detach() if isinstance(value, Tensor) else value), None
    except (TypeError, ValueError, RuntimeError):
        shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
        raise TypeError(
            f"job.log takes one number per name, but {name} is a {type(value).__name__}{shape}. "
            "Reduce it first, with .mean() for example."
        ) from None
