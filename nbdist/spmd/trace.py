"""The graphs of one training step, from a dry run under a recorder."""

import traceback
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nbdist._torch import tracing
from nbdist.plan import ForwardPolicy, PlanError
from nbdist.spmd.dry_run import DryRun, StandIn, roots_of
from nbdist.spmd.example import Example, invent
from nbdist.spmd.graph import Graph
from nbdist.spmd.moe.calls import ExpertForward
from nbdist.spmd.recorded_model import EdgePin, RecordedModel
from nbdist.spmd.recorder import DATA, END_OF_FORWARD, Fallback, Recorder, is_change, replace
from nbdist.spmd.rules.language import RuleError


class Pass(NamedTuple):
    """A graph's run. In a backward one, ``outputs`` are the positions that have a gradient."""

    graph: Graph
    outputs: tuple[int, ...] | None = None
    recomputed: bool = False


@dataclass
class GraphTrace:
    """``passes`` are in the order of their running, and ``reads`` of first use in the forward."""

    passes: list[Pass] = field(default_factory=list)
    fallbacks: dict[Fallback, None] = field(default_factory=dict)
    reads: dict[str, None] = field(default_factory=dict)
    eager_reads: set[str] = field(default_factory=set)
    opaque: frozenset[str] = frozenset()  # modules whose code can't be followed
    entered: dict[int, None] = field(default_factory=dict)  # stages, in the order of first entry
    partial: bool = False  # whether the rest of the forward needs real values

    @property
    def graphs(self) -> list[Graph]:
        return [one.graph for one in self.passes if one.outputs is None and not one.recomputed]


class Tracer:
    """Traces a model on an example, and remembers the results.

    Pass one to `complete` to try many plans quickly. Make a new one if the model changes.
    """

    def __init__(self, model: nn.Module, example: Example) -> None:
        self.model, self.example = model, example
        self._traces: dict[Any, GraphTrace] = {}

    def trace(
        self,
        pins: tuple[EdgePin, ...] = (),
        elsewhere: Collection[str] = (),
        split: Collection[str] = (),
        policy: ForwardPolicy | None = None,
    ) -> GraphTrace:
        key = pins, frozenset(elsewhere), frozenset(split), policy or ForwardPolicy()
        if key not in self._traces:
            self._traces[key] = _trace(self.model, self.example, *key)
        return self._traces[key]


