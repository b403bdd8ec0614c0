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
from nbdist.sharding.store import Store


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
    """A trainer's side: it enters the `StalenessBound` for each step.

    A job's stores share one. A turn ends when all that hold tensors have finished it.
    """

    def __init__(self, job: JobState) -> None:
        self._job = job
        self._limit: int | None = None
        self._workers: dict[Store, Sequence[str]] = {}
        self._bound: ps.Handle | None = None
        self._unfinished: set[Store] = set()
        self._calls_model = False
        self.turns = 0
        """Values that were read before the latest turn began are too old."""

    def arrange(self, store: Store, resolved: Resolved, workers: Sequence[str]) -> None:
        self.close()
        self._limit = resolved.plan.ps_staleness if resolved.plan.ps_mode == "async" else None
        self._workers[store] = workers

    def start_forward(self) -> None:
        self._calls_model = True
        if torch.is_grad_enabled():
            self._enter()

    def reading(self) -> None:
        """A loop that calls only submodules begins its turn when it first reads a tensor."""
        if not self._calls_model:
            self._enter()

    def finish(self, store: Store) -> None:
        if self._unfinished == {store}:
            self._leave()
        self._unfinished.discard(store)

    def close(self) -> None:
        self._leave()
        bound, self._bound, self._limit = self._bound, None, None
        if bound is not None:
            bound.close()

    def _enter(self) -> None:
        if self._limit is None or self._unfinished or not self._job.model.training:
            return
        if not (holders := {store for store, workers in self._workers.items() if workers}):
            return
        if self._bound is None:
            worker = min(worker for store in holders for worker in self._workers[store])
            key = f"{self._job.uid}/staleness@{self._job.version}"
            self._bound = ps.host(Device(worker), key, StalenessBound, self._limit)
        self._unfinished, self.turns = holders, self.turns + 1
        self._bound.call(StalenessBound.enter).result(
            "other trainers to finish their steps (ps_staleness)"
        )

    def _leave(self) -> None:
        if self._unfinished and self._bound is not None:
            self._unfinished = set()
            with contextlib.suppress(ps.ServerError):
                self._bound.post(StalenessBound.leave)
