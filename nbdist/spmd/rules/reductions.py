"""Ops that combine, or compare, the elements along some dims."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nbdist.spmd.rules.language import Operand, Rule, Shard
from nbdist.spmd.rules.registry import functions, rule
from nbdist.spmd.rules.shapes import labels, without


def _reduced(x: Operand, dim: Any) -> list[int]:
    if dim is None or (isinstance(dim, Sequence) and not dim) or not x.ndim:
        return list(range(x.ndim))
    return [one % x.ndim for one in ([dim] if isinstance(dim, int) else dim)]


def _remaining(x: Operand, dims: Sequence[int], result: Operand) -> list[str]:
    kept = without(x, dims)
    return kept if result.ndim == x.ndim else [label for label in kept if label != "_"]


@rule(*functions("sum"), results=True)
def _sum(results: list[Operand], x: Operand, dim: Any = None, *args: Any, **kw: Any) -> Rule:
    dims = _reduced(x, dim)
    summed = " ".join(f"d{index}" for index in dims)
    return Rule({x: labels(x.ndim)}, _remaining(x, dims, results[0]), summed, flops=prod(x.shape))


@rule(*functions("mean"), results=True)
def _mean(results: list[Operand], x: Operand, dim: Any = None, *args: Any, **kw: Any) -> Rule:
    dims = _reduced(x, dim)
    count, keep = prod(x.shape[index] for index in dims), results[0].ndim == x.ndim

    def partial(shard: Shard, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        wide = torch.promote_types(results[0].dtype, torch.float32)
        return shard.sum((x.sum(dims, keep, dtype=wide) / count).to(results[0].dtype))

    summed = " ".join(f"d{index}" for index in dims)
    target = _remaining(x, dims, results[0])
    return Rule({x: labels(x.ndim)}, target, summed, partial=partial, flops=prod(x.shape))


@rule(*functions("max min amax amin argmax argmin logsumexp prod any all var std"), results=True)
def _reduce(results: list[Operand], x: Operand, dim: Any = None, *args: Any, **kw: Any) -> Rule:
    other = kw.get("other", dim)
    if isinstance(other, Operand):  # max(a, b)
        return Rule({x: "...", other: "..."}, "...")
    dims = _reduced(x, None if isinstance(dim, bool) else dim)  # var(x, unbiased)
    return Rule({x: without(x, dims)}, _remaining(x, dims, results[0]), flops=prod(x.shape))


@rule(*functions("norm"), torch.linalg.vector_norm, torch.linalg.norm, results=True)
def _norm(
    results: list[Operand], x: Operand, p: Any = None, dim: Any = None, *args: Any, **kw: Any
) -> Rule:
    dims = _reduced(x, dim)
    return Rule({x: without(x, dims)}, _remaining(x, dims, results[0]), flops=prod(x.shape))


@rule(*functions("softmax log_softmax softmin cumsum cumprod logcumsumexp"))
def _along(x: Operand, dim: int | None = None, *args: Any, **kwargs: Any) -> Rule | None:
    return None if dim is None else Rule({x: without(x, dim)}, without(x, dim))


@rule(*functions("histc"))
def _histogram(x: Operand, *args: Any, **kwargs: Any) -> Rule:
    return Rule({}, "_", flops=prod(x.shape))


@rule(*functions("scatter scatter_add"))
def _scatter(x: Operand, dim: int, index: Operand, src: Any = None, **kwargs: Any) -> Rule:
    tensors = [one for one in (x, index, src) if isinstance(one, Operand)]
    sizes = enumerate(zip(*(tensor.shape for tensor in tensors), strict=True))
    dims = without(x, [dim, *(at for at, own in sizes if len(set(own)) > 1)])
    return Rule(dict.fromkeys(tensors, dims), dims)


@rule(*functions("sort argsort glu"))
def _along_last(x: Operand, dim: int = -1, *args: Any, **kwargs: Any) -> Rule:
    return Rule({x: without(x, dim)}, without(x, dim))


@rule(*functions("topk"), F.normalize)
def _along_second(x: Operand, first: Any = None, dim: int = -1, *args: Any, **kw: Any) -> Rule:
    return Rule({x: without(x, dim)}, without(x, dim))
