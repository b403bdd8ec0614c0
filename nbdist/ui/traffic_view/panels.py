"""Measured traffic and logged curves, as the plain data that the panels draw."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from math import isfinite, isnan
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nbdist.traffic import Traffic
from nbdist.traffic.profile import TIME_COLOURS, Profile
from nbdist.traffic.table import Table
from nbdist.worker.watching import Logged

POINTS = 240
_STEADY = ["forward", "backward", "update"]
_MOST_SAMPLES = 4096

Curve = dict[str, Any]
"""Points "x" and "y". Those from `thin` also have "faults" and "now"."""


class StepClock:
    """When trainer0's steps began. The meter forgets old times, so they are kept here."""

    def __init__(self) -> None:
        self._steps: list[int] = []
        self._times: list[float] = []

    def update(self, traffic: Traffic) -> None:
        rows, words = traffic.table.rows, traffic.table.words
        if "trainer0" not in words:
            return
        first, latest = words.index("trainer0"), self._times[-1] if self._times else 0
        own = (rows["src"] == first) | (rows["dst"] == first)
        rows = _steady(_with(traffic, rows[own & (rows["time"] > latest)])).table.rows
        for row in _first_of_each_step(rows):
            step = int(row["step"])
            if self._steps and step < self._steps[-1] - 1:  # a new job, or an earlier checkpoint
                self._steps, self._times = [], []
            if not self._steps or step > self._steps[-1]:
                self._steps.append(step)
                self._times.append(float(row["time"]))
        if len(self._steps) > _MOST_SAMPLES:
            del self._steps[1:-1:2], self._times[1:-1:2]

    def curve(self) -> Curve:
        """Milliseconds a step: a running median of five, so that one pause does not dwarf it."""
        times = 1e3 * np.diff(self._times) / np.diff(self._steps)
        if len(times) > 2:
            times = np.median(sliding_window_view(np.pad(times, 2, "reflect"), 5), axis=1)
        return thin(self._steps[:-1], times)


