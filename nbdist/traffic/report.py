"""What one worker's meter hands over."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nbdist.traffic.table import Table


class Mark(NamedTuple):
    """A plan edit. ``step`` is the first under the new plan."""

    step: int
    text: str


@dataclass(frozen=True, eq=False)
class Report:
    """Unless it is ``whole``, ``table`` has only the rows since the cursor that was asked with."""

    worker: str
    device: str
    table: Table
    marks: tuple[Mark, ...]
    memory: Mapping[tuple[str, str], int]
    cursor: tuple[str, int]
    whole: bool = True
