"""Describe a model as plain data, and work out where a plan puts each of its parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nbdist import spmd
from nbdist._torch import dynamo
from nbdist._torch.optimizers import is_patched
from nbdist.job.compiling import compiled_names
from nbdist.plan import (
    Layout,
    ParamInfo,
    Placement,
    Plan,
    PlanError,
    Resolved,
    Served,
    Workers,
    resolve,
)
from nbdist.ps import optimizers
from nbdist.ps.remote import with_remote_modules
from nbdist.spmd.moe.stacks import ExpertStack, find_stacks, with_experts

_KNOWN_BY_IDENTITY = "_nbdist_known_by_identity"


@dataclass(frozen=True)
class Survey:
    """What planning needs to know about a model and its optimizers. It reads no values."""

    model: nn.Module
    params: tuple[nn.Parameter, ...]
    owners: tuple[nn.Module, ...]
    infos: tuple[ParamInfo, ...]
    modules: tuple[str, ...]
    reaches: Mapping[Optimizer, str]
    """For each optimizer, how far one element's update looks: see `nbdist.ps.optimizers.reach`."""
    unplaceable: Mapping[str, str]
    """The parameters that their optimizer needs replicated, each with the reason and a remedy."""
    compiled: tuple[str, ...]
    """The modules that the user has compiled."""
    unservable: Mapping[str, str] = field(default_factory=dict)
    """The parameters that their optimizer would update wrongly on a server, with the reason."""
    stacks: Mapping[str, ExpertStack] = field(default_factory=dict)
    """The modules that are stacks of experts."""


def checked_optimizers(model: nn.Module, given: Any) -> tuple[Optimizer, ...]:
    """One optimizer, a list of them or None, as a tuple. Raises if they don't suit ``model``."""
    listed = isinstance(given, list | tuple)
    every = tuple(given) if listed else () if given is None else (given,)
    for one in every:
        if not isinstance(one, Optimizer):
            raise TypeError(
                "optimizer must be a torch.optim.Optimizer, a list of them or None, not a "
                f"{'list with a ' * listed}{type(one).__name__}. The call is "
                "nbdist.distribute(model, optimizer, plan)."
            )
    names = {id(param): name for name, param in model.named_parameters()}
    holders: dict[int, int] = {}
    for position, one in enumerate(every):
        stepped = _parameter_ids(one)
        if foreign := stepped - names.keys():
            raise ValueError(
                f"{len(foreign)} of the optimizer's {len(stepped)} parameters are not in this "
                "model, so their gradients would not be averaged. Build the optimizer from "
                "model.parameters(), and register any further parameter on the model."
            )
        if shared := next((key for key in names if key in stepped and key in holders), None):
            raise ValueError(
                f"{names[shared]} is in optimizers {holders[shared]} and {position} of the list, "
                "but a parameter is placed with the state of one optimizer. Keep it in one."
            )
        holders |= dict.fromkeys(stepped, position)
    return every


def _parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(param) for group in optimizer.param_groups for param in group["params"]}


def survey(
    model: nn.Module, every: Sequence[Optimizer], known: Mapping[Optimizer, str] | None = None
) -> Survey:
    """``known`` are the reaches that an earlier survey has found."""
    reaches = known or {one: "model" if is_patched(one) else optimizers.reach(one) for one in every}
    holders = {key: one for one in every for key in _parameter_ids(one)}
    reach_of = {key: reaches[one] for key, one in holders.items()}
    compiled = compiled_names(model)
    with dynamo.originals(model) as model:
        modules = dict(model.named_modules(remove_duplicate=False))
        named = list(model.named_parameters(remove_duplicate=False))
        stacks = find_stacks(model)
    names: dict[int, tuple[nn.Parameter, list[str]]] = {}
    for name, param in named:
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
                splittable=reach_of.get(id(param)) != "model",
                elementwise=reach_of.get(id(param), "element") == "element",
                castable=not any(hasattr(user, "running_mean") for user in users),
            )
        )
    params = tuple(param for param, _ in names.values())
    pairs = zip(infos, params, strict=True)
    reasons = {
        i.name: _why_replicated(i.name, holders[id(p)]) for i, p in pairs if not i.splittable
    }
    for one in every if known is None else ():
        placeable = reaches[one] != "model"
        vars(one)[_KNOWN_BY_IDENTITY] = optimizers.known_by_identity(one) if placeable else ()
    unservable = {
        info.name: _why_not_served(info.name, holders[id(param)])
        for info, param in zip(infos, params, strict=True)
        if id(param) in holders
        and id(param) in vars(holders[id(param)]).get(_KNOWN_BY_IDENTITY, ())
    }
    return Survey(
        model,
        params,
        tuple(owners),
        tuple(infos),
        tuple(modules),
        reaches,
        reasons,
        compiled,
        unservable,
        stacks,
    )


