"""The editor as a figure, for readers of a saved notebook."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nbdist.traffic import COLOURS

_MOST_ROWS = 16
_COLUMNS = (
    ("Parameter", 0.0),
    ("Shape", 0.36),
    ("Size", 0.52),
    ("Placement", 0.65),
    ("Per step", 0.88),
)
_GREY = "#666666"


def draw(tree: dict[str, Any], state: dict[str, Any], status: dict[str, str]) -> Figure:
    rows = list(islice(_leaves(tree), _MOST_ROWS + 1)) if "rows" in state else []
    lines = max(len(rows) + 1, 1.7 * len(state.get("devices", ())) + 2)
    figure = Figure(figsize=(9.4, 0.8 + 0.25 * lines))
    title = f"Placement of {state.get('name', 'the job')}: {status['text']}"
    title += ", with edits that are not applied" * bool(state.get("dirty"))
    figure.text(
        0.01, 1 - 0.25 / figure.get_figheight(), title, size=11, parse_math=False, wrap=True
    )
    height = 1 - 0.55 / figure.get_figheight()
    if rows:
        _table(figure.add_axes((0.01, 0, 0.72, height)), rows, state["rows"], lines)
        _memory(figure.add_axes((0.76, 0, 0.23, height)), state["devices"], lines)
    return figure


def _leaves(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for child in node.get("children", ()):
        yield from _leaves(child) if "children" in child else [child]


def _write(ax: Axes, x: float, y: float, text: str, most: int = 36, **style: Any) -> None:
    text = text if len(text) <= most else f"…{text[1 - most :]}"
    ax.text(x, y, text, size=9, va="center", parse_math=False, **style)


def _table(ax: Axes, rows: list[dict[str, Any]], cells: dict[str, Any], lines: float) -> None:
    ax.set(xlim=(0, 1), ylim=(lines, -0.5))
    ax.set_axis_off()
    for heading, x in _COLUMNS:
        _write(ax, x, 0, heading, color=_GREY)
    ax.axhline(0.5, color="#cccccc", linewidth=0.8)
    for line, row in enumerate(rows, 1):
        if line > _MOST_ROWS:
            _write(ax, 0, line, "and more", color=_GREY)
            break
        cell = cells[row["id"]]
        texts = row["id"], row["shape"], row["size"], cell["text"], cell.get("traffic", "")
        for (heading, x), text, most in zip(_COLUMNS, texts, (34, 14, 12, 20, 12), strict=True):
            pinned = {"weight": "bold", "color": COLOURS["parameter"]}
            style = pinned if cell["origin"] == "pinned" else {"style": "italic", "color": _GREY}
            _write(ax, x, line, text, most, **(style if heading == "Placement" else {}))


def _memory(ax: Axes, devices: list[dict[str, Any]], lines: float) -> None:
    ax.set(xlim=(0, 1), ylim=(lines, -0.5))
    ax.set_axis_off()
    if not devices[0]["total"]:
        return
    _write(ax, 0, 0, "Memory, predicted", color=_GREY)
    ax.axhline(0.5, color="#cccccc", linewidth=0.8)
    for index, device in enumerate(devices):
        line, left = 1 + 1.7 * index, 0.0
        _write(ax, 0, line, device["device"])
        _write(ax, 1, line, device["total"], ha="right")
        for kind, share, _ in device["bars"]:
            ax.barh(line + 0.7, share, 0.45, left, color=COLOURS[kind], label=kind * (index == 0))
            left += share
    ax.legend(
        loc="lower left", ncols=3, frameon=False, fontsize=7, handlelength=0.8, handletextpad=0.3,
        columnspacing=0.7, borderaxespad=0, borderpad=0.2,
    )  # fmt: skip
