"""A placement as a picture: tiles are proportional, and replicas share a tile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from typing import TYPE_CHECKING, Any

from nbdist.plan.devices import Device, Workers
from nbdist.plan.layout import Layout, Ranges
from nbdist.plan.mesh import Mesh
from nbdist.plan.placement import ParamInfo, Placement, Served
from nbdist.plan.plan import Plan
from nbdist.plan.resolution import resolve

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLOURS = ("#9ecae9", "#ffcf8f", "#a5dcc3", "#e9b7d3", "#f3eb9a", "#c3bdea", "#f4b39c", "#cfd6dc")
"""Light enough for black text, in either theme."""

Box = tuple[float, float, float, float]
"""Left, top, width and height, as shares of the whole picture."""


@dataclass(frozen=True)
class Tile:
    """A piece of a tensor, and the workers that each hold a copy of it.

    ``boxes`` draws it: dim 0 runs down and the others, nested, run across. A vector runs across.
    """

    holders: tuple[str, ...]
    ranges: tuple[Ranges, ...]
    boxes: tuple[Box, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in held) for held in self.ranges)

    @property
    def label(self) -> str:
        """The holders, such as ``"trainer0-2,5"``."""
        if len(self.holders) == 1:
            return self.holders[0]
        ranks = [Device.parse(holder).index for holder in self.holders]
        runs = [[r for _, r in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])]
        parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
        return "trainer" + ",".join(parts if len(parts) <= 4 else [*parts[:2], "…", parts[-1]])

    @property
    def slices(self) -> str:
        """The indices held, such as ``"[0:3, 0:8]"``."""
        dims = (" + ".join(f"{a}:{b}" for a, b in held) or "none" for held in self.ranges)
        return f"[{', '.join(dims)}]"


def tiles(shape: Sequence[int], placement: Placement, mesh: Mesh) -> list[Tile]:
    """The distinct pieces of a tensor. An empty shard is a tile without boxes."""
    pieces: list[tuple[tuple[str, ...], tuple[Ranges, ...]]]
    if isinstance(placement, Served):
        rest = tuple(((0, size),) for size in shape[1:])
        pieces = [
            ((block.device.worker,), (((block.start, block.stop),), *rest)[: len(shape)])
            for block in placement.blocks
        ]
    else:
        holders: dict[tuple[Ranges, ...], list[str]] = {}
        for rank in placement.holders(mesh):
            holders.setdefault(placement.ranges(shape, mesh, rank), []).append(f"trainer{rank}")
        pieces = [(tuple(names), ranges) for ranges, names in holders.items()]
    return [Tile(names, ranges, _boxes(shape, ranges)) for names, ranges in pieces]


def _boxes(shape: Sequence[int], ranges: Sequence[Ranges]) -> tuple[Box, ...]:
    boxes = []
    for corner in product(*ranges) if all(shape) else ():
        shares = [(a / size, (b - a) / size) for (a, b), size in zip(corner, shape, strict=True)]
        top, height = shares.pop(0) if len(shape) > 1 else (0.0, 1.0)
        left, width = 0.0, 1.0
        for start, length in shares:
            left, width = left + width * start, width * length
        boxes.append((left, top, width, height))
    return tuple(boxes)


def plot_layout(
    shape: Sequence[int],
    placement: Any,
    mesh: Mesh | Mapping[str, int],
    *,
    ps: int = 0,
    title: str | None = None,
    ax: "Axes | None" = None,
) -> "Figure":
    """Draw which worker holds which part of a tensor.

    ``placement`` is what a plan would say, such as ``("tp", None)`` or ``"ps"`` (over ``ps``
    servers), or a completed `Layout` or `Served`. ``mesh`` is such as ``{"dp": 2, "tp": 2}``.
    """
    from matplotlib.patches import Rectangle

    shape = tuple(shape)
    placement, mesh = _complete(shape, placement, mesh, ps)
    if ax is None:
        from matplotlib import pyplot

        size = (6.4, 3.8 if len(shape) > 1 else 1.7)
        figure, ax = pyplot.subplots(figsize=size, layout="constrained")
        pyplot.close(figure)  # or a notebook would show it twice
    pieces = tiles(shape, placement, mesh)
    for index, tile in enumerate(pieces):
        for left, top, width, height in tile.boxes:
            colour = COLOURS[index % len(COLOURS)]
            ax.add_patch(Rectangle((left, top), width, height, facecolor=colour, edgecolor="white"))
            _label(ax, tile, (left, top, width, height))
    _rule(ax, shape, pieces)
    empty = "".join(f"\n{tile.label}: empty" for tile in pieces if not tile.boxes)
    heading = title or f"{' × '.join(map(str, shape)) or 'A scalar'} as {placement.spec!r}"
    ax.set_title(heading + empty, fontsize=10, parse_math=False)
    return ax.figure  # type: ignore[return-value]


def _complete(
    shape: tuple[int, ...], placement: Any, mesh: Mesh | Mapping[str, int], ps: int
) -> tuple[Placement, Mesh]:
    plan = Plan(mesh.axes, mesh.data) if isinstance(mesh, Mesh) else Plan(mesh)
    staged = isinstance(placement, Layout) and bool(placement.stages)
    mesh = Mesh(tuple((plan.mesh or {}).items()), plan.data_axes, staged)
    if isinstance(placement, Layout | Served):
        return placement, mesh
    params = [ParamInfo("tensor", (), shape)]
    resolved = resolve(plan.pin("tensor", placement), params, (), Workers.of(mesh.size, ps))
    return resolved.pins["tensor"], mesh


def _label(ax: "Axes", tile: Tile, box: Box) -> None:
    """Write as much as fits: the holders and their shard's shape, or the holders, or nothing."""
    left, top, width, height = box
    points = 72 / ax.figure.dpi
    across, down = width * ax.bbox.width * points, height * ax.bbox.height * points
    size = " × ".join(map(str, tile.shape))
    for lines in [tile.label, size], [tile.label], [tile.label.removeprefix("trainer")]:
        if 5.8 * max(map(len, lines)) < across and 10 * len(lines) < down:
            centre = left + width / 2, top + height / 2
            ax.text(*centre, "\n".join(lines), ha="center", va="center", fontsize=9, color="black")
            return


def _rule(ax: "Axes", shape: tuple[int, ...], pieces: list[Tile]) -> None:
    ax.set(xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
    split = [d for d in range(1, len(shape)) if len({tile.ranges[d] for tile in pieces}) > 1]
    across = split[0] if split else 1
    axes = {0: ax.xaxis} if len(shape) == 1 else {0: ax.yaxis, across: ax.xaxis}
    for dim, axis in axes.items() if shape and all(shape) else ():
        cuts = sorted({edge for tile in pieces for held in tile.ranges[dim] for edge in held})
        cuts = cuts[:: -(-len(cuts) // 12)]
        axis.set_ticks([cut / shape[dim] for cut in cuts], map(str, cuts))
        inner = "".join(f", then dim {d}" for d in split[1:]) if dim else ""
        axis.set_label_text(f"dim {dim}{inner}")
