"""How many bytes of state an optimizer keeps for a parameter, found by stepping a copy of it."""

import contextlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from nbdist._torch import planner as private
from nbdist.plan import ParamInfo
from nbdist.ps.optimizers import Recipe, hyperparameters

_LARGEST_REAL = 1 << 22


class StateSize(NamedTuple):
    """Bytes for each element of a shard or block, and bytes that each shard or block has once."""

    per_element: int = 0
    fixed: int = 0


class State(NamedTuple):
    """The state before any gradient has come, as Adagrad has, and after a step."""

    idle: StateSize = StateSize()
    stepped: StateSize = StateSize()
    optimizer: int = 0
    """Its position among the job's."""
    scratch: int = 0
    """The bytes for each element that a step on a GPU allocates, for all tensors at once."""


def measure(
    optimizers: Iterable[optim.Optimizer],
    params: Sequence[nn.Parameter],
    infos: Sequence[ParamInfo],
) -> dict[str, State]:
    """The state of each parameter that an optimizer updates. Optimizers are left as they are."""
    by_id = {id(param): info for param, info in zip(params, infos, strict=True)}
    states = {}
    for position, optimizer in enumerate(optimizers):
        recipe = Recipe.of(optimizer)
        for group in optimizer.param_groups:
            known: dict[tuple[Any, ...], State] = {}
            for info in (by_id[id(param)] for param in group["params"] if id(param) in by_id):
                shape = (3,) * max(len(info.shape), 1) if info.elementwise else info.shape
                key = shape, getattr(torch, info.dtype), info.kind != "dense"
                if key not in known:
                    scratch = _scratch(recipe, group, key[1]) if info.kind == "dense" else 0
                    known[key] = State(*_probe(recipe, group, *key)[:2], position, scratch)
                states[info.name] = known[key]
    return states


def _probe(
    recipe: Recipe,
    group: Mapping[str, Any],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    sparse: bool,
) -> State:
    if not (dtype.is_floating_point or dtype.is_complex):
        return State()
    # A large tensor is only needed for the shapes of its state, which is made before any value.
    device = "cpu" if torch.Size(shape).numel() <= _LARGEST_REAL else "meta"
    options = hyperparameters(group)
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        warnings.catch_warnings(action="ignore"),
    ):
        param = torch.ones(shape, dtype=dtype, device=device, requires_grad=True)
        copy = recipe.build([param], options)
        idle = _size(copy.state.get(param, {}), param)
        grad = torch.ones_like(param)
        param.grad = grad.to_sparse(1) if sparse and isinstance(copy, optim.SparseAdam) else grad
        with contextlib.suppress(Exception):
            copy.step(lambda: torch.ones(())) if isinstance(copy, optim.LBFGS) else copy.step()
        return State(idle, _size(copy.state.get(param, {}), param))


def _scratch(recipe: Recipe, group: Mapping[str, Any], dtype: torch.dtype) -> int:
    """On a GPU, PyTorch's optimizers use ``foreach`` ops unless told otherwise."""
    options = hyperparameters(group)
    if options.get("foreach", False) is None and not options.get("fused"):
        options["foreach"] = True
    if not (options.get("foreach") and dtype.is_floating_point):
        return 0
    counter = private.KernelCounter()
    with torch.inference_mode(False), warnings.catch_warnings(action="ignore"):
        params = [torch.ones(16, 16, dtype=dtype, device="cpu").requires_grad_() for _ in range(4)]
        for param in params:
            param.grad = torch.ones_like(param)
        copy = recipe.build(params, options)
        with contextlib.suppress(Exception):
            copy.step()
            with counter:
                copy.step()
    return counter.peak // sum(param.numel() for param in params)


def _size(state: Mapping[str, Any], param: Tensor) -> StateSize:
    tensors = [entry for entry in state.values() if isinstance(entry, Tensor)]
    cut = [tensor.shape == param.shape for tensor in tensors]
    return StateSize(
        sum(tensor.itemsize for tensor, is_cut in zip(tensors, cut, strict=True) if is_cut),
        sum(t.numel() * t.itemsize for t, is_cut in zip(tensors, cut, strict=True) if not is_cut),
    )
