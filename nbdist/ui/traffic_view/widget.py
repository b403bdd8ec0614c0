"""Polls the workers' meters and logs, and hands the panels their data."""

import threading
from typing import Any

import traitlets
from matplotlib.figure import Figure

from nbdist.cluster import Cluster
from nbdist.traffic import COLOURS, KINDS, Feed, Traffic
from nbdist.ui.live import UNREACHABLE, LiveWidget, asset, module, reachable, reason
from nbdist.ui.traffic_view import panels
from nbdist.worker import requests

_MOST_TENSORS = 200
_MOST_CURVES = 8


class TrafficView(LiveWidget):
    """Live plots of a training run: measured traffic, step time and the curves of ``job.log``.

    Plan edits are marked. The filters ``kind``, ``tensor`` and ``since_edit`` can also be set as
    attributes. It polls about once a second until it is closed, or its output is cleared.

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

    def __init__(
        self,
        job: str | Cluster = "model",
        cluster: Cluster | None = None,
        *,
        kind: str | None = None,
        tensor: str | None = None,
        since_edit: bool = False,
    ) -> None:
        super().__init__()
        self.kind, self.tensor, self.since_edit = kind or "", tensor or "", since_edit
        self._job = job if isinstance(job, str) else "model"
        self._cluster = cluster if isinstance(job, str) else job
        self._lock = threading.RLock()
        self._feed = Feed(self._fetch)
        self._clock = panels.StepClock()
        self._traffic = Traffic()
        self._curves: dict[str, panels.Curve] = {}
        self._status = {"tone": "idle", "text": "idle"}
        self._pictured: Any = None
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
                busy = bool(cluster.running)
                self._traffic = self._feed.poll()
                self._clock.update(self._traffic)
                logs = cluster.logs(self._job) if self._job in cluster.jobs() else None
            except UNREACHABLE as error:
                self._status = {
                    "tone": "offline",
                    "text": reason(error),
                }
            else:
                self._status = {
                    "tone": "live" if busy else "idle",
                    "text": "live" if busy else "idle",
                }
                if logs is not None:
                    shown = list(logs.items())[:_MOST_CURVES]
                    self._curves = {name: panels.thin(*curve) for name, curve in shown}
            self._publish()

    def figure(self) -> Figure:
        """The same panels as a matplotlib figure."""
        with self._lock:
            traffic = panels.narrow(self._traffic, self.kind, self.tensor)
            curves = [
                ("step time (ms), running median", self._clock.curve()),
                *self._curves.items(),
            ][:3]
        figure = Figure(figsize=(10, 6), layout="constrained")
        grid = figure.add_gridspec(2, 1)
        above, below = (figure.add_subfigure(half) for half in (grid[0], grid[1]))
        window = panels.since_last_edit(traffic) if self.since_edit else traffic
        bars, matrix = above.subplots(1, 2, width_ratios=(3, 2))
        window.plot(bars)
        window.matrix(matrix)
        for ax, (name, curve) in zip(
            below.subplots(1, len(curves), squeeze=False)[0], curves, strict=True
        ):
            ax.plot(curve["x"], curve["y"], color=COLOURS["parameter"], linewidth=1.2)
            ax.set_title(name, loc="left", fontsize=10, parse_math=False)
            ax.set_xlabel("step; dashed lines are plan edits" if traffic.marks else "step")
            ax.spines[["top", "right"]].set_visible(False)
            for mark in traffic.marks:
                ax.axvline(mark.step, color="grey", linestyle="--", linewidth=0.8)
        return figure

    def close(self) -> None:
        """Stop polling, and leave a picture of the latest figures in the view's place."""
        if self._poller.is_alive() and not self._closed.is_set():
            self.refresh()
        super().close()

    def _fetch(self, cursors: dict[str, Any]) -> Any:
        return reachable(self._cluster).ask(requests.traffic, cursors, on="*").values()

    def _poll(self) -> None:
        self.refresh()
        # Drawing is slow, so the saved picture waits for the workers to rest.
        latest = self._traffic.steps, self.kind, self.tensor, self.since_edit
        if self._status["tone"] != "live" and latest != self._pictured:
            self._pictured = latest
            self._update_pictures()

    def _publish(self) -> None:
        with self._lock:
            whole = self._traffic
            traffic = panels.narrow(whole, self.kind, self.tensor)
            window = panels.since_last_edit(traffic) if self.since_edit else traffic
            self.state = {
                "status": self._status,
                **panels.totals(window),
                "timeline": panels.timeline(traffic, whole.steps.stop - 1),
                "step_time": self._clock.curve(),
                "curves": list(self._curves.items()),
                "marks": [[int(mark.step), mark.text] for mark in whole.marks],
                "tensors": sorted(list(whole.by("tensor"))[:_MOST_TENSORS]),
            }
