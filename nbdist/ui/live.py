"""What both widgets share: the front end's source, a polling thread, and a saved picture."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any, ClassVar

import anywidget
import traitlets
from IPython.display import display
from matplotlib.figure import Figure

from nbdist.cluster import Cluster, ClusterError, current, session
from nbdist.plan import PlanError
from nbdist.ui.saved_picture import SavedPicture, png

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)
_INTERVAL = 1.0
_LEASE = 600.0
"""A closed page never says goodbye. Heartbeats to it end, or an idle kernel would look in use."""

UNREACHABLE = (ClusterError, PlanError, TimeoutError)
"""What asking a cluster about a job can raise."""


def reason(error: Exception) -> str:
    """An error's message, without a worker's traceback."""
    return getattr(error, "message", "") or str(error)


@cache
def asset(name: str) -> str:
    return files("nbdist.ui").joinpath("static", name).read_text(encoding="utf-8")


def module(name: str, included: set[str] | None = None) -> str:
    """An ES module with the sibling modules that it imports written in: a widget gets only one."""
    included = set() if included is None else included
    if name in included:
        return ""
    included.add(name)
    return _IMPORT.sub(lambda match: module(match[1], included), asset(name))


def reachable(cluster: Cluster | None) -> Cluster:
    """The cluster to talk to. Raises `ClusterError`, saying why, if it is stopped or has dead."""
    cluster = cluster or current()
    cluster.wait_until_ready()
    if dead := cluster.dead:
        causes = " ".join(f"{name} {cause.rstrip('.')}." for name, cause in dead.items())
        raise ClusterError(f"{causes} %dist_restart replaces the dead.")
    return cluster


class LiveWidget(anywidget.AnyWidget):
    """Polls while it is open, and leaves a picture of itself in the saved notebook.

    Events may arrive on a subshell's thread while a cell runs, so their methods are thread-safe.
    """

    state = traitlets.Dict().tag(sync=True)
    faults = traitlets.Dict().tag(sync=True)
    """Why the widget's own threads fail, by what each does."""
    failures: Any = traitlets.List().tag(sync=True)
    """The background cells that have failed, and that nobody has asked about."""
    comm_id = traitlets.Unicode().tag(sync=True)

    EVENTS: ClassVar[frozenset[str]] = frozenset()
    """The methods that the front end may call."""
    SETTINGS: ClassVar[frozenset[str]] = frozenset()
    """The traits that the front end may set."""
    SHOWN: ClassVar[tuple[str, ...]] = ("state",)
    """The traits that polling changes."""

    def __init__(self, cluster: Cluster | None, on_cluster: bool = True) -> None:
        self._cluster, self._on_cluster = cluster, on_cluster
        self._closed = threading.Event()
        self._views: set[str] | None = None
        self._leased_until = 0.0
        self._picture = SavedPicture()
        self._reporting = threading.Lock()
        self._poller = threading.Thread(target=self._keep_polling, name="nbdist-ui", daemon=True)
        self._painter = threading.Thread(target=self._keep_painting, name="nbdist-ui", daemon=True)
        super().__init__()
        self.comm_id = self.model_id
        # ipykernel would route each event to the shell that last sent on this comm, which for the
        # polling thread is the main one, and so behind any running cell.
        self.comm._reply_subshell_for = lambda data, subshell: subshell
        self.on_msg(self._receive)

    def close(self) -> None:
        """Stop polling, and leave the picture in the widget's place."""
        if not self._closed.is_set():
            self._closed.set()
            self._paint()
        super().close()

    def __del__(self) -> None:
        """An open widget is only collected as Python exits, which is no time to draw."""

    def _poll(self) -> float:
        """Catch up with the cluster. Returns how many more seconds than usual to rest."""
        raise NotImplementedError

    def _draw(self) -> Figure:
        """The picture that stands in for the widget where widgets don't run."""
        raise NotImplementedError

    def _pictured(self) -> tuple[Any, bool]:
        """What the picture depends on, and whether that keeps changing."""
        raise NotImplementedError

    def _ticks(self) -> Iterator[float]:
        while not self._closed.wait(_INTERVAL):
            if self._views is None or self._views:
                yield time.monotonic()

    def _keep_polling(self) -> None:
        due = 0.0
        for now in self._ticks():
            with self._reported("Updating"):
                self.failures = self._failures()
                if now >= due:
                    due = self._poll() + time.monotonic()
                if now < self._leased_until:
                    self.send({"heartbeat": True})

    def _failures(self) -> list[str]:
        cluster = self._cluster or session.running()
        if not self._on_cluster or cluster is None or cluster.closed or cluster.dead:
            return []  # the status says why
        return [f"{run.summary} %dist_wait shows the traceback." for run in cluster.unseen_failures]

    def _keep_painting(self) -> None:
        """Drawing is slow, so it has its own thread and never holds up polling."""
        earlier = None
        for _ in self._ticks():
            with self._reported("Drawing the picture for the saved notebook"):
                subject, changing = self._pictured()
                # A burst of edits is drawn once, when it has paused.
                if (changing or subject == earlier) and self._picture.is_due(subject, changing):
                    self._paint()
                earlier = subject

    def _paint(self) -> None:
        if self._picture.update(self._pictured()[0], self._draw):
            self.send({"picture": self._picture.bundle})

    @contextmanager
    def _reported(self, doing: str) -> Iterator[None]:
        """Show a thread's exception in the widget, which would otherwise just freeze."""
        fault = {}
        try:
            yield
        except Exception as error:
            fault[doing] = f"{doing} failed. {type(error).__name__}: {error}"
        with self._reporting:
            if not self._closed.is_set():
                self.faults = {k: v for k, v in self.faults.items() if k != doing} | fault

    def _receive(self, _: Any, message: dict[str, Any], buffers: list[Any]) -> None:
        event, args = message.get("event"), message.get("args", [])
        self.send({"heard": message.get("id"), "event": event})
        try:
            self._leased_until = time.monotonic() + _LEASE
            if event == "shown":
                self._views = {*(self._views or ()), *args}
                self._resend()
            elif event == "removed":
                self._views = (self._views or set()) - set(args)
            elif event == "set" and args[0] in self.SETTINGS:
                setattr(self, *args)
            elif event in self.EVENTS:
                method = getattr(self, str(event))
                self._handle(lambda: method(*args, *map(bytes, buffers)), message)
        finally:
            self.send({"done": True})

    def _resend(self) -> None:
        """A page misses whatever is sent while it loads."""
        names, sent = [*self.SHOWN, "faults", "failures"], None
        while (now := [getattr(self, name) for name in names]) != sent:
            self.send_state(names)  # and again, should it have overtaken a newer state
            sent = now
        if self._picture.bundle:
            self.send({"picture": self._picture.bundle})

    def _handle(self, event: Callable[[], None], message: dict[str, Any]) -> None:
        event()

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        data: dict[str, Any] = {}
        metadata: dict[str, Any] = {}
        if not self._closed.is_set():
            data, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        return data | {"image/png": png(self._draw())}, metadata

    def _ipython_display_(self) -> None:
        """Show the widget, and below it a picture that is hidden wherever the widget runs.

        The picture is an output of its own, so that updating it does not rebuild the widget.
        """
        running = not self._closed.is_set()
        if running:
            data, metadata = super()._repr_mimebundle_() or ({}, {})
            display(data, metadata=metadata, raw=True)
            self._leased_until = time.monotonic() + _LEASE  # a busy kernel hears no view
        self._picture.show(self.comm_id, repr(self), self._pictured()[0], self._draw, running)
        if running and self._painter.ident is None:
            self._painter.start()
