"""Where each trainer's step time goes, as a table and a plot."""

import html
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

TIME_COLOURS = {
    "data": "#009E73",
    "forward": "#56B4E9",
    "backward": "#0072B2",
    "update": "#CC79A7",
    "wait": "#BBBBBB",
}
# The share of a step by which a trainer must outlast the others to hold them up.
_NOTICEABLE = 0.1


@dataclass(frozen=True, repr=False)
class Profile:
    """What `Cluster.profile` measured. It shows as a table.

    ``seconds[trainer]`` holds the mean of a step's "data", "forward", "backward", "update" and
    "wait". The first four leave out waits. ``steps`` is how many steps each mean is of, at least.
    """

    seconds: dict[str, dict[str, float]]
    steps: int
    notes: tuple[str, ...] = ()

    @property
    def slowest(self) -> str:
        """The trainer that works longest in a step, waits apart."""
        return max(self.seconds, key=self._work)

    @property
    def verdict(self) -> str:
        """A sentence on who holds the others up, if anybody does."""
        slowest = self.slowest
        own, others = self.seconds[slowest], [name for name in self.seconds if name != slowest]
        if not others:
            phase = max(own, key=own.__getitem__)
            return f"The longest part of {slowest}'s step is {phase}: {_format(own[phase])}."
        fastest = min(others, key=self._work)
        lead, theirs = self._work(slowest) - self._work(fastest), self.seconds[fastest]
        if lead <= _NOTICEABLE * sum(own.values()):
            return "No trainer holds the others up."
        phase = max(own.keys() - {"wait"}, key=lambda phase: own[phase] - theirs[phase])
        why = f"it works {_format(lead)} a step longer than {fastest}, most of all in {phase}."
        if theirs["wait"] - own["wait"] < lead / 2:  # as in async mode
            return f"{slowest} is the slowest, but the others don't wait for it: {why}"
        return f"{slowest} holds the others up: {why}"

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """A bar for each trainer's step, stacked by phase."""
        import numpy as np

        from nbdist.traffic import drawing

        ax = drawing.axes(ax, 8, min(9, 1.7 + 0.14 * len(self.notes) + 0.3 * len(self.seconds)))
        ends = np.zeros(len(self.seconds))
        for phase, colour in TIME_COLOURS.items():
            widths = np.array([1e3 * own[phase] for own in self.seconds.values()])
            ax.barh(range(len(ends)), widths, 0.7, left=ends, color=colour, label=phase)
            ends = ends + widths
        drawing.name_ticks(ax.yaxis, list(self.seconds))
        ax.set_ylim(len(ends) - 0.5, -0.5)
        ax.set_xlim(0, 1.02 * ends.max() or 1)
        ax.set_xlabel("milliseconds a step", fontsize=9)
        ax.tick_params(axis="x", labelsize=9)
        ax.grid(axis="x", color=drawing.FAINT, alpha=0.2)
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
        drawing.title(ax, self._title(), [self.verdict, *self.notes])
        return drawing.figure_of(ax)

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        return "\n".join([self._title(), *lines, self.verdict, *self.notes])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str], bar: str = "") -> str:
            texts = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)
            return f"<tr>{texts}<td>{bar}</td></tr>"

        longest = max(sum(own.values()) for own in self.seconds.values()) or 1
        head, *rows = self._rows()
        bars = [
            "".join(
                f'<span title="{phase}" style="display:inline-block;height:12px;'
                f'width:{240 * own[phase] / longest:.1f}px;background-color:{colour}"></span>'
                for phase, colour in TIME_COLOURS.items()
            )
            for own in self.seconds.values()
        ]
        body = "".join(
            row("td", cells, f'<div style="white-space:nowrap;text-align:left">{bar}</div>')
            for cells, bar in zip(rows, bars, strict=True)
        )
        header = row("th", head)
        for phase, colour in TIME_COLOURS.items():
            header = header.replace(
                f">{phase}<", f'><span style="color:{colour}">■</span> {phase}<'
            )
        notes = "<br>".join(map(html.escape, [self.verdict, *self.notes]))
        return (
            f"<p><b>{self._title()}</b></p><table><thead>{header}</thead><tbody>{body}</tbody>"
            f"</table><p>{notes}</p>"
        )

    def _work(self, trainer: str) -> float:
        return sum(self.seconds[trainer].values()) - self.seconds[trainer]["wait"]

    def _title(self) -> str:
        return (
            "Time in one step" if self.steps == 1 else f"Mean time a step, over {self.steps} steps"
        )

    def _rows(self) -> list[list[str]]:
        rows = [
            [name, *(_format(own[phase]) for phase in TIME_COLOURS), _format(sum(own.values()))]
            for name, own in self.seconds.items()
        ]
        return [["", *TIME_COLOURS, "step"], *rows]


def _format(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{1e3 * seconds:.{0 if seconds >= 0.1 else 1 if seconds >= 0.001 else 2}f} ms"
