"""The usual plans, written out as ordinary ones that can be read, edited and saved.

``example`` is one trainer's batch: a tuple of args, a dict of kwargs, or a `Tracer`. Without one,
a batch is guessed from the model's first layer. The model may be on the meta device.
"""

from collections.abc import Collection, Iterator
from math import prod
from typing import Any

import torch
from torch import nn

from nbdist._torch import dynamo
from nbdist.plan import Layout, Plan, PlanError, Split
from nbdist.plan.syntax import blame, whole_number
from nbdist.spmd.example import abstract, outline
from nbdist.spmd.moe.stacks import ExpertStack, find_stacks
from nbdist.spmd.propagate import Key, Propagation, Spread
from nbdist.spmd.trace import Tracer

_PRODUCTS = frozenset(["linear", "addmm", "matmul", "mm", "einsum", "conv1d", "conv2d", "conv3d"])
_LOW_RANK = 16
"""A layer that widens its input so many times may begin a cut again, as Mamba's time step does."""


def data_parallel(model: nn.Module | None = None) -> Plan:
    """Every trainer holds the whole model, as under DDP."""
    return Plan()


def zero3(model: nn.Module) -> Plan:
    """Each trainer stores some rows of every parameter, and gathers the rest for use."""
    place: dict[str, Any] = {
        name: ("dp", *[None] * (parameter.ndim - 1)) for name, parameter in _dense(model)
    }
    return Plan(place=place)


def tensor_parallel(model: nn.Module, example: Any = None, *, tp: int, dp: int = 1) -> Plan:
    """Megatron's layout: pairs of layers split by their hidden features, and attention by heads.

    The pairs are found from the traced graph, not from names. The plan pins the first weight of
    each, and completion infers the rest. Stacks of experts are split by expert.
    With ``dp``, that many copies train side by side.
    """
    seeds, _ = _pairs(model, example)
    mesh = {"dp": dp, "tp": tp} if dp > 1 else {"tp": tp}
    return Plan(mesh=mesh, place={name: layout.spec for name, layout in seeds.items()})


def two_d(model: nn.Module, example: Any = None, *, dp: int, tp: int) -> Plan:
    """`tensor_parallel` along ``tp``, and `zero3` along ``dp``."""
    seeds, propagation = _pairs(model, example)
    place: dict[str, Any] = {}
    for name, parameter in _dense(model):
        first, *rest = (seeds.get(name) or propagation.layout(name, parameter.ndim)).spec
        place[name] = ("dp" if first is None else (first, "dp"), *rest)
    return Plan(mesh={"dp": dp, "tp": tp}, place=place)


def expert_parallel(model: nn.Module, example: Any = None, ep: int = 2, dp: int = 1) -> Plan:
    """Each of ``ep`` trainers holds some of the experts of every layer, and tokens travel to them.

    The rest of the model is replicated, and computes only a trainer's own rows. With ``dp``, that
    many copies train side by side. Experts are known by their modules, so it needs no ``example``.
    """
    with blame("ep"):
        ep = whole_number(ep, 1)
    with blame("dp"):
        dp = whole_number(dp, 1)
    stacks = _stacks(model)
    if not stacks:
        raise PlanError(
            "Found no experts to split. Stack their weights along dim 0 in one module, and declare "
            "it with nbdist.spmd.experts(module)."
        )
    for name, stack in stacks.items():
        if stack.size < ep:
            raise PlanError(f"{name} has only {stack.size} experts. Lower ep, and raise dp.", "ep")
    mesh = {"dp": dp, "ep": ep} if dp > 1 else {"ep": ep}
    return Plan(mesh=mesh, place={n: one.spec for n, one in _by_expert(model, "ep").items()})


def _stacks(model: nn.Module) -> dict[str, ExpertStack]:
    with dynamo.originals(model) as plain:
        return find_stacks(plain)


def _by_expert(model: nn.Module, axis: str) -> dict[str, Layout]:
    stacked = {name for stack in _stacks(model).values() for name in stack.params}
    return {
        name: Layout((Split((axis,)), *[Split()] * (parameter.ndim - 1)))
        for name, parameter in _dense(model)
        if name in stacked
    }


