"""A trainer's side of the staleness bound: it takes a turn at the `Gate` for each step."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch

from nbdist import ps
from nbdist.plan import Device, Resolved
from nbdist.ps.gate import Gate
from nbdist.sharding.state import JobState


class Turns:
    def __init__(self, job: JobState) -> None:
        self._job = job
        self._gate: ps.Handle | None = None
        self._inside = self._calls_model = False

    def arrange(self, resolved: Resolved, workers: Sequence[str]) -> None:
        self.close()
        if (bound := _bound(resolved)) is not None and workers:
            key = f"{self._job.uid}/gate@{self._job.version}"
            self._gate = ps.host(Device(workers[0]), key, Gate, bound)

    def start_forward(self) -> bool:
        """Whether a turn has begun, so that values read before it are too old."""
        self._calls_model = True
        return torch.is_grad_enabled() and self._enter()

    def reading(self) -> None:
        """A loop that calls only submodules begins its turn when it first reads a tensor."""
        if not self._calls_model:
            self._enter()

    def finish(self) -> None:
        if self._inside and self._gate is not None:
            self._inside = False
            with contextlib.suppress(ps.ServerError):
                self._gate.post("leave")

    def close(self) -> None:
        self.finish()
        gate, self._gate = self._gate, None
        if gate is not None:
            gate.close()

    def _enter(self) -> bool:
        if self._gate is None or self._inside or not self._job.model.training:
            return False
        self._inside = True
        self._gate.call("enter").result("other trainers to finish their steps (ps_staleness)")
        return True


def _bound(resolved: Resolved) -> int | None:
    return resolved.plan.ps_staleness if resolved.plan.ps_mode == "async" else None
