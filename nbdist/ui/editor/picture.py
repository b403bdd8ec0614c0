"""The editor as a figure, for readers of a saved notebook."""

import textwrap
from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nbdist.plan.errors import listing
from nbdist.traffic import COLOURS

_MOST_ROWS = 200
_HEADINGS = ("Parameter", "Shape", "Size", "Placement", "Per step")
_GREY = "#666666"
_LINE, _LETTER, _GAP, _MARGIN, _MEMORY = 0.24, 0.078, 0.3, 0.1, 2.6
"""Inches, which are also the units of the axes."""

Line = tuple[tuple[str, ...], str]
"""A row's cells, and whether it is pinned, inferred or neither."""


def draw(tree: dict[str, Any], state: dict[str, Any], status: dict[str, str]) -> Figure:
    lines = [(_HEADINGS, ""), *_lines(tree, state)] if "rows" in state else []
    columns = zip(*(cells for cells, _ in lines), strict=True)
    widths = [_GAP + _LETTER * max(map(len, column)) for column in columns]
    left = max(sum(widths), 6.4)
    width = left + _MEMORY + 2 * _MARGIN
    heading = [
        part for text in _heading(state, status) for part in textwrap.wrap(text, int(width * 12))
    ]
    fullest = state.get("fullest")
    bars = 2 + 1.7 * len(state["devices"]) + len(fullest["parts"]) if fullest else 0
    top = _LINE * (len(heading) + 1)
    height = top + _LINE * max(len(lines), bars) + _MARGIN
    figure = Figure(figsize=(width, height))
    ax = figure.add_axes((0, 0, 1, 1), xlim=(-_MARGIN, width - _MARGIN), ylim=(height, 0))
    ax.set_axis_off()
    for index, text in enumerate(heading):
        _write(ax, 0, _LINE * (index + 0.7), text, size=9 if index else 10)
    _table(ax, top, widths, lines)
    if fullest:
        _memory(ax, left, top, state)
    return figure


def _heading(state: dict[str, Any], status: dict[str, str]) -> Iterator[str]:
    title = f"Placement of {state.get('name', 'the job')}: {status['text']}"
    yield title + ", with edits that are not applied" * bool(state.get("dirty"))
    if "rows" not in state:
        return
    mesh = " × ".join(f"{axis['axis']}={axis['size']}" for axis in state["mesh"])
    yield ", ".join([f"Mesh {mesh}", *state["stated"]])
    for stage, band in enumerate(state["bands"]):
        where = f" from {band['cut']}" * bool(stage) + f" on {band['trainers']}" * bool(
            band["trainers"]
        )
        costs = f": predicted {band['time']}, {band['peak']} at its peak" if "time" in band else ""
        yield f"Stage {stage}{where}{costs}"
    figures = [
        f"{figure['label'].lower()} {figure['value']}"
        + (f" ({figure['verdict']})" if "verdict" in figure else "")
        + (f" on {figure['hardware']}" if "hardware" in figure else "")
        for figure in state["summary"]
    ]
    if state["error"]:
        yield f"Invalid: {state['error']['text']}"
    else:
        yield f"Predicted: {', '.join(figures)}" if figures else "There is no prediction yet."


def _lines(tree: dict[str, Any], state: dict[str, Any]) -> Iterator[Line]:
    rows = list(_leaves(tree))
    for row in rows[:_MOST_ROWS]:
        cell = state["rows"][row["id"]]
        stages = [] if cell["text"].startswith("stage") else cell.get("stages", [])
        where = f", stage{'s' * (len(stages) > 1)} {listing(map(str, stages))}" if stages else ""
        texts = row["id"], row["shape"], row["size"], cell["text"] + where, cell.get("traffic", "")
        yield texts, cell["origin"]
    if len(rows) > _MOST_ROWS:
        yield (f"and {len(rows) - _MOST_ROWS:,} more", "", "", "", ""), ""
    for row in state["totals"]:
        yield (row["label"], "", row["size"], "", row["traffic"]), ""


def _leaves(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for child in node.get("children", ()):
        yield from _leaves(child) if "children" in child else [child]


def _write(ax: Axes, x: float, y: float, text: str, size: int = 9, **style: Any) -> None:
    ax.text(x, y, text, size=size, va="center", parse_math=False, **style)


def _rule(ax: Axes, left: float, width: float, y: float) -> None:
    ax.plot([left, left + width], [y + _LINE / 2] * 2, color="#cccccc", linewidth=0.8)


def _table(ax: Axes, top: float, widths: list[float], lines: list[Line]) -> None:
    styles: dict[str, dict[str, Any]] = {
        "pinned": {"weight": "bold", "color": COLOURS["parameter"]},
        "": {"color": _GREY},
    }
    for index, (cells, origin) in enumerate(lines):
        for column, text in enumerate(cells):
            plain = origin and _HEADINGS[column] != "Placement"
            style = {} if plain else styles.get(origin, {"style": "italic", "color": _GREY})
            _write(ax, sum(widths[:column]), top + _LINE * index, text, **style)
    if lines:
        _rule(ax, 0, sum(widths) - _GAP, top)


def _memory(ax: Axes, left: float, top: float, state: dict[str, Any]) -> None:
    _write(ax, left, top, "Peak memory, estimated", color=_GREY)
    _rule(ax, left, _MEMORY, top)
    y = top + _LINE
    for device in state["devices"]:
        _write(ax, left, y, device["device"])
        _write(ax, left + _MEMORY, y, device["total"], ha="right")
        x, middle = left, y + 0.7 * _LINE
        ax.barh(middle, _MEMORY, 0.1, x, color="#f0f0f0")
        for kind, share, _ in device["bars"]:
            ax.barh(middle, share * _MEMORY, 0.1, x, color=COLOURS[kind])
            x += share * _MEMORY
        y += 1.7 * _LINE
    _write(ax, left, y, f"On {state['fullest']['device']}:", color=_GREY)
    for kind, name, size in state["fullest"]["parts"]:
        y += _LINE
        ax.barh(y, 0.1, 0.1, left, color=COLOURS[kind])
        _write(ax, left + 0.15, y, name, size=8)
        _write(ax, left + _MEMORY, y, size, size=8, ha="right")
