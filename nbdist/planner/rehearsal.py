"""Run one forward and backward on a copy of the model, and note what it asks of its parameters.

The example is real, so masks and ids are too. The parameters have shapes and no values, and so has
all that is computed from them. Only a model that branches on such values is run with real ones.
"""

import contextlib
import copy
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nbdist._torch import autograd
from nbdist._torch import planner as private
from nbdist.plan import ParamInfo, PlanError
from nbdist.planner import copies
from nbdist.planner.trace import Call, Event, Lookup, Trace, Work
from nbdist.ps.tables import DynamicEmbedding
from nbdist.sharding import parameter

Loss = Callable[[Any], Tensor]

LARGEST_REAL = 1 << 30
"""The most parameter bytes that are ever allocated, for a model that needs values."""


class Inputs(NamedTuple):
    """One trainer's arguments to the model, and the type that autocast was set to."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None


def rehearse(
    model: nn.Module,
    params: Sequence[ParamInfo],
    inputs: Inputs,
    loss: Loss | None,
    values: Mapping[str, Tensor],
) -> Trace:
    """``model`` is a skeleton, and ``values`` are the original's where those can be read."""
    try:
        with private.fakes() as fake:
            return _Rehearsal(model, params, lambda name, like: fake(like)).run(inputs, loss)
    except Exception as error:
        failure = error
    needs_values = isinstance(failure, private.NEEDS_VALUES)
    if sum(info.nbytes for info in params) > LARGEST_REAL:
        why = "branches on its values" if needs_values else f"failed ({_brief(failure)})"
        return Trace.assumed(params, f"The model {why} and is too large to run")

    def real(name: str | None, like: Tensor) -> Tensor:
        if name is not None and name in values:
            return values[name].detach().to("cpu", copy=True)
        made = torch.zeros(like.shape, dtype=like.dtype, device="cpu")
        return made.normal_(0, 0.02) if name and made.is_floating_point() else made

    try:
        trace = _Rehearsal(model, params, real).run(inputs, loss)
    except _Foreign:
        return Trace.assumed(params, "The model uses parameters from outside its modules")
    except Exception as error:
        raise PlanError(
            f"The model does not run on the example: {_brief(error)}. Give one trainer's batch, "
            "as a tuple of args or a dict of kwargs."
        ) from error
    weights = "its present" if values else "random"
    doubt = f"The model depends on its values, so this holds for the example and {weights} weights."
    return replace(trace, doubt=doubt)


class _Foreign(Exception):
    """Backward would reach a parameter that is not the copy's."""


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"


class _Watched(nn.Parameter):
    """Reports its reads at the points where a job's intercepted parameter would gather."""

    rehearsal: "_Rehearsal"
    title: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if parameter.is_metadata(func):
            with autograd.unintercepted():
                return func(*args, **kwargs)
        if func in (F.embedding, F.embedding_bag) and isinstance(args[1], _Watched):
            args[1].rehearsal.note_lookup(args[1], args[0], kwargs)
        return parameter.call_with(func, args, kwargs, _Watched, lambda p: p.rehearsal.read(p))


