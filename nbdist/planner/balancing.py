"""Where to cut a model into stages, so that the heaviest stage is as light as can be."""

from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np
from torch import nn

from nbdist.job.survey import Target
from nbdist.plan import ForwardPolicy, ParamInfo, Plan, PlanError, Resolved, Workers, resolve
from nbdist.planner import recomputing, timing
from nbdist.planner.hardware import Hardware
from nbdist.planner.step import PlannedStep
from nbdist.planner.trace import Span, StepTrace

MOST_PARTS = 8
"""Into how many microbatches a trainer's batch is cut at most."""

_DEEPEST = 16
_MOST_REFUSALS = 4
_COPIES = 4
"""A parameter, its gradient and two moments."""


class _TracedModel(Protocol):
    """What balancing needs of a `Study`."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def params(self) -> tuple[ParamInfo, ...]: ...

    @property
    def modules(self) -> tuple[str, ...]: ...

    def trace_under(self, policy: ForwardPolicy) -> StepTrace: ...

    def complete(self, plan: Plan | None, workers: Workers) -> Target: ...

    def step(self, found: Target, workers: Workers) -> PlannedStep: ...


def depths(trainers: int) -> list[int]:
    """The numbers of stages that are worth trying."""
    return [count for count in range(2, min(trainers, _DEEPEST) + 1) if trainers % count == 0]


def placeholders(count: int) -> list[str]:
    """Cuts for a plan of ``count`` stages that is yet to be `balanced`."""
    return [f"<cut {index}>" for index in range(1, count)]


def balanced(
    study: _TracedModel, plan: Plan, workers: Workers, hardware: Hardware, memory: bool = False
) -> Plan:
    """``plan`` with other cuts, which balance the stages' time, or else their ``memory``."""
    whole = plan.replace(stages=(), microbatches=None)
    resolved = resolve(whole, study.params, study.modules, workers)
    trace, count = study.trace_under(resolved.policy), len(plan.stages) + 1
    if not trace.spans:
        raise PlanError(f"The stages can't be balanced without a trace. {trace.caveat}", "stages")
    weights = _bytes(study, trace.spans, count) if memory else _seconds(trace.spans, hardware)
    refused: set[str] = set()
    while True:
        starts = _starts(study, resolved, trace.spans, count, refused)
        cuts = [trace.spans[index].module for index in partition(weights, starts, count)]
        try:
            study.complete(found := plan.replace(stages=cuts), workers)
            return found
        except PlanError as error:
            if error.field != "stages" or error.key not in cuts or len(refused) == _MOST_REFUSALS:
                raise
            refused.add(error.key)


def partition(weights: Sequence[float], starts: Sequence[int], count: int) -> list[int]:
    """Those of the positions ``starts`` at which parts 1, 2, … of ``count`` parts begin.

    The heaviest part is as light as can be. Within that bound the parts are as even as can be.
    """
    edges = [0, *starts, len(weights)]
    sums = np.concatenate([[0], np.cumsum(weights, dtype=float)])[edges]
    parts = sums[None, :] - sums[:, None]  # from one edge to another
    parts[np.tril_indices(len(edges))] = np.inf
    heaviest = parts[0]
    for _ in range(count - 1):
        heaviest = np.maximum(heaviest[:, None], parts).min(0)
    squares = np.where(parts <= heaviest[-1], parts**2, np.inf)
    best, choices = squares[0], []
    for _ in range(count - 1):
        totals = best[:, None] + squares
        best = totals.min(0)
        choices.append(totals.argmin(0))
    chosen = [len(edges) - 1]
    for choice in reversed(choices):
        chosen.append(int(choice[chosen[-1]]))
    return [edges[index] for index in reversed(chosen[1:])]


def in_microbatches(study: _TracedModel, plan: Plan, workers: Workers, hardware: Hardware) -> Plan:
    """``plan`` with the number of microbatches that gives the shortest step, unless it has one.

    More of them leave the stages less idle, but each costs launches and a read of the weights.
    """
    if plan.microbatches:
        return plan
    step = study.step(study.complete(plan, workers), workers)
    batches, best = step.mesh.count(step.mesh.model), timing.estimate(step, hardware).total
    for factor in 2, 0.5:
        while batches <= (count := int(factor * step.microbatches)) <= MOST_PARTS * batches:
            other = study.step(study.complete(plan.replace(microbatches=count), workers), workers)
            seconds = timing.estimate(other, hardware).total
            if other.microbatches != count or seconds >= best:
                break
            step, best = other, seconds
        if step.plan.microbatches:
            break
    return plan.replace(microbatches=step.plan.microbatches)


def _seconds(spans: Sequence[Span], hardware: Hardware) -> list[float]:
    return [timing.kernel_time(span.work, hardware) for span in spans]


def _bytes(study: _TracedModel, spans: Sequence[Span], batches: int) -> list[float]:
    """A stage holds the activations of all ``batches``. A parameter counts where first read."""
    sizes = {p.name: p.nbytes * (_COPIES if p.requires_grad else 1) for p in study.params}
    return [
        sum(sizes.pop(name, 0) for name in span.reads) + batches * max(span.after - span.before, 0)
        for span in spans
    ]


def _starts(
    study: _TracedModel,
    resolved: Resolved,
    spans: Sequence[Span],
    count: int,
    refused: Collection[str],
) -> list[int]:
    """The spans at which a stage may begin: between blocks, if those are enough.

    Little passes between blocks. Each start has parameters before and after it, so no stage is
    without any; of the modules that begin at one point, the outermost is taken.
    """
    uncut = {*resolved.run, *resolved.recompute}
    for closed in uncut | set(recomputing.blocks_of(study.model, resolved.run)), uncut:
        starts, start, seen = [], None, False
        for index, span in enumerate(spans):
            free = span.module not in refused and not _is_inside(span.module, closed)
            if (
                seen
                and free
                and (start is None or not _is_inside(span.module, [spans[start].module]))
            ):
                start = index
            if span.reads:
                starts += [] if start is None else [start]
                start, seen = None, True
        if len(starts) >= count - 1:
            return starts
    raise PlanError(
        f"The model can be cut into at most {len(starts) + 1} stage{'s' * bool(starts)} with "
        f"parameters, not {count}. Use fewer stages, and put the other trainers on a data axis.",
        "stages",
    )


def _is_inside(module: str, outer: Collection[str]) -> bool:
    return any(module[:i] in outer for i, letter in enumerate(module) if letter == ".")
