"""Products, convolutions, embeddings, norms and pooling."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nbdist.plan.layout import Ranges
from nbdist.spmd.rules.language import Operand, Rule, Shard
from nbdist.spmd.rules.registry import functions, rule


@rule(F.linear)
def _linear(input: Operand, weight: Operand, bias: Operand | None = None) -> Rule | None:
    if weight.ndim != 2 or (bias is not None and bias.ndim != 1):
        return None
    operands = {input: "... i", weight: "o i", bias: "o"}
    return Rule(operands, "... o", "i", bias=bias, flops=2 * prod(input.shape) * weight.shape[0])


@rule(*functions("addmm"))
def _addmm(bias: Operand, x: Operand, w: Operand, beta: Any = 1, alpha: Any = 1) -> Rule:
    operands = {bias: ["m", "n"][2 - bias.ndim :], x: "m k", w: "k n"}
    flops = 2 * prod(x.shape) * w.shape[1]
    return Rule(operands, "m n", "k" if beta == 1 else "", bias=bias, flops=flops)


@rule(*functions("matmul mm bmm mv dot __matmul__"), results=True)
def _matmul(results: list[Operand], x: Operand, other: Operand) -> Rule:
    left, right = "... m k" if x.ndim > 1 else "k", "... k n" if other.ndim > 1 else "k"
    output = "..." + " m" * (x.ndim > 1) + " n" * (other.ndim > 1)
    flops = 2 * prod(results[0].shape) * x.shape[-1]
    return Rule({x: left, other: right}, output, "k", flops=flops)


@rule(*functions("baddbmm"))
def _baddbmm(bias: Operand, batch1: Operand, batch2: Operand, **scales: Any) -> Rule:
    operands = {bias: ["b", "m", "n"][3 - bias.ndim :], batch1: "b m _", batch2: "b _ n"}
    return Rule(operands, "b m n", flops=2 * prod(batch1.shape) * batch2.shape[2])


@rule(torch.einsum)
def _einsum(equation: Any, *tensors: Any) -> Rule | None:
    if not isinstance(equation, str) or "->" not in equation:
        return None
    tensors = tuple(tensors[0]) if isinstance(tensors[0], Sequence) else tensors
    inputs, output = equation.replace(" ", "").replace("...", ".").split("->")
    terms = inputs.split(",")
    if any(len(set(term)) < len(term) for term in terms) or ("." in inputs) != ("." in output):
        return None
    words = [" ".join(term).replace(".", "...") for term in (*terms, output)]
    sizes: dict[str, set[int]] = {}
    for term, tensor in zip(terms, tensors, strict=True):
        head, _, tail = term.partition(".")
        ends = zip(tail[::-1], tensor.shape[::-1], strict=False)
        for letter, size in (*zip(head, tensor.shape, strict=False), *ends):
            sizes.setdefault(letter, set()).add(size)
    summed = " ".join(letter for letter in sizes if letter not in output)
    flops = 2 * prod(max(seen) for seen in sizes.values())
    return Rule(dict(zip(tensors, words, strict=False)), words[-1], summed, flops=flops)


def _convolution(x: Operand, w: Operand, bias: Any, groups: int, weight: str, flops: int) -> Rule:
    space, batch = " _" * (w.ndim - 2), "n " * (x.ndim == w.ndim)
    if groups > 1:
        return Rule({x: f"{batch}_{space}"}, f"{batch}_{space}", flops=flops)
    operands = {x: f"{batch}i{space}", w: weight + space, bias: "o"}
    return Rule(operands, f"{batch}o{space}", "i", bias=bias, flops=flops)


@rule(*functions("conv1d conv2d conv3d"), results=True)
def _conv(
    results: list[Operand], input: Operand, weight: Operand, bias: Any = None, *args: Any, **kw: Any
) -> Rule:
    groups = args[3] if len(args) > 3 else kw.get("groups", 1)
    flops = 2 * prod(results[0].shape) * prod(weight.shape[1:])
    if groups == 1 or input.ndim != weight.ndim:
        return _convolution(input, weight, bias, groups, "o i", flops)

    convolve = getattr(F, f"conv{weight.ndim - 2}d")

    def local(shard: Shard, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        kwargs["groups"] = input.shape[1] // weight.shape[1]
        return convolve(input, weight, *args[:4], **kwargs)

    space = " _" * (weight.ndim - 2)
    operands = {input: f"n g*i{space}", weight: f"g*o _{space}", bias: "g*o"}
    return Rule(operands, f"n g*o{space}", sizes={"g": groups}, whole="o", local=local, flops=flops)


@rule(*functions("conv_transpose1d conv_transpose2d conv_transpose3d"))
def _conv_transpose(
    input: Operand, weight: Operand, bias: Any = None, *args: Any, **kwargs: Any
) -> Rule:
    groups = args[3] if len(args) > 3 else kwargs.get("groups", 1)
    flops = 2 * prod(input.shape) * prod(weight.shape[1:])
    return _convolution(input, weight, bias, groups, "i o", flops)


def locate(indices: Tensor, held: Ranges) -> tuple[Tensor, Tensor]:
    """Where ``indices`` lie among the ``held`` ones (0 if nowhere), and which of them do."""
    local, found, offset = torch.zeros_like(indices), torch.zeros_like(indices, dtype=torch.bool), 0
    for start, stop in held:
        inside = (indices >= start) & (indices < stop)
        local, found = torch.where(inside, indices - start + offset, local), found | inside
        offset += stop - start
    return local, found


def check_range(indices: Tensor, size: int) -> None:
    """Fail as a lookup in the whole table would, without making a GPU wait."""
    try:
        indices.new_empty(size).index_select(0, indices.flatten())
    except (IndexError, RuntimeError):
        raise IndexError(f"An index is out of range: it must be from 0 to {size - 1}.") from None


@rule(F.embedding)
def _embedding(ids: Operand, weight: Operand, padding_idx: Any = None, **kw: Any) -> Rule | None:
    if kw.get("max_norm") is not None or kw.get("scale_grad_by_freq") or kw.get("sparse"):
        return None
    rows = weight.shape[0]

    def partial(shard: Shard, ids: Tensor, weight: Tensor, **kwargs: Any) -> Tensor:
        check_range(ids, rows)
        local, found = locate(ids, shard.ranges("v"))
        if not len(weight):
            weight = F.pad(weight, (0, 0, 0, 1))
        vectors = F.embedding(local, weight)
        if padding_idx is not None:
            padding = (ids == padding_idx % rows).unsqueeze(-1)
            vectors = torch.where(padding, vectors.detach(), vectors)
        return shard.sum(vectors.masked_fill(~found.unsqueeze(-1), 0))

    return Rule({ids: "...", weight: "v e"}, "... e", "v", partial=partial, flops=0)


@rule(F.layer_norm, F.rms_norm, torch.layer_norm, torch.rms_norm)
def _layer_norm(x: Operand, normalized_shape: Sequence[int], *args: Any, **kwargs: Any) -> Rule:
    dims = "..." + " _" * len(normalized_shape)
    return Rule({x: dims}, dims, flops=5 * prod(x.shape))


@rule(F.group_norm)
def _group_norm(x: Operand, groups: int, weight: Any = None, bias: Any = None, **kw: Any) -> Rule:
    width = x.shape[1] // groups

    def local(shard: Shard, x: Tensor, groups: int, **kwargs: Any) -> Tensor:
        return F.group_norm(x, x.shape[1] // width, **kwargs)

    dims = "n g*c" + " _" * (x.ndim - 2)
    operands = {x: dims, weight: "g*c", bias: "g*c"}
    return Rule(operands, dims, sizes={"g": groups}, whole="c", local=local)


@rule(F.instance_norm)
def _instance_norm(x: Operand, weight: Any, bias: Any, **kwargs: Any) -> Rule | None:
    if kwargs["running_mean"] is not None or kwargs["running_var"] is not None:
        return None
    dims = "n c" + " _" * (x.ndim - 2)
    return Rule({x: dims, weight: "c", bias: "c"}, dims, flops=5 * prod(x.shape))


@rule(*functions("prelu"))
def _prelu(x: Operand, weight: Operand) -> Rule:
    dims = "n c" + " _" * (x.ndim - 2)
    return Rule({x: dims, weight: "c" * weight.ndim}, dims)


@rule(F.batch_norm)
def _batch_norm(
    x: Operand, mean: Any, var: Any, weight: Any, bias: Any, training: bool, **kwargs: Any
) -> Rule | None:
    if training and mean is not None:
        return None  # it changes its arguments; the recorder calls `tracked_batch_norm` instead
    dims = ("_ c" if training else "n c") + " _" * (x.ndim - 2)
    return Rule({x: dims} | dict.fromkeys((mean, var, weight, bias), "c"), dims)


def tracked_batch_norm(x: Tensor, mean: Tensor, var: Tensor, **kwargs: Any) -> Any:
    """Batch norm in training that returns the new running statistics, and keeps the old."""
    tensors = (x, mean, var, *(value for value in kwargs.values() if isinstance(value, Tensor)))
    if has_torch_function(tensors):
        return handle_torch_function(tracked_batch_norm, tensors, x, mean, var, **kwargs)
    mean, var = mean.clone(), var.clone()
    return F.batch_norm(x, mean, var, **kwargs), mean, var


@rule(tracked_batch_norm)
def _tracked(x: Operand, mean: Operand, var: Operand, weight: Any, bias: Any, **kw: Any) -> Rule:
    dims = "_ c" + " _" * (x.ndim - 2)
    operands = {x: dims} | dict.fromkeys((mean, var, weight, bias), "c")
    return Rule(operands, outputs=[dims, "c", "c"], flops=5 * prod(x.shape))


def _register_pooling(space: int) -> None:
    kinds = ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")

    @rule(*(getattr(F, f"{kind}{space}d") for kind in kinds))
    def pool(x: Operand, *args: Any, **kwargs: Any) -> Rule:
        return Rule({x: "..." + " _" * space}, "..." + " _" * space, flops=prod(x.shape))


for _space in (1, 2, 3):
    _register_pooling(_space)


@rule(F.interpolate)
def _interpolate(x: Operand, *args: Any, **kwargs: Any) -> Rule:
    dims = "n c" + " _" * (x.ndim - 2)
    return Rule({x: dims}, dims)
