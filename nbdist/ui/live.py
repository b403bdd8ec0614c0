"""What both widgets share: the front end's source, a polling thread, and a saved picture."""

import base64
import io
import re
import threading
import time
from functools import cache
from importlib.resources import files
from typing import Any, ClassVar

import anywidget
import ipywidgets
import traitlets
from IPython.display import DisplayHandle, display
from matplotlib.figure import Figure

from nbdist.cluster import Cluster, ClusterError, current
from nbdist.plan import PlanError

_WIDGET = "application/vnd.jupyter.widget-view+json"
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)
_INTERVAL = 1.0
_REST_PER_WORK = 100
"""Polling rests this many times as long as it computes, so it takes about 1% of a core."""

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
    """Polls while it is open, and leaves a picture of itself in the saved notebook."""

    state = traitlets.Dict().tag(sync=True)
    EVENTS: ClassVar[frozenset[str]] = frozenset()
    """The methods that the front end may call."""

    def __init__(self) -> None:
        self._closed = threading.Event()
        self._views: set[str] | None = None
        self._pictures: list[DisplayHandle] = []
        self._blank: ipywidgets.Box | None = None
        self._drawing = threading.Lock()
        self._poller = threading.Thread(target=self._keep_polling, name="nbdist-ui", daemon=True)
        super().__init__()
        self.on_msg(self._receive)

    def figure(self) -> Figure:
        """The picture that stands in for the widget where widgets don't run."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop polling, and leave the picture in the widget's place."""
        if not self._closed.is_set():
            self._closed.set()
            if self._blank is not None:
                self._blank.close()
                self._blank = None
            self._update_pictures()
        super().close()

    def __del__(self) -> None:
        self._pictures = []  # the notebook may be going away too
        super().__del__()

    def _poll(self) -> None:
        raise NotImplementedError

    def _keep_polling(self) -> None:
        rest = _INTERVAL
        while not self._closed.wait(rest):
            if self._views is None or self._views:
                started = time.thread_time()
                self._poll()
                rest = min(10.0, max(_INTERVAL, _REST_PER_WORK * (time.thread_time() - started)))

    def _receive(self, _: Any, message: dict[str, Any], buffers: list[Any]) -> None:
        event, args = message.get("event"), message.get("args", [])
        self.send({"heard": message.get("id"), "event": event})
        if event == "shown":
            self._views = {*(self._views or ()), *args}
        elif event == "removed":
            self._views = (self._views or set()) - set(args)
        elif event in self.EVENTS:
            self._handle(str(event), [*args, *map(bytes, buffers)])
        self.send({"done": True})

    def _handle(self, event: str, args: list[Any]) -> None:
        getattr(self, event)(*args)

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        data, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        return data | {"image/png": self._png()}, metadata

    def _ipython_display_(self) -> None:
        """Show the widget, and below it a picture that is hidden wherever the widget runs.

        The picture is an output of its own, so that updating it does not rebuild the widget.
        """
        if not self._closed.is_set():
            data, metadata = super()._repr_mimebundle_() or ({}, {})
            self._blank = self._blank or ipywidgets.Box(layout={"display": "none"})
            display(data, metadata=metadata, raw=True)
        if handle := display(self._picture(), raw=True, display_id=True):
            self._pictures.append(handle)

    def _picture(self) -> dict[str, Any]:
        bundle: dict[str, Any] = {"image/png": self._png(), "text/plain": repr(self)}
        if self._blank is not None:
            bundle[_WIDGET] = self._blank._repr_mimebundle_()[_WIDGET]
        return bundle

    def _update_pictures(self) -> None:
        if self._pictures:
            picture = self._picture()
            for handle in self._pictures:
                handle.update(picture, raw=True)

    def _png(self) -> str:
        with self._drawing:
            self.figure().savefig(image := io.BytesIO(), format="png", dpi=96, facecolor="white")
        return base64.b64encode(image.getvalue()).decode()
