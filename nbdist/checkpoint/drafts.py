"""Saves that are made at a step boundary, and committed a moment later.

A boundary is the end of ``optimizer.step()``, but a loop goes on to call ``scheduler.step()`` and
``scaler.update()``. A checkpoint without those would resume with its schedule one step behind. So
trainer0 reads them, and commits, when the next forward starts or the cell ends.
"""

from __future__ import annotations

import atexit
from collections.abc import Callable
from typing import TYPE_CHECKING

from nbdist import runtime
from nbdist.checkpoint.folder import CheckpointError
from nbdist.sharding.state import JobState

if TYPE_CHECKING:
    from nbdist.checkpoint.saving import Draft


class _Drafts(dict[JobState, Callable[[], None]]):
    """The function that commits each job's draft."""


def defer(draft: Draft, on_failure: Callable[[CheckpointError], None]) -> None:
    job, pending = draft.job, runtime.state(_Drafts)

    def commit() -> None:
        if pending.get(job) is not commit:
            return
        del pending[job]
        job.after_step.remove(commit)
        atexit.unregister(commit)
        try:
            draft.commit()
        except CheckpointError as error:
            on_failure(error)

    job.after_step.append(commit)
    atexit.register(commit)
    pending[job] = commit


def commit_pending(job: JobState) -> None:
    """Commit this job's draft, and any that a job left behind when its cell was run again."""
    for owner, commit in list(runtime.state(_Drafts).items()):
        if owner is job or owner.closed:
            commit()
