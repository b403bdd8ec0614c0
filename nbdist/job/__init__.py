"""`distribute` and the `Job` that it returns: where parameters live, and how they move."""

from nbdist.job.distribute import distribute
from nbdist.job.job import Job
from nbdist.job.registry import apply_plan, close_all, describe, find, logs, names, settle

__all__ = [
    "Job",
    "apply_plan",
    "close_all",
    "describe",
    "distribute",
    "find",
    "logs",
    "names",
    "settle",
]
