"""`Traffic`: a snapshot of transfers, to be filtered, added up, plotted and saved."""

import html
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbdist.traffic import selection
from nbdist.traffic.links import KINDS, PHASES
from nbdist.traffic.report import Mark, Report
from nbdist.traffic.selection import Names, Selector, Steps
from nbdist.traffic.table import AMOUNTS, TEXT, Table, group_by
from nbdist.traffic.units import format_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Record(NamedTuple):
    """One tensor's bytes from one device to another.

    ``bytes`` is what the backend moves, and ``payload`` the logical size. ``wait`` is this record's
    share of the seconds spent waiting. An aggregated record covers ``step`` to ``last_step``.
    """

    step: int
    phase: str
    kind: str
    tensor: str
    op: str
    src: str
    dst: str
    src_device: str
    dst_device: str
    bytes: int
    payload: int
    wait: float
    last_step: int


@dataclass(frozen=True, eq=False, repr=False)
class Traffic:
    """Which tensor's bytes went from which device to which, at which step.

    ``workers`` gives each worker's default device, and ``marks`` the plan edits. ``memory`` holds
    bytes by device and then by "parameter", "gradient", "optimizer" and "peak". If it is
    ``predicted``, it covers one steady step, and the ``estimated`` tensors depend on the data.
    """

    table: Table = field(default_factory=lambda: Table.join([]))
    workers: Mapping[str, str] = field(default_factory=dict)
    marks: tuple[Mark, ...] = ()
    memory: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    predicted: bool = False
    estimated: frozenset[str] = frozenset()

    @classmethod
    def from_reports(cls, reports: Iterable[Report]) -> "Traffic":
        """Join what the workers' meters have recorded."""
        reports = sorted(reports, key=lambda report: _in_order(report.worker))
        memory: dict[str, dict[str, int]] = {}
        for report in reports:
            for (device, kind), size in sorted(report.memory.items()):
                empty = dict.fromkeys(("parameter", "gradient", "optimizer", "peak"), 0)
                memory.setdefault(f"{report.worker}/{device}", empty)[kind] = size
        marks = dict.fromkeys(mark for report in reports for mark in report.marks)
        return cls(
            Table.join([report.table for report in reports]),
            {report.worker: report.device for report in reports},
            tuple(sorted(marks, key=lambda mark: mark.step)),
            memory,
        )

    def select(
        self,
        kind: Names = None,
        src: Selector = None,
        dst: Selector = None,
        tensor: Names = None,
        step: Steps = None,
        phase: Names = None,
        op: Names = None,
    ) -> "Traffic":
        """The transfers that pass every filter given; a filter may be a list.

        ``src`` and ``dst`` take names, globs, ranks and devices; ``tensor`` names and globs;
        ``step`` a number or a range.
        """
        table, masks = self.table, []
        for column, wanted, allowed in (("kind", kind, KINDS), ("phase", phase, PHASES)):
            if wanted is not None:
                masks.append(selection.one_of(table, column, wanted, allowed))
        for column, selector in (("src", src), ("dst", dst)):
            if selector is not None:
                masks.append(selection.at(table, column, selector, list(self.workers)))
        for column, patterns in (("tensor", tensor), ("op", op)):
            if patterns is not None:
                masks.append(selection.named(table, column, patterns))
        rows = table.rows.compress(np.logical_and.reduce(masks)) if masks else table.rows
        if step is not None:
            rows = rows.compress(selection.during(rows, step))
        return replace(self, table=Table(table.words, rows))

    def total(
        self,
        kind: Names = None,
        src: Selector = None,
        dst: Selector = None,
        tensor: Names = None,
        step: Steps = None,
        phase: Names = None,
        op: Names = None,
    ) -> int:
        """The bytes moved. The filters are those of `select`; None takes everything."""
        return int(self.select(kind, src, dst, tensor, step, phase, op).table.rows["bytes"].sum())

    def by(self, *columns: str, value: str = "bytes") -> dict[Any, Any]:
        """Add up "bytes", "payload" or "wait" for each value of ``columns``, largest first.

        ``by("tensor")`` has names for keys, and ``by("src", "dst")`` has tuples.
        """
        allowed = ("step", *TEXT)
        if not columns or not set(columns) <= set(allowed):
            raise ValueError(f"Name one or more of {', '.join(allowed)}; got {columns}.")
        if value not in AMOUNTS:
            raise ValueError(f"value is {value!r}; it must be one of {', '.join(AMOUNTS)}.")
        rows = self.table.rows
        if not len(rows):
            return {}
        if "step" in columns and (merged := rows["last_step"] > rows["step"]).any():
            selection.during(rows, int(rows["step"][merged][0]))  # raises, saying what to ask for
        order, starts = group_by([rows[column] for column in columns])
        sums = np.add.reduceat(rows[value][order], starts)
        ranking = np.argsort(-sums, kind="stable")
        heads = Table(self.table.words, rows.take(order[starts[ranking]]))
        keys = [heads.values(column) for column in columns]
        labels = keys[0] if len(keys) == 1 else zip(*keys, strict=True)
        return dict(zip(labels, sums[ranking].tolist(), strict=True))

    def per_step(self, bins: int = 400) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The edges of at most ``bins`` runs of steps, and each kind's bytes a step in each."""
        steps, rows = self.steps, self.table.rows
        width = max(1, -(-len(steps) // bins))
        edges = np.append(np.arange(steps.start, steps.stop, width), steps.stop)
        means = {}
        for kind in self.kinds:
            own = rows["kind"] == self.table.words.index(kind)
            first, stop = rows["step"][own], rows["last_step"][own] + 1
            rate = rows["bytes"][own] / (stop - first)
            knots, place = np.unique(np.concatenate([first, stop]), return_inverse=True)
            slopes = np.cumsum(np.bincount(place, np.concatenate([rate, -rate])))[:-1]
            so_far = np.append(0, np.cumsum(slopes * np.diff(knots)))
            means[kind] = np.diff(np.interp(edges, knots, so_far)).clip(0) / np.diff(edges)
        return edges, means

    @cached_property
    def records(self) -> list[Record]:
        """Every transfer, in order of step. ``pandas.DataFrame(t.records)`` makes a table of it."""
        rows = self.table.rows
        ordered = Table(self.table.words, rows.take(np.lexsort((rows["time"], rows["step"]))))
        columns = (ordered.values(column) for column in Record._fields)
        return [Record._make(values) for values in zip(*columns, strict=True)]

    @cached_property
    def steps(self) -> range:
        """From the first step with a transfer to the last."""
        rows = self.table.rows
        return range(rows["step"].min(), rows["last_step"].max() + 1) if len(rows) else range(0)

    @cached_property
    def kinds(self) -> list[str]:
        """The kinds that occur."""
        present = {self.table.words[code] for code in np.unique(self.table.rows["kind"])}
        return [kind for kind in KINDS if kind in present]

    @cached_property
    def devices(self) -> list[str]:
        """Each worker's default device, and any other that took part, as "trainer0/cpu"."""
        found = {
            *self.workers.items(),
            *self.by("src", "src_device"),
            *self.by("dst", "dst_device"),
        }
        ordered = sorted(found, key=lambda one: (_in_order(one[0]), len(one[1]), one[1]))
        return [f"{worker}/{device}" for worker, device in ordered]

    @property
    def modelled(self) -> bool:
        """Whether NCCL chose some of the routes, so that the pairs shown for them are a model."""
        return bool(self.table.rows["modelled"].any())

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Bytes sent and received by each device, by kind."""
        return _plots().per_device(self, ax)

    def matrix(self, ax: "Axes | None" = None) -> "Figure":
        """Bytes from each device to each other."""
        return _plots().matrix(self, ax)

    def timeline(self, ax: "Axes | None" = None) -> "Figure":
        """Bytes at each step, by kind, with the plan edits marked."""
        return _plots().timeline(self, ax)

    def heaviest(self, count: int = 10, ax: "Axes | None" = None) -> "Figure":
        """The ``count`` tensors that moved the most. ``by("tensor")`` has the numbers."""
        return _plots().heaviest(self, count, ax)

    def plot_experts(self, ax: "Axes | None" = None) -> "Figure":
        """For each layer of experts, the tokens that each trainer received, against the mean."""
        from nbdist.traffic import expert_plot

        sizes = self.select(kind="activation", phase="forward").by("tensor", "dst")
        return expert_plot.imbalance(sizes, self.workers, self.scope, self.predicted, ax)

    def plot_memory(self, ax: "Axes | None" = None) -> "Figure":
        """Each device's parameters, gradients and optimizer state, and its peak."""
        return _plots().memory(self, ax)

    def compare(
        self,
        *others: "Traffic | range",
        labels: Sequence[str] | None = None,
        ax: "Axes | Sequence[Axes] | None" = None,
    ) -> "Figure":
        """Bytes a step, side by side and to one scale. The one-off cost of moves is left out.

        Give other `Traffic` objects to compare this one with, or ranges of its own steps. With
        neither, it compares the steps between plan edits (the last four such runs).
        """
        if not others:
            steps = self.select(phase=[one for one in PHASES if one != "move"]).steps
            cuts = sorted(
                {steps.start, steps.stop, *(m.step for m in self.marks if m.step in steps)}
            )
            others = tuple(map(range, cuts, cuts[1:]))[-4:]
        sides = [] if others and all(isinstance(one, range) for one in others) else [self]
        sides += [one if isinstance(one, Traffic) else self.select(step=one) for one in others]
        if labels is not None and len(labels) != len(sides):
            raise ValueError(f"There are {len(sides)} sides to compare, and {len(labels)} labels.")
        return _plots().compare(sides, labels, ax)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `records`, with a header line."""
        _files().write_csv(self, path)

    def to_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a trace that Perfetto and chrome://tracing open."""
        _files().write_trace(self, path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything as JSON, for `load`; compressed if ``path`` ends in ".gz"."""
        _files().save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str], max_bytes: int = 256 << 20) -> "Traffic":
        """Read what `save` wrote. A file of more than ``max_bytes`` when unpacked is refused."""
        return _files().load(path, max_bytes)

    @property
    def scope(self) -> str:
        """Says in a few words what this covers, and whether it was measured."""
        if self.predicted:
            return "predicted, one step"
        if len(self.steps) < 2:
            return f"measured, step {self.steps[0]}" if self.steps else "measured"
        return f"measured, steps {self.steps[0]:,} to {self.steps[-1]:,}"

    def __repr__(self) -> str:
        sizes = self.by("kind")
        kinds = ", ".join(f"{kind} {format_bytes(sizes[kind])}" for kind in self.kinds)
        return f"<Traffic ({self.scope}): {kinds or 'nothing moved'}>"

    def _repr_html_(self) -> str:
        sizes, tensors = self.by("tensor", "kind"), self.by("tensor")

        def line(tag: str, *cells: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        lines = [line("th", "tensor", *self.kinds, "total")] if tensors else []
        for name in list(tensors)[:10]:
            cells = [sizes.get((name, kind), 0) for kind in self.kinds] + [tensors[name]]
            lines.append(
                line("td", name or "(unnamed)", *(format_bytes(c) if c else "" for c in cells))
            )
        more = f"; the heaviest 10 of {len(tensors):,} tensors" if len(tensors) > 10 else ""
        title = f"<b>Traffic</b> ({self.scope}): {format_bytes(self.total())}{more}"
        return f"<div>{title}<table>{''.join(lines)}</table></div>"


def _in_order(worker: str) -> tuple[bool, int, str]:
    return worker.startswith("ps"), len(worker), worker


def _plots() -> Any:
    from nbdist.traffic import plots  # workers never need matplotlib

    return plots


def _files() -> Any:
    from nbdist.traffic import files

    return files
