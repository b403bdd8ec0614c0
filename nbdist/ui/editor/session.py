"""An editing session: the plan in force, the draft, their forecasts, and the way back."""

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
from nbdist.ui.editor.forecast import Forecast
from nbdist.ui.editor.subjects import EditorSubject, imagined
from nbdist.ui.live import UNREACHABLE, reason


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


class Session:
    """Thread-safe. ``changed`` is called, with the lock held, whenever there is news to show.

    Tracing patches torch for the whole process, so only `review` traces, and the polling thread
    never calls it: a notebook cell could be using torch at that moment.
    """

    def __init__(self, subject: EditorSubject, changed: Callable[[], None]) -> None:
        self.subject, self.changed = subject, changed
        self.lock = threading.RLock()
        self.info: JobInfo | None = None
        self.offline: str | None = None
        """Why the job can't be reached."""
        self.model = Model((), ())
        self.draft = PlanDraft.of(Plan())
        self.servers = 0
        """How many servers the draft may use. Only a bare model's can be changed."""
        self.error: PlanError | None = None
        self.before: Forecast | None = None
        """The forecast of the plan in force."""
        self.after: Forecast | None = None
        """The forecast of the draft or, while that is invalid, of the last valid one."""
        self.reviewed = False
        self.pending: list[Plan] = []
        """Plans that are submitted and not yet in force, in order."""
        self.notice: str | None = None
        self._edits: list[PlanDraft] = []
        self._applied: list[Plan] = []
        self._turn = threading.Condition(self.lock)
        self._one_sync = threading.Lock()

    @property
    def dirty(self) -> bool:
        info = self.info
        return info is not None and (
            self.draft.differs(info.plan) or self.servers != len(info.workers.servers)
        )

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

    def job(self) -> JobInfo:
        if self.info is None:
            raise PlanError(self.offline or "The job has not started yet.")
        return self.info

    def need_study(self) -> Any:
        if (study := self.subject.study(self.job())) is None:
            raise PlanError(f"This needs the model's structure. {self.subject.missing}")
        return study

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
                self._follow(info)
                self.changed()

    def edit(self, draft: PlanDraft) -> None:
        with self.lock:
            self.notice = None
            if list(_entries(draft)) != list(_entries(self.draft)):
                self._edits.append(self.draft)
                self.draft, self.reviewed = draft, False
            self.review()

    def discard(self) -> None:
        with self.lock:
            if self.servers != len(self.job().workers.servers):
                self.servers, self.reviewed = len(self.job().workers.servers), False
            self.edit(PlanDraft.of(self.job().plan))

    def imagine_servers(self, count: int) -> None:
        with self.lock, blame("servers"):
            if self.subject.is_live:
                raise PlanError(
                    "A running cluster keeps its servers. Start another with %dist_init."
                )
            self.servers = len(imagined(Plan(), 1, whole_number(count, 0)).servers)
            self.reviewed = False
            self.edit(self.draft)

    def undo(self) -> bool:
        """Take back the last edit. With none, draft the plan before the last apply: then, True."""
        with self.lock:
            undoes, self.notice = self.undoes, None
            if undoes:
                self.draft = (
                    self._edits.pop() if undoes == "edit" else PlanDraft.of(self._applied[-1])
                )
                self.reviewed = False
            self.review()
            return undoes == "apply"

    def review(self) -> None:
        """Check and forecast the draft, unless that is up to date."""
        with self.lock:
            if self.info is not None and not self.reviewed:
                self.reviewed = True
                study = None if self.offline else self.subject.study(self.info)
                if study is not None and not (self.before and self.before.explanation):
                    self._forecast_in_force(study)
                try:
                    self.after = self._forecast(study) if self.dirty else self.before
                    self.error = None
                except PlanError as error:
                    self.error = error
            self.changed()

    def submit(self) -> Plan:
        """The draft's plan, checked. From here until `apply` ends, it shows as waiting."""
        with self.lock:
            self.review()
            if self.error is not None:
                raise self.error
            self.pending.append(self.draft.plan)
            self.notice = None
            self.changed()
            return self.draft.plan

    def apply(self, plan: Plan, timeout: float | None, undoing: bool = False) -> None:
        """Put a submitted plan in force. If that fails, the draft is kept, and shows why."""
        try:
            with self._turn:
                self._turn.wait_for(lambda: self.pending[0] == plan)
                old = self.job()
            self.subject.apply(plan, timeout, self.servers)
            with self.lock:
                if undoing:
                    del self._applied[-1:]
                elif plan != old.plan:
                    self._applied.append(old.plan)
            self.sync()
        except UNREACHABLE as error:
            self.notice = f"Not applied. {reason(error)}"
            raise
        finally:
            with self._turn:
                self.pending.remove(plan)
                self._turn.notify_all()
                self.changed()

    def _follow(self, info: JobInfo) -> None:
        old, was_offline, was_dirty = self.info, self.offline, self.dirty
        self.info, self.offline = info, None
        model = Model(tuple(info.params), tuple(info.modules))
        if model != self.model:
            self.model, old = model, None
        if old is None:
            self.draft, self.servers = PlanDraft.of(info.plan), len(info.workers.servers)
            self._edits, self._applied, self.after, self.error = [], [], None, None
        elif _version(info) == _version(old) and not was_offline:
            return
        elif info.plan in self.pending:
            self._edits = [PlanDraft.of(info.plan)] if self.draft.differs(info.plan) else []
        elif info.plan != old.plan:
            self.draft = (
                self.draft.rebased(old.plan, info.plan) if was_dirty else PlanDraft.of(info.plan)
            )
            self._edits = [draft.rebased(old.plan, info.plan) for draft in self._edits if was_dirty]
            self._applied = []
            if self.dirty:
                self.notice = "The plan was changed elsewhere. Your edits are kept on top of it."
        own = info.plan in self.pending and self.reviewed and not self.dirty
        if own and self.after and self.after.placements == info.placements:
            self.before = self.after
            return
        mesh = mesh_of(info.plan, len(info.workers.trainers))
        self.before = Forecast(mesh, info.placements, lambda name: info.why.get(name, ""))
        self.after = self.after if self.dirty and self.after else self.before
        self.reviewed = False

    def _forecast_in_force(self, study: Any) -> None:
        try:
            self.before = forecast.predict(study, self.job().plan, self.job().workers)
        except PlanError as error:
            self.notice = f"There is no prediction for the plan in force. {error}"

    def _forecast(self, study: Any) -> Forecast:
        plan, workers = self.draft.plan, self.workers()
        if study is None:
            return forecast.outline(plan, self.model.params, self.model.modules, workers)
        return forecast.predict(study, plan, workers)


def _version(info: JobInfo) -> tuple[Any, ...]:
    return info.uid, info.version, info.plan, info.workers, info.step > 0


def _entries(draft: PlanDraft) -> list[Any]:
    return [list(v.items()) if isinstance(v, dict) else v for v in draft.arguments.values()]
