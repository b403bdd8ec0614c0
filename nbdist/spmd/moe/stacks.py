"""Finds the modules that hold a stack of experts, and those that a plan splits by expert."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from inspect import Parameter, signature
from typing import NamedTuple, TypeVar

from torch import nn

from nbdist.plan import Layout, Mesh, ParamInfo, Placement, PlanError, Resolved, Split

Module = TypeVar("Module", bound=nn.Module)

_COUNT = "num_experts"
_UNDECORATED = ("DbrxExperts", "Llama4TextExperts", "ParallelExperts")
"""How the names end of the classes that transformers' ``use_experts_implementation`` leaves out."""
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class ExpertStack(NamedTuple):
    """A module of ``size`` experts, with the names that its parameters have in the model."""

    size: int
    params: tuple[str, ...]


def experts(module: Module, count: str = _COUNT) -> Module:
    """Declare that ``module`` is a stack of experts, so that a plan can split it by expert.

    Its attribute ``count`` holds their number, and each of its parameters has them along dim 0.
    Each trainer calls a copy that has only its own experts, numbered from 0. So ``forward`` must
    tell experts apart by their weights alone, and treat each token by itself. It takes one of:

    - ``(tokens, index, weights)``: rows, with the ``(rows, top_k)`` experts and weights of each.
      It returns each row's weighted sum. An index equal to the count stands for no expert.
    - ``(tokens, counts)``: rows that are sorted by expert, and how many each expert has.
    - ``(tokens)``: equally many rows for each expert, one expert after another.

    Returns the module.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"experts() takes an instance of nn.Module, not {module!r}.")
    if fault := _fault(module, count):
        raise ValueError(f"{type(module).__name__} is not a stack of experts: {fault}")
    vars(module)["_nbdist_experts"] = count
    return module


def count_attribute(module: nn.Module) -> str | None:
    """The attribute that has the number of experts, if ``module`` is a stack of them."""
    own = vars(module)
    count = own.get("_nbdist_experts")
    if count is None and _COUNT in own and (is_decorated(module) or _is_undecorated(module)):
        count = _COUNT
    return count if count is not None and not _fault(module, count) else None


def is_decorated(module: nn.Module) -> bool:
    """Whether it has transformers' choice of a looped, a grouped and a batched forward."""
    return hasattr(type(module), "_apply_gate") and "is_transposed" in vars(module)


def argument_names(module: nn.Module) -> tuple[str, ...]:
    given = list(signature(type(module).forward).parameters.values())[1:]
    return tuple(one.name for one in given if one.kind in _BY_POSITION)


def _is_undecorated(module: nn.Module) -> bool:
    cls = type(module)
    return cls.__module__.startswith("transformers.") and cls.__name__.endswith(_UNDECORATED)


def _fault(module: nn.Module, count: str) -> str | None:
    size = getattr(module, count, None)
    if type(size) is not int or size < 1 or count not in vars(module):
        return f"it has no attribute {count} with their number. Set that, or name it in count=."
    params = dict(module.named_parameters())
    if not params:
        return "it has no parameters."
    flat = type(module).__name__ == "DbrxExperts"  # each expert is a run of rows
    for name, param in params.items():
        if not param.ndim or (param.shape[0] % size if flat else param.shape[0] != size):
            return (
                f"{name} has shape {list(param.shape)}, not the {size} experts along dim 0. Stack "
                "the experts' weights, and keep the router and shared layers outside the module."
            )
    if buffer := next((name for name, _ in module.named_buffers()), None):
        return f"its buffer {buffer} would not be split with them. Keep it outside the module."
    if not 1 <= len(argument_names(module)) <= 3:
        return "its forward must take (tokens, index, weights), (tokens, counts) or (tokens)."
    return None


def find_stacks(model: nn.Module) -> dict[str, ExpertStack]:
    """By the name of each module. ``model`` has no wrappers of `torch.compile`."""
    counts = {
        (name, m): count for name, m in model.named_modules() if (count := count_attribute(m))
    }
    names = {id(param): name for name, param in model.named_parameters()} if counts else {}
    return {
        name: ExpertStack(getattr(module, count), tuple(names[id(p)] for p in module.parameters()))
        for (name, module), count in counts.items()
    }


def expert_axes(placement: Placement, mesh: Mesh) -> tuple[str, ...]:
    """The model axes that cut dim 0, unless one cuts another dim too."""
    if not isinstance(placement, Layout):
        return ()
    first, *rest = placement.only([a for a in mesh.model if mesh.sizes[a] > 1]).dims
    return () if any(dim.axes for dim in rest) else first.axes


def with_experts(
    resolved: Resolved, stacks: Mapping[str, ExpertStack], params: Sequence[ParamInfo]
) -> Resolved:
    """Note the stacks whose pins split them by expert. Their other parameters follow the pins."""
    shapes = {param.name: param.shape for param in params} if stacks else {}
    pins: dict[str, Placement] = {}
    split = {}
    for module, stack in stacks.items():
        pinned = {name: resolved.pins[name] for name in stack.params if name in resolved.pins}
        ways = {expert_axes(pin, resolved.mesh) for pin in pinned.values()}
        if len(ways) != 1 or not (axes := ways.pop()):
            continue
        if resolved.stages:
            raise PlanError(
                f"{module} can't be split by expert in a plan with stages. Remove its pins, so "
                "that each stage holds all the experts of its layers, or remove the stages.",
                "place",
                resolved.keys.get(next(iter(pinned))),
            )
        split[module] = stack.params
        for name in stack.params:
            rows, *others = shapes[name]
            pin = pinned.get(name)
            dims = pin.dims if isinstance(pin, Layout) else (Split(axes), *[Split()] * len(others))
            pins[name] = Layout((replace(dims[0], unit=rows // stack.size), *dims[1:]))
    return replace(resolved, pins=resolved.pins | pins, experts=split) if split else resolved
