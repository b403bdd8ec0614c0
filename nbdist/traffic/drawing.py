"""What all of the plots share: figures, stacked bars, axes in bytes, titles and notes."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, Locator, MaxNLocator

from nbdist.traffic.units import COLOURS, format_bytes, unit_for

FAINT = "#777777"
_MOST_LABELS = 32


class NotebookFigure(Figure):
    """Shows once, whether it is a cell's value or is left for the end of the cell."""

    def _repr_mimebundle_(self, **_: Any) -> dict[str, bytes]:
        from matplotlib import pyplot

        pyplot.close(self)
        self.savefig(picture := io.BytesIO(), format="png")
        return {"image/png": picture.getvalue()}


def new_figure(width: float, height: float) -> Figure:
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height), layout="constrained", FigureClass=NotebookFigure)


def axes(ax: Axes | None, width: float, height: float) -> Axes:
    ax = new_figure(width, height).subplots() if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax


def figure_of(ax: Axes) -> Figure:
    return cast(Figure, ax.figure.figure)


def say(ax: Axes, message: str) -> Figure:
    """Show ``message`` in place of a plot."""
    ax.set_axis_off()
    ax.text(0.5, 0.5, message, ha="center", va="center", color=FAINT, transform=ax.transAxes)
    return figure_of(ax)


def title(ax: Axes, text: str, notes: Sequence[str] = ()) -> None:
    ax.set_title(text, loc="left", fontsize=11, pad=8 + 11 * len(notes), parse_math=False)
    ax.annotate(
        "\n".join(notes), (0, 1), (0, 4), "axes fraction", "offset points",
        va="bottom", color=FAINT, fontsize=8, parse_math=False,
    )  # fmt: skip


def legend(ax: Axes, kinds: Sequence[str], extra: Sequence[Any] = ()) -> None:
    handles = [*(Patch(color=COLOURS[kind], label=kind) for kind in kinds), *extra]
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)


def stack(ax: Axes, layers: Mapping[str, np.ndarray], across: bool) -> None:
    """One bar at each of 0, 1, …, stacked by kind. They run sideways if ``across``."""
    base: Any = 0
    for kind, sizes in layers.items():
        places = np.arange(len(sizes))
        style: dict[str, Any] = {"color": COLOURS[kind], "label": kind}
        if across:
            ax.barh(places, sizes, 0.7, left=base, **style)
        elif len(sizes) <= 128:
            ax.bar(places, sizes, 0.8, bottom=base, **style)
        else:
            edges = np.arange(len(sizes) + 1) - 0.5
            ax.stairs(base + sizes, edges, baseline=base, fill=True, linewidth=0, **style)
            # One device is narrower than a pixel here, and the busiest must not vanish.
            ax.vlines(places, base, base + sizes, linewidth=1, color=COLOURS[kind])
        base = base + sizes


def label_ends(ax: Axes, ends: np.ndarray) -> None:
    """Write its size beside the end of each sideways bar."""
    for place, end in enumerate(ends.tolist()):
        if end:
            ax.annotate(
                format_bytes(abs(end)), (end, place), (3 * np.sign(end), 0), "data",
                "offset points", ha="left" if end > 0 else "right", va="center", fontsize=8,
            )  # fmt: skip


def name_ticks(axis: Axis, names: Sequence[str], **style: Any) -> None:
    """Label positions 0, 1, …; of many, only every so many, and the first server."""
    stride = 1 << (-(-len(names) // _MOST_LABELS) - 1).bit_length()
    places = list(range(0, len(names), stride))
    server = next((i for i, name in enumerate(names) if name.startswith("ps")), None)
    if stride > 1 and server is not None:
        places = [i for i in places if i <= server - stride] + [*range(server, len(names), stride)]
    size = 9 if len(names) <= 16 else 7
    axis.set_ticks(places, [names[i] for i in places], fontsize=size, parse_math=False, **style)


class BytesLocator(Locator):
    """Round numbers of the unit that suits the axis."""

    def __call__(self) -> Any:
        assert self.axis is not None
        low, high = self.axis.get_view_interval()
        scale, _ = unit_for(max(abs(low), abs(high)))
        bins = min(6, max(2, self.axis.get_tick_space() * 2 // 3))
        locator = MaxNLocator(bins, steps=[1, 2, 5, 10], integer=scale == 1)
        return np.asarray(locator.tick_values(low / scale, high / scale)) * scale


def in_bytes(axis: Axis, grid: bool = True) -> None:
    def text(value: float, _: object) -> str:
        scale, unit = unit_for(max(map(abs, axis.get_view_interval())))
        return f"{abs(value) / scale:g} {unit}" if value else "0"

    axis.set_major_locator(BytesLocator())
    axis.set_major_formatter(FuncFormatter(text))
    axis.set_tick_params(labelsize=9)
    if grid:
        axis.grid(color=FAINT, alpha=0.2)


def shorten(text: str, length: int) -> str:
    half = length // 2
    return text if len(text) <= length else f"{text[: half - 1]}…{text[-half:]}"
