"""Named axes over the trainers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod

PP = "pp"
"""The axis along which the stages of a pipeline lie."""


@dataclass(frozen=True)
class Mesh:
    """Ranks fill ``axes`` row-major. ``data`` names the axes that split the batch.

    If it is ``staged``, each coordinate of `PP` is a stage, whose trainers are its sub-mesh.
    """

    axes: tuple[tuple[str, int], ...]
    data: tuple[str, ...] = ()
    staged: bool = False

    @cached_property
    def sizes(self) -> dict[str, int]:
        return dict(self.axes)

    @cached_property
    def size(self) -> int:
        return prod(self.sizes.values())

    @cached_property
    def model(self) -> tuple[str, ...]:
        """The axes that split the model's compute."""
        return tuple(axis for axis in self.sizes if axis not in self.data)

    @cached_property
    def within_stage(self) -> tuple[str, ...]:
        """The model axes that split a stage's compute."""
        return tuple(axis for axis in self.model if not (self.staged and axis == PP))

    @property
    def stages(self) -> int:
        return self.sizes[PP] if self.staged else 1

    def stage(self, rank: int) -> int:
        return self.index(rank, (PP,)) if self.staged else 0

    @cached_property
    def _strides(self) -> dict[str, int]:
        sizes = list(self.sizes.values())
        return {axis: prod(sizes[i + 1 :]) for i, axis in enumerate(self.sizes)}

    def count(self, axes: Sequence[str]) -> int:
        """How many trainers lie along ``axes``."""
        return prod(self.sizes[axis] for axis in axes)

    def index(self, rank: int, axes: Sequence[str]) -> int:
        """The position of ``rank`` along ``axes``; the first axis varies slowest."""
        index = 0
        for axis in axes:
            index = index * self.sizes[axis] + rank // self._strides[axis] % self.sizes[axis]
        return index

    def peers(self, rank: int, axes: Sequence[str]) -> tuple[int, ...]:
        """The ranks that differ from ``rank`` only along ``axes``, in `index` order."""
        origin = rank - sum(self.index(rank, (axis,)) * self._strides[axis] for axis in axes)
        offsets = [[i * self._strides[axis] for i in range(self.sizes[axis])] for axis in axes]
        return tuple(origin + sum(steps) for steps in product(*offsets))
