"""An editing session: the plan in force, the draft, their forecasts, and the way back."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nbdist.plan import JobInfo, ParamInfo, Plan, PlanError, Workers, mesh_of
from nbdist.plan.resolution import by_name
from nbdist.plan.syntax import blame, whole_number
from nbdist.ui.editor import forecast, tree
from nbdist.ui.editor.draft import PlanDraft
from nbdist.ui.editor.forecast import Comparison, Forecast
from nbdist.ui.editor.predictions import Predictions
from nbdist.ui.editor.subjects import EditorSubject, imagined
from nbdist.ui.live import UNREACHABLE, reason

_GRACE = 0.4
"""An edit waits this long for its forecast, so that the figures don't blink."""
_MOST_REBASES = 5
_NEW_JOB = "nbdist.distribute() has started a new job"


@dataclass(frozen=True)
class Model:
    """What does not change while a job lasts."""

    params: tuple[ParamInfo, ...]
    modules: tuple[str, ...]

    @cached_property
    def names(self) -> dict[str, ParamInfo]:
        return by_name(self.params)

    @cached_property
    def root(self) -> tree.Row:
        return tree.build(self.params)

    @cached_property
    def rows(self) -> dict[str, tree.Row]:
        return {row.id: row for row in self.root.walk()}


@dataclass(eq=False)
class Submission:
    """The edits that turn ``base`` into ``plan``, on their way to the job ``uid``."""

    uid: str
    base: Plan
    plan: Plan


