"""The ways to ask for a save: in a cell, every so many steps, or from the notebook."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbdist import comm
from nbdist.checkpoint import contents, drafts
from nbdist.checkpoint.folder import METADATA, CheckpointError
from nbdist.checkpoint.loading import Checkpoint, Transactions, load
from nbdist.sharding import coordinator
from nbdist.sharding.agreement import attempt
from nbdist.sharding.state import JobState

if TYPE_CHECKING:
    from nbdist.checkpoint.saving import Draft

Folder = str | PathLike[str]
Extra = Mapping[str, Any] | None


class Checkpointer:
    """The checkpoints of one job. Every method is called *together*; see those of `Job`."""

    def __init__(self, job: JobState, mover: Transactions) -> None:
        self._job, self._mover = job, mover
        self._failure: CheckpointError | None = None

    def save(self, folder: Folder, extra: Extra = None) -> None:
        draft = self._write(_absolute(folder), contents.checked_extra(extra))
        attempt(f"saving to {folder}", lambda: draft.commit() if draft else None, CheckpointError)

    def load(
        self, folder: Folder, extra: Extra = None, *, weights_only: bool = False
    ) -> Checkpoint:
        return load(self._job, self._mover, folder, extra, weights_only=weights_only)

    def autosave(
        self, folder: Folder, every: int | None, extra: Extra = None, *, resume: bool = True
    ) -> Checkpoint | None:
        job = self._job
        job.check_open()
        path, objects = _absolute(folder), contents.checked_extra(extra)
        if not job.optimizers:
            raise ValueError("autosave counts optimizer steps, but this job has no optimizer.")
        if every is not None and (not isinstance(every, int) or every < 1):
            raise ValueError(f"every must be a number of steps, or None to stop, not {every!r}.")
        drafts.commit_pending(job)
        checkpoint, what = None, f"job.autosave() of job {job.name!r}"
        if every is not None and resume and not job.resumed:  # that is later than any save
            coordinator.together(what)
            if attempt(f"looking in {path}", (path / METADATA).exists, CheckpointError)[0]:
                checkpoint = self.load(path, objects)

        version, lag = -1, 0

        def after_step() -> None:
            nonlocal version, lag
            if job.closed or not every:
                return
            # Trainers that are not in lockstep may never reach the same step, so one saves alone.
            alone = not job.lockstep
            if not alone and version != job.version:  # Their counts differ after a spell of async.
                lag, version = coordinator.together(what, job.step)[0] - job.step, job.version
            if (job.step + lag) % every or (alone and comm.world().rank):
                return
            try:
                if (draft := self._write(path, objects, alone=alone)) is not None:
                    drafts.defer(draft, _warn)
            except CheckpointError as error:
                if comm.world().rank == 0:
                    _warn(error)

        job.autosave = None if every is None else after_step
        return checkpoint

    def begin(self, folder: str, variables: Sequence[str]) -> None:
        """At a step boundary: the first half of `Cluster.save`."""
        namespace = vars(sys.modules["__main__"])

        def check() -> None:
            for variable in variables:
                if variable not in namespace:
                    raise CheckpointError(
                        f"{comm.world().name} has no variable named {variable!r}."
                    )

        def note(error: CheckpointError) -> None:
            self._failure = error

        coordinator.together(f"saving job {self._job.name!r}")
        attempt(f"saving to {folder}", check, CheckpointError)
        self._failure = None
        if draft := self._write(_absolute(folder), {name: namespace[name] for name in variables}):
            drafts.defer(draft, note)

    def finish(self) -> None:
        """At a later boundary: raise if the save that `begin` started has failed."""

        def conclude() -> None:
            drafts.commit_pending(self._job)
            failure, self._failure = self._failure, None
            if failure is not None:
                raise failure

        attempt(f"saving job {self._job.name!r}", conclude, CheckpointError)

    def _write(self, path: Path, extra: dict[str, Any], *, alone: bool = False) -> "Draft | None":
        from nbdist.checkpoint.saving import write

        job = self._job
        job.check_open()
        drafts.commit_pending(job)
        if not alone:
            coordinator.together(f"job.save() of job {job.name!r}")
            self._mover.quiesce()
        return write(job, path, extra, alone=alone)


def _absolute(folder: Folder) -> Path:
    return Path(folder).expanduser().absolute()


def _warn(error: CheckpointError) -> None:
    warnings.warn(f"A periodic save failed, and training goes on. {error}", stacklevel=2)
