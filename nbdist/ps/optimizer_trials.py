"""Take a few steps with a copy of the user's optimizer, on test tensors."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from nbdist.ps import optimizer_copies
from nbdist.ps.whole_tensor_ops import WholeTensorOps

# Before these steps of a late probe, its counters jump: past warm-ups, and onto usual periods.
_JUMPS = {3: 100, 5: 10_000, 7: 14_414_400}


def moving_rate(group: Mapping[str, Any]) -> dict[str, Any]:
    """A warm-up starts at a rate of 0, where nothing would move."""
    return {"lr": 0.01} if isinstance(group.get("lr"), int | float | Tensor) else {}


def train(
    optimizer: optim.Optimizer, samples: Sequence[Tensor], seed: int = 0, late: bool = False
) -> list[Tensor]:
    """There is one sample for each of its parameters."""
    torch.default_generator.manual_seed(seed)
    params = list(distinct_params(optimizer).values())
    sparse = isinstance(optimizer, optim.SparseAdam)
    history: list[list[tuple[dict[str, Any], str, float]]] = []
    for step in range(1, len(samples[0])):
        if late and step in _JUMPS:
            before = {(id(table), key): value for table, key, value in history[0]}
            for table, key, value in history[1]:
                if before.get((id(table), key)) == value - 1:
                    table[key] = table[key] * 0 + _JUMPS[step] - 1
        for param, sample in zip(params, samples, strict=True):
            grad = sample[step].contiguous().clone()
            param.grad = grad.to_sparse(1) if sparse else grad
        optimizer.step()
        if late and step <= 2:
            history.append(_numbers(optimizer))
    return [param.detach() for param in params]


def _numbers(optimizer: optim.Optimizer) -> list[tuple[dict[str, Any], str, float]]:
    """Whatever may be a count of steps."""
    states = (one for one in optimizer.state.values() if isinstance(one, dict))
    tables: list[Any] = [vars(optimizer), optimizer.state, *optimizer.param_groups, *states]
    return [
        (table, key, float(value))
        for table in tables
        for key, value in table.items()
        if type(value) in (int, float) or (isinstance(value, Tensor) and not value.ndim)
    ]


def same(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=1e-5, atol=1e-6, equal_nan=True)


def distinct_params(optimizer: optim.Optimizer) -> dict[int, Tensor]:
    return {id(param): param for group in optimizer.param_groups for param in group["params"]}


def small_samples(optimizer: optim.Optimizer) -> list[Tensor]:
    """For each parameter, a first value and two gradients."""
    generator, here = torch.Generator().manual_seed(0), torch.device("cpu")
    return [
        torch.randn(3, *[3] * param.ndim, generator=generator).to(
            here if param.is_meta else param.device
        )
        for param in distinct_params(optimizer).values()
    ]


def miniature(optimizer: optim.Optimizer, samples: Sequence[Tensor]) -> optim.Optimizer:
    values = dict(zip(distinct_params(optimizer), (s[0] for s in samples), strict=True))
    twin = optimizer_copies.miniature(optimizer, values)
    for group in twin.param_groups:
        group.update(moving_rate(group))
    return twin


def probe_miniature(optimizer: optim.Optimizer, ops: WholeTensorOps) -> Any:
    """Its reach, as far as it does other things to parameters that it knows or that are marked."""
    samples, before = small_samples(optimizer), set(ops.found)
    twin = miniature(optimizer, samples)
    with ops:
        whole = train(twin, samples)
    if ops.found == before:
        return "element"
    for bit, side in itertools.product(range(len(samples).bit_length()), (0, 1)):
        kept = [index >> bit & 1 == side for index in range(len(samples))]
        others = [s if keep else s.roll(1, 0) * 7 for s, keep in zip(samples, kept, strict=True)]
        results = zip(train(miniature(optimizer, others), others), whole, strict=True)
        if not all(same(*pair) for pair in itertools.compress(results, kept)):
            return "model"
    return "tensor"
