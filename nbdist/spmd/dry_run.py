"""One training step on a copy of the model, with no cluster and without the parameters' values.

`nbdist.spmd.trace` runs it under a recorder, for its graphs. `nbdist.planner.trace` runs it on fake
tensors, for its work, its memory and the order in which it uses parameters.
"""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbdist._torch import dynamo, tracing
from nbdist.plan import ForwardPolicy
from nbdist.sharding import parameter, precision, recompute
from nbdist.spmd.example import Example
from nbdist.spmd.model_copy import copy_model
from nbdist.spmd.recorder import tensors_in

Loss = Callable[[Any], Tensor]

_MOST_OUTPUTS = 10_000


class StandIn:
    """Mixed into a copied parameter's class. It is read where a job's parameter would gather."""

    _nbdist_run: "DryRun"
    _nbdist_name: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if parameter.is_metadata(func) or parameter.name_of(func) == "grad":
            with tracing.unintercepted():
                return func(*args, **kwargs)
        first = next(one for one in tensors_in(args, kwargs) if isinstance(one, StandIn))
        return first._nbdist_run.call(func, args, kwargs)


@cache
def _stand_in_class(cls: type) -> type:
    return type(cls.__name__, (StandIn, cls if issubclass(cls, nn.Parameter) else nn.Parameter), {})


class DryRun:
    """``model`` is the copy, and ``stand_ins`` has its parameters by the ids of the originals.

    ``make(name, like)`` gives the value of a parameter or, with no name, of a tensor on meta. The
    copy computes as ``policy`` says: its parameters have the dtype that a job would cast them to.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        make: Callable[[str | None, Tensor], Tensor],
        policy: ForwardPolicy,
        hooks: bool = False,
    ) -> None:
        self.device, self.make = device, make
        self._dtype: Any = getattr(torch, policy.param_dtype) if policy.param_dtype else None
        self.values: dict[str, Tensor] = {}
        self.stand_ins: dict[int, Tensor] = {}
        with _own_generators(device), torch.inference_mode(False), dynamo.originals(model) as plain:
            for name, original in plain.named_parameters():
                with tracing.unintercepted():
                    shape, dtype = original.shape, original.dtype
                dtype = (self._dtype or dtype) if name in policy.cast else dtype
                self.values[name] = make(name, torch.empty(shape, dtype=dtype, device="meta"))
                self.stand_ins[id(original)] = self._stand_in(name, original, dtype)
            self.model = copy_model(model, self._convert, hooks)
        recompute.install(self.model, policy.recompute)

    def _stand_in(self, name: str, original: Tensor, dtype: torch.dtype | None) -> Tensor:
        like = torch.empty(0, dtype=dtype, device=self.device)
        made = nn.Parameter(parameter.placeholder(like, original.shape), original.requires_grad)
        if tracing.has_gradient_hooks(original) and made.requires_grad:
            made.register_hook(lambda grad: None)  # the recorder falls back for these
        vars(made).update({k: v for k, v in vars(original).items() if not k.startswith("_nbdist")})
        vars(made).update(_nbdist_run=self, _nbdist_name=name)
        made.__class__ = _stand_in_class(getattr(original, "_nbdist_class", type(original)))
        return made

    def _convert(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self.stand_ins:
            return self.stand_ins[id(tensor)]
        if tensor.is_meta:
            return self.make(None, tensor)
        return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone()

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A torch function that needs the values of stand-ins."""
        return parameter.call_with(func, args, kwargs, StandIn, self.read)

    def read(self, stand_in: Any) -> Tensor:
        name = stand_in._nbdist_name
        with tracing.unintercepted():
            return self.attach(stand_in, self.values[name], name)

    def attach(self, leaf: Tensor, value: Tensor, name: str) -> Tensor:
        """``value``, whose gradient is reported to `on_gradient`."""
        if leaf.requires_grad and torch.is_grad_enabled():
            return _Use.apply(leaf, value, name, self)
        return value.detach()

    def on_gradient(self, name: str) -> None:
        """Backward has reached a use of this parameter."""

    @contextmanager
    def step(self, example: Example) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Yield the model's arguments, in the modes of a training step."""
        with (
            _own_generators(self.device),
            torch.inference_mode(False),
            torch.enable_grad(),
            tracing.uncompiled(),
        ):
            arguments = example.build(self.device)
            yield precision.cast_inputs(*arguments, self._dtype) if self._dtype else arguments

    def autocast(self, example: Example) -> torch.autocast:
        return torch.autocast(self.device.type, example.autocast, example.autocast is not None)


class _Use(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, value: Tensor, name: str, run: DryRun) -> Tensor:
        ctx.parameter, ctx.run = name, run
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, ...]:
        if grad is not None:
            ctx.run.on_gradient(ctx.parameter)
        return None, None, None, None


def roots_of(output: Any) -> list[Tensor]:
    """Where backward starts: the output's ``loss`` if it has one, else all of it but a cache."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    found = tracing.tree_leaves(output if loss is None else loss)
    for leaf in found:  # it grows: a dataclass or a distribution holds its tensors as attributes
        opaque = isinstance(leaf, Tensor | nn.Module) or type(leaf).__name__.endswith("Cache")
        if not opaque and len(found) < _MOST_OUTPUTS:
            fields = {name: getattr(leaf, name, None) for name in getattr(leaf, "__slots__", ())}
            found += tracing.tree_leaves({**fields, **getattr(leaf, "__dict__", {})})
    return [leaf for leaf in found if isinstance(leaf, Tensor) and leaf.grad_fn is not None]


@contextmanager
def _own_generators(device: torch.device) -> Iterator[None]:
    """Seed every generator, so that all trainers trace alike, and put them back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
