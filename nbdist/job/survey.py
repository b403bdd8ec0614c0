"""Describe a model as plain data, and work out where a plan puts each of its parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nbdist import spmd
from nbdist.plan import Layout, ParamInfo, Placement, Plan, PlanError, Resolved, Workers, resolve
from nbdist.ps import optimizers
from nbdist.ps.remote import with_remote_modules


@dataclass(frozen=True)
class Survey:
    """What planning needs to know about a model and its optimizer. It reads no values."""

    model: nn.Module
    params: tuple[nn.Parameter, ...]
    owners: tuple[nn.Module, ...]
    infos: tuple[ParamInfo, ...]
    modules: tuple[str, ...]
    reach: str
    """How far one element's update looks: see `nbdist.ps.optimizers.reach`."""
    optimized: frozenset[str]
    optimizer_name: str


def survey(model: nn.Module, optimizer: Optimizer | None, reach: str | None = None) -> Survey:
    reach = reach or ("element" if optimizer is None else optimizers.reach(optimizer))
    groups = optimizer.param_groups if optimizer else ()
    optimized = {id(param) for group in groups for param in group["params"]}
    modules = dict(model.named_modules(remove_duplicate=False))
    names: dict[int, tuple[nn.Parameter, list[str]]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(param), (param, []))[1].append(name)
    infos, owners = [], []
    for param, aliases in names.values():
        users = [modules[alias.rpartition(".")[0]] for alias in aliases]
        owners.append(users[0])
        infos.append(
            ParamInfo(
                name=aliases[0],
                aliases=tuple(aliases),
                shape=tuple(param.shape),
                dtype=str(param.dtype).removeprefix("torch."),
                itemsize=param.itemsize,
                requires_grad=param.requires_grad,
                kind=_kind(users),
                splittable=reach == "element" or id(param) not in optimized,
            )
        )
    params = tuple(param for param, _ in names.values())
    stepped = frozenset(i.name for i, p in zip(infos, params, strict=True) if id(p) in optimized)
    name = type(optimizer).__name__
    return Survey(model, params, tuple(owners), tuple(infos), tuple(modules), reach, stepped, name)


def _kind(users: Sequence[nn.Module]) -> Any:
    if getattr(users[0], "_nbdist_table", False):
        return "table"
    lookups = (isinstance(user, nn.Embedding | nn.EmbeddingBag) and user.sparse for user in users)
    return "sparse" if all(lookups) else "dense"


@dataclass(frozen=True)
class Target:
    """A plan with a placement for every parameter.

    ``completion`` is None without model axes, and until there is an example to trace.
    """

    resolved: Resolved
    placements: dict[str, Placement]
    completion: Any = None

    def why(self, name: str) -> str:
        if name in self.resolved.keys:
            return f"pinned by {self.resolved.keys[name]!r}"
        if name in self.resolved.pins:
            module = getattr(self.resolved.pins[name], "module", None)
            return f"{module} runs there" if module else "a table is hashed over these by default"
        return self.completion.why(name) if self.completion else "replicated, since nothing pins it"


def target(
    found: Survey, plan: Plan | None, workers: Workers, example: Any, tracer: Any = None
) -> Target:
    """Validate and complete ``plan``, or raise `PlanError`.

    ``example`` is from `spmd.abstract`. A `spmd.Tracer` saves tracing again for each plan.
    """
    plan = with_remote_modules(found.model, plan)
    resolved = resolve(plan, found.infos, found.modules, workers)
    mesh = resolved.mesh
    placements: dict[str, Placement] = {
        info.name: resolved.pins.get(info.name) or Layout.replicated(len(info.shape))
        for info in found.infos
    }
    completion = None
    if example is not None and mesh.count(mesh.model) > 1:
        whole = [info.name for info in found.infos if not info.splittable or info.kind != "dense"]
        completion = spmd.complete(found.model, resolved, example, tracer, whole)
        placements |= completion.layouts
    for name, placement in placements.items() if found.reach == "model" else ():
        replicated = isinstance(placement, Layout) and mesh.count(placement.axes) == 1
        if name in found.optimized and not replicated:
            raise PlanError(
                f"{found.optimizer_name} reads across parameters, so {name} must be replicated. "
                "Remove its pin, or use an optimizer that updates each tensor on its own."
            )
    for info in found.infos:
        placement = placements[info.name]
        if not info.splittable and isinstance(placement, Layout) and mesh.count(placement.axes) > 1:
            raise PlanError(
                f"{found.optimizer_name} is not element-wise, so {info.name} can't be split as "
                f'{placement.spec}. Pin it to "replicate", or use an element-wise optimizer.'
            )
    return Target(resolved, placements, completion)