class Session:
    """Thread-safe. ``changed`` is called, with the lock held, whenever there is news to show.

    A draft is checked against the names and shapes at once. A thread then *reviews* it: it has the
    planner complete it, and predict what it costs.
    """

    def __init__(self, subject: EditorSubject, changed: Callable[[], None]) -> None:
        self.subject, self.changed = subject, changed
        self.predictions = Predictions(subject)
        self.lock = threading.RLock()
        self.info: JobInfo | None = None
        self.offline: str | None = None
        """Why the job can't be reached."""
        self.model = Model((), ())
        self.draft = PlanDraft.of(Plan())
        self.servers = 0
        """How many servers the draft may use. Only a bare model's can be changed."""
        self.chosen_hardware: Any = None
        self.limit: int | None = None
        """The bytes that the user allows a device."""
        self.error: PlanError | None = None
        self.before: Forecast | None = None
        """The forecast of the plan in force."""
        self.after: Forecast | None = None
        """The forecast of the draft or, while that is invalid, of the last valid one."""
        self.move: int | None = None
        self.tracing = False
        """Whether the review is waiting for the model to be copied and traced."""
        self.unpredicted: str | None = None
        """Why the latest review gave no predictions."""
        self.pending: list[Submission] = []
        """What is submitted and not yet in force, in order."""
        self.notice: str | None = None
        self._edits: list[PlanDraft] = []
        self._applied: list[Plan] = []
        self._asked = self._answered = 0
        self._reviewing = self._closed = False
        self._turn = threading.Condition(self.lock)
        self._one_sync = threading.Lock()

    @property
    def dirty(self) -> bool:
        info = self.info
        return info is not None and (
            self.draft.differs(info.plan) or self.servers != len(info.workers.servers)
        )

    @property
    def reviewed(self) -> bool:
        return self._answered == self._asked

    @property
    def undoes(self) -> str | None:
        """What `undo` would take back: an "edit", an "apply", or nothing."""
        return "edit" if self._edits else "apply" if self._applied and not self.dirty else None

    def workers(self) -> Workers:
        """The workers that the draft is for."""
        workers = self.job().workers
        if self.subject.is_live:
            return workers
        return imagined(self.draft.plan, len(workers.trainers), self.servers)

    def trainers(self) -> int:
        """How many the last valid draft is for."""
        if not self.subject.is_live and self.after:
            return self.after.mesh.size
        return len(self.job().workers.trainers)

    def hardware(self) -> Any:
        return self.chosen_hardware or self.subject.hardware

    def job(self) -> JobInfo:
        if self.info is None:
            raise PlanError(self.offline or "The job has not started yet.")
        return self.info

    def sync(self, patience: float = 0) -> None:
        """Catch up with the job. Raises one of `UNREACHABLE`, having shown why."""
        with self._one_sync:  # or an older answer could overtake a newer one
            try:
                info = self.subject.describe(patience)
            except UNREACHABLE as error:
                with self.lock:
                    self.offline = reason(error)
                    self.changed()
                raise
            with self.lock:
                if self._follow(info) or (
                    not self._reviewing and self.predictions.needs_study(info)
                ):
                    self._check()
                self.changed()

    def edit(self, change: Callable[[PlanDraft], PlanDraft], notice: str | None = None) -> None:
        """``change`` runs under the lock, so that no news of the job can slip in between."""
        with self.lock:
            draft, self.notice = change(self.draft), notice
            edited = _entries(draft) != _entries(self.draft)
            if edited:
                self._edits.append(self.draft)
            self.draft = draft
            if edited:
                self.reconsider()
            else:
                self.changed()

    def reconsider(self) -> None:
        """The draft, or what it is for, has changed."""
        with self.lock:
            self._check()
            self._turn.wait_for(lambda: self.reviewed or self.tracing, _GRACE)
            self.changed()

    def await_review(self, through_tracing: bool = True) -> None:
        with self.lock:
            self._turn.wait_for(lambda: self.reviewed or (self.tracing and not through_tracing))

    def discard(self) -> None:
        with self.lock:
            self._set_servers(len(self.job().workers.servers))
            self.edit(lambda draft: draft.but(self.job().plan.to_dict()))

    def imagine_servers(self, count: int) -> None:
        with self.lock, blame("servers"):
            if self.subject.is_live:
                raise PlanError(
                    "A running cluster keeps its servers. Start another with %dist_init."
                )
            self.notice = None
            self._set_servers(len(imagined(Plan(), 1, whole_number(count, 0)).servers))

    def undo(self) -> bool:
        """Take back the last edit. With none, draft the plan before the last apply: then, True."""
        with self.lock:
            undoes, self.notice = self.undoes, None
            if undoes == "edit":
                self.draft = self._edits.pop()
            elif undoes == "apply":
                self.draft = self.draft.but(self._applied[-1].to_dict())
            self.reconsider()
            return undoes == "apply"

    def submit(self, uid: str | None = None) -> Submission:
        """The draft, checked, for the job ``uid``. Until `apply` ends, it shows as waiting."""
        with self.lock:
            uid = uid or self.job().uid
            # A job checks the plan again, so it need not wait for the trace.
            self.await_review(through_tracing=not self.subject.is_live)
            if self.error is not None:
                raise self.error
            base = self.pending[-1].plan if self.pending else self.job().plan
            self.pending.append(Submission(uid, base, self.draft.plan))
            self.notice = None
            self.changed()
            return self.pending[-1]

    def apply(self, submitted: Submission, timeout: float | None, undoing: bool = False) -> None:
        """Put a submitted draft in force. If that fails, the draft is kept, and shows why."""
        try:
            with self._turn:
                self._turn.wait_for(lambda: self.pending[0] is submitted)
            self._apply_on_latest(submitted, timeout)
            with self.lock:
                if undoing:
                    del self._applied[-1:]
                elif submitted.plan != submitted.base:
                    self._applied.append(submitted.base)
            self.sync()
        except UNREACHABLE as error:
            self.notice = f"Not applied. {reason(error)}"
            raise
        finally:
            with self._turn:
                self.pending.remove(submitted)
                self._turn.notify_all()
                self.changed()

    def close(self) -> None:
        self._closed = True
        self.predictions.close()

    def _apply_on_latest(self, submitted: Submission, timeout: float | None) -> None:
        """The job refuses a plan that builds on an old version. The edits then move on top."""
        for _ in range(_MOST_REBASES):
            with self.lock:
                info = self.job()
                if info.uid != submitted.uid:
                    raise PlanError(f"{_NEW_JOB}. Check the draft, and apply it again.")
                if info.plan != submitted.base:
                    edits = PlanDraft.of(submitted.plan).rebased(submitted.base, info.plan)
                    submitted.base, submitted.plan = info.plan, edits.plan
                    self.notice = "The plan was changed elsewhere. Your edits went on top of it."
            if self.subject.apply(submitted.plan, info, timeout, self.servers):
                return
            self.sync()
        raise PlanError("The plan keeps being changed elsewhere. Apply the draft again.")

    def _set_servers(self, count: int) -> None:
        if count != self.servers:
            self.servers = count
            self.reconsider()

    def _follow(self, info: JobInfo) -> bool:
        """Returns whether more than the step has changed."""
        old, was_offline, was_dirty = self.info, self.offline, self.dirty
        self.info, self.offline = info, None
        if old is not None and _version(info) == _version(old) and not was_offline:
            return False
        model = Model(tuple(info.params), tuple(info.modules))
        own = any((one.uid, one.plan) == (info.uid, info.plan) for one in self.pending)
        if old is not None and not own:
            self.draft = self.draft.crediting(info.plan, PlanDraft.of(old.plan))
        in_force = self.draft.but(info.plan.to_dict())
        if old is None or self.subject.is_live:
            self.servers = len(info.workers.servers)
        if old is None or model != self.model:
            self.model, self.draft = model, in_force
            self._edits, self._applied, self.after = [], [], None
            if was_dirty:
                self.notice = "The model has changed, so your edits to the old one are dropped."
        elif own:
            ahead = self.draft.differs(info.plan)
            self.draft, self._edits = (self.draft, [in_force]) if ahead else (in_force, [])
        elif info.plan != old.plan or info.uid != old.uid:
            self.draft = self.draft.rebased(old.plan, info.plan) if was_dirty else in_force
            self._edits = [draft.rebased(old.plan, info.plan) for draft in self._edits if was_dirty]
            self._applied = []
            if self.dirty:
                cause = "The plan was changed elsewhere" if info.uid == old.uid else _NEW_JOB
                self.notice = f"{cause}. Your edits are kept on top of its plan, as a draft."
        if own and self.reviewed and not self.dirty and self.after and self.after.predicted:
            self.before = self.after
        else:
            mesh = mesh_of(info.plan, len(info.workers.trainers))
            self.before = Forecast(mesh, info.placements, info.why)
        return True

    def _check(self) -> None:
        """Check the draft as far as that needs no trace, and have the rest reviewed."""
        info, model = self.job(), self.model
        self.error = self.move = None
        try:
            self.after = (
                forecast.outline(self.draft.plan, model.params, model.modules, self.workers())
                if self.dirty
                else self.before
            )
        except PlanError as error:
            self.error, self.after = error, self.after or self.before
        self._asked += 1
        self.tracing = self.tracing or self.predictions.needs_study(info)
        if not self._reviewing:
            self._reviewing = True
            threading.Thread(target=self._keep_reviewing, name="nbdist-review", daemon=True).start()

    def _keep_reviewing(self) -> None:
        try:
            while self._review():
                pass
        except BaseException as error:  # or whoever awaits the review would wait for ever
            with self._turn:
                self._reviewing = self.tracing = False
                self._conclude(self._asked, PlanError(f"{type(error).__name__}: {error}"))
            raise

    def _review(self) -> bool:
        """Answer the latest question. Returns False, having stood down, if there is none."""
        with self.lock:
            if self.reviewed:
                self._reviewing = False
                return False
            asked, info, first = self._asked, self.job(), self.tracing
            before = info.plan, info.workers
            after = before if self.error or not self.dirty else (self.draft.plan, self.workers())
        found: Comparison | PlanError
        try:
            self.predictions.prepare(info, insist=False)
            found = self.predictions.ask("compare", before, after, self.hardware())
        except PlanError as error:
            found = error
        with self._turn:
            self._conclude(asked, found)
            more = not self.reviewed
        if first and not more and isinstance(found, Comparison) and not self._closed:
            with contextlib.suppress(PlanError):
                self.predictions.ask("trace_graphs")
        with self._turn:
            if first and not more:
                self.tracing = not self.reviewed and self.predictions.needs_study(self.job())
                self.changed()
        return True

    def _conclude(self, asked: int, found: Comparison | PlanError) -> None:
        if asked != self._asked:
            return
        self._answered, self.unpredicted = asked, None
        if isinstance(found, PlanError):
            self.unpredicted = f"There are no predictions. {found}"
        else:
            if isinstance(found.before, PlanError):
                self.unpredicted = f"There is no prediction for the plan in force. {found.before}"
            elif found.before.predicted:
                self.before = found.before
            else:
                self.unpredicted = found.before.notes[0]
            if not self.dirty:
                self.after = self.before
            elif self.error is None and isinstance(found.after, PlanError):
                self.error = found.after
            elif self.error is None and isinstance(found.after, Forecast):
                self.after, self.move = found.after, found.move
        self._turn.notify_all()
        self.changed()


def _version(info: JobInfo) -> tuple[Any, ...]:
    return info.uid, info.version, info.plan, info.workers, info.step > 0


def _entries(draft: PlanDraft) -> list[Any]:
    return [list(v.items()) if isinstance(v, dict) else v for v in draft.arguments.values()]
