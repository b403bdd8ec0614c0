"""What a plan would do to a model, as plain data: its completion, traffic, memory and time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from nbdist.plan import Mesh, ParamInfo, Placement, Plan, PlanError, Workers, resolve

PARTS = ("parameter", "gradient", "optimizer", "activation", "other")
"""Of a device's peak. "other" is gathered weights, buffers and gradients on their way."""


class StageForecast(NamedTuple):
    """A stage's compute in a step, and the peak of its fullest trainer."""

    seconds: float
    peak: int


@dataclass(frozen=True, eq=False)
class Forecast:
    """Unless it is ``predicted``, only the placements are known."""

    mesh: Mesh
    placements: dict[str, Placement]
    why: dict[str, str]
    notes: tuple[str, ...] = ()
    predicted: bool = False
    traffic: dict[str, int] = field(default_factory=dict)
    """Bytes a step, by parameter."""
    activations: int = 0
    other_traffic: int = 0
    """Bytes a step that belong to no parameter, like ``activations``."""
    memory: dict[str, dict[str, int]] = field(default_factory=dict)
    """The `PARTS` of each device's peak."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The parts of a step's time."""
    hardware: str = ""
    hardware_memory: int | None = None
    stages: tuple[StageForecast, ...] = ()
    microbatches: int | None = None
    """How many really run."""
    called: frozenset[str] = frozenset()
    """The modules that a forward pass calls."""

    @property
    def total_traffic(self) -> int:
        return sum(self.traffic.values()) + self.activations + self.other_traffic

    @cached_property
    def peaks(self) -> dict[str, int]:
        return {device: sum(parts.values()) for device, parts in self.memory.items()}


@dataclass(frozen=True)
class Comparison:
    """The plan in force and a draft. Either is a `PlanError` if the planner refuses it."""

    before: Forecast | PlanError
    after: Forecast | PlanError
    move: int | None = None
    """The bytes that going from one to the other moves."""


def outline(
    plan: Plan, params: Sequence[ParamInfo], modules: Sequence[str], workers: Workers
) -> Forecast:
    """Check a plan and place its pins, with no model at hand."""
    resolved = resolve(plan, params, modules, workers)
    placements = {param.name: resolved.placement(param) for param in params}
    traced = resolved.mesh.count(resolved.mesh.within_stage) > 1
    why = "may be split to suit its neighbours, once traced" if traced else "nothing pins it"
    return Forecast(resolved.mesh, placements, dict.fromkeys(placements, why))
