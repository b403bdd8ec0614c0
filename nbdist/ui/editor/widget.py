"""The editor's public face, and the events that its front end sends."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import traitlets
from matplotlib.figure import Figure

from nbdist.cluster import Cluster
from nbdist.plan import Plan, PlanError
from nbdist.plan.resolution import matching
from nbdist.plan.syntax import blame, read_cuts, read_names, split_edge
from nbdist.traffic import COLOURS
from nbdist.ui.editor import picture, pins, proposals, view
from nbdist.ui.editor.draft import OPTIONS, PlanDraft
from nbdist.ui.editor.session import Session
from nbdist.ui.editor.subjects import BareModel, EditorSubject, LiveJob
from nbdist.ui.live import UNREACHABLE, LiveWidget, asset, module

_PATIENCE = 60.0


class PlacementEditor(LiveWidget):
    """See and change where a model's tensors live, while it trains.

    Edits make a draft, which shows what would be inferred, and the predicted traffic, memory and
    step time. `apply` puts it in force. Each control has a method here that does the same. A
    mistake is shown beside its control, and raised by `apply`.

    Args:
        job: The name that was given to `nbdist.distribute`. Or a model: then no cluster is needed,
            and the editor explores ``workers`` trainers and ``ps`` servers, starting from ``plan``.
        cluster: By default, the one that ``%dist_init`` started.
        example: For a model, one trainer's batch: a tuple of args or a dict of kwargs.
        optimizer: For a model, the optimizer whose state counts in the memory.
        immediate: Whether each valid edit is applied at once.
        hardware: For the step time, and a model's memory limit. See `set_hardware`.
        memory: The limit for each device. See `set_memory`.
    """

    _esm = module("editor.js")
    _css = asset("common.css") + asset("editor.css")

    tree = traitlets.Dict().tag(sync=True)
    status = traitlets.Dict().tag(sync=True)
    colours = traitlets.Dict(dict(COLOURS)).tag(sync=True)
    preset_names = traitlets.List(list(proposals.PRESETS.items())).tag(sync=True)
    immediate = traitlets.Bool(False).tag(sync=True)

    EVENTS = frozenset({
        "apply", "discard", "undo", "select", "configure", "preset", "suggest", "set_servers",
        "set_hardware", "set_memory", "_choose", "_type", "_remove", "_set_module", "_set_axis",
        "_recompute_row", "_upload", "cut", "balance",
    })  # fmt: skip
    SETTINGS = frozenset({"immediate"})
    SHOWN = ("tree", "status", "state")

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
        hardware: Any = None,
        memory: str | int | None = None,
    ) -> None:
        if model is None and not isinstance(job, str):
            model = job
            if cluster is not None and not isinstance(cluster, Cluster):
                example = cluster  # PlacementEditor(model, example), as in nbdist.explain
        if model is None and any(given is not None for given in (example, optimizer, plan)):
            raise TypeError(
                "example, optimizer and plan go with a model. To draft a plan for a running job, "
                "call editor.load(plan)."
            )
        subject: EditorSubject = (
            LiveJob(job, cluster)
            if model is None
            else BareModel(model, example, optimizer, plan, workers, ps)
        )
        settings = _hardware(hardware), _limit(memory)
        super().__init__(cluster if subject.is_live else None, subject.is_live)
        self.immediate = immediate
        self._selected: str | None = None
        self._shown: tuple[Any, ...] = (None,)
        self._event = threading.local()
        self._session = Session(subject, self._publish)
        self._session.chosen_hardware, self._session.limit = settings
        with contextlib.suppress(*UNREACHABLE):
            self._session.sync(_PATIENCE / 4)
        self._poller.start()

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
        """Why the draft can't be applied, or None. It waits for the model's trace."""
        self._session.await_review()
        return str(error) if (error := self._session.error) else None

    @property
    def placements(self) -> dict[str, Any]:
        """Where the draft puts every parameter, pinned or inferred."""
        self._catch_up()
        with self._session.lock:
            self._session.await_review()
            error, after = self._session.error, self._session.after
        if error or after is None:
            raise error or PlanError("The job has not started yet.")
        return {name: placement.spec for name, placement in after.placements.items()}

    def place(self, name: str, placement: Any) -> None:
        """Pin a parameter, a glob, a module's parameters or an activation. None unpins it."""

        def change(draft: PlanDraft) -> PlanDraft:
            names, modules = self._session.model.names, self._session.model.modules
            key = f"{name}.*" if name and name not in names and name in modules else name
            if placement is not None:
                return draft.pinned({key: placement}, names)
            if matched := matching(key, names):
                return draft.unpinned([names[alias].name for alias in matched], names)
            if key in draft.place or split_edge(key)[1]:
                return draft.entry("place", key, None)
            raise PlanError(f"There is nothing to unpin: {key!r} matches no parameter.")

        self._edit(change)

    def run(self, name: str, device: str | None) -> None:
        """Have a submodule live and compute on ``device``. None brings it back to the trainers."""
        self._edit(lambda draft: draft.entry("run", name, device))

    def recompute(self, name: str, on: bool = True) -> None:
        """Have backward compute a submodule's activations again, or stop that. Globs work too."""
        with blame("recompute"):
            keys = read_names(name)
        self._edit(lambda draft: draft.recomputing(keys, on, self._session.model.modules))

    def set_mesh(self, mesh: Mapping[str, int], data: str | Sequence[str] | None = None) -> None:
        """Change the mesh, and the axes that split the batch."""
        named = data if data is None or isinstance(data, str) else tuple(data)
        self._edit(lambda draft: draft.set(mesh=dict(mesh), data=named))

    def set_stages(self, stages: str | Sequence[str] | None) -> None:
        """Name the modules at which stages 1, 2, … begin. The mesh's axis ``"pp"`` follows."""
        with blame("stages"):
            cuts = read_cuts(stages)
        self._edit(lambda draft: draft.staged(cuts, self._session.trainers()))

    def cut(self, stage: int, name: str) -> None:
        """Have a stage, from 1 on, begin at the module ``name``."""

        def change(draft: PlanDraft) -> PlanDraft:
            cuts = list(draft.arguments["stages"])
            if not cuts:
                raise PlanError("The draft has no stages. Call balance(2) or set_stages first.")
            if stage not in range(1, len(cuts) + 1):
                raise PlanError(f"Cuts begin stages 1 to {len(cuts)}, not {stage!r}.", "stages")
            with blame("stages"):
                (cuts[stage - 1],) = read_cuts([name])
            return draft.staged(cuts, self._session.trainers())

        self._edit(change)

    def balance(self, stages: int | None = None) -> None:
        """Cut the model into stages of equal predicted time. 1 ends the pipeline."""
        self._catch_up()
        proposals.balance(stages, self._session)
        self._edited()

    def configure(self, options: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Set options of `nbdist.Plan`, such as ``ps_mode="async"`` or ``param_dtype="bf16"``."""
        changes = {**(options or {}), **named}
        if unknown := changes.keys() - set(OPTIONS):
            raise TypeError(f"There is no option {min(unknown)}. They are {', '.join(OPTIONS)}.")
        for name in changes.keys() & {"param_dtype", "reduce_dtype", "recompute"}:
            changes[name] = getattr(Plan(**{name: changes[name]}), name)
        if "stages" in changes:
            with blame("stages"):
                changes["stages"] = read_cuts(changes["stages"])
        self._edit(lambda draft: draft.set(**changes))

    def set_servers(self, count: int) -> None:
        """Explore a bare model with another number of servers."""
        self._session.imagine_servers(count)

    def set_hardware(self, hardware: Any) -> None:
        """Estimate on a `Hardware`, or on a preset such as ``"h100"``. None is the default."""
        self._session.chosen_hardware = _hardware(hardware)
        self._catch_up()
        self._session.reconsider()

    def set_memory(self, memory: str | int | None) -> None:
        """Set the limit for each device, such as ``"2GiB"``. None takes the GPU's own memory."""
        limit = _limit(memory)
        with self._session.lock:
            self._session.limit, self._session.notice = limit, None
            self._publish()

    def preset(self, name: str) -> None:
        """Draft "data_parallel", "zero3", "tensor_parallel", "two_d", "pipeline" or "servers"."""
        self._catch_up()
        proposals.preset(name, self._session)
        self._edited()

    def suggest(self, memory: str | int | None = None) -> None:
        """Draft what `nbdist.autoplan` finds around your own pins. ``memory`` calls `set_memory`.

        What a preset or an earlier suggestion has pinned is not kept.
        """
        self._catch_up()
        if memory:
            self.set_memory(memory)
        proposals.search(self._session)
        self._edited()

    def load(self, source: Plan | str | os.PathLike[str]) -> None:
        """Draft a plan, or the one in a JSON file."""
        plan = source if isinstance(source, Plan) else Plan.load(source)
        self._edit(lambda draft: draft.crediting(plan, draft).but(plan.to_dict()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the draft to a JSON file."""
        self.plan.save(path)

    def select(self, name: str | None) -> None:
        """Show a parameter's tiles, or a module's controls."""
        with self._session.lock:
            self._selected = name
            self._publish()

    def apply(self, timeout: float | None = 60) -> None:
        """Put the draft in force at the next step boundary, and return once it is.

        An invalid draft raises `PlanError`, and changes nothing. If the plan has been changed
        elsewhere meanwhile, the draft's edits go on top of that change.
        """
        self._catch_up()
        self._apply(timeout)

    def discard(self) -> None:
        """Go back to the plan in force."""
        self._catch_up()
        self._session.discard()

    def undo(self) -> None:
        """Take back the last edit or, with none, put the previous plan back in force."""
        self._catch_up()
        if self._session.undo():
            self._apply(undoing=True)

    def figure(self) -> Figure:
        """The table of placements and the memory bars, as a matplotlib figure."""
        self._session.await_review()
        return self._draw()

    def close(self) -> None:
        """Stop following the job, and leave a picture in the editor's place."""
        if not self._closed.is_set():
            self._session.await_review(through_tracing=False)
        super().close()
        self._session.close()

    @property
    def _click(self) -> dict[str, Any] | None:
        """The front end's message that this thread is handling."""
        return getattr(self._event, "message", None)

    def _catch_up(self) -> None:
        """Code edits the latest plan in force. A click edits the one that was shown."""
        if self._click is None:
            self._session.sync(_PATIENCE)
        self._session.job()

    def _edit(self, change: Callable[[PlanDraft], PlanDraft]) -> None:
        self._catch_up()
        self._session.edit(change)
        self._edited()

    def _edited(self) -> None:
        session = self._session
        if self.immediate:
            session.await_review(through_tracing=not session.subject.is_live)
            if session.dirty and not session.error:
                self._apply()

    def _apply(self, timeout: float | None = 60, undoing: bool = False) -> None:
        if not (self._session.dirty or self._session.pending):
            return
        submitted = self._session.submit((self._click or {}).get("job"))

        def quietly() -> None:
            with contextlib.suppress(*UNREACHABLE):  # the session shows it
                self._session.apply(submitted, timeout, undoing)

        if self._click is None:
            self._session.apply(submitted, timeout, undoing)
        else:
            threading.Thread(target=quietly, name="nbdist-apply", daemon=True).start()

    def _handle(self, event: Callable[[], None], message: dict[str, Any]) -> None:
        self._event.message = message
        try:
            event()
        except Exception as error:  # A widget's traceback would go to the log, unseen.
            expected = isinstance(error, (*UNREACHABLE, ValueError))
            with self._session.lock:
                self._session.notice = (
                    str(error) if expected else f"{type(error).__name__}: {error}"
                )
                self._publish()
        finally:
            self._event.message = None

    def _poll(self) -> float:
        with contextlib.suppress(*UNREACHABLE):
            self._session.sync()
        return 0.0

    def _draw(self) -> Figure:
        with self._session.lock:
            shown = self.tree, self.state, self.status
        return picture.draw(*shown)

    def _pictured(self) -> tuple[Any, bool]:
        drawn = "rows", "summary", "mesh", "stated", "bands", "dirty", "error"
        state = self.state
        return (self.status["text"], *map(state.get, drawn)), False

    def _publish(self) -> None:
        session = self._session
        now = (
            session.model, session.draft, session.before, session.after, session.error,
            self._selected, session.notice, session.reviewed, session.tracing, session.undoes,
            session.servers, session.limit, session.unpredicted,
        )  # fmt: skip
        if session.info and any(a is not b for a, b in zip(now, self._shown, strict=False)):
            if session.model is not self._shown[0]:
                self.tree = view.outline(session.model.root)
            self.state = view.View(session).state(self._selected) | {"notice": session.notice}
            self._shown = now
        self.status = view.status(session)

    # The rest are events that only the front end sends.

    def _choose(self, id: str, choice: Any) -> None:
        def change(draft: PlanDraft) -> PlanDraft:
            model = self._session.model
            row, self._selected = model.rows[id], id
            if choice is None:
                return draft.unpinned([param.name for param in row.params], model.names)
            return draft.pinned(pins.entries(row, choice, model.names), model.names)

        self._edit(change)

    def _type(self, name: str, text: str, is_row: bool) -> None:
        (self._choose if is_row else self.place)(name, pins.parse(text))

    def _remove(self, field: str, key: str) -> None:
        if field == "recompute":
            self.recompute(key, False)
        else:
            self._edit(lambda draft: draft.entry(field, key, None))

    def _recompute_row(self, id: str, on: bool) -> None:
        model = self._session.model
        keys = pins.recompute_keys(model.rows[id], model.modules)
        self._edit(lambda draft: draft.recomputing(keys, on, model.modules))

    def _set_module(self, id: str, what: str, text: str) -> None:
        """``what`` is "run", "input" or "output"."""
        model = self._session.model
        row = model.rows[id]
        field, suffix = ("run", "") if what == "run" else ("place", f":{what}")

        def change(draft: PlanDraft) -> PlanDraft:
            for key in row.glob, *row.paths:
                draft = draft.entry(field, key + suffix, None)
            for key in pins.module_keys(row, dict.fromkeys(model.modules)):
                draft = draft.entry(field, key + suffix, pins.parse(text))
            return draft

        self._edit(change)

    def _set_axis(self, axis: str | None, what: str, value: Any) -> None:
        """``what`` is "add", "size", "name" (None removes the axis) or "data"."""
        session = self._session

        def change(draft: PlanDraft) -> PlanDraft:
            live, trainers = session.subject.is_live, session.trainers()
            if axis is None:
                return draft.with_axis(trainers)
            if what == "size":
                return draft.resized(axis, value, trainers, refit=live)
            if what == "name":
                return draft.renamed(axis, value, trainers)
            mesh, data = draft.mesh(trainers), draft.data(trainers)
            return draft.with_mesh(mesh, [a for a in mesh if (value if a == axis else a in data)])

        self._edit(change)

    def _upload(self, filename: str, content: bytes = b"") -> None:
        try:
            self.load(Plan.from_json(content))
        except PlanError as error:
            raise PlanError(f"{filename}: {error}") from None


def _hardware(given: Any) -> Any:
    if given is None:
        return None
    from nbdist.planner import Hardware  # it imports torch

    return Hardware.named(given)


def _limit(given: str | int | None) -> int | None:
    if not given:
        return None
    from nbdist.planner.searching import read_size  # it imports torch

    return read_size(given)
