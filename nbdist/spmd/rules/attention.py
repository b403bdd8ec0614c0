"""Attention, which splits by heads."""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nbdist.spmd.rules.language import Operand, Rule
from nbdist.spmd.rules.registry import rewrite, rule


@rule(F.scaled_dot_product_attention)
def _attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Rule | None:
    flops = 2 * prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    mask = "... _ _" if attn_mask is not None and attn_mask.ndim > 1 else "_"
    if not enable_gqa or key.shape[-3] == value.shape[-3] in (1, query.shape[-3]):
        operands = dict.fromkeys((query, key, value), "... _ _") | {attn_mask: mask}
        return Rule(operands, "... _ _", random=dropout_p > 0, flops=flops)
    if key.shape[-3] != value.shape[-3]:
        return None
    operands = {query: "... g*h _ _", key: "... g _ _", value: "... g _ _"}
    if attn_mask is not None and attn_mask.ndim > 2:
        operands[attn_mask] = "... g*h _ _"
    return Rule(operands, "... g*h _ _", whole="h", random=dropout_p > 0, flops=flops)


@rewrite(F.multi_head_attention_forward)
def _multi_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Any,
    in_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    **options: Any,
) -> Any:
    """`nn.MultiheadAttention`, with the heads in a dim of their own. PyTorch's merges them."""
    unusual = (bias_k, bias_v, options["static_k"], options["static_v"])
    if add_zero_attn or any(one is not None for one in unusual) or query.ndim != 3:
        return NotImplemented
    (length, batch, _), sources = query.shape, key.shape[0]
    mask, padding, causal = options["attn_mask"], options["key_padding_mask"], options["is_causal"]
    masks = (None, (length, sources), (batch * heads, length, sources))
    if (
        getattr(mask, "shape", None) not in masks
        or getattr(padding, "shape", None) not in (None, (batch, sources))
        or (causal and mask is None)
    ):
        return NotImplemented  # PyTorch's own code explains the mistake

    # Batches are joined along the first dim without a copy.
    if options["use_separate_proj_weight"] or not (query is key is value):
        separate = [options[f"{name}_proj_weight"] for name in "qkv"]
        weights = separate if options["use_separate_proj_weight"] else in_weight.chunk(3)
        biases = [None] * 3 if in_bias is None else in_bias.chunk(3)
        inputs = zip((query, key, value), weights, biases, strict=True)
        projected = [F.linear(x.transpose(0, 1), weight, bias) for x, weight, bias in inputs]
    else:
        projected = list(F.linear(query.transpose(0, 1), in_weight, in_bias).chunk(3, -1))
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)

    causal = causal and padding is None and not options["need_weights"]
    mask = None if causal else _additive(mask, query.dtype)
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, (batch, heads))
    if padding is not None:
        padding = _additive(padding, query.dtype)[:, None, None]
        mask = padding if mask is None else mask + padding
    dropout, scores = dropout if options["training"] else 0.0, None
    if options["need_weights"]:
        scores = q * (heads / width) ** 0.5 @ k.transpose(-2, -1)
        scores = (scores if mask is None else scores + mask.to(scores.dtype)).softmax(-1)
        scores = F.dropout(scores, dropout) if dropout else scores
        mixed = scores @ v
        scores = scores.mean(1) if options["average_attn_weights"] else scores
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal)
    output = F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)
    return output.transpose(0, 1).contiguous(), scores


def _additive(mask: Any, dtype: torch.dtype) -> Any:
    if mask is None or mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, float("-inf"))
