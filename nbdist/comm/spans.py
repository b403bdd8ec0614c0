"""Names for nbdist's transfers in `torch.profiler`, which sees only the dispatcher's ops."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from nbdist._torch import timing
from nbdist.comm.backend import Work
from nbdist.traffic import Label

_NOTHING = nullcontext()


def span(op: str, detail: str | None = None) -> AbstractContextManager[Any]:
    """Shows as ``nbdist::op (detail)``."""
    return timing.profiler_range(_name(op, detail)) if timing.profiling() else _NOTHING


def launch(op: str, label: Label | None, start: Callable[..., Work], *args: Any) -> Work:
    """``start(*args)``, with one span around that and another around the wait for its work."""
    if not timing.profiling():
        return start(*args)
    kind = None if label is None else label.kind
    with span(op, kind):
        return _NamedWork(start(*args), op, kind)


class _NamedWork:
    def __init__(self, work: Work, op: str, kind: str | None) -> None:
        self._work, self._op, self._kind, self.done = work, op, kind, work.done

    def wait(self) -> None:
        with span(f"{self._op}.wait", self._kind):
            self._work.wait()


def _name(op: str, detail: str | None) -> str:
    return f"nbdist::{op} ({detail})" if detail else f"nbdist::{op}"
