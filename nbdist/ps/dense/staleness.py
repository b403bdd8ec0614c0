"""Bounds staleness in async mode, by limiting how many steps may overlap any one step."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future

import torch

from nbdist import ps
from nbdist.plan import Device, Resolved
from nbdist.ps import server
from nbdist.sharding.state import JobState


class StalenessBound:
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


class StalenessClient:
    """A trainer's side: it enters the `StalenessBound` for each step."""

    def __init__(self, job: JobState) -> None:
        self._job = job
        self._bound: ps.Handle | None = None
        self._inside = self._calls_model = False

    def arrange(self, resolved: Resolved, workers: Sequence[str]) -> None:
        self.close()
        if (bound := _limit(resolved)) is not None and workers:
            key = f"{self._job.uid}/staleness@{self._job.version}"
            self._bound = ps.host(Device(workers[0]), key, StalenessBound, bound)

    def start_forward(self) -> bool:
        """Whether a turn has begun, so that values read before it are too old."""
        self._calls_model = True
        return torch.is_grad_enabled() and self._enter()

    def reading(self) -> None:
        """A loop that calls only submodules begins its turn when it first reads a tensor."""
        if not self._calls_model:
            self._enter()

    def finish(self) -> None:
        if self._inside and self._bound is not None:
            self._inside = False
            with contextlib.suppress(ps.ServerError):
                self._bound.post(StalenessBound.leave)

    def close(self) -> None:
        self.finish()
        bound, self._bound = self._bound, None
        if bound is not None:
            bound.close()

    def _enter(self) -> bool:
        if self._bound is None or self._inside or not self._job.model.training:
            return False
        self._inside = True
        self._bound.call(StalenessBound.enter).result(
            "other trainers to finish their steps (ps_staleness)"
        )
        return True


def _limit(resolved: Resolved) -> int | None:
    return resolved.plan.ps_staleness if resolved.plan.ps_mode == "async" else None
