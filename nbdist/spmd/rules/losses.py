"""Losses, as a loss for each element followed by an ordinary reduction."""

from functools import partial
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nbdist.spmd.rules.language import Operand, Rule, Shard
from nbdist.spmd.rules.layers import check_range, locate
from nbdist.spmd.rules.registry import rewrite, rule

_ELEMENTWISE = (
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
)


def _legacy(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("size_average") is not None or kwargs.get("reduce") is not None


def _reduce_elementwise(loss: Any, *args: Any, reduction: str = "mean", **kwargs: Any) -> Any:
    weighted = kwargs.get("weight") is not None and loss in (F.mse_loss, F.l1_loss, F.huber_loss)
    if reduction not in ("mean", "sum") or _legacy(kwargs) or weighted:
        return NotImplemented
    return getattr(loss(*args, reduction="none", **kwargs), reduction)()


for _loss in _ELEMENTWISE:
    rewrite(_loss)(partial(_reduce_elementwise, _loss))


@rule(*_ELEMENTWISE)
def _elementwise(x: Operand, target: Operand, **kwargs: Any) -> Rule | None:
    if kwargs["reduction"] != "none" or _legacy(kwargs):
        return None
    values = (x, target, *kwargs.values())
    return Rule({value: "..." for value in values if isinstance(value, Operand)}, "...")


@rewrite(F.cross_entropy)
def _reduce_cross_entropy(x: Tensor, target: Tensor, **kwargs: Any) -> Any:
    reduction = kwargs["reduction"]
    if reduction not in ("mean", "sum") or not _by_class(target, kwargs):
        return NotImplemented
    kwargs["reduction"] = "none"
    each = F.cross_entropy(x, target, **kwargs)
    # `nll_loss` over one class adds them up in PyTorch's own order, so the rounding is the same.
    ignored = (target == kwargs["ignore_index"]).long().neg()
    return F.nll_loss(
        each.neg().unsqueeze(min(each.ndim, 1)), ignored, None, None, -1, None, reduction
    )


def _by_class(target: Tensor | Operand, kwargs: dict[str, Any]) -> bool:
    return target.dtype == torch.int64 and kwargs["weight"] is None and not _legacy(kwargs)


@rule(F.cross_entropy, results=True)
def _cross_entropy(results: list[Operand], x: Operand, target: Operand, **kwargs: Any) -> Rule:
    result = results[0]
    if kwargs["reduction"] != "none" or x.ndim < 2 or not _by_class(target, kwargs):
        return Rule({}, ["_"] * result.ndim, flops=3 * prod(x.shape))
    classes, ignored, smoothing = x.shape[1], kwargs["ignore_index"], kwargs["label_smoothing"]

    def split_classes(shard: Shard, x: Tensor, target: Tensor, **kwargs: Any) -> Tensor:
        """One small all-reduce: each trainer's log-sum-exp, the target's logit, the logits' sum."""
        counted = target != ignored
        check_range(target * counted, classes)
        x = x.to(torch.promote_types(result.dtype, torch.float32))
        local, found = locate(target, shard.ranges("c"))
        zero = x.new_zeros(target.shape)
        picked = x.gather(1, local.unsqueeze(1)).squeeze(1) if x.shape[1] else x.sum(1)
        terms = [x.logsumexp(1) if part == shard.part else zero for part in range(shard.parts)]
        terms += [picked.masked_fill(~found, 0), x.sum(1) if smoothing else zero]
        total = shard.sum(torch.stack(terms))
        expected = (1 - smoothing) * total[-2] + smoothing / classes * total[-1]
        return (total[:-2].logsumexp(0) - expected).masked_fill(~counted, 0).to(result.dtype)

    rest = "".join(f" d{index}" for index in range(x.ndim - 2))
    return Rule(
        {x: f"n c{rest}", target: f"n{rest}"},
        f"n{rest}",
        "c",
        partial=split_classes,
        width=lambda parts: (parts + 2) * max(4 // result.dtype.itemsize, 1),
        flops=3 * prod(x.shape),
    )


@rule(F.nll_loss, F.kl_div, F.cosine_similarity, results=True)
def _whole(results: list[Operand], *args: Any, **kwargs: Any) -> Rule:
    return Rule({}, ["_"] * results[0].ndim)
