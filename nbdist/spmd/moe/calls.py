"""One call of a stack of experts, in whichever form its forward takes the tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from nbdist.spmd.model_copy import copy_model
from nbdist.spmd.moe.stacks import argument_names, count_attribute, is_decorated


@dataclass(frozen=True)
class ExpertForward:
    """What is the same in all calls of a module."""

    module: nn.Module
    attribute: str
    size: int
    arguments: tuple[str, ...]

    @classmethod
    def of(cls, module: nn.Module) -> "ExpertForward | None":
        """None unless ``module`` is a stack of experts."""
        if (attribute := count_attribute(module)) is None:
            return None
        return cls(module, attribute, getattr(module, attribute), argument_names(module))

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "ExpertCall | None":
        """None if the arguments are in none of the forms that `experts` lists."""
        named = self.arguments[len(args) :]
        if len(args) > len(self.arguments) or kwargs.keys() != set(named):
            return None
        tokens, *rest = *args, *(kwargs[name] for name in named)
        if not isinstance(tokens, Tensor) or tokens.ndim < 2:
            return None
        rows = prod(tokens.shape[:-1])
        if not rest:
            return None if rows % self.size else ExpertCall(self, tokens)
        if len(rest) == 1:
            listed = isinstance(rest[0], list | tuple) or getattr(rest[0], "ndim", None) == 1
            fits = listed and len(rest[0]) == self.size
            return ExpertCall(self, tokens, counts=rest[0]) if fits else None
        index, weights = rest
        if not (isinstance(index, Tensor) and isinstance(weights, Tensor) and index.ndim > 1):
            return None
        fits = index.shape == weights.shape and prod(index.shape[:-1]) == rows
        whole = index.dtype in (torch.int64, torch.int32)
        return ExpertCall(self, tokens, index, weights) if fits and whole else None


@dataclass(frozen=True)
class ExpertCall:
    """The arguments as the model gave them."""

    forward: ExpertForward
    tokens: Tensor
    index: Tensor | None = None
    weights: Tensor | None = None
    counts: Any = None

    @property
    def top_k(self) -> int:
        return 1 if self.index is None else self.index.shape[-1]

    def choices(self) -> Tensor:
        """The experts of each row."""
        if self.index is not None:
            return self.index.flatten(0, -2).long()
        size, rows, device = self.forward.size, prod(self.tokens.shape[:-1]), self.tokens.device
        each = rows // size if self.counts is None else torch.as_tensor(self.counts, device=device)
        return torch.arange(size, device=device).repeat_interleave(each)[:, None]

    def local(
        self,
        tiles: Mapping[int, Tensor],
        rows: Tensor,
        experts: Tensor,
        weights: Tensor | None,
        counts: Sequence[int],
    ) -> Tensor:
        """Run a copy of the module that has ``tiles`` for the parameters with those ids.

        ``rows`` are sorted by their ``experts``, each of which has ``counts`` of them.
        """
        module = copy_model(self.forward.module, lambda t: tiles.get(id(t), t), hooks=True)
        vars(module)[self.forward.attribute] = len(counts)
        args: tuple[Any, ...]
        if self.index is not None and weights is not None:
            args = rows, experts.to(self.index.dtype)[:, None], weights[:, None]
        elif isinstance(self.counts, Tensor):
            args = rows, self.counts.new_tensor(counts)
        elif self.counts is not None:
            args = rows, list(counts)
        else:
            args = (rows if self.tokens.ndim == 2 else rows.unflatten(0, (len(counts), -1)),)
        result = module.forward(*args)
        if not isinstance(result, Tensor) or prod(result.shape[:-1]) != len(rows):
            raise TypeError(
                f"{type(module).__name__} is split by expert, so its forward must return one "
                "tensor, with a row for each token."
            )
        return result.flatten(0, -2)

    @torch.no_grad()
    def no_results(self, device: torch.device, dtypes: Sequence[torch.dtype]) -> Tensor:
        """No rows of what the module returns. Its parameters compute in ``dtypes``."""
        module, size, width = self.forward.module, self.forward.size, self.tokens.shape[-1]
        if is_decorated(module):
            return self.tokens.new_empty(0, width)
        # Modules fail on no rows, so one expert of zeros gets one.
        tiles = {
            id(p): torch.zeros(p.shape[0] // size, *p.shape[1:], dtype=dtype, device=device)
            for p, dtype in zip(module.parameters(), dtypes, strict=True)
        }
        weights = None if self.weights is None else self.weights.new_ones(1)
        first = torch.zeros(1, dtype=torch.int64, device=device)
        return self.local(tiles, self.tokens.new_zeros(1, width), first, weights, [1])[:0]

    def made_up(self, anchor: Tensor) -> Tensor:
        """For a dry run: zeros for the result, which depend on all that the real one does."""
        params = list(self.forward.module.parameters())
        empty = self.no_results(self.tokens.device, [param.dtype for param in params])
        sources = [self.tokens, self.weights, *[anchor] * any(p.requires_grad for p in params)]
        zero = sum((one.sum() * 0).to(empty) for one in sources if one is not None)
        return empty.new_zeros(*self.tokens.shape[:-1], empty.shape[-1]) + zero
