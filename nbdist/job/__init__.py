"""`distribute` and the `Job` that it returns: where parameters live, and how they move."""

from nbdist.job.distribute import distribute
from nbdist.job.job import Job
from nbdist.job.registry import (
    apply_plan,
    close_all,
    describe,
    find,
    keeper_of,
    logs,
    names,
    save_kept,
    settle,
)
from nbdist.job.resume.salvage import advice
from nbdist.job.resume.takeover import ResumeError

__all__ = [
    "Job",
    "ResumeError",
    "advice",
    "apply_plan",
    "close_all",
    "describe",
    "distribute",
    "find",
    "keeper_of",
    "logs",
    "names",
    "save_kept",
    "settle",
]
