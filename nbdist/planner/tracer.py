"""A dry run on fake tensors, which notes what a step computes and asks of its parameters.

The example is real, so masks and ids are too. The parameters have shapes and no values, and so has
all that is computed from them. Only a model that branches on such values is run with real ones.
"""

import contextlib
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nbdist._torch import autograd, tracing
from nbdist._torch import planner as private
from nbdist.plan import ForwardPolicy, ParamInfo, PlanError
from nbdist.planner.compiled import CompiledEvents
from nbdist.planner.routing import RoutingRecorder
from nbdist.planner.spans import SpanRecorder
from nbdist.planner.trace import Event, KernelCounts, Lookup, ModuleCall, StepTrace
from nbdist.ps.tables import DynamicEmbedding
from nbdist.sharding import parameter
from nbdist.spmd import Example
from nbdist.spmd.dry_run import DryRun, Loss, StandIn, roots_of
from nbdist.spmd.moe.stacks import count_attribute

LARGEST_REAL = 1 << 30
"""The most parameter bytes that are ever allocated, for a model that needs values."""


def trace_step(
    model: nn.Module,
    params: Sequence[ParamInfo],
    example: Example,
    loss: Loss | None,
    values: Mapping[str, Tensor],
    policy: ForwardPolicy,
    compiled: Sequence[str],
) -> StepTrace:
    """``model`` is a skeleton, and ``values`` are the original's where those can be read."""

    def on_fakes(evenly: bool) -> StepTrace:
        with private.fakes() as fake:
            given = model, params, lambda name, like: fake(like), policy, compiled
            return _FakeTensorRun(*given, evenly).run(example, loss)

    try:
        return on_fakes(evenly=False)
    except Exception as error:
        failure = error
    needs_values = isinstance(failure, private.NEEDS_VALUES)
    if sum(info.nbytes for info in params) > LARGEST_REAL:
        if any(map(count_attribute, model.modules())):
            with contextlib.suppress(Exception):
                caveat = "The model is too large to run, so tokens take turns among its experts."
                return replace(on_fakes(evenly=True), caveat=caveat)
        why = "branches on its values" if needs_values else f"failed ({_brief(failure)})"
        return StepTrace.assumed(params, f"The model {why} and is too large to run")

    def real(name: str | None, like: Tensor) -> Tensor:
        if name is not None and name in values:
            return values[name].detach().to("cpu", like.dtype, copy=True)
        made = torch.zeros(like.shape, dtype=like.dtype, device="cpu")
        return made.normal_(0, 0.02) if name and made.is_floating_point() else made

    try:
        trace = _FakeTensorRun(model, params, real, policy, compiled).run(example, loss)
    except _ForeignParameter:
        return StepTrace.assumed(params, "The model uses parameters from outside its modules")
    except Exception as error:
        raise PlanError(
            f"The model does not run on the example: {_brief(error)}. Give one trainer's batch, "
            "as a tuple of args or a dict of kwargs."
        ) from error
    weights = "its present" if values else "random"
    caveat = (
        f"The model depends on its values, so this holds for the example and {weights} weights."
    )
    compiled_trace = trace.compiled and replace(trace.compiled, caveat=caveat)
    return replace(trace, caveat=caveat, compiled=compiled_trace)


class _ForeignParameter(Exception):
    """Backward would reach a parameter that is not the copy's."""


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"


