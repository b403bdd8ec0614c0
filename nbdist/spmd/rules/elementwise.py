"""Ops that treat each element alone."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nbdist.spmd.rules.language import Operand, Rule
from nbdist.spmd.rules.registry import functions, rewrite, rule

_ARITHMETIC = """
    add sub subtract mul multiply div divide true_divide remainder fmod pow neg
    negative abs sign reciprocal square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan
    asin acos atan atan2 sinh cosh erf erfc floor ceil round trunc clamp clamp_min clamp_max clip
    maximum minimum lerp addcmul addcdiv logaddexp logit xlogy nan_to_num masked_fill rsub
    __rsub__ __rdiv__ __rtruediv__ __pow__ __rpow__ __mod__
"""
_LOGIC = """
    eq ne lt le gt ge __eq__ __ne__ __and__ __or__ __xor__ __invert__ logical_and logical_or
    logical_not logical_xor bitwise_and bitwise_or bitwise_xor bitwise_not isnan isinf isfinite
    where
"""
_ACTIVATIONS = """
    relu relu6 gelu silu mish elu selu celu leaky_relu sigmoid tanh softplus softsign logsigmoid
    hardtanh hardswish hardsigmoid tanhshrink softshrink hardshrink threshold
"""
_COPIES = "clone contiguous detach float double half bfloat16 long int bool"


@rule(*functions(_ARITHMETIC + _LOGIC + _ACTIVATIONS))
def _elementwise(*args: Any, **kwargs: Any) -> Rule:
    values = (*args, *kwargs.values())
    return Rule({value: "..." for value in values if isinstance(value, Operand)}, "...")


@rule(*functions("floor_divide __floordiv__"))
def _floor_divide(*args: Any) -> Rule | None:
    """It has no derivative, and raises if a backward pass so much as visits it."""
    floating = any(isinstance(one, Operand) and one.dtype.is_floating_point for one in args)
    return None if floating else _elementwise(*args)


@rule(Tensor.to)
def _cast(x: Operand, dtype: Any = None, *args: Any, **kwargs: Any) -> Rule | None:
    plain = isinstance(dtype, torch.dtype) and not args and not kwargs
    return Rule({x: "..."}, "...") if plain else None


@rule(*functions(_COPIES))
def _copy(x: Operand, memory_format: Any = None) -> Rule:
    return Rule({x: "..."}, "...")


@rule(F.dropout, F.alpha_dropout)
def _dropout(x: Operand, p: float = 0.5, training: bool = True, inplace: bool = False) -> Rule:
    return Rule({x: "..."}, "...", random=training and p > 0)


def _register_channel_dropout(space: int) -> None:
    @rule(getattr(F, f"dropout{space}d"))
    def channels(x: Operand, p: float, training: bool, inplace: bool = False) -> Rule:
        dims = "n c" + " _" * space if x.ndim == space + 2 else "_ " * x.ndim
        return Rule({x: dims}, dims, random=training and p > 0)


for _space in (1, 2, 3):
    _register_channel_dropout(_space)


def _convert(method: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Reduce a conversion to its dtype, so that the graph mentions no device."""
    if method is Tensor.to and len(args) == 1 and isinstance(args[0], torch.dtype) and not kwargs:
        return NotImplemented
    if kwargs.get("memory_format") is not None or (method is Tensor.type and not args):
        return NotImplemented
    args = tuple(_like(arg) if isinstance(arg, Tensor) else arg for arg in args)
    probe = _like(x)
    result = method(probe, *args, **kwargs)
    if result is probe:
        return x
    if result.device != x.device:
        return NotImplemented
    return x.clone() if result.dtype == x.dtype else x.to(result.dtype)


def _like(x: Tensor) -> Tensor:
    return torch.empty(0, dtype=x.dtype, device=x.device)


def _new(method: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return method(_like(x), *args, **kwargs)


def _fill_like(function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    shape = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return function(shape, *args, **kwargs | {"device": kwargs.get("device") or x.device})


for _method in (Tensor.to, Tensor.cpu, Tensor.type, Tensor.type_as):
    rewrite(_method)(partial(_convert, _method))
# These read nothing but a tensor's shape and type.
for _method in functions("new_zeros new_ones new_full new_empty new_tensor"):
    rewrite(_method)(partial(_new, _method))
for _method in functions("zeros_like ones_like full_like empty_like rand_like randn_like"):
    rewrite(_method)(partial(_fill_like, _method))
