"""Refuse what a valid plan asks but no store can do. It needs no job, and changes nothing."""

from nbdist._torch import dynamo
from nbdist.job.survey import Survey, Target
from nbdist.plan import Layout, PlanError, Resolved, Served
from nbdist.ps.remote.caller import skeleton_of
from nbdist.ps.remote.module import has_own_forward
from nbdist.ps.tables.rules import family


def check(found: Survey, new: Target) -> None:
    check_placements(found, new)
    pairs = zip(found.params, found.infos, strict=True)
    tables = {id(p): info.name for p, info in pairs if info.kind == "table" and info.requires_grad}
    for optimizer in found.reaches if tables else ():
        own = (id(param) for group in optimizer.param_groups for param in group["params"])
        if (name := next((tables[key] for key in own if key in tables), None)) is not None:
            try:
                family(optimizer)
            except TypeError as error:
                raise PlanError(f"{name}: {error}") from None
    _check_remote_modules(found, new.resolved)


def check_placements(found: Survey, new: Target) -> None:
    """The part of `check` that needs neither the model's code nor its optimizer."""
    for info in (info for info in found.infos if info.kind == "sparse"):
        placement = new.placements[info.name]
        if isinstance(placement, Layout) and not placement.is_replicated(new.resolved.mesh):
            raise PlanError(
                f"{info.name} has sparse gradients, which shards can't take. Place it on a "
                'server ("ps"), replicate it, or build the embedding with sparse=False.'
            )
    _check_staleness(found, new)


def _check_staleness(found: Survey, new: Target) -> None:
    plan = new.resolved.plan
    served = {name for name, where in new.placements.items() if isinstance(where, Served)}
    if plan.ps_mode != "async" or plan.ps_staleness is None or not served:
        return
    for info in found.infos:
        if info.requires_grad and info.name not in served:
            raise PlanError(
                f"ps_staleness makes trainers take turns, but {info.name} is not on a server, "
                'so they must step together. Place it with "ps" too, or leave the bound out.'
            )


def _check_remote_modules(found: Survey, resolved: Resolved) -> None:
    for name, device in resolved.run.items():
        module = dynamo.original(found.model.get_submodule(name))
        try:
            if has_own_forward(module):
                raise TypeError("its forward has been replaced")
            skeleton_of(module)
        except Exception as error:
            raise PlanError(f"{name} can't be sent to {device}: {error}", "run", name) from error