def device_of(model: nn.Module) -> torch.device:
    devices = [parameter.device for parameter in model.parameters() if not parameter.is_meta]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _trace(
    model: nn.Module,
    example: Example,
    pins: Any,
    elsewhere: frozenset[str],
    split: Any,
    policy: ForwardPolicy,
    hooks: bool = False,
) -> GraphTrace:
    run = _RecordedRun(model, hooks, policy, pins, elsewhere, split)
    with run.step(example) as (args, kwargs):
        try:
            with run.autocast(example):
                result = run.again(run.recorded.forward, *args, **kwargs)
            run.backward(roots_of(result))
        except (PlanError, RuleError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            module = run.recorded.innermost(reversed(frames))
            unseen = tracing.in_transform(frames)
            if (unseen or isinstance(error, tracing.Uncomputed)) and module not in elsewhere:
                trace = _trace(model, example, pins, elsewhere | {module}, split, policy, hooks)
                trace.opaque |= {module}
                trace.fallbacks[Fallback(module, "forward", "its code can't be followed")] = None
                return trace
            if not hooks and tracing.has_forward_hooks(model):  # it may not work without them
                return _trace(model, example, pins, elsewhere, split, policy, hooks=True)
            if not run.invented:
                raise PlanError(
                    f"The model fails on the example ({cause}). Pass one trainer's batch, as a "
                    "tuple of args or a dict of kwargs."
                ) from error
            run.trace.partial = True
            reason = f"it can't be followed without real values ({cause})"
            run.report(Fallback("", "the rest of the forward pass", reason))
    return run.trace


class _RecordedRun(DryRun):
    """A `Runner` that notes each graph and makes up its outputs. Other code reads constants."""

    def __init__(self, model: nn.Module, hooks: bool, policy: ForwardPolicy, *plan: Any) -> None:
        super().__init__(model, device_of(model), self._constant, policy, hooks)
        pins, elsewhere, split = plan
        self.recorded = RecordedModel(self.model, self.device, pins, elsewhere, split, policy)
        self.trace = GraphTrace()
        self.anchor = torch.zeros((), requires_grad=True)
        self.invented = False  # whether Python may have acted on made-up values
        self.recomputing = False

    def _constant(self, name: str | None, like: Tensor) -> Tensor:
        if name is None:
            return invent(tuple(like.shape), like.dtype, self.device, 0)
        return torch.full((), 0.01, dtype=like.dtype, device=self.device).expand(like.shape)

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if args and isinstance(args[0], StandIn) and is_change(func, kwargs):
            return args[0]
        if func in (Tensor.stride, Tensor.is_contiguous):
            return func(torch.empty(args[0].shape, device="meta"), *args[1:], **kwargs)
        result = super().call(func, args, kwargs)
        return result.clone() if func == DATA else result  # dense, since code may write into it

    def read(self, stand_in: Any) -> Tensor:
        self.trace.reads[stand_in._nbdist_name] = None
        self.trace.eager_reads.add(stand_in._nbdist_name)
        return super().read(stand_in)

    def run(self, graph: Graph, inputs: Mapping[int, Tensor], barrier: str | None) -> list[Tensor]:
        if not graph.outputs:
            return []
        self.trace.passes.append(Pass(graph, recomputed=self.recomputing))
        names = {s.value: s.name for s in graph.sources if s.name is not None}
        for node in graph.live:
            self.trace.reads.update({names[v]: None for v in node.operands if v in names})
        unread = barrier == END_OF_FORWARD and not self.recomputing
        self.invented |= barrier is not None
        tensors = [inputs[source.value] for source in graph.inputs]
        with torch.enable_grad():
            return list(_MadeUpOutputs.apply(self, graph, unread, self.anchor, *tensors))

    def watch(self, tensor: Tensor, name: str) -> None:
        pass

    def report(self, fallback: Fallback) -> None:
        self.trace.fallbacks[fallback] = None

    def again(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return _DryRecorder(self.recorded, self).call(function, *args, **kwargs)

    def repeating(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self.again, function)

    def backward(self, roots: list[Tensor]) -> None:
        self.recomputing = True
        if roots:
            grads = [root.new_zeros(()).expand(root.shape) for root in roots]
            torch.autograd.grad(roots, self.anchor, grads, allow_unused=True)


class _MadeUpOutputs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: _RecordedRun, graph: Graph, unread: bool, anchor: Tensor, *_: Any
    ) -> Any:
        ctx.run, ctx.graph = run, graph
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(anchor)  # unpacking it makes a checkpoint recompute
        outputs, device = [], run.recorded.device
        for value in graph.outputs:
            meta = graph.metas[value]
            output = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=device)
            outputs.append(output if unread else output.copy_(invent(*meta[::2], device, 0)))
        pairs = zip(outputs, graph.outputs, strict=True)
        ctx.mark_non_differentiable(*(t for t, v in pairs if not graph.metas[v].requires_grad))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        graph, (anchor,) = ctx.graph, ctx.saved_tensors
        positions = tuple(index for index, grad in enumerate(grads) if grad is not None)
        read = tuple(at for at in positions if graph.outputs[at] not in graph.postponed)
        positions = read or positions  # outputs that stay on their stage are taken to be unused
        ctx.run.trace.passes.append(Pass(graph, positions))
        reached, device = graph.reached(positions), ctx.run.recorded.device
        inputs = (
            torch.zeros((), dtype=meta.dtype, device=device).expand(meta.shape)
            if value in reached
            else None
            for value, meta, _ in graph.inputs
        )
        return None, None, None, torch.zeros_like(anchor), *inputs


def _first_group(grouped_mm: Any, rows: Tensor, weights: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A grouped product refuses the strides of made-up weights. This has its shape."""
    if (rows.ndim, weights.ndim) != (2, 3):
        return grouped_mm(rows, weights, *args, **kwargs)
    return (rows @ weights[0]).to(kwargs.get("out_dtype") or rows.dtype)


class _DryRecorder(Recorder):
    """Also keeps the original's parameters out of reach: a global or a helper may hold one."""

    runner: _RecordedRun

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = replace(args, kwargs or {}, lambda t: self.runner.stand_ins.get(id(t), t))
        return super().__torch_function__(func, types, args, kwargs)

    def reach(self, parameter: Tensor, access: Callable[[], Any]) -> Any:
        own = self.runner.stand_ins.get(id(parameter))
        return super().reach(parameter, access if own is None else lambda: own.data)

    def enter_stage(self, stage: int) -> None:
        self.runner.trace.entered[stage] = None
        super().enter_stage(stage)

    def bypassed(self) -> Any:
        return nullcontext()

    def fall_back(self, func: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        func = partial(_first_group, func) if name == "_grouped_mm" else func
        passes, reads = len(self.runner.trace.passes), len(self.runner.trace.eager_reads)
        result, trace = super().fall_back(func, name, *args, **kwargs), self.runner.trace
        self.runner.invented |= (passes, reads) != (len(trace.passes), len(trace.eager_reads))
        return result

    def before_function(self) -> None:
        self.runner.invented |= not self.paused
        super().before_function()

    def plain_module(self, module: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        self.runner.invented = True
        if hasattr(module, "_nbdist_abstract"):
            return module._nbdist_abstract(*args, **kwargs)  # type: ignore[operator]
        if (forward := ExpertForward.of(module)) and (routed := forward.bind(args, kwargs)):
            return routed.made_up(self.runner.anchor)
        if isinstance(module, torch.jit.ScriptModule):
            raise NotImplementedError("TorchScript can't be run without its parameters")
        return type(module).forward(module, *args, **kwargs)

    def reentrant(self, apply: Callable[..., Any], function: Any, *args: Any) -> Any:
        """It moves the same bytes as the other kind, which needs no gradient to be stored."""
        return checkpoint(function, *args[1:], use_reentrant=False)
