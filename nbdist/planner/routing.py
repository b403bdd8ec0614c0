"""Notes each call of a stack of experts in a dry run."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from inspect import unwrap
from typing import Any

import torch
from torch import nn

from nbdist._torch import autograd
from nbdist.planner.trace import RoutedCall
from nbdist.spmd.moe.calls import ExpertCall, ExpertForward
from nbdist.spmd.moe.stacks import is_decorated


class RoutingRecorder:
    """With ``evenly``, tokens take turns among the experts, which then need no values."""

    def __init__(self, evenly: bool) -> None:
        self._evenly = evenly
        self.calls: dict[str, list[RoutedCall]] = defaultdict(list)

    def forward_of(self, name: str, module: nn.Module) -> Callable[..., Any]:
        experts = ExpertForward.of(module)
        if experts is None:
            return module.forward
        return partial(self._forward, name, experts, module.forward)

    def _forward(
        self, name: str, experts: ExpertForward, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if (call := experts.bind(args, kwargs)) is None:
            return forward(*args, **kwargs)
        # A checkpoint may stop inside the call, so until it returns it is like the one before.
        noted = self.calls[name]
        noted.append(_describe(call, noted[-1].result_bytes if noted else 0))
        if self._evenly and call.index is not None:
            turns = torch.arange(call.index.numel(), dtype=call.index.dtype) % experts.size
            args, kwargs = (call.tokens, turns.view(call.index.shape), call.weights), {}
            if is_decorated(experts.module):  # grouped products have no fakes for most dtypes
                forward = partial(unwrap(type(experts.module).forward), experts.module)
        result = forward(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            noted[-1] = noted[-1]._replace(result_bytes=result.shape[-1] * result.itemsize)
        return result


def _describe(call: ExpertCall, result_bytes: int) -> RoutedCall:
    tokens, weights, grad = call.tokens, call.weights, torch.is_grad_enabled()
    return RoutedCall(
        phase="backward" if autograd.in_backward() else "forward",
        experts=call.forward.size,
        rows=tokens.numel() // tokens.shape[-1],
        top_k=call.top_k,
        token_bytes=tokens.shape[-1] * tokens.itemsize,
        weight_bytes=0 if weights is None else call.top_k * weights.itemsize,
        result_bytes=result_bytes,
        token_grads=grad and tokens.requires_grad,
        weight_grads=grad and weights is not None and weights.requires_grad,
        expert_grads=grad and any(p.requires_grad for p in call.forward.module.parameters()),
    )
