"""What a table is, apart from its rows: plain data, the same on every shard."""

from dataclasses import dataclass

import torch
from torch import Tensor

Chunk = dict[str, Tensor]
"""Some rows with all that belongs to them, under the names of `TableProgress.columns`."""


class TableFullError(RuntimeError):
    """A dynamic table would outgrow its limit, or the memory there is."""


@dataclass(frozen=True)
class Spec:
    """What the user chose."""

    dim: int
    dtype: torch.dtype
    seed: int
    init_std: float
    max_rows: int | None
    evict: str | None

    @property
    def counts_uses(self) -> bool:
        return self.evict == "lfu"


@dataclass(frozen=True)
class TableProgress:
    """How far training has come."""

    steps: int = 0
    """The optimizer's step count."""
    era: int = 0
    """The coarse hand of the clock that dates each use. Steps and restores advance it."""
    family: str = ""
    slots: tuple[str, ...] = ()
    accumulator: float = 0.0
    """What Adagrad's slot starts with in a new row."""

    def stepped(self) -> "TableProgress":
        return TableProgress(
            self.steps + 1, self.era + 1, self.family, self.slots, self.accumulator
        )

    def columns(self, spec: Spec) -> tuple[str, ...]:
        scores = ("last_used", "uses") if spec.counts_uses else ("last_used",)
        return ("keys", "rows", *scores, *(f"slots.{name}" for name in self.slots))
