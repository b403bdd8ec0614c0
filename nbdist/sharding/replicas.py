"""Whether trainers have changed a tensor alike. DDP would let their replicas drift apart."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_NAMED = 3


def alike(first: Tensor, second: Tensor) -> bool:
    """Equal but for rounding, which may differ between devices and with the order of a sum."""
    if first.is_sparse and second.is_sparse:
        first, second = first.coalesce(), second.coalesce()
        same_rows = torch.equal(first.indices(), second.indices())
        return same_rows and alike(first.values(), second.values())
    first, second = first.to_dense(), second.to_dense()
    if torch.equal(first, second):
        return True
    if not (first.is_floating_point() or first.is_complex()):
        return False
    largest = first.abs().nan_to_num(0, 0, 0).max().item()
    slack = largest * min(64 * torch.finfo(first.dtype).eps, 1e-2)
    return torch.allclose(first, second, rtol=0, atol=slack, equal_nan=True)


def close_factors(factors: Sequence[float]) -> bool:
    first = factors[0]
    return all(
        math.isclose(one, first, rel_tol=1e-5) or (math.isnan(one) and math.isnan(first))
        for one in factors
    )


def differing_error(names: Sequence[str]) -> RuntimeError:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return RuntimeError(
        f"The trainers have changed {', '.join(names[:_NAMED])}{more} in different ways, but a "
        "tensor that is sharded or on a server has only one value. Make the same change on every "
        "trainer, with the same seed if it is random, or follow it with dist.broadcast()."
    )