def thin(steps: Sequence[int] | np.ndarray, values: Any) -> Curve:
    """At most `POINTS` means. "now" is the last value itself.

    Values that are not finite leave a gap. "faults" has each run of them: its first and last
    steps, and the first's name.
    """
    steps, values = np.asarray(steps, int), np.asarray(values, float)
    if not len(steps):
        return {"x": [], "y": [], "faults": [], "now": None}
    width = -(-len(steps) // POINTS)
    starts = np.arange(0, len(steps), width)
    lengths = np.diff(starts, append=len(steps))
    with np.errstate(invalid="ignore", over="ignore"):
        means = np.add.reduceat(values, starts) / lengths
    faults = []
    for finite, run in groupby(range(len(means)), lambda index: isfinite(means[index])):
        if not finite:
            bins = list(run)
            first = bins[0] * width
            bad = first + np.flatnonzero(~np.isfinite(values[first : (bins[-1] + 1) * width]))
            if len(bad):  # or else only their sum has overflowed
                faults.append([int(steps[bad[0]]), int(steps[bad[-1]]), plain(values[bad[0]])])
    return {
        "x": steps[np.minimum(starts + width // 2, len(steps) - 1)].tolist(),
        "y": [value if isfinite(value) else None for value in means.tolist()],
        "faults": faults,
        "now": plain(values[-1]),
    }


def plain(value: float) -> float | str:
    """For JSON, which has no NaN or inf."""
    return float(value) if isfinite(value) else "NaN" if isnan(value) else str(value)


def logged_curves(trainers: Iterable[Logged], most: int) -> dict[str, Curve]:
    """The first ``most`` metrics, each as the trainers' mean at each step."""
    logs: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for logged in trainers:
        for name, curve in logged.items():
            logs.setdefault(name, []).append(_without_redone(*curve))
    return {name: _mean_curve(logs[name]) for name in list(logs)[:most]}


def _mean_curve(logs: list[tuple[np.ndarray, np.ndarray]]) -> Curve:
    steps, values = map(np.concatenate, zip(*logs, strict=True))
    distinct, place = np.unique(steps, return_inverse=True)
    last = [float(values[-1]) for steps, values in logs if steps[-1] == distinct[-1]]
    curve = thin(distinct, np.bincount(place, values) / np.bincount(place))
    return curve | {"now": plain(sum(last) / len(last))}


def _without_redone(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Loading an earlier checkpoint takes back the steps since."""
    resumed_at = np.append(np.where(np.diff(steps) < 0, steps[1:], np.inf), np.inf)
    kept = steps < np.minimum.accumulate(resumed_at[::-1])[::-1]
    return steps[kept], values[kept]


def times(profile: Profile | None) -> dict[str, Any] | None:
    """Where each trainer's time has gone in the latest steps."""
    if profile is None:
        return None
    return {
        "rows": list(profile.seconds.items()),
        "colours": TIME_COLOURS,
        "steps": profile.steps,
        "verdict": " ".join([profile.verdict, *profile.notes]),
    }


def narrow(traffic: Traffic, kind: str, tensor: str) -> Traffic:
    """Apply the filters. Text that is neither a tensor's name nor a glob is a part of a name."""
    if tensor and tensor not in traffic.table.words and not set(tensor) & set("*?"):
        tensor = f"*{tensor.replace('[', '[[]')}*"
    return traffic.select(kind=kind or None, tensor=tensor or None)


def since_last_edit(traffic: Traffic) -> Traffic:
    rows = traffic.table.rows
    return (
        _with(traffic, rows[rows["step"] >= traffic.marks[-1].step]) if traffic.marks else traffic
    )


def totals(traffic: Traffic) -> dict[str, Any]:
    """Bytes sent and received by each device, by kind, and from each device to each other."""
    devices = traffic.devices
    index = {device: i for i, device in enumerate(devices)}
    sent: list[dict[str, int]] = [{} for _ in devices]
    received: list[dict[str, int]] = [{} for _ in devices]
    matrix = [[0] * len(devices) for _ in devices]
    flows = traffic.by("kind", "src", "src_device", "dst", "dst_device")
    for (kind, src, src_device, dst, dst_device), size in flows.items():
        i, j = index[f"{src}/{src_device}"], index[f"{dst}/{dst_device}"]
        sent[i][kind] = sent[i].get(kind, 0) + size
        received[j][kind] = received[j].get(kind, 0) + size
        matrix[i][j] += size
    return {
        "devices": devices,
        "sent": sent,
        "received": received,
        "matrix": matrix,
        "total": sum(flows.values()),
        "scope": traffic.scope,
        "modelled": traffic.modelled,
    }


def timeline(traffic: Traffic, complete_before: int) -> dict[str, Curve]:
    """Bytes a step of each kind, without the one-off cost of moves, or the step under way."""
    rows = _steady(traffic).table.rows
    done = _with(traffic, rows[rows["step"] < complete_before])
    if not done.steps:
        return {}
    edges, means = done.per_step(POINTS)
    middles = ((edges[:-1] + edges[1:] - 1) // 2).tolist()
    return {kind: {"x": middles, "y": values.round().tolist()} for kind, values in means.items()}


def bytes_of_step(traffic: Traffic, step: int) -> int | None:
    """What `timeline` has for one step, before any thinning. None if there is no such step."""
    rows = _steady(traffic).table.rows
    rows = rows[(rows["step"] <= step) & (step <= rows["last_step"])]
    shares = rows["bytes"] / (rows["last_step"] - rows["step"] + 1)
    return round(shares.sum()) if step >= 0 else None


def _steady(traffic: Traffic) -> Traffic:
    """Bare collectives have no phase, so "other" counts wherever no phase is known."""
    phased = traffic.select(phase=_STEADY)
    return phased if len(phased.table.rows) else traffic.select(phase="other")


def _with(traffic: Traffic, rows: np.ndarray) -> Traffic:
    return replace(traffic, table=Table(traffic.table.words, rows))


def _first_of_each_step(rows: np.ndarray) -> np.ndarray:
    rows = rows[np.argsort(rows["time"], kind="stable")]
    return rows[np.diff(rows["step"], prepend=-1) != 0]
