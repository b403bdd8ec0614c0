"""The traffic view as a figure, for readers of a saved notebook."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nbdist.traffic import COLOURS, Traffic, drawing, format_bytes

_COLUMNS = 3
_FAULT = "#d5281e"


def draw(window: Traffic, state: dict[str, Any]) -> Figure:
    """Every panel of the view. ``window`` is what its totals count."""
    curves = [*state["curves"], ("median step (ms)", state["step_time"])]
    lines = -(-(len(curves) + 1) // _COLUMNS)
    times = state["times"]
    heights = [3.0, *([1.0 + 0.22 * min(len(times["rows"]), 16)] if times else []), 2.2 * lines]
    figure = Figure(figsize=(10, sum(heights) + 0.3), layout="constrained")
    status = state["status"]
    when = "while training ran" if status["tone"] == "live" else status["text"]
    title = f"Traffic: {format_bytes(state['total'])} {state['scope']}; {when}"
    figure.suptitle(title, x=0.01, ha="left", size=11, parse_math=False, wrap=True)
    grid = figure.add_gridspec(len(heights), 1, height_ratios=heights)
    parts = [figure.add_subfigure(grid[index]) for index in range(len(heights))]

    bars, matrix = parts[0].subplots(1, 2, width_ratios=(3, 2))
    window.plot(bars)
    window.matrix(matrix)
    if times:
        _times(parts[1].subplots(), times)
    columns = -(-(len(curves) + 1) // lines)
    charts = [parts[-1].add_subplot(lines, columns, i + 1) for i in range(len(curves) + 1)]
    for ax, (name, curve) in zip(charts, curves, strict=False):
        _curve(ax, name, curve)
    _timeline(charts[-1], state)
    for ax in charts:
        if not any(np.size(line.get_xydata()) for line in ax.lines):
            drawing.say(ax, "Nothing yet.")
            continue
        ax.set_xlabel("step; dashed lines are plan edits" if state["marks"] else "step", size=9)
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        ax.tick_params(labelsize=9)
        ax.spines[["top", "right"]].set_visible(False)
        for step, _ in state["marks"]:
            ax.axvline(step, color="grey", linestyle="--", linewidth=0.8)
    return figure


def _title(ax: Axes, name: str, now: str | None = None) -> None:
    text = name if now is None else f"{name}, now {now}"
    ax.set_title(text, loc="left", fontsize=10, parse_math=False)


def _curve(ax: Axes, name: str, curve: dict[str, Any]) -> None:
    now = curve["now"]
    _title(ax, name, f"{now:.4g}" if isinstance(now, float) else now)
    ax.plot(curve["x"], curve["y"], color=COLOURS["parameter"], linewidth=1.2)
    for first, last, _ in curve["faults"]:
        ax.axvspan(first, last, color=_FAULT, alpha=0.35)
    for text, first in {text: first for first, _, text in reversed(curve["faults"])}.items():
        ax.text(first, 1, f" {text}", color=_FAULT, va="top", transform=ax.get_xaxis_transform())


def _timeline(ax: Axes, state: dict[str, Any]) -> None:
    now = state["last_step_bytes"]
    _title(ax, "traffic per step", None if now is None else format_bytes(now))
    for kind, curve in state["timeline"].items():
        ax.plot(curve["x"], curve["y"], color=COLOURS[kind], linewidth=1.2)
    ax.update_datalim([(0, 0)], updatex=False)
    drawing.in_bytes(ax.yaxis, grid=False)


def _times(ax: Axes, times: dict[str, Any]) -> None:
    rows, lefts = times["rows"], [0.0] * len(times["rows"])
    for part, colour in times["colours"].items():
        widths = [1e3 * seconds[part] for _, seconds in rows]
        ax.barh(range(len(rows)), widths, 0.7, lefts, color=colour, label=part)
        lefts = [left + width for left, width in zip(lefts, widths, strict=True)]
    drawing.name_ticks(ax.yaxis, [name for name, _ in rows])
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize=9)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8, ncols=2)
    drawing.title(ax, "Where a step's time goes (ms)", [times["verdict"]])
