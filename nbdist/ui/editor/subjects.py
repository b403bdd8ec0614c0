"""What an editor edits: a job on a cluster, or a bare model on hardware that need not exist."""

import re
import time
from dataclasses import replace
from math import prod
from typing import Any, Protocol

from nbdist.cluster import Cluster
from nbdist.plan import JobInfo, Plan, PlanError, Workers
from nbdist.rpc import serializer
from nbdist.ui.editor import forecast
from nbdist.ui.live import reachable
from nbdist.worker import watching

HARDWARE = ("cpu", "t4", "v100", "a100", "h100")
"""The planner's presets. Importing the planner would load torch."""

_STUDY_TIMEOUT = 10.0
_MOST_IMAGINED = 1 << 16


class EditorSubject(Protocol):
    is_live: bool
    hardware: str | None
    """The preset that suits the trainers' GPUs, if `study` has found one."""
    gpu_memory: int | None
    """A trainer's share of its GPU, once `study` has found it."""

    def describe(self, patience: float = 0) -> JobInfo:
        """The model and its plan. It waits ``patience`` seconds for a job that is starting."""

    def study(self) -> bytes:
        """The planner's `Study` of the model, pickled."""

    def apply(self, plan: Plan, base: JobInfo, timeout: float | None, servers: int) -> bool:
        """Returns False, with nothing changed, unless ``base`` is still the job and its version."""


class LiveJob:
    """With no ``cluster``, it follows the one that the magics use, across restarts."""

    is_live = True

    def __init__(self, name: str, cluster: Cluster | None) -> None:
        self._name, self._cluster = name, cluster
        self._info: JobInfo | None = None
        self.hardware: str | None = None
        self.gpu_memory: int | None = None

    def describe(self, patience: float = 0) -> JobInfo:
        deadline = time.monotonic() + patience
        while True:
            cluster = reachable(self._cluster)
            starting = bool(cluster.running)
            try:
                return self._describe(cluster)
            except PlanError:
                if not starting or time.monotonic() >= deadline:
                    raise
            time.sleep(0.1)

    def study(self) -> bytes:
        cluster = reachable(self._cluster)
        found = cluster.at_boundary(watching.study_job, self._name, timeout=_STUDY_TIMEOUT)
        pickle, gpu, memory = found["trainer0"]
        hosts, devices = cluster.hosts, cluster.devices
        places = [(hosts[name], devices[name]) for name in cluster.trainers]
        self.gpu_memory = memory and memory // places.count(places[0])
        words = re.findall(r"[a-z0-9]+", gpu.lower())
        self.hardware = next((name for name in HARDWARE if name in words), None)
        return pickle

    def apply(self, plan: Plan, base: JobInfo, timeout: float | None, servers: int) -> bool:
        return reachable(self._cluster).at_boundary(
            watching.apply_plan, self._name, plan, base.uid, base.version, timeout=timeout
        )["trainer0"]

    def _describe(self, cluster: Cluster) -> JobInfo:
        known = self._info
        stamp = known and watching.stamp(known)
        news = cluster.ask(watching.describe_job, self._name, stamp, on=0)["trainer0"]
        self._info = info = replace(known, step=news) if known and isinstance(news, int) else news
        return info


class BareModel:
    """Applying a plan makes it the one that drafts are compared with."""

    is_live = False
    hardware: str | None = None
    gpu_memory: int | None = None

    def __init__(
        self, model: Any, example: Any, optimizer: Any, plan: Plan | None, trainers: int, ps: int
    ) -> None:
        from nbdist.planner import Study

        plan = plan or Plan(mesh={"dp": trainers})
        workers = imagined(plan, trainers, ps)
        study = model if isinstance(model, Study) else Study.of(model, example, optimizer, workers)
        found = forecast.outline(plan, study.params, study.modules, workers)
        self._study = serializer.dumps(study)
        name = "model" if study is model else type(model).__name__
        self._info = JobInfo(
            name, 0, plan, 0, 0, tuple(study.params), tuple(study.modules),
            workers, found.placements, found.why,
        )  # fmt: skip

    def describe(self, patience: float = 0) -> JobInfo:
        return self._info

    def study(self) -> bytes:
        return self._study

    def apply(self, plan: Plan, base: JobInfo, timeout: float | None, servers: int) -> bool:
        workers = imagined(plan, len(base.workers.trainers), servers)
        found = forecast.outline(plan, base.params, base.modules, workers)
        self._info = replace(
            base, plan=plan, version=base.version + 1, workers=workers,
            placements=found.placements, why=found.why,
        )  # fmt: skip
        return True


def imagined(plan: Plan, trainers: int, ps: int) -> Workers:
    """As many trainers as the plan's mesh has room for, or ``trainers`` if it has no mesh."""
    count = prod(plan.mesh.values()) if plan.mesh else trainers
    if max(count, ps) > _MOST_IMAGINED:
        raise PlanError(f"The editor explores up to {_MOST_IMAGINED:,} workers.", "mesh")
    return Workers.of(count, ps)
