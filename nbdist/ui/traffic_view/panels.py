"""Measured traffic and logged curves, as the plain data that the panels draw."""

from collections.abc import Sequence
from dataclasses import replace
from math import isfinite
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nbdist.traffic import Traffic
from nbdist.traffic.table import Table

POINTS = 240
_STEADY = ["forward", "backward", "update"]
_MOST_SAMPLES = 4096

Curve = dict[str, list[Any]]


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


def thin(steps: Sequence[int], values: Any) -> Curve:
    """At most `POINTS` points. A value that is not finite leaves a gap."""
    width = max(1, -(-len(steps) // POINTS))
    starts = range(0, len(steps), width)
    values = np.asarray(values, float)
    with np.errstate(invalid="ignore"):
        means = [values[i : i + width].mean() for i in starts] if width > 1 else values
    return {
        "x": [int(steps[min(i + width // 2, len(steps) - 1)]) for i in starts],
        "y": [float(value) if isfinite(value) else None for value in means],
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


def _steady(traffic: Traffic) -> Traffic:
    """Bare collectives have no phase, so "other" counts wherever no phase is known."""
    phased = traffic.select(phase=_STEADY)
    return phased if len(phased.table.rows) else traffic.select(phase="other")


def _with(traffic: Traffic, rows: np.ndarray) -> Traffic:
    return replace(traffic, table=Table(traffic.table.words, rows))


def _first_of_each_step(rows: np.ndarray) -> np.ndarray:
    rows = rows[np.argsort(rows["time"], kind="stable")]
    return rows[np.diff(rows["step"], prepend=-1) != 0]