def _why_not_served(name: str, optimizer: Optimizer) -> str:
    return (
        f"{type(optimizer).__name__} treats {name} by its identity, position or name, or by a "
        "tensor that it keeps outside its state, and a server has none of those. Use parameter "
        "groups or a plain attribute of the parameter instead, or keep it on the trainers."
    )


def _why_replicated(name: str, optimizer: Optimizer) -> str:
    kind = type(optimizer).__name__
    if is_patched(optimizer):
        return (
            f"{kind}.step has been patched, and may read any tensor, so {name} must be replicated. "
            "Wrap optimizer.step, or register a step hook, instead of patching the class."
        )
    return (
        f"{kind} reads across parameters, so {name} must be replicated. "
        "Remove its pin, or use an optimizer that updates each tensor on its own."
    )


def _kind(users: Sequence[nn.Module]) -> Any:
    if getattr(users[0], "_nbdist_table", False):
        return "table"
    lookups = (isinstance(user, nn.Embedding | nn.EmbeddingBag) and user.sparse for user in users)
    return "sparse" if all(lookups) else "dense"


@dataclass(frozen=True)
class Target:
    """A plan with a placement for every parameter.

    ``completion`` is None unless the forward is taped, and until there is an example to trace.
    """

    resolved: Resolved
    placements: dict[str, Placement]
    completion: Any = None

    def why(self, name: str) -> str:
        placement = self.placements[name]
        stages = placement.stages if isinstance(placement, Layout) else ()
        if not stages:
            return self._why_cut(name)
        where = f"on stage{'s' * (len(stages) > 1)} {', '.join(map(str, stages))}"
        if self.completion is None:
            where += ", by the order of the modules"
        split = name in self.resolved.keys or any(placement.spec)
        return f"{where}; {self._why_cut(name)}" if split else where

    def _why_cut(self, name: str) -> str:
        if name in self.resolved.keys:
            return f"pinned by {self.resolved.keys[name]!r}"
        if name in self.resolved.expert_params:
            return "split by expert, like the pinned parameters of its module"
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
    # Pins are refused below, where the optimizer can be named.
    infos = [replace(i, splittable=True) if i.name in found.unplaceable else i for i in found.infos]
    resolved = with_experts(resolve(plan, infos, found.modules, workers), found.stacks, infos)
    mesh = resolved.mesh
    placements = {info.name: resolved.placement(info) for info in found.infos}
    completion = None
    if example is not None and resolved.taped:
        whole = [info.name for info in found.infos if not info.splittable or info.kind != "dense"]
        completion = spmd.complete(found.model, resolved, example, tracer, whole)
        placements |= completion.layouts
    for name, reason in found.unplaceable.items():
        if not isinstance(where := placements[name], Layout) or mesh.count(where.axes) > 1:
            raise PlanError(reason)
        if where.stages:
            raise PlanError(
                f"Stages keep {name} on some trainers only, but its optimizer may read any "
                "parameter. Leave stages out, or use one that updates each tensor on its own.",
                "stages",
            )
    for name, reason in found.unservable.items():
        if isinstance(placements[name], Served):
            raise PlanError(reason)
    return Target(resolved, placements, completion)
