"""The pictures of a `Traffic`. Its methods say what each shows."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nbdist.traffic import drawing
from nbdist.traffic.links import KINDS, PHASES
from nbdist.traffic.traffic import Traffic
from nbdist.traffic.units import COLOURS, format_bytes

# Up to this many devices have a labelled bar each.
_FEW = 16
_NAMED_MARKS = 4
# No kind has this hue, and the least is still darker than an empty cell.
_SHADES = LinearSegmentedColormap.from_list("bytes", ["#dcdaeb", "#3f007d"])


def _nothing(traffic: Traffic, ax: Axes | None) -> Figure:
    if traffic.predicted:
        message = "This plan moves no bytes."
    elif len(traffic.workers) == 1:
        message = "Nothing has moved: a single worker has nobody to send to."
    else:
        message = (
            "No traffic has been recorded, or none passes the filters.\n"
            "Run a training step on the workers, then call traffic() again."
        )
    return drawing.say(drawing.axes(ax, 7, 1.5), message)


def _notes(traffic: Traffic) -> list[str]:
    notes = ["NCCL picks its own routes: its pairs are modelled as a ring."] * traffic.modelled
    if traffic.estimated:
        names = drawing.shorten(", ".join(sorted(traffic.estimated)), 50)
        notes.append(f"Estimated from the example, as it depends on the data: {names}")
    return notes


def _names(devices: Sequence[str]) -> list[str]:
    """Without "/cpu", if all devices are one."""
    plain = all(device.endswith("/cpu") for device in devices)
    return [device.removesuffix("/cpu") if plain else device for device in devices]


def _layers(traffic: Traffic, end: str, devices: Sequence[str]) -> dict[str, np.ndarray]:
    place = {device: i for i, device in enumerate(devices)}
    layers = {kind: np.zeros(len(devices)) for kind in traffic.kinds}
    for (worker, device, kind), size in traffic.by(end, f"{end}_device", "kind").items():
        layers[kind][place[f"{worker}/{device}"]] = size
    return layers


def _sum(layers: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    return sum(layers.values(), np.zeros(count))


def _height(count: int) -> float:
    return 1.5 + 0.36 * count if count <= _FEW else 4.4


def _both_ways(
    ax: Axes,
    devices: Sequence[str],
    sent: Mapping[str, np.ndarray],
    received: Mapping[str, np.ndarray],
    most: float,
    room: float,
) -> None:
    """Bars on either side of zero. ``room`` widens the axis, for the labels at their ends."""
    count = len(devices)
    across = count <= _FEW
    drawing.stack(ax, sent, across)
    drawing.stack(ax, {kind: -sizes for kind, sizes in received.items()}, across)
    if across:
        drawing.label_ends(ax, _sum(sent, count))
        drawing.label_ends(ax, -_sum(received, count))
        ax.set(xlim=(-most * room, most * room), ylim=(count - 0.4, -0.6))
        ax.set_xlabel("← received          sent →      ")
        ax.axvline(0, color="black", linewidth=0.8)
        drawing.name_ticks(ax.yaxis, _names(devices))
    else:
        ax.set(ylim=(-most * 1.05, most * 1.05), xlim=(-0.7, count - 0.3))
        ax.set_ylabel("← received          sent →      ")
        ax.axhline(0, color="black", linewidth=0.8)
        drawing.name_ticks(ax.xaxis, _names(devices), rotation=90)
    drawing.in_bytes(ax.xaxis if across else ax.yaxis)


def per_device(traffic: Traffic, ax: Axes | None) -> Figure:
    if not traffic.total():
        return _nothing(traffic, ax)
    devices = traffic.devices
    ax = drawing.axes(ax, 8, _height(len(devices)))
    sent, received = _layers(traffic, "src", devices), _layers(traffic, "dst", devices)
    most = max(_sum(layers, len(devices)).max() for layers in (sent, received))
    _both_ways(ax, devices, sent, received, most, 1.45)
    drawing.title(ax, f"Traffic per device ({traffic.scope})", _notes(traffic))
    drawing.legend(ax, traffic.kinds)
    return drawing.figure_of(ax)


def compare(
    sides: Sequence[Traffic], labels: Sequence[str] | None, ax: Axes | Sequence[Axes] | None
) -> Figure:
    sides = [side.select(phase=[one for one in PHASES if one != "move"]) for side in sides]
    if not any(side.total() for side in sides):
        return _nothing(sides[0], ax if ax is None or isinstance(ax, Axes) else ax[0])
    devices = list(dict.fromkeys(device for side in sides for device in side.devices))
    panels = _panels(ax, len(sides), _height(len(devices)) + 0.3)
    means = [
        [
            {kind: sizes / _step_count(side) for kind, sizes in _layers(side, end, devices).items()}
            for end in ("src", "dst")
        ]
        for side in sides
    ]
    most = max(_sum(layers, len(devices)).max() for pair in means for layers in pair)
    for i, (side, panel, (sent, received)) in enumerate(zip(sides, panels, means, strict=True)):
        _both_ways(drawing.axes(panel, 0, 0), devices, sent, received, most, 1.55)
        total = f"{format_bytes(_sum(sent, len(devices)).sum())} a step"
        heading = total if labels is None else f"{labels[i]}: {total}"
        drawing.title(panel, heading, [side.scope, *_notes(side)])
        if i:
            panel.tick_params(labelleft=False)
            panel.set_ylabel("")
    drawing.legend(panels[-1], [k for k in KINDS if any(k in side.kinds for side in sides)])
    return drawing.figure_of(panels[0])


def _panels(ax: Axes | Sequence[Axes] | None, count: int, height: float) -> list[Axes]:
    if ax is None:
        figure = drawing.new_figure(2 + 4 * count, height)
        return list(figure.subplots(1, count, squeeze=False)[0])
    if isinstance(ax, Axes):
        ax.set_axis_off()
        return [ax.inset_axes((i / count, 0, 0.94 / count, 1)) for i in range(count)]
    if len(ax) != count:
        raise ValueError(f"There are {count} sides to compare, and {len(ax)} axes.")
    return list(ax)


def _step_count(traffic: Traffic) -> int:
    """Steps without traffic count too, as between the pushes of geo mode."""
    return max(1, len(traffic.steps))


def matrix(traffic: Traffic, ax: Axes | None) -> Figure:
    if not traffic.total():
        return _nothing(traffic, ax)
    devices = traffic.devices
    count, place = len(devices), {device: i for i, device in enumerate(devices)}
    grid = np.zeros((count, count))
    for (src, start, dst, end), size in traffic.by(
        "src", "src_device", "dst", "dst_device"
    ).items():
        grid[place[f"{src}/{start}"], place[f"{dst}/{end}"]] = size
    side = min(3 + 0.42 * count, 7)
    ax = drawing.axes(ax, side + 2, side)
    ax.spines[:].set(visible=True, color=drawing.FAINT)
    image: ScalarMappable
    if count <= 128:
        shown = np.ma.masked_equal(grid, 0)
        image = ax.imshow(shown, cmap=_SHADES, vmin=0, aspect="auto", interpolation="nearest")
    else:  # a cell would be smaller than a pixel
        rows, columns = np.nonzero(grid)
        image = ax.scatter(columns, rows, 2, grid[rows, columns], cmap=_SHADES, vmin=0, lw=0)
        ax.set(xlim=(-0.5, count - 0.5), ylim=(count - 0.5, -0.5))
    for row, column in np.argwhere(grid) if count <= 10 else ():
        size = grid[row, column]
        text = format_bytes(size).replace(" ", "\n" if count > 5 else " ")
        colour = "white" if size > grid.max() * 0.4 else "black"
        ax.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    names = _names(devices)
    drawing.name_ticks(ax.yaxis, names)
    drawing.name_ticks(ax.xaxis, names, rotation=90 if sum(map(len, names)) > 44 else 0)
    ax.set(xlabel="to", ylabel="from")
    drawing.in_bytes(ax.figure.colorbar(image, ax=ax).ax.yaxis, grid=False)
    drawing.title(ax, f"Device to device ({traffic.scope})", _notes(traffic))
    return drawing.figure_of(ax)


def timeline(traffic: Traffic, ax: Axes | None) -> Figure:
    if not traffic.total():
        return _nothing(traffic, ax)
    ax = drawing.axes(ax, 8, 3.4)
    edges, means = traffic.per_step()
    base = np.zeros(len(edges) - 1)
    for kind, sizes in means.items():
        ax.stairs(
            base + sizes, edges - 0.5, baseline=base, fill=True, color=COLOURS[kind], label=kind
        )
        base = base + sizes
    ax.set(xlim=(edges[0] - 0.5, edges[-1] - 0.5), xlabel="step", ylabel="bytes a step")
    ax.set_ylim(0, base.max() * (1.05 + 0.1 * _mark_edits(ax, traffic)))
    ax.xaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    ax.xaxis.set_major_formatter("{x:,.0f}")
    drawing.in_bytes(ax.yaxis)
    notes, rows = _notes(traffic), traffic.table.rows
    if (merged := rows["last_step"] > rows["step"]).any():
        notes.append(
            f"Steps up to {rows['last_step'][merged].max():,} are aggregated, and show means."
        )
    drawing.title(ax, f"Traffic per step ({traffic.scope})", notes)
    drawing.legend(ax, traffic.kinds)
    return drawing.figure_of(ax)


def _mark_edits(ax: Axes, traffic: Traffic) -> int:
    """Draw a line at each edit, and name the latest. Returns how many lines of text that took."""
    steps = traffic.steps
    marks = [mark for mark in traffic.marks if steps.start <= mark.step <= steps.stop]
    for mark in marks:
        ax.axvline(mark.step - 0.5, color="black", linewidth=0.9, linestyle="--")
    for line, mark in enumerate(marks[-_NAMED_MARKS:]):
        late = mark.step - steps.start > len(steps) / 2
        ax.annotate(
            drawing.shorten(mark.text, 40), (mark.step - 0.5, 1),
            (-4 if late else 4, -2 - 11 * line),
            ("data", "axes fraction"), "offset points", ha="right" if late else "left", va="top",
            fontsize=8, parse_math=False, bbox={"color": ax.get_facecolor(), "pad": 1},
        )  # fmt: skip
    return min(len(marks), _NAMED_MARKS)


def heaviest(traffic: Traffic, count: int, ax: Axes | None) -> Figure:
    if count < 1:
        raise ValueError(f"count is {count}; it must be at least 1.")
    if not (total := traffic.total()):
        return _nothing(traffic, ax)
    totals, sizes = traffic.by("tensor"), traffic.by("tensor", "kind")
    names = list(totals)[:count]
    ax = drawing.axes(ax, 8, 1.4 + 0.3 * len(names))
    layers = {k: np.array([sizes.get((name, k), 0) for name in names]) for k in traffic.kinds}
    drawing.stack(ax, layers, across=True)
    drawing.label_ends(ax, ends := _sum(layers, len(names)))
    labels = [drawing.shorten(name or "(unnamed)", 44) for name in names]
    ax.set_yticks(range(len(names)), labels, fontsize=9, parse_math=False)
    ax.set(xlim=(0, ends.max() * 1.2), ylim=(len(names) - 0.4, -0.6))
    drawing.in_bytes(ax.xaxis)
    share = (
        f"These {len(names)} of {len(totals):,} tensors make {ends.sum() / total:.0%} of all bytes."
    )
    notes = [share] * (len(names) < len(totals)) + _notes(traffic)
    drawing.title(ax, f"Heaviest tensors ({traffic.scope})", notes)
    drawing.legend(ax, [kind for kind, layer in layers.items() if layer.any()])
    return drawing.figure_of(ax)


def memory(traffic: Traffic, ax: Axes | None) -> Figure:
    devices = list(traffic.memory)
    if not devices:
        return drawing.say(drawing.axes(ax, 7, 1.5), "No memory use has been recorded.")
    count = len(devices)
    across, ax = count <= _FEW, drawing.axes(ax, 8, _height(count))
    held = {k: np.array([traffic.memory[d].get(k, 0) for d in devices]) for k in (*KINDS, "peak")}
    peaks = held.pop("peak")
    layers = {kind: sizes for kind, sizes in held.items() if sizes.any()}
    ends, extra, notes = _sum(layers, count), [], []
    drawing.stack(ax, layers, across)
    # Beside a small model, the size of the whole process would leave nothing to see.
    if peaks.any() and (peaks.max() < 8 * ends.max() or not ends.any()):
        points = (peaks, np.arange(count)) if across else (np.arange(count), peaks)
        extra = ax.plot(*points, "|" if across else "_", color="black", ms=12 if across else 4)
        extra[0].set_label("peak")
    elif peaks.any():
        notes = [f"The highest peak, {format_bytes(peaks.max())} in all, is off the scale."]
    most = max(ends.max(), peaks.max() if extra else 0, 1)
    if across:
        drawing.label_ends(ax, ends)
        ax.set(xlim=(0, most * 1.2), ylim=(count - 0.4, -0.6))
    else:
        ax.set(ylim=(0, most * 1.05), xlim=(-0.7, count - 0.3))
    drawing.name_ticks(
        ax.yaxis if across else ax.xaxis, _names(devices), rotation=90 * (not across)
    )
    drawing.in_bytes(ax.xaxis if across else ax.yaxis)
    drawing.title(
        ax, f"Memory per device ({'predicted' if traffic.predicted else 'measured'})", notes
    )
    drawing.legend(ax, list(layers), extra)
    return drawing.figure_of(ax)
