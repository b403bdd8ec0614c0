"""One row of the benchmark table, and the table."""

from collections.abc import Iterable
from dataclasses import dataclass

HEADER = "| Work | nbdist | Peer | Ratio | Target |\n|---|---|---|---|---|"


@dataclass(frozen=True)
class Row:
    """A figure of ours beside a peer's. ``peer`` is None where the target is absolute.

    ``target`` is text such as ``"<= 1.05"``, and speaks of ``ours / peer``.
    """

    name: str
    ours: float
    peer: float | None
    unit: str
    peer_name: str = ""
    target: str = ""


def show(rows: Iterable[Row]) -> None:
    """Print the rows as a Markdown table."""
    print(HEADER)
    for row in rows:
        peer = ratio = ""
        if row.peer is not None:
            peer = f"{row.peer_name}: {_figure(row.peer)} {row.unit}"
            ratio = f"{row.ours / row.peer:.2f}"
        ours = f"{_figure(row.ours)} {row.unit}"
        print(f"| {row.name} | {ours} | {peer} | {ratio} | {row.target} |", flush=True)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
