"""The picture of how unevenly tokens are routed to the trainers that hold experts."""

from collections.abc import Iterable, Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure

from nbdist.traffic import drawing
from nbdist.traffic.links import TOKENS
from nbdist.traffic.units import format_bytes

_LABELLED = 24, 8
"""Cells have their figures up to so many layers and trainers."""


def imbalance(
    sizes: Mapping[tuple[str, str], int],
    workers: Iterable[str],
    scope: str,
    predicted: bool,
    ax: Axes | None,
) -> Figure:
    """``sizes`` are the bytes of forward's activations, by tensor and receiver."""
    sent = {(t.removesuffix(TOKENS), dst): n for (t, dst), n in sizes.items() if t.endswith(TOKENS)}
    if not sent:
        message = "No token has travelled to an expert. See nbdist.presets.expert_parallel."
        return drawing.say(drawing.axes(ax, 7, 1.5), message)
    layers = sorted({layer for layer, _ in sent}, key=_in_order)
    trainers = sorted((w for w in workers if w.startswith("trainer")), key=_in_order)
    grid = np.array([[sent.get((layer, one), 0) for one in trainers] for layer in layers])
    ratios = grid / grid.mean(1, keepdims=True)

    ax = drawing.axes(ax, min(5.5 + 0.8 * len(trainers), 12), min(1.9 + 0.42 * len(layers), 12))
    ax.spines[:].set(visible=True, color=drawing.FAINT)
    scale = TwoSlopeNorm(1, 0, max(2, ratios.max()))
    image = ax.imshow(ratios, cmap="coolwarm", norm=scale, aspect="auto", interpolation="nearest")
    few = len(layers) <= _LABELLED[0] and len(trainers) <= _LABELLED[1]
    for (row, column), ratio in np.ndenumerate(ratios) if few else ():
        colour = "white" if abs(scale(ratio) - 0.5) > 0.35 else "black"
        text = f"{ratio:.2f}×\n{format_bytes(int(grid[row, column]))}"
        ax.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    drawing.name_ticks(ax.yaxis, [drawing.shorten(name, 36) for name in layers])
    drawing.name_ticks(ax.xaxis, trainers, rotation=90 * (len(trainers) > _LABELLED[1]))
    ax.figure.colorbar(image, ax=ax, label="times the mean")
    row, column = np.unravel_index(ratios.argmax(), ratios.shape)
    busiest = f"{trainers[column]} in {drawing.shorten(layers[row], 36)}"
    note = f"Busiest: {busiest}, at {ratios.max():.2f} times the mean."
    if predicted:
        note = "An expectation for even routing. The real one depends on the data."
    drawing.title(ax, f"Tokens received for experts ({scope})", [note])
    return drawing.figure_of(ax)


def _in_order(name: str) -> list[tuple[int, str]]:
    """Layer 10 comes after layer 9."""
    return [(len(part), part) for part in name.split(".")]
