"""What a recorder needs to know about the model and its plan."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from nbdist._torch import autograd, dynamo, tracing
from nbdist.plan import ForwardPolicy, Layout, PlanError, Resolved
from nbdist.plan.errors import literal
from nbdist.sharding.recompute import called_modules
from nbdist.spmd.rules.shapes import pin

Module = TypeVar("Module", bound=nn.Module)


def eager(module: Module) -> Module:
    """Have ``module`` run as plain PyTorch, on each trainer's own rows and on whole weights.

    It is for code that reads tensors behind PyTorch's back, such as a C++ extension, in a branch
    that the example does not take. Returns the module.
    """
    vars(module)["_nbdist_eager"] = True
    return module


class EdgePin(NamedTuple):
    """A pin on a module's input or output. One from a glob skips tensors of another rank."""

    name: str
    layout: Layout
    exact: bool


def edge_pins(resolved: Resolved) -> tuple[EdgePin, ...]:
    axes = [axis for axis in resolved.mesh.model if resolved.mesh.sizes[axis] > 1]
    return tuple(
        EdgePin(name, layout.only(axes), resolved.keys.get(name, name) == name)
        for name, layout in resolved.activations.items()
    )


class RecordedModel:
    """``names`` and ``modules`` go from the ids of parameters and modules to their names."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        pins: Collection[EdgePin],
        elsewhere: Collection[str],
        split: Collection[str],
        policy: ForwardPolicy,
    ) -> None:
        self.model, self.device, self.split = model, device, frozenset(split)
        self.casts: dict[str | None, torch.dtype] = {
            name: getattr(torch, policy.param_dtype or "") for name in policy.cast
        }
        with dynamo.originals(model):
            self._parameters = dict(model.named_parameters())  # held, so that their ids stay theirs
            modules = dict(model.named_modules(remove_duplicate=False))
        self.names = {id(parameter): name for name, parameter in self._parameters.items()}
        self.modules = {id(module): name for name, module in reversed(modules.items())}
        self._eager = [
            module
            for name, module in modules.items()
            if name in elsewhere
            or getattr(module, "_nbdist_eager", False)
            or isinstance(module, torch.jit.ScriptModule)
        ]
        self.staged = bool(policy.stages)
        self._stages = {
            module: stage
            for stage, name in enumerate(policy.stages, 1)
            for module in called_modules(model, [name])
        }
        self._buffers = {
            name: autograd.own_buffers(module)
            for name, module in modules.items()
            if self.staged and len(autograd.own_buffers(module))
        }
        self._pins: dict[nn.Module, dict[str, EdgePin]] = {}
        for one in pins:
            name, _, edge = one.name.rpartition(":")
            self._pins.setdefault(modules[name], {})[edge] = one

    def buffers(self) -> dict[str, Tensor]:
        """Under stages: the model's buffers as they are now."""
        return {
            f"{module}.{name}".removeprefix("."): buffer
            for module, table in self._buffers.items()
            for name, buffer in table.items()
            if buffer is not None
        }

    def wrappers(
        self,
        run_eagerly: Callable[..., Any],
        paused: Callable[[], bool],
        enter: Callable[[int], None],
    ) -> dict[nn.Module, Callable[..., Any]]:
        """For the modules whose calls need attention, what to call instead.

        ``enter`` is told of each stage whose first module is called.
        """
        pinned = {module: partial(_pinned, pins, paused) for module, pins in self._pins.items()}
        found = pinned | {module: partial(run_eagerly, module) for module in self._eager}
        for module, stage in self._stages.items():
            found[module] = partial(_entering, partial(enter, stage), found.get(module))
        self._root = found.pop(self.model, None)
        return dict(found)

    def innermost(self, frames: Iterable[FrameType]) -> str:
        """The name of the first module that is running in these frames."""
        names = (self.modules.get(id(module)) for module in tracing.running_modules(frames))
        return next((name for name in names if name is not None), "")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = partial(tracing.call_module, self.model)
        return call(*args, **kwargs) if self._root is None else self._root(call, *args, **kwargs)


def _entering(
    enter: Callable[[], None], inner: Any, call: Any, /, *args: Any, **kwargs: Any
) -> Any:
    enter()
    return call(*args, **kwargs) if inner is None else inner(call, *args, **kwargs)


def _pinned(
    pins: Mapping[str, EdgePin], paused: Callable[[], bool], call: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if paused():
        return call(*args, **kwargs)
    if "input" in pins:
        args, kwargs = _pin_first((args, kwargs), pins["input"])
    result = call(*args, **kwargs)
    return _pin_first(result, pins["output"]) if "output" in pins else result


def _pin_first(values: Any, edge: EdgePin) -> Any:
    """Pin the first tensor among ``values``."""
    first = next((leaf for leaf in tracing.tree_leaves(values) if isinstance(leaf, Tensor)), None)
    if first is not None and first.ndim == len(edge.layout.dims):
        pinned = pin(first, edge.layout, edge.name)
        return tracing.tree_map(lambda leaf: pinned if leaf is first else leaf, values)
    if not edge.exact:
        return values
    if first is None:
        raise PlanError(f"{edge.name} holds no tensor. Remove its pin.", "place", edge.name)
    raise PlanError(
        f"{edge.name} has {first.ndim} dims, but {literal(edge.layout.spec)} names "
        f"{len(edge.layout.dims)}. Write one entry for each dim of {list(first.shape)}.",
        "place",
        edge.name,
    )
