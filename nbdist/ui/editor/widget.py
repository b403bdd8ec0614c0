"""The editor's public face, and the events that its front end sends."""

import contextlib
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import traitlets
from matplotlib.figure import Figure

from nbdist.cluster import Cluster
from nbdist.plan import Plan, PlanError
from nbdist.plan.resolution import matching
from nbdist.plan.syntax import split_edge
from nbdist.traffic import COLOURS
from nbdist.ui.editor import picture, pins, presets, view
from nbdist.ui.editor.draft import PlanDraft
from nbdist.ui.editor.session import Session
from nbdist.ui.editor.subjects import BareModel, EditorSubject, LiveJob
from nbdist.ui.live import UNREACHABLE, LiveWidget, asset, module

_PATIENCE = 60.0


class PlacementEditor(LiveWidget):
    """See and change where a model's tensors live, while it trains.

    Edits make a draft, which shows what would be inferred, and the predicted traffic and memory.
    `apply` puts it in force. Each control has a method here that does the same. A mistake is shown
    beside its control, and raised by `apply`.

    Args:
        job: The name that was given to `nbdist.distribute`. Or a model: then no cluster is needed,
            and the editor explores ``workers`` trainers and ``ps`` servers, starting from ``plan``.
        cluster: By default, the one that ``%dist_init`` started.
        example: For a model, one trainer's batch: a tuple of args or a dict of kwargs.
        optimizer: For a model, the optimizer whose state counts in the memory.
        immediate: Whether each valid edit is applied at once.
    """

    _esm = module("editor.js")
    _css = asset("common.css") + asset("editor.css")

    tree = traitlets.Dict().tag(sync=True)
    status = traitlets.Dict().tag(sync=True)
    colours = traitlets.Dict(dict(COLOURS)).tag(sync=True)
    preset_names = traitlets.List(list(presets.NAMES.items())).tag(sync=True)
    immediate = traitlets.Bool(False).tag(sync=True)

    EVENTS = frozenset({
        "apply", "discard", "undo", "select", "configure", "preset", "suggest", "set_servers",
        "_review", "_choose", "_type", "_remove", "_set_module", "_set_axis", "_upload",
    })  # fmt: skip

    def __init__(
        self,
        job: Any = "model",
        cluster: Cluster | None = None,
        *,
        model: Any = None,
        example: Any = None,
        optimizer: Any = None,
        plan: Plan | None = None,
        workers: int = 2,
        ps: int = 0,
        immediate: bool = False,
    ) -> None:
        super().__init__()
        if model is None and not isinstance(job, str):
            model = job
            if cluster is not None and not isinstance(cluster, Cluster):
                example = cluster  # PlacementEditor(model, example), as in nbdist.explain
        if model is None and any(given is not None for given in (example, optimizer, plan)):
            raise TypeError(
                "example, optimizer and plan go with a model. To draft a plan for a running job, "
                "call editor.load(plan)."
            )
        self.immediate = immediate
        self._selected: str | None = None
        self._shown: tuple[Any, ...] = (None,)
        self._pictured: Any = None
        self._event = threading.local()
        subject: EditorSubject = (
            LiveJob(job, cluster)
            if model is None
            else BareModel(model, example, optimizer, plan, workers, ps)
        )
        self._session = Session(subject, self._publish)
        with contextlib.suppress(*UNREACHABLE):
            self._session.sync(_PATIENCE / 4)
        if subject.is_live:
            self._poller.start()
        else:
            self._session.review()

    def __repr__(self) -> str:
        name = self.state.get("name")
        return f"<PlacementEditor of {name!r}>" if name else "<PlacementEditor>"

    @property
    def plan(self) -> Plan:
        """The draft; without edits, the plan in force."""
        with contextlib.suppress(*UNREACHABLE):
            self._session.sync()
        self._session.job()
        return self._session.draft.plan

    @property
    def error(self) -> str | None:
        """Why the draft can't be applied, or None."""
        return str(self._session.error) if self._session.error else None

    @property
    def placements(self) -> dict[str, Any]:
        """Where the draft puts every parameter, pinned or inferred."""
        self._draft()
        self._session.review()
        if self._session.error or self._session.after is None:
            raise self._session.error or PlanError("The job has not started yet.")
        return {name: placement.spec for name, placement in self._session.after.placements.items()}

    def place(self, name: str, placement: Any) -> None:
        """Pin a parameter, a glob, a module's parameters or an activation. None unpins it."""
        draft, names = self._draft(), self._session.model.names
        if name not in names and name and name in self._session.model.modules:
            name = f"{name}.*"
        if placement is not None:
            self._edit(draft.pinned({name: placement}, names))
        elif matched := matching(name, names):
            self._edit(draft.unpinned([names[alias].name for alias in matched], names))
        elif name in draft.place or split_edge(name)[1]:
            self._edit(draft.entry("place", name, None))
        else:
            raise PlanError(f"There is nothing to unpin: {name!r} matches no parameter.")

    def run(self, name: str, device: str | None) -> None:
        """Have a submodule live and compute on ``device``. None brings it back to the trainers."""
        self._edit(self._draft().entry("run", name, device))

    def set_mesh(self, mesh: Mapping[str, int], data: str | Sequence[str] | None = None) -> None:
        """Change the mesh, and the axes that split the batch."""
        named = data if data is None or isinstance(data, str) else tuple(data)
        self._edit(self._draft().set(mesh=dict(mesh), data=named))

    def configure(self, options: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Set the servers' options, such as ``ps_mode="async"``; see `nbdist.Plan`."""
        options = {**(options or {}), **named}
        known = [name for name in Plan().to_dict() if name.startswith(("ps_", "geo_"))]
        if unknown := options.keys() - set(known):
            raise TypeError(f"There is no option {min(unknown)}. They are {', '.join(known)}.")
        self._edit(self._draft().set(**options))

    def set_servers(self, count: int) -> None:
        """Explore a bare model with another number of servers."""
        self._session.imagine_servers(count)

    def preset(self, name: str) -> None:
        """Draft "data_parallel", "zero3", "tensor_parallel", "two_d" or "servers"."""
        self._draft()
        self._edit(PlanDraft.of(presets.make(name, self._session)))

    def suggest(self, memory: str | int | None = None) -> None:
        """Draft what `nbdist.autoplan` finds around the pins, within ``memory`` per device."""
        plan, session = self._draft().plan, self._session
        found = session.need_study().autoplan(session.workers(), memory or None, plan)
        self._edit(PlanDraft.of(found))

    def load(self, source: Plan | str | os.PathLike[str]) -> None:
        """Draft a plan, or the one in a JSON file."""
        self._draft()
        self._edit(PlanDraft.of(source if isinstance(source, Plan) else Plan.load(source)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the draft to a JSON file."""
        self.plan.save(path)

    def select(self, name: str | None) -> None:
        """Show a parameter's tiles, or a module's controls."""
        self._selected = name
        self._session.review()

    def apply(self, timeout: float | None = 60) -> None:
        """Put the draft in force at the next step boundary, and return once it is.

        An invalid draft raises `PlanError`, and changes nothing.
        """
        self._draft()
        self._apply(timeout)

    def discard(self) -> None:
        """Go back to the plan in force."""
        self._draft()
        self._session.discard()

    def undo(self) -> None:
        """Take back the last edit or, with none, put the previous plan back in force."""
        self._draft()
        if self._session.undo():
            self._apply(undoing=True)

    def figure(self) -> Figure:
        """The table of placements and the memory bars, as a matplotlib figure."""
        return picture.draw(self.tree, self.state, self.status)

    def _draft(self) -> PlanDraft:
        """The draft, on top of the latest plan in force. A click acts on the one that was shown."""
        if not getattr(self._event, "clicked", False):
            self._session.sync(_PATIENCE)
        self._session.job()
        return self._session.draft

    def _edit(self, draft: PlanDraft) -> None:
        self._session.edit(draft)
        if self.immediate and self._session.dirty and not self._session.error:
            self._apply()

    def _apply(self, timeout: float | None = 60, undoing: bool = False) -> None:
        if not (self._session.dirty or self._session.pending):
            return
        plan = self._session.submit()

        def quietly() -> None:
            with contextlib.suppress(*UNREACHABLE):  # the session shows it
                self._session.apply(plan, timeout, undoing)

        if getattr(self._event, "clicked", False):
            threading.Thread(target=quietly, name="nbdist-apply", daemon=True).start()
        else:
            self._session.apply(plan, timeout, undoing)
            self._poll_picture()

    def _handle(self, event: str, args: list[Any]) -> None:
        self._event.clicked = True
        with self._session.lock:
            try:
                super()._handle(event, args)
            except Exception as error:  # A widget's traceback would go to the log, unseen.
                expected = isinstance(error, (*UNREACHABLE, ValueError))
                self._session.notice = (
                    str(error) if expected else f"{type(error).__name__}: {error}"
                )
                self._publish()
            finally:
                self._event.clicked = False

    def _poll(self) -> None:
        with contextlib.suppress(*UNREACHABLE):
            self._session.sync()
            self._poll_picture()

    def _poll_picture(self) -> None:
        """The saved picture shows the latest plan that was put in force."""
        session = self._session
        latest = session.job().version, session.reviewed
        if latest != self._pictured and not session.dirty:
            self._pictured = latest
            self._update_pictures()

    def _publish(self) -> None:
        session = self._session
        now = (
            session.model, session.draft, session.before, session.after, session.error,
            self._selected, session.notice, session.reviewed, session.undoes, session.servers,
        )  # fmt: skip
        with self.hold_sync():
            self.status = view.status(session)
            if session.info and any(a is not b for a, b in zip(now, self._shown, strict=False)):
                if session.model is not self._shown[0]:
                    self.tree = view.outline(session.model.root)
                self.state = view.View(session).state(self._selected) | {"notice": session.notice}
                self._shown = now

    def _png(self) -> str:
        if threading.current_thread() is threading.main_thread() and not self._closed.is_set():
            self._session.review()
        return super()._png()

    # The rest are events that only the front end sends.

    def _review(self) -> None:
        self._session.review()

    def _choose(self, id: str, choice: Any) -> None:
        draft, model = self._draft(), self._session.model
        row, self._selected = model.rows[id], id
        if choice is None:
            self._edit(draft.unpinned([param.name for param in row.params], model.names))
        else:
            self._edit(draft.pinned(pins.entries(row, choice, model.names), model.names))

    def _type(self, name: str, text: str, is_row: bool) -> None:
        (self._choose if is_row else self.place)(name, pins.parse(text))

    def _remove(self, field: str, key: str) -> None:
        self._edit(self._draft().entry(field, key, None))

    def _set_module(self, id: str, what: str, text: str) -> None:
        """``what`` is "run", "input" or "output"."""
        draft, model = self._draft(), self._session.model
        row = model.rows[id]
        field, suffix = ("run", "") if what == "run" else ("place", f":{what}")
        for key in row.glob, *row.paths:
            draft = draft.entry(field, key + suffix, None)
        for key in pins.module_keys(row, dict.fromkeys(model.modules)):
            draft = draft.entry(field, key + suffix, pins.parse(text))
        self._edit(draft)

    def _set_axis(self, axis: str | None, what: str, value: Any) -> None:
        """``what`` is "add", "size", "name" (None removes the axis) or "data"."""
        draft, session = self._draft(), self._session
        live = session.subject.is_live
        trainers = len(session.job().workers.trainers)
        if not live and session.after:
            trainers = session.after.mesh.size
        if axis is None:
            self._edit(draft.with_axis(trainers))
        elif what == "size":
            self._edit(draft.resized(axis, value, trainers, refit=live))
        elif what == "name":
            self._edit(draft.renamed(axis, value, trainers))
        else:
            mesh, data = draft.mesh(trainers), draft.data(trainers)
            self._edit(
                draft.with_mesh(mesh, [a for a in mesh if (value if a == axis else a in data)])
            )

    def _upload(self, filename: str, content: bytes = b"") -> None:
        try:
            self.load(Plan.from_json(content))
        except PlanError as error:
            raise PlanError(f"{filename}: {error}") from None
