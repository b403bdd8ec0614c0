"""What the widgets ask a worker to run. Importing this does not load torch."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import nbdist
from nbdist import comm
from nbdist.rpc import serializer

if TYPE_CHECKING:
    import nbdist.job  # a worker has imported this when it boots
    from nbdist.plan import JobInfo, Plan
    from nbdist.traffic.report import Report

Logged = dict[str, tuple[np.ndarray, np.ndarray]]
"""Each metric's steps and values, in the order of logging."""


class PackedStudy(NamedTuple):
    """A pickled `Study`, and the name and memory of the trainer's GPU if it has one."""

    pickle: bytes
    gpu: str = ""
    memory: int | None = None


class RunNews(NamedTuple):
    """The transfers since the latest job began, and a job's curves and step if it runs here."""

    report: "Report"
    logged: Logged | None = None
    step: int | None = None


def stamp(info: "JobInfo") -> tuple[str, int, int]:
    return info.uid, info.version, len(info.params)


def describe_job(name: str, known: tuple[str, int, int] | None) -> "JobInfo | int":
    """Only the step, if the job still has the `stamp` that the asker knows."""
    info = nbdist.job.describe(name)
    return info.step if stamp(info) == known else info


def apply_plan(name: str, plan: "Plan", uid: str, version: int) -> bool:
    """Apply a plan that builds on that version of that job, or return False if they are gone."""
    info = nbdist.job.describe(name)
    if (info.uid, info.version) != (uid, version):
        return False
    nbdist.job.apply_plan(name, plan)
    return True


def study_job(name: str) -> PackedStudy | None:
    if comm.world().rank != 0:
        return None
    import torch

    from nbdist import planner

    pickle, device = serializer.dumps(planner.study_job(name)), comm.world().device
    if device.type != "cuda":
        return PackedStudy(pickle)
    gpu = torch.cuda.get_device_properties(device)
    return PackedStudy(pickle, gpu.name, gpu.total_memory)


def latest_run(job: str, cursors: dict[str, tuple[str, int]]) -> RunNews:
    report = comm.meter.report(cursors, latest_run=True)
    if job not in nbdist.job.names():
        return RunNews(report)
    logs = nbdist.job.logs(job).items()
    logged = {name: (np.array(steps), np.array(values)) for name, (steps, values) in logs}
    return RunNews(report, logged, nbdist.job.find(job).step)
