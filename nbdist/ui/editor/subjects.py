"""What an editor edits: a job on a cluster, or a bare model on hardware that need not exist."""

import time
from dataclasses import replace
from math import prod
from typing import Any, Protocol

from nbdist.cluster import Cluster
from nbdist.plan import JobInfo, Plan, PlanError, Workers
from nbdist.ui.editor import forecast
from nbdist.ui.live import reachable, reason
from nbdist.worker import requests

_STUDY_TIMEOUT = 10.0
_STUDY_RETRY = 30.0
_MOST_IMAGINED = 1 << 16


class EditorSubject(Protocol):
    is_live: bool
    missing: str
    """Why `study` gave None."""

    def describe(self, patience: float = 0) -> JobInfo:
        """The model and its plan. It waits ``patience`` seconds for a job that is starting."""

    def study(self, info: JobInfo) -> Any:
        """The planner's `Study` of the model, or None."""

    def apply(self, plan: Plan, timeout: float | None, servers: int) -> None: ...


class LiveJob:
    """With no ``cluster``, it follows the one that the magics use, across restarts."""

    is_live = True

    def __init__(self, name: str, cluster: Cluster | None) -> None:
        self._name, self._cluster = name, cluster
        self._study: Any = None
        self._studied: Any = None
        self._retry_at = 0.0
        self.missing = ""

    def describe(self, patience: float = 0) -> JobInfo:
        deadline = time.monotonic() + patience
        while True:
            cluster = reachable(self._cluster)
            starting = bool(cluster.running)
            try:
                return cluster.job_info(self._name)
            except PlanError:
                if not starting or time.monotonic() >= deadline:
                    raise
            time.sleep(0.1)

    def study(self, info: JobInfo) -> Any:
        # The job has an example to trace only after its first forward.
        identity = info.uid, info.params, info.modules, info.workers, info.step > 0
        if self._studied != identity or (self._study is None and time.monotonic() > self._retry_at):
            self._studied, self._study = identity, None
            try:
                self._study = reachable(self._cluster).at_boundary(
                    requests.study_job, self._name, timeout=_STUDY_TIMEOUT
                )["trainer0"]
            except Exception as error:  # the editor still works, without predictions
                self._retry_at = time.monotonic() + _STUDY_RETRY
                self.missing = reason(error)
        return self._study

    def apply(self, plan: Plan, timeout: float | None, servers: int) -> None:
        reachable(self._cluster).apply(plan, self._name, timeout)


class BareModel:
    """Applying a plan makes it the one that drafts are compared with."""

    is_live = False
    missing = ""

    def __init__(
        self, model: Any, example: Any, optimizer: Any, plan: Plan | None, trainers: int, ps: int
    ) -> None:
        from nbdist.planner import Study

        plan = plan or Plan(mesh={"dp": trainers})
        workers = imagined(plan, trainers, ps)
        study = model if isinstance(model, Study) else Study.of(model, example, optimizer, workers)
        self._study = study
        found = forecast.outline(plan, study.params, study.modules, workers)
        name = "model" if study is model else type(model).__name__
        self._info = JobInfo(
            name, 0, plan, 0, 0, tuple(study.params), tuple(study.modules),
            workers, found.placements, {},
        )  # fmt: skip

    def describe(self, patience: float = 0) -> JobInfo:
        return self._info

    def study(self, info: JobInfo) -> Any:
        return self._study

    def apply(self, plan: Plan, timeout: float | None, servers: int) -> None:
        info = self._info
        workers = imagined(plan, len(info.workers.trainers), servers)
        found = forecast.outline(plan, info.params, info.modules, workers)
        self._info = replace(
            info, plan=plan, version=info.version + 1, workers=workers, placements=found.placements
        )


def imagined(plan: Plan, trainers: int, ps: int) -> Workers:
    """As many trainers as the plan's mesh has room for, or ``trainers`` if it has no mesh."""
    count = prod(plan.mesh.values()) if plan.mesh else trainers
    if max(count, ps) > _MOST_IMAGINED:
        raise PlanError(f"The editor explores up to {_MOST_IMAGINED:,} workers.", "mesh")
    return Workers.of(count, ps)
