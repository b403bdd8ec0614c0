"""The usual plans, written out as ordinary ones that can be read, edited and saved.

``example`` is one trainer's batch: a tuple of args or a dict of kwargs. Without one, a batch is
guessed from the model's first layer. The model may be on the meta device.
"""

from typing import Any

from torch import nn

from nbdist.plan import PP, Plan, Workers
from nbdist.plan.syntax import blame, whole_number
from nbdist.planner import balancing
from nbdist.planner.hardware import Hardware
from nbdist.planner.study import Study
from nbdist.spmd.presets import (
    data_parallel,
    expert_parallel,
    tensor_parallel,
    tracer_for,
    two_d,
    zero3,
)

__all__ = ["data_parallel", "expert_parallel", "pipeline", "tensor_parallel", "two_d", "zero3"]


def pipeline(
    model: nn.Module | Study,
    example: Any = None,
    pp: int = 2,
    dp: int = 1,
    *,
    microbatches: int | None = None,
    hardware: str | Hardware | None = None,
) -> Plan:
    """``pp`` stages, cut where the slowest one's forward and backward take the least time.

    With ``dp``, that many pipelines train side by side. ``microbatches`` is by default the number
    that gives the shortest step or, without an example, 4 for each stage. Times are estimated on
    ``hardware``, as by `nbdist.explain`, so give an example of the size that you train on.
    """
    with blame("pp"):
        pp = whole_number(pp, 2)
    with blame("dp"):
        dp = whole_number(dp, 1)
    study = model
    if not isinstance(study, Study):
        microbatches = 4 * pp if example is None and microbatches is None else microbatches
        study = Study.of(study, tracer_for(study, example).example)
    workers, mesh = Workers.of(pp * dp), {PP: pp, "dp": dp} if dp > 1 else {PP: pp}
    plan = Plan(mesh=mesh, stages=balancing.placeholders(pp), microbatches=microbatches)
    machine = study.hardware(hardware, workers)
    plan = balancing.balanced(study, plan, workers, machine)
    return balancing.in_microbatches(study, plan, workers, machine)