class _FakeTensorRun(DryRun):
    def __init__(
        self,
        model: nn.Module,
        params: Sequence[ParamInfo],
        make: Callable[[str | None, Tensor], Tensor],
        policy: ForwardPolicy,
        compiled: Sequence[str],
        evenly: bool = False,
    ) -> None:
        super().__init__(model, torch.device("cpu"), make, policy)
        self._infos = {info.name: info for info in params}
        self._owners = {private.storage_id(value): name for name, value in self.values.items()}
        self._tickets = itertools.count()
        self._events: list[Event] = []
        self._compiled = CompiledEvents(self.model, compiled)
        self._counter, self._levels = private.KernelCounter(), list[int]()
        self._spans = SpanRecorder(self._counter)
        self._routing = RoutingRecorder(evenly)
        self._lookups: dict[str, list[Lookup]] = defaultdict(list)
        self._calls: dict[str, list[ModuleCall]] = defaultdict(list)
        for name, param in self.model.named_parameters():
            if param.requires_grad:  # a custom Function is given the parameter itself
                param.register_post_accumulate_grad_hook(partial(self._arrived, name))
        for name, module in self.model.named_modules():
            if isinstance(module, DynamicEmbedding):
                table = f"{name}.weight".lstrip(".")
                vars(module)["_lookup"] = partial(self._look_up, table, module)
            if not isinstance(module, torch.jit.ScriptModule):
                vars(module)["forward"] = self._noting(name, module)

    def run(self, example: Example, loss: Loss | None) -> StepTrace:
        hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, lambda unpack: unpack())
        elsewhere = torch.get_default_device().type != "cpu"
        with (
            self.device if elsewhere else contextlib.nullcontext(),
            warnings.catch_warnings(action="ignore"),
            self.step(example) as (args, kwargs),
            self._counter as counter,
        ):
            with hooks, self.autocast(example):
                output = self.model(*args, **kwargs)
            roots = roots_of(output if loss is None else loss(output))
            del output
            nodes = _nodes(roots)
            _refuse_foreign(nodes, set(map(id, self.model.parameters())))
            self._spans.begin_backward(nodes)
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
        work = KernelCounts(counter.ops, counter.flops, counter.half_flops, counter.touched)
        trained = frozenset(event.name for event in self._events if event.what == "grad")
        found = tuple(self._events), trained, dict(self._lookups)
        levels = *self._levels, self._spans.level()
        spans = self._spans.finish()
        trace = StepTrace(*found, dict(self._calls), work, counter.peak, levels, spans)
        trace = replace(trace, routed=dict(self._routing.calls))
        return replace(trace, compiled=self._compiled.replacing(trace))

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in (F.embedding, F.embedding_bag) and isinstance(args[1], StandIn):
            info = self._infos[args[1]._nbdist_name]
            whole = kwargs.get("max_norm") is not None or kwargs.get("scale_grad_by_freq")
            if info.kind == "sparse" and not whole:
                found = _ids(args[0], distinct=True, rows=info.rows)
                self._lookups[info.name].append(Lookup(found, info.nbytes // max(info.rows, 1)))
        return super().call(func, args, kwargs)

    def read(self, stand_in: Any) -> Tensor:
        self._note("read", stand_in._nbdist_name)
        return super().read(stand_in)

    def _arrived(self, name: str, param: Tensor) -> None:
        if parameter.take_grad(param) is not None:
            self.on_gradient(name)

    def on_gradient(self, name: str) -> None:
        self._note("grad", name)

    def _note(self, what: Any, name: str, ticket: int = 0) -> None:
        self._events.append(event := Event(what, name, _phase(), ticket, len(self._events)))
        self._compiled.note(event)
        self._levels.append(self._spans.level())
        if what == "read" and event.phase == "forward":
            self._spans.read(name)

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Mirrors `nbdist.sharding.saved`: a parameter, a view or a cast of one is not kept."""
        if isinstance(tensor, StandIn):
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
            return self.values[name].to(dtype).as_strided(*view)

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
        rows = self.make(None, torch.empty(shape, dtype=weight.dtype, device="meta"))
        return self.attach(weight, rows, name), torch.arange(ids.numel())

    def _noting(self, name: str, module: nn.Module) -> Callable[..., Any]:
        forward = self._routing.forward_of(name, module)

        @wraps(module.forward)
        def noted(*args: Any, **kwargs: Any) -> Any:
            if _phase() == "forward":
                self._spans.enter(name)
            with self._compiled.forward_of(module, _phase(), len(self._events)):
                output = forward(*args, **kwargs)
            self._note_call(name, args, kwargs, output)
            return output

        return noted

    def _note_call(self, name: str, args: Any, kwargs: Any, output: Any) -> None:
        ends = [
            {id(t): t for t in tracing.tree_leaves(end) if isinstance(t, Tensor)}.values()
            for end in ((args, kwargs), output)
        ]
        sizes = [sum(t.numel() * t.itemsize for t in end) for end in ends]
        grads = [sum(t.numel() * t.itemsize for t in end if t.requires_grad) for end in ends]
        self._calls[name].append(ModuleCall(*sizes, *grads))


def _phase() -> str:
    return "backward" if autograd.in_backward() else "forward"


def _ids(ids: Tensor, distinct: bool, rows: int | None = None) -> tuple[int, ...]:
    """Ids that the model computed have no values, and are taken to differ and spread evenly."""
    if private.is_fake(ids):
        count = min(ids.numel(), rows or ids.numel())
        return tuple(i * (rows or count) // count for i in range(count))
    flat = ids.flatten().tolist()
    return tuple(sorted(set(flat)) if distinct else flat)


def _nodes(roots: Sequence[Tensor]) -> set[Any]:
    """Those that backward would run."""
    stack: list[Any] = [root.grad_fn for root in roots]
    seen = set(stack)
    while stack:
        earlier = {edge for edge, _ in stack.pop().next_functions if edge is not None} - seen
        seen |= earlier
        stack += earlier
    return seen


def _refuse_foreign(nodes: set[Any], own: set[int]) -> None:
    leaves = (getattr(node, "variable", None) for node in nodes)
    if any(isinstance(leaf, nn.Parameter) and id(leaf) not in own for leaf in leaves):
        raise _ForeignParameter
