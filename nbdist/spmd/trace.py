"""A dry run of one training step, with no cluster and without the parameters' values."""

import random
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nbdist._torch import tracing
from nbdist.plan import PlanError
from nbdist.spmd.example import Example, invent
from nbdist.spmd.graph import Graph
from nbdist.spmd.recorder import DATA, Fallback, Recorder, is_change, replace, tensors_in
from nbdist.spmd.rules.language import RuleError
from nbdist.spmd.subject import EdgePin, Subject


class Pass(NamedTuple):
    """A graph's run. In a backward one, ``outputs`` are the positions that have a gradient."""

    graph: Graph
    outputs: tuple[int, ...] | None = None
    recomputed: bool = False


@dataclass
class Trace:
    """``passes`` are in the order of their running, and ``reads`` of first use in the forward."""

    passes: list[Pass] = field(default_factory=list)
    fallbacks: dict[Fallback, None] = field(default_factory=dict)
    reads: dict[str, None] = field(default_factory=dict)
    eager_reads: set[str] = field(default_factory=set)
    opaque: frozenset[str] = frozenset()  # modules whose code can't be followed

    @property
    def graphs(self) -> list[Graph]:
        return [one.graph for one in self.passes if one.outputs is None and not one.recomputed]


class Tracer:
    """Traces a model on an example, and remembers the results.

    Pass one to `complete` to try many plans quickly. Make a new one if the model changes.
    """

    def __init__(self, model: nn.Module, example: Example) -> None:
        self.model, self.example = model, example
        self._traces: dict[Any, Trace] = {}

    def trace(
        self,
        pins: tuple[EdgePin, ...] = (),
        elsewhere: Collection[str] = (),
        split: Collection[str] = (),
    ) -> Trace:
        key = pins, frozenset(elsewhere), frozenset(split)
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
    hooks: bool = False,
) -> Trace:
    device = device_of(model)

    def buffer(tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return invent(tuple(tensor.shape), tensor.dtype, device, 0)
        return tensor.detach().clone()

    autocast = torch.autocast(device.type, example.autocast, example.autocast is not None)
    with _keeping_randomness(device), torch.inference_mode(False), torch.enable_grad():
        run = _DryRun(
            Subject(tracing.understudy(model, buffer, hooks), device, pins, elsewhere, split)
        )
        args, kwargs = example.build(device)
        try:
            with autocast:
                result = _DryRecorder(run.subject, run).call(run.subject.forward, *args, **kwargs)
            run.backward(result)
        except (PlanError, RuleError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            module = run.subject.innermost(reversed(frames))
            unseen = any("_functorch" in frame.f_code.co_filename for frame in frames)
            if (unseen or isinstance(error, tracing.Uncomputed)) and module not in elsewhere:
                trace = _trace(model, example, pins, elsewhere | {module}, split, hooks)
                trace.opaque |= {module}
                trace.fallbacks[Fallback(module, "forward", "its code can't be followed")] = None
                return trace
            if not hooks and tracing.has_forward_hooks(model):  # it may not work without them
                return _trace(model, example, pins, elsewhere, split, hooks=True)
            if not run.invented:
                raise PlanError(
                    f"The model fails on the example ({cause}). Pass one trainer's batch, as a "
                    "tuple of args or a dict of kwargs."
                ) from error
            reason = f"it can't be followed without real values ({cause})"
            run.report(Fallback("", "the rest of the forward pass", reason))
    return run.trace


@contextmanager
def _keeping_randomness(device: torch.device) -> Iterator[None]:
    """Seed every generator, so that all trainers trace alike, and put them back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


class _DryRun:
    """A `Runner` that notes each graph, and makes up its outputs."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.trace = subject, Trace()
        self.anchor = torch.zeros((), requires_grad=True)
        self.invented = False  # whether Python may have acted on made-up values
        self.recomputing = False

    def run(self, graph: Graph, inputs: Mapping[int, Tensor], meeting: str | None) -> list[Tensor]:
        if not graph.outputs:
            return []
        self.trace.passes.append(Pass(graph, recomputed=self.recomputing))
        names = {s.value: s.name for s in graph.sources if s.name is not None}
        for node in graph.live:
            self.trace.reads.update({names[v]: None for v in node.operands if v in names})
        unread = meeting == "the end of the forward pass" and not self.recomputing
        self.invented |= meeting is not None
        tensors = [inputs[source.value] for source in graph.inputs]
        with torch.enable_grad():
            return list(_Invent.apply(self, graph, unread, self.anchor, *tensors))

    def watch(self, tensor: Tensor, name: str) -> None:
        pass

    def report(self, fallback: Fallback) -> None:
        self.trace.fallbacks[fallback] = None

    def again(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return _DryRecorder(self.subject, self).call(function, *args, **kwargs)

    def backward(self, result: Any) -> None:
        """Differentiate the ``loss`` that the model returns, or else all that it returns."""
        loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
        leaves = tracing.tree_leaves(result if loss is None else loss)
        leaves += [one for leaf in leaves for one in _fields(leaf)]
        roots = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
        self.recomputing = True
        if roots:
            grads = [root.new_zeros(()).expand(root.shape) for root in roots]
            torch.autograd.grad(roots, self.anchor, grads, allow_unused=True)


def _fields(value: Any) -> list[Any]:
    names = getattr(value, "__dataclass_fields__", ())
    return tracing.tree_leaves([getattr(value, name) for name in names])


class _Invent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _DryRun, graph: Graph, unread: bool, anchor: Tensor, *_: Any) -> Any:
        ctx.run, ctx.graph = run, graph
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(anchor)  # unpacking it makes a checkpoint recompute
        outputs, device = [], run.subject.device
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
        ctx.run.trace.passes.append(Pass(graph, positions))
        reached, device = graph.reached(positions), ctx.run.subject.device
        inputs = (
            torch.zeros((), dtype=meta.dtype, device=device).expand(meta.shape)
            if value in reached
            else None
            for value, meta, _ in graph.inputs
        )
        return None, None, None, torch.zeros_like(anchor), *inputs


class _DryRecorder(Recorder):
    """Gives code that runs at once a constant in place of each parameter."""

    runner: _DryRun

    def locate(self, getter: Any, tensor: Tensor) -> Any:
        if id(tensor) in self.subject.names:
            tensor = torch.empty(0, device=self.subject.device)
        return getter(tensor)

    def bypassed(self) -> Any:
        return nullcontext()

    def plain(self, func: Any, args: Any, kwargs: Any) -> Any:
        names = self.subject.names
        if args and id(args[0]) in names and is_change(func, kwargs):
            return args[0]
        if any(id(tensor) in names for tensor in tensors_in(args, kwargs)):
            counts = getattr(func, "__name__", "") != "__get__" or func == DATA
            args, kwargs = replace(args, kwargs, lambda t: self._stand_in(t, counts, func == DATA))
        return func(*args, **kwargs)

    def fall_back(self, *args: Any, **kwargs: Any) -> Any:
        passes, reads = len(self.runner.trace.passes), len(self.runner.trace.eager_reads)
        result, trace = super().fall_back(*args, **kwargs), self.runner.trace
        self.runner.invented |= (passes, reads) != (len(trace.passes), len(trace.eager_reads))
        return result

    def before_function(self) -> None:
        self.runner.invented |= not self.paused
        super().before_function()

    def _stand_in(self, tensor: Tensor, counts: bool, dense: bool) -> Tensor:
        name = self.subject.names.get(id(tensor))
        if name is None:
            return tensor
        if counts:
            self.runner.trace.reads[name] = None
            self.runner.trace.eager_reads.add(name)
        with tracing.unintercepted():
            options = {"dtype": tensor.dtype, "device": self.subject.device}
            one = torch.full((), 0.01, requires_grad=tensor.requires_grad, **options)  # type: ignore
            return one.expand(tensor.shape).clone() if dense else one.expand(tensor.shape)

    def reach(self, parameter: Tensor, access: Callable[[], Any]) -> Any:
        if id(parameter) not in self.subject.names:
            return super().reach(parameter, access)
        return super().reach(parameter, lambda: self._stand_in(parameter, True, True).detach())

    def plain_module(self, module: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        self.runner.invented = True
        if hasattr(module, "_nbdist_abstract"):
            return module._nbdist_abstract(*args, **kwargs)  # type: ignore[operator]
        if isinstance(module, torch.jit.ScriptModule):
            raise NotImplementedError("TorchScript can't be run without its parameters")
        return type(module).forward(module, *args, **kwargs)

    def reentrant(self, apply: Callable[..., Any], function: Any, *args: Any) -> Any:
        """It moves the same bytes as the other kind, which needs no gradient to be stored."""
        return checkpoint(function, *args[1:], use_reentrant=False)