class _Use(torch.autograd.Function):
    """``value``, whose gradient marks the parameter ``name`` as trained."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, value: Tensor, name: str, trained: set[str]) -> Tensor:
        ctx.parameter, ctx.trained = name, trained
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, ...]:
        if grad is not None:
            ctx.trained.add(ctx.parameter)
        return None, None, None, None


class _Rehearsal:
    def __init__(
        self,
        model: nn.Module,
        params: Sequence[ParamInfo],
        make: Callable[[str | None, Tensor], Tensor],
    ) -> None:
        self._make = make
        self._infos = {info.name: info for info in params}
        self._names = {id(param): name for name, param in model.named_parameters()}
        self._values: dict[str, Tensor] = {}
        self._owners: dict[int, str] = {}
        self._held: frozenset[str] = frozenset()
        self._tickets = itertools.count()
        self._events: list[Event] = []
        self._trained: set[str] = set()
        self._lookups: dict[str, list[Lookup]] = defaultdict(list)
        self._calls: dict[str, list[Call]] = defaultdict(list)
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            self._model = copies.twin(model, self._convert)
        for name, module in self._model.named_modules():
            if isinstance(module, DynamicEmbedding):
                table = f"{name}.weight".lstrip(".")
                vars(module)["_lookup"] = partial(self._look_up, table, module)
            if not isinstance(module, torch.jit.ScriptModule):
                vars(module)["forward"] = self._noting(name, module.forward)

    def run(self, inputs: Inputs, loss: Loss | None) -> Trace:
        hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, lambda unpack: unpack())
        elsewhere = torch.get_default_device().type != "cpu"
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.device("cpu") if elsewhere else contextlib.nullcontext(),
            torch.compiler.set_stance("force_eager"),
            warnings.catch_warnings(action="ignore"),
        ):
            args, kwargs = private.tree_map(_fresh, (inputs.args, inputs.kwargs))
            with private.Tally() as tally:
                with hooks, torch.autocast("cpu", inputs.autocast, inputs.autocast is not None):
                    output = self._model(*args, **kwargs)
                roots = _roots(output if loss is None else loss(output))
                del output
                _refuse_foreign(roots, set(map(id, self._model.parameters())))
                torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
        work = Work(tally.ops, tally.flops, tally.half_flops, tally.touched)
        found = tuple(self._events), frozenset(self._trained), dict(self._lookups)
        return Trace(*found, dict(self._calls), work, tally.peak)

    def read(self, param: _Watched) -> Tensor:
        name = param.title
        self._note("read", name)
        self._held |= {name}
        with autograd.unintercepted():
            if param.requires_grad and torch.is_grad_enabled():
                return _Use.apply(param, self._values[name], name, self._trained)
        return self._values[name].detach()

    def note_lookup(self, weight: _Watched, ids: Tensor, options: dict[str, Any]) -> None:
        info = self._infos[weight.title]
        whole = options.get("max_norm") is not None or options.get("scale_grad_by_freq")
        if info.kind == "sparse" and not whole:
            found = _ids(ids, distinct=True, rows=info.rows)
            self._lookups[info.name].append(Lookup(found, info.nbytes // max(info.rows, 1)))

    def _convert(self, tensor: Tensor) -> Tensor:
        name = self._names.get(id(tensor))
        if name is None or name not in self._infos:
            return self._make(None, tensor) if tensor.is_meta else tensor.detach().clone()
        value = self._values[name] = self._make(name, tensor)
        self._owners[private.storage_id(value)] = name
        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
        param = nn.Parameter(parameter.placeholder(empty, tensor.shape), tensor.requires_grad)
        if param.requires_grad:  # a custom Function is given the parameter itself
            param.register_post_accumulate_grad_hook(partial(self._arrived, name))
        vars(param).update(rehearsal=self, title=name)
        param.__class__ = _Watched
        return param

    def _arrived(self, name: str, param: Tensor) -> None:
        if parameter.take_grad(param) is not None:
            self._trained.add(name)

    def _note(self, what: Any, name: str, ticket: int = 0) -> None:
        self._held = frozenset(n for n in self._held if autograd.is_aliased(self._values[n]))
        phase = "backward" if autograd.in_backward() else "forward"
        self._events.append(Event(what, name, phase, self._held, ticket))

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Mirrors `nbdist.sharding.saved`: a parameter, a view or a cast of one is not kept."""
        if isinstance(tensor, _Watched):
            return tensor.detach
        name = self._owners.get(private.storage_id(tensor))
        node = autograd.base(tensor).grad_fn
        if name is None and node is not None and node.name() == "ToCopyBackward0":
            name = getattr(node.next_functions[0][0], "parameter", None)
        if name is None:
            return tensor.detach().detach
        ticket, dtype = next(self._tickets), tensor.dtype
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        self._note("save", name, ticket)

        def unpack() -> Tensor:
            self._note("unpack", name, ticket)
            return self._values[name].to(dtype).as_strided(*view)

        return unpack

    def _look_up(
        self, name: str, table: DynamicEmbedding, ids: Tensor, spread: bool
    ) -> tuple[Tensor, Tensor]:
        weight = table.weight
        counted = table.unique and table._binding.table.spec.counts_uses
        keys = _ids(ids, table.unique)
        row_bytes = table.dim * weight.itemsize
        self._lookups[name].append(Lookup(keys, row_bytes, 16 if counted else 8, table.unique))
        shape = (*(ids.shape if spread else [ids.numel()]), table.dim)
        rows = self._make(None, torch.empty(shape, dtype=weight.dtype, device="meta"))
        if weight.requires_grad and torch.is_grad_enabled():
            rows = _Use.apply(torch.empty(0, requires_grad=True), rows, name, self._trained)
        return rows, torch.arange(ids.numel())

    def _noting(self, name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def noted(*args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            self._note_call(name, args, kwargs, output)
            return output

        return noted

    def _note_call(self, name: str, args: Any, kwargs: Any, output: Any) -> None:
        ends = [
            {id(t): t for t in private.tree_leaves(end) if isinstance(t, Tensor)}.values()
            for end in ((args, kwargs), output)
        ]
        sizes = [sum(t.numel() * t.itemsize for t in end) for end in ends]
        grads = [sum(t.numel() * t.itemsize for t in end if t.requires_grad) for end in ends]
        self._calls[name].append(Call(*sizes, *grads))


def _ids(ids: Tensor, distinct: bool, rows: int | None = None) -> tuple[int, ...]:
    """Ids that the model computed have no values, and are taken to differ and spread evenly."""
    if private.is_fake(ids):
        count = min(ids.numel(), rows or ids.numel())
        return tuple(i * (rows or count) // count for i in range(count))
    flat = ids.flatten().tolist()
    return tuple(sorted(set(flat)) if distinct else flat)


def _fresh(value: Any) -> Any:
    if not isinstance(value, Tensor):
        with contextlib.suppress(Exception):  # the model may change it, as it does a cache
            return copy.deepcopy(value)
        return value
    if value.is_meta:
        made = torch.ones(value.shape, dtype=value.dtype, device="cpu")
    else:
        made = value.detach().to("cpu", copy=True)
    return made.requires_grad_(value.requires_grad)


def _roots(output: Any) -> list[Tensor]:
    """Where backward starts: the output's ``loss`` if it has one, else all of it."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    found = private.tree_leaves(output if loss is None else loss)
    for leaf in found:  # it grows: a dataclass or a distribution holds its tensors as attributes
        if not isinstance(leaf, Tensor | nn.Module) and len(found) < 10_000:
            found += private.tree_leaves(getattr(leaf, "__dict__", {}))
    return [leaf for leaf in found if isinstance(leaf, Tensor) and leaf.grad_fn is not None]


def _refuse_foreign(roots: Sequence[Tensor], own: set[int]) -> None:
    stack = [root.grad_fn for root in roots]
    seen = set(stack)
    while stack:
        node: Any = stack.pop()
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and id(leaf) not in own:
            raise _Foreign
        earlier = {edge for edge, _ in node.next_functions if edge is not None} - seen
        seen |= earlier
        stack += earlier