def _dense(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """The parameters that have rows to split."""
    apart = {
        id(parameter)
        for module in model.modules()
        if getattr(module, "_nbdist_eager", False) or getattr(module, "sparse", False) is True
        for parameter in module.parameters()
    }
    with dynamo.originals(model) as plain:
        named = list(plain.named_parameters())
    return ((n, p) for n, p in named if p.ndim and id(p) not in apart)


def _pairs(model: nn.Module, example: Any) -> tuple[dict[str, Layout], Propagation]:
    """Cut the output features of each layer in turn, wherever a later layer sums the cut away."""
    graphs = tracer_for(model, example).trace(elsewhere=_stacks(model)).graphs
    propagation, seeds = Propagation(graphs, {}), _by_expert(model, "tp")
    weights, candidates = _weights(propagation), []
    for op, tensors in propagation.calls:
        for key, dims in zip(tensors, op.signature.operands, strict=False):
            if op.name in _PRODUCTS and key in weights and len(dims) > 1:
                name, origins = weights[key]
                free = (i for i, dim in enumerate(dims) if dim and dim[0] in op.signature.free)
                candidates += [(name, origins[dim]) for dim in free][:1]
    for key, dim in candidates:
        if propagation.splits[key]:
            continue
        spread = propagation.best(key, dim, ("tp",))
        if _closes(propagation, spread, weights):
            propagation.commit(spread, key)
            seeds[key] = propagation.layout(key, len(propagation.shapes[key]))
    if not seeds:
        raise PlanError(
            "Found no pair of layers to split: tensor parallelism needs a linear layer or a "
            'convolution whose output feeds another. Pin a weight yourself, as ("tp", None).'
        )
    return seeds, propagation


def _weights(propagation: Propagation) -> dict[Key, tuple[str, list[int]]]:
    """Each parameter, and each transpose or cast of one, with the parameter's dim for each dim."""
    shapes = propagation.shapes.items()
    found: dict[Key, tuple[str, list[int]]] = {
        key: (key, list(range(len(shape)))) for key, shape in shapes if isinstance(key, str)
    }
    for op, tensors in propagation.calls:
        if len(tensors) == 2 and tensors[0] in found:
            (before,), (after,) = op.signature.operands, op.signature.outputs
            if all(before) and sorted(before) == sorted(after):
                name, origins = found[tensors[0]]
                found[tensors[1]] = name, [origins[before.index(dim)] for dim in after]
    return found


def _closes(propagation: Propagation, spread: Spread, weights: Collection[Key]) -> bool:
    """Whether the cut ends in products (or a loss), and all after the layers that begin it."""
    begins, ends = list[int](), list[int]()
    for call, (label, _) in spread.labels.items():
        op, tensors = propagation.calls[call]
        if label in op.signature.summed and op.name != "embedding":
            if op.name not in _PRODUCTS and op.name != "cross_entropy":
                return False
            ends.append(call)
        elif op.name in _PRODUCTS and any(key in weights for key in tensors):
            sizes = op.signature.sizes
            rank = prod(sizes[one] for one in op.signature.summed)
            begins += [] if begins and rank * _LOW_RANK <= sizes[label] else [call]
    return not spread.blocked and bool(ends) and max(begins) < min(ends)


def tracer_for(model: nn.Module, example: Any) -> Tracer:
    if isinstance(example, Tracer):
        return example
    if (given := outline(example)) is not None:
        return Tracer(model, given)
    for guess in _guesses(model):
        tracer = Tracer(model, abstract(guess))
        try:
            tracer.trace(elsewhere=_stacks(model))
        except PlanError:
            continue
        return tracer
    raise PlanError("Can't guess what the model takes. Pass one batch as example=(x,).")


def _guesses(model: nn.Module) -> Iterator[torch.Tensor]:
    for module in model.modules():
        weight = next(module.parameters(recurse=False), None)
        if weight is None or weight.ndim < 2:
            continue
        if isinstance(module, nn.Embedding):
            yield torch.zeros(2, 4, dtype=torch.int64)
        elif weight.ndim == 2:
            yield from (
                torch.zeros(*n, weight.shape[1], dtype=weight.dtype) for n in [(2,), (2, 4)]
            )
        else:
            for size in (32, 28, 8):
                shape = (2, weight.shape[1], *[size] * (weight.ndim - 2))
                yield torch.zeros(shape, dtype=weight.dtype)
        return
