"""One completion of a plan for all trainers, whose batches and Python may differ."""

from typing import Any

from nbdist import comm
from nbdist.job.survey import Survey, Target, target
from nbdist.plan import Plan
from nbdist.sharding import coordinator


def choose_example(own: Any) -> Any:
    """*Together.* The example of the first trainer that has one."""
    examples = coordinator.everyone().share_object(own, "choosing an example")
    return next((example for example in examples if example is not None), None)


def complete(found: Survey, plan: Plan | None, example: Any) -> Target:
    """*Together.* ``plan`` with trainer0's layouts: a model may branch on the rank."""
    new = target(found, plan, comm.world().workers, example)
    if new.completion is None:
        return new
    own = None if comm.world().rank else new.completion.verdict
    verdict = coordinator.everyone().share_object(own, "completing the plan")[0]
    completion = new.completion.following(verdict)
    return Target(new.resolved, new.placements | completion.layouts, completion)
