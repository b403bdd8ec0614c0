"""The ways to ask for a save: in a cell, every so many steps, or from the notebook."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from nbdist import comm
from nbdist.checkpoint import contents, drafts
from nbdist.checkpoint.folder import METADATA, CheckpointError
from nbdist.checkpoint.loading import Checkpoint, load
from nbdist.job import registry
from nbdist.sharding import coordinator
from nbdist.sharding.attempt import attempt

if TYPE_CHECKING:
    from nbdist.checkpoint.saving import Draft
    from nbdist.job.job import Job

_autosaves: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""Each optimizer's hooks."""

_failures: dict[str, CheckpointError] = {}


def save(job: Job, folder: str | PathLike[str], extra: Mapping[str, Any] | None = None) -> None:
    """*Together.* See `Job.save`."""
    draft = _write(job, _absolute(folder), contents.checked_extra(extra))
    attempt(f"saving to {folder}", lambda: draft.commit() if draft else None, CheckpointError)


def autosave(
    job: Job,
    folder: str | PathLike[str],
    every: int | None,
    extra: Mapping[str, Any] | None = None,
    *,
    resume: bool = True,
) -> Checkpoint | None:
    """*Together.* See `Job.autosave`."""
    job.check_open()
    path, objects = _absolute(folder), contents.checked_extra(extra)
    if job.optimizer is None:
        raise ValueError("autosave counts optimizer steps, but this job has no optimizer.")
    if every is not None and (not isinstance(every, int) or every < 1):
        raise ValueError(f"every must be a number of steps, or None to stop, not {every!r}.")
    drafts.commit_pending(job)
    checkpoint = None
    if every is not None and resume:
        coordinator.together(f"job.autosave() of job {job.name!r}")
        if attempt(f"looking in {path}", (path / METADATA).exists, CheckpointError)[0]:
            checkpoint = load(job, path, objects)

    version, lag = -1, 0

    def after_step(*_: object) -> None:
        nonlocal version, lag
        if job.closed or not every:
            return
        # Trainers that are not in lockstep may never reach the same step, so one saves alone.
        alone = not job.lockstep
        if not alone and version != job.version:  # Their counts differ after a spell of async.
            lag = (
                coordinator.together(f"job.autosave() of job {job.name!r}", job.step)[0] - job.step
            )
            version = job.version
        if (job.step + lag) % every or (alone and comm.world().rank):
            return
        try:
            if (draft := _write(job, path, objects, alone=alone)) is not None:
                drafts.defer(draft, _warn)
        except CheckpointError as error:
            if comm.world().rank == 0:
                _warn(error)

    for earlier in _autosaves.pop(job.optimizer, ()):
        earlier.remove()
    if every is not None:
        _autosaves[job.optimizer] = (
            job.optimizer.register_step_pre_hook(lambda *_: drafts.commit_pending(job)),
            job.optimizer.register_step_post_hook(after_step),
        )
    return checkpoint


def begin(name: str, folder: str, variables: Sequence[str]) -> None:
    """*Together*, at a step boundary. The first half of `Cluster.save`."""
    job, namespace = registry.find(name), vars(sys.modules["__main__"])

    def check() -> None:
        for variable in variables:
            if variable not in namespace:
                raise CheckpointError(f"{comm.world().name} has no variable named {variable!r}.")

    coordinator.together(f"saving job {name!r}")
    attempt(f"saving to {folder}", check, CheckpointError)
    _failures.pop(name, None)
    draft = _write(
        job, _absolute(folder), {variable: namespace[variable] for variable in variables}
    )
    if draft is not None:
        drafts.defer(draft, lambda error: _failures.update({name: error}))


def finish(name: str) -> None:
    """*Together*, at a later boundary: raise if the save that `begin` started has failed."""

    def conclude() -> None:
        drafts.commit_pending(registry.find(name))
        if name in _failures:
            raise _failures.pop(name)

    attempt(f"saving job {name!r}", conclude, CheckpointError)


def _write(job: Job, path: Path, extra: dict[str, Any], *, alone: bool = False) -> Draft | None:
    from nbdist.checkpoint.saving import write

    job.check_open()
    drafts.commit_pending(job)
    if not alone:
        coordinator.together(f"job.save() of job {job.name!r}")
    return write(job, path, extra, alone=alone)


def _absolute(folder: str | PathLike[str]) -> Path:
    return Path(folder).expanduser().absolute()


def _warn(error: CheckpointError) -> None:
    warnings.warn(f"A periodic save failed, and training goes on. {error}", stacklevel=2)
