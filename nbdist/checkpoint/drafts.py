"""Saves that are made at a step boundary, and committed a moment later.

A boundary is the end of ``optimizer.step()``, but a loop goes on to call ``scheduler.step()`` and
``scaler.update()``. A checkpoint without those would resume with its schedule one step behind. So
trainer0 reads them, and commits, when the next forward starts or the cell ends.
"""

from __future__ import annotations

import atexit
from collections.abc import Callable
from typing import TYPE_CHECKING

from nbdist.checkpoint.folder import CheckpointError

if TYPE_CHECKING:
    from nbdist.checkpoint.saving import Draft
    from nbdist.job.job import Job

_pending: dict[Job, Callable[[], None]] = {}


def defer(draft: Draft, on_failure: Callable[[CheckpointError], None]) -> None:
    job = draft.job

    def commit() -> None:
        if _pending.get(job) is not commit:
            return
        del _pending[job]
        job.on_rest.remove(commit)
        atexit.unregister(commit)
        try:
            draft.commit()
        except CheckpointError as error:
            on_failure(error)

    job.on_rest.append(commit)
    atexit.register(commit)
    _pending[job] = commit


def commit_pending(job: Job) -> None:
    """Commit this job's draft, and any that a job left behind when its cell was run again."""
    for owner, commit in list(_pending.items()):
        if owner is job or owner.closed:
            commit()
