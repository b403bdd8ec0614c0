"""What a plan would do to a model: its completion, and its predicted traffic and memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbdist.plan import Layout, Mesh, ParamInfo, Placement, Plan, PlanError, Workers, resolve


@dataclass(frozen=True)
class Forecast:
    """``explanation`` is the planner's. Without one, only the placements are known."""

    mesh: Mesh
    placements: dict[str, Placement]
    why: Callable[[str], str]
    explanation: Any = None
    traffic: dict[str, int] = field(default_factory=dict)
    """Bytes a step, by tensor."""
    activations: int = 0
    """How much of the traffic is activations."""
    memory: dict[str, dict[str, int]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def outline(
    plan: Plan, params: Sequence[ParamInfo], modules: Sequence[str], workers: Workers
) -> Forecast:
    """Check a plan and place its pins, with no model at hand."""
    resolved = resolve(plan, params, modules, workers)
    placements = {
        param.name: resolved.pins.get(param.name) or Layout.replicated(len(param.shape))
        for param in params
    }
    traced = resolved.mesh.count(resolved.mesh.model) > 1
    why = "may be split to suit its neighbours, once applied" if traced else "nothing pins it"
    return Forecast(resolved.mesh, placements, lambda name: why)


def predict(study: Any, plan: Plan, workers: Workers) -> Forecast:
    """Complete a plan, or raise `PlanError`. Any other failure only costs the prediction."""
    plain = outline(plan, study.params, study.modules, workers)
    try:
        found = study.explain(plan, workers)
        return Forecast(
            plain.mesh,
            found.layouts,
            found.why,
            explanation=found,
            traffic=found.traffic.by("tensor"),
            activations=found.traffic.total(kind="activation"),
            memory=found.memory,
            notes=(*map(str, found.fallbacks), *found.reshards, *found.notes),
        )
    except PlanError:
        raise
    except Exception as error:
        note = f"There is no prediction. {type(error).__name__}: {error}"
        return Forecast(plain.mesh, plain.placements, plain.why, notes=(note,))
