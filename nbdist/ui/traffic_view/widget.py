"""Polls the workers' meters and logs, and hands the panels their data."""

import threading
import time
from typing import Any

import traitlets
from matplotlib.figure import Figure

from nbdist.cluster import Cluster
from nbdist.traffic import COLOURS, KINDS, Feed, Traffic
from nbdist.ui.live import UNREACHABLE, LiveWidget, asset, module, reachable, reason
from nbdist.ui.traffic_view import panels, picture
from nbdist.worker import watching

_MOST_TENSORS = 200
_MOST_CURVES = 8
_REST_PER_WORK = 100
"""Polling rests this many times as long as it computes, so it takes about 1% of a core."""
_LONGEST_REST = 10.0


class TrafficView(LiveWidget):
    """Live plots of a training run: measured traffic, step time and the curves of ``job.log``.

    A run begins at the latest `nbdist.distribute`, and its plan edits are marked. The filters
    ``kind``, ``tensor`` and ``since_edit`` can also be set as attributes. It polls about once a
    second until it is closed, or its output is cleared.

    Args:
        job: Whose curves to show. The traffic is that of the whole cluster.
        cluster: By default, the one that ``%dist_init`` started.
        kind: One of "parameter", "gradient", "activation", "optimizer" and "other".
        tensor: A tensor's name, a glob, or a part of a name.
        since_edit: Whether the bars and the matrix count only from the latest plan edit.
    """

    _esm = module("traffic.js")
    _css = asset("common.css") + asset("traffic.css")

    kind = traitlets.Enum(["", *KINDS], "").tag(sync=True)
    tensor = traitlets.Unicode("").tag(sync=True)
    since_edit = traitlets.Bool(False).tag(sync=True)
    colours = traitlets.Dict(dict(COLOURS)).tag(sync=True)

    SETTINGS = frozenset({"kind", "tensor", "since_edit"})

    def __init__(
        self,
        job: str | Cluster = "model",
        cluster: Cluster | None = None,
        *,
        kind: str | None = None,
        tensor: str | None = None,
        since_edit: bool = False,
    ) -> None:
        super().__init__(cluster if isinstance(job, str) else job)
        self.kind, self.tensor, self.since_edit = kind or "", tensor or "", since_edit
        self._job = job if isinstance(job, str) else "model"
        self._lock = threading.RLock()
        self._feed = Feed(self._fetch)
        self._clock = panels.StepClock()
        self._traffic = Traffic()
        self._curves: dict[str, panels.Curve] = {}
        self._status = {"tone": "idle", "text": "idle"}
        self._run: str | None = None
        """trainer0's meter takes a new name for each job."""
        self._ended = self._stepped = False
        self._times: dict[str, Any] | None = None
        self.observe(lambda _: self._publish(), ["kind", "tensor", "since_edit"])
        self.refresh()
        self._poller.start()

    def __repr__(self) -> str:
        return f"<TrafficView of {self._job!r}>"

    def refresh(self) -> None:
        """Fetch the latest now, without waiting for the next poll."""
        with self._lock:
            try:
                cluster = reachable(self._cluster)
                activity = "live" if cluster.running else "idle"
                self._traffic = self._feed.poll()
                self._clock.update(self._traffic)
                self._times = panels.times(cluster.recent_profile()) if self._stepped else None
                self._status = {"tone": activity, "text": activity}
            except UNREACHABLE as error:
                self._status = {"tone": "offline", "text": reason(error)}
            self._publish()

    def figure(self) -> Figure:
        """The same panels as a matplotlib figure."""
        return self._draw()

    def close(self) -> None:
        """Stop polling, and leave a picture of the latest figures in the view's place."""
        if not self._closed.is_set():
            self.refresh()
        super().close()

    def _fetch(self, cursors: dict[str, Any]) -> Any:
        """The meters' reports. The curves come with them, so that both are of one run."""
        answers = reachable(self._cluster).ask(watching.latest_run, self._job, cursors, on="*")
        if (run := answers["trainer0"].report.cursor[0]) != self._run:
            self._run, self._clock, self._curves = run, panels.StepClock(), {}
        logs = [answer.logged for answer in answers.values() if answer.logged is not None]
        self._ended = not logs and bool(self._curves)
        self._stepped = answers["trainer0"].step != 0  # or the latest steps are an earlier job's
        if logs:
            self._curves = panels.logged_curves(logs, _MOST_CURVES)
        return [answer.report for answer in answers.values()]

    def _poll(self) -> float:
        started = time.thread_time()
        self.refresh()
        return min(_LONGEST_REST, _REST_PER_WORK * (time.thread_time() - started)) - 1

    def _windows(self) -> tuple[Traffic, Traffic]:
        """What passes the filters, and the part of it that the totals count."""
        traffic = panels.narrow(self._traffic, self.kind, self.tensor)
        return traffic, panels.since_last_edit(traffic) if self.since_edit else traffic

    def _draw(self) -> Figure:
        with self._lock:
            window, state = self._windows()[1], self.state
        return picture.draw(window, state)

    def _pictured(self) -> tuple[Any, bool]:
        state = self.state
        return state, state["status"]["tone"] == "live"

    def _publish(self) -> None:
        with self._lock:
            whole, (traffic, window) = self._traffic, self._windows()
            complete_before = whole.steps.stop - 1
            ended = f"Job {self._job!r} has ended. These are its last curves."
            self.state = {
                "status": self._status,
                **panels.totals(window),
                "timeline": panels.timeline(traffic, complete_before),
                "last_step_bytes": panels.bytes_of_step(traffic, complete_before - 1),
                "ended": ended if self._ended else None,
                "times": self._times,
                "step_time": self._clock.curve(),
                "curves": list(self._curves.items()),
                "marks": [[int(mark.step), mark.text] for mark in whole.marks],
                "tensors": sorted(list(whole.by("tensor"))[:_MOST_TENSORS]),
            }
