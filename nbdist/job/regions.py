"""Cuts a compiled model into the regions that are compiled one by one. The planner does so too.

A region's parameters are gathered before it runs, so it must be a small part of a large model.
Regions of one class share their graphs.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbdist._torch import calls, dynamo

_CONTAINERS = nn.ModuleList, nn.Sequential, nn.ModuleDict
_SMALL = 1 << 21
"""So many parameters fit the window of gathered buckets in any case."""


@dataclass(eq=False)
class Region:
    module: nn.Module
    entries: list[tuple[dict[str, Any], str]]
    """Where its modules keep each parameter that no region inside this one has."""
    nested: bool = False
    """Whether it calls other regions, each of which is a graph break."""
    eager: str | None = None
    """Why it is not compiled, if it is not."""


def regions(
    module: nn.Module, model: nn.Module, compiled: Collection[nn.Module] = ()
) -> Iterator[Region]:
    """The regions of ``module``, which is ``model`` or a part of it.

    ``compiled`` is for a copy of a model, whose modules don't show which of them are.
    """
    return _regions(module, max(_SMALL, _size(model) // 2), set(compiled))


def _regions(module: nn.Module, largest: int, compiled: set[nn.Module]) -> Iterator[Region]:
    if why := _why_eager(module):
        yield Region(module, [], eager=why)
        return

    def has_own_call(one: nn.Module) -> bool:
        """Whether it is recomputed, or compiled by itself."""
        return one in compiled or bool(calls.wrappers(one)) or dynamo.is_compiled(one)

    inside = list(module.modules())[1:]
    cut = (
        any(map(_holds_blocks, (module, *inside)))
        or any(has_own_call(one) and not _why_eager(dynamo.original(one)) for one in inside)
        or _size(module) > largest
    )
    region, inner = Region(module, []), []

    def visit(owner: nn.Module) -> None:
        table = dynamo.own_parameters(owner)
        region.entries += [(table, name) for name, param in table.items() if param is not None]
        for given in owner.children():
            child = dynamo.original(given)
            worth_it = cut and _is_called(child) and (_has_parameters(child) or has_own_call(given))
            if child is not given and not dynamo.is_compiled(given):
                inner.append(Region(child, [], eager=""))  # the user's torch.compiler.disable
            elif worth_it or _why_eager(child):
                inner.extend(_regions(child, largest, compiled))
            else:
                visit(child)

    visit(module)
    region.nested = bool(inner)
    yield region
    yield from inner


def _is_called(module: nn.Module) -> bool:
    """Unlike a list or a dict of modules."""
    return type(module).forward is not nn.Module.forward


def _holds_blocks(module: nn.Module) -> bool:
    """Whether it lists several modules of one class that are more than one of PyTorch's layers."""
    members = map(dynamo.original, module.children()) if isinstance(module, _CONTAINERS) else ()
    return max(Counter(map(type, filter(_is_block, members))).values(), default=0) > 1


def _is_block(module: nn.Module) -> bool:
    is_layer = type(module).__module__.startswith("torch.nn.")
    return any(map(_has_parameters, module.children() if is_layer else [module]))


def _why_eager(module: Any) -> str | None:
    tables = (module, *module.children()) if getattr(type(module), "_nbdist_eager", False) else ()
    if any(getattr(one, "_nbdist_table", False) for one in tables):
        return "a dynamic table is looked up by the host"
    if hasattr(module, "_nbdist_home") or type(module.forward).__module__.startswith("nbdist."):
        return "a remote module computes on another worker"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
        return "sparse gradients can't be compiled"
    if why := next((w.why_eager for w in calls.wrappers(module) if hasattr(w, "why_eager")), None):
        return why
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript can't be traced"
    return "nbdist.spmd.eager() was called on it" if vars(module).get("_nbdist_eager") else None


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())
