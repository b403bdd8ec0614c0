"""Runs the user's Python, and records instead of running the ops that depend on parameters.

The Python runs at every step, so hooks, attributes and branches need no guards. Whatever can't be
recorded first has the tape run, and then runs as usual on this trainer's own rows.
"""

import traceback
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction, set_checkpoint_early_stop

from nbdist._torch import listening, tracing
from nbdist.sharding import recompute
from nbdist.sharding.views import ESCAPES, ParameterView
from nbdist.spmd.graph import Frozen, Graph, Unrecordable, describe, freeze
from nbdist.spmd.recorded_model import RecordedModel
from nbdist.spmd.rules.layers import tracked_batch_norm
from nbdist.spmd.rules.registry import REWRITES, RULES, Entry, functions
from nbdist.spmd.rules.shapes import whole
from nbdist.spmd.tape import DeferredTensor, Tape

END_OF_FORWARD = "the end of the forward pass"
_ATTRIBUTES = """
    shape dtype ndim layout is_nested is_sparse is_quantized itemsize nbytes names
    device is_cuda is_cpu is_meta is_mps is_xpu is_xla
"""
_METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split() if hasattr(Tensor, name)]
    + functions("size dim ndimension numel nelement stride is_contiguous is_floating_point")
    + functions("is_complex element_size __len__ __hash__")
)
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_UNVERSIONED = frozenset([DATA, Tensor.data.__set__, *ESCAPES])  # type: ignore[attr-defined]
_AUGMENTED = {f"__i{name}__": name for name in ("add", "sub", "mul", "div", "pow")}
_AUGMENTED |= {"__itruediv__": "div", "__iand__": "__and__", "__ior__": "__or__"}
_CHANGING = {"__setitem__", "__set__", "__ixor__", "__imod__", "__ifloordiv__", *_AUGMENTED}
_BY_IDENTITY = {"__get__", "register_hook", "grad", "backward", "data_ptr", "untyped_storage"}
_BY_IDENTITY |= {"register_post_accumulate_grad_hook", "retain_grad", "__deepcopy__"}
_READS = {"__bool__", "item", "tolist", "numpy", "__int__", "__float__", "__index__", "repr"}
_READS |= {"__repr__", "__format__", "__array__"}
_ORDINARY = Tensor, nn.Parameter, ParameterView
_NO_RULE = "it is a custom Function with no rule"


@dataclass(frozen=True)
class Fallback:
    """A call that ran on each trainer's own rows and on whole weights."""

    module: str
    op: str
    reason: str

    def __str__(self) -> str:
        return f"{self.op} in {self.module or 'the model'} runs on whole tensors: {self.reason}"


class Runner(Protocol):
    """What a recorder hands its graphs to."""

    def run(self, graph: Graph, inputs: Mapping[int, Tensor], barrier: str | None) -> list[Tensor]:
        """Compute the outputs. With a ``barrier``, go on until all trainers have come to it."""

    def watch(self, tensor: Tensor, name: str) -> None:
        """Later ops of the graph used this output, so a hook on it would miss their gradient."""

    def report(self, fallback: Fallback) -> None: ...

    def repeating(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What records and runs a checkpointed ``function`` during the backward pass."""


class Recorder(TorchFunctionMode):
    def __init__(self, recorded: RecordedModel, runner: Runner) -> None:
        super().__init__()
        self.recorded, self.runner = recorded, runner
        self.tape = Tape(recorded.device, recorded.casts)
        self.paused = False
        self._names, self._device = recorded.names, recorded.device
        self._kind = recorded.device.type
        self._awaited: set[int] = set()
        self._checkpoints = 0
        self._inference = torch.is_inference_mode_enabled()

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call ``function``. Afterwards every tensor that it made is a plain one."""
        wrappers = self.recorded.wrappers(self._eager_module, lambda: self.paused, self.enter_stage)
        with listening.listening(self), tracing.wrapping(wrappers), self:
            result = function(*args, **kwargs)
        self.flush(END_OF_FORWARD)
        return result

    def enter_stage(self, stage: int) -> None:
        """Stages only go up: a module that runs again later does so on the later stage."""
        _, current, checkpoint = self.tape.mark
        self.tape.set_mark(max(stage, current), checkpoint)

    def flush(self, barrier: str | None = None) -> None:
        postpone = self.recorded.staged and barrier == END_OF_FORWARD
        with self._pause(), torch.inference_mode(self._inference):
            self.tape.run(partial(self.runner.run, barrier=barrier), self.runner.watch, postpone)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA or self.paused:
            return func(*args, **kwargs)
        tensors: list[Tensor] = []
        arguments = freeze(args, kwargs, tensors)
        if self.tape.writes and any(id(tracing.base(t)) in self.tape.writes for t in tensors):
            self.flush()
        for tensor in tensors:
            if type(tensor) is DeferredTensor or id(tensor) in self._names:
                break
        else:
            if func in _UNVERSIONED:
                self.unversioned(args[0])
            return func(*args, **kwargs)
        try:
            if not kwargs and func not in REWRITES and (entry := RULES.get(func)) is not None:
                return self._append(entry, arguments, tensors)  # as `_defer` would, but sooner
            return self._defer(func, args, kwargs)
        except Unrecordable as error:
            reason = str(error)
        return self.fall_back(func, name_of(func), reason, args, kwargs)

    def unversioned(self, tensor: Tensor) -> None:
        """From now on ``tensor`` may change without a new version."""
        with tracing.unintercepted():
            if tensor.layout is torch.strided and type(tensor) is not DeferredTensor:
                self.tape.distrust(tensor)

    def plain_module(self, module: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        return call(*args, **kwargs)

    def _defer(self, func: Any, args: Any, kwargs: Any) -> Any:
        if kwargs.get("out") is not None:
            raise Unrecordable("it writes into out=")
        if kwargs.get("inplace") is True:
            return self._in_place(func, args, kwargs | {"inplace": False})
        if (rewrite := REWRITES.get(func)) is not None:
            with self:
                result = rewrite(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func is F.batch_norm and kwargs["training"] and args[1] is not None:
            return self._batch_norm(args, kwargs)
        if (entry := RULES.get(func)) is not None:
            return self._record(entry, args, kwargs)
        if args and type(args[0]) is DeferredTensor:
            wanted = self._requires_grad(args[0])
            if func == _REQUIRES_GRAD:
                return wanted
            if func is Tensor.requires_grad_ and wanted and all((*args[1:], *kwargs.values())):
                return args[0]
        if (pure := _pure_form(func)) in RULES:
            return self._in_place(pure, args, kwargs)
        reads = name_of(func) in _READS
        raise Unrecordable("Python reads its value" if reads else "it has no rule")

    def _record(self, entry: Entry, args: Any, kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        return self._append(entry, freeze(args, kwargs, tensors), tensors)

    def _append(self, entry: Entry, arguments: Frozen, tensors: list[Tensor]) -> Any:
        if tracing.transforms_active():
            raise Unrecordable("it is inside a torch.func transform")
        tape, kind, operands, metas = self.tape, self._kind, [], []
        for tensor in tensors:
            value = tape.value_of(tensor) if type(tensor) is DeferredTensor else self._read(tensor)
            operands.append(value)
            metas.append(tape.metas[value])
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        modes = torch.is_grad_enabled(), autocast
        self.paused = True  # a custom Function with a rule is called to find its shapes
        try:
            op = describe(entry, arguments, tuple(metas), modes, self._device)
        finally:
            self.paused = False
        if isinstance(op, str):
            raise Unrecordable(op)
        if op.identity:
            return tensors[0]
        results = tape.record(op, operands)
        return results[0] if op.pack is None else op.pack(results)

    def _requires_grad(self, pending: DeferredTensor) -> bool:
        return self.tape.metas[self.tape.value_of(pending)].requires_grad

    def _read(self, tensor: Tensor) -> int:
        name = self._names.get(id(tensor))
        if name is None:
            if type(tensor) not in _ORDINARY or tensor.layout is not torch.strided:
                raise Unrecordable("it takes a tensor that is not an ordinary dense one")
            if tensor.is_nested or (tensor.device != self._device and tensor.ndim):
                raise Unrecordable("it takes a tensor that is nested, or on another device")
        elif tracing.has_gradient_hooks(tensor):
            raise Unrecordable(f"{name} has a gradient hook")
        with tracing.unintercepted():
            return self.tape.read(tensor, name)

    def _in_place(self, pure: Any, args: Any, kwargs: Any) -> Any:
        target = args[0]
        if type(target) is not DeferredTensor or not self.tape.is_private(target):
            raise Unrecordable("it changes memory that another tensor shares")
        if self._requires_grad(target) and not torch.is_grad_enabled():
            raise Unrecordable("it changes a tensor under no_grad")
        result = self._record(RULES[pure], args, kwargs) if pure in RULES else None
        if result is None or result.shape != target.shape:
            raise Unrecordable("it has no rule")
        if not torch.can_cast(result.dtype, target.dtype):
            raise Unrecordable("its result has another type")
        result = self._record(RULES[Tensor.to], (result, target.dtype), {})
        if result is not target:
            self.tape.overwrite(target, result)
        return target

    def _batch_norm(self, args: Any, kwargs: Any) -> Any:
        buffers = args[1:]
        if any(type(b) is not Tensor or tracing.base(b) is not b for b in buffers):
            raise Unrecordable("its running statistics are not ordinary buffers")
        result, *updated = self._record(RULES[tracked_batch_norm], args, kwargs)
        self.tape.writes |= {id(b): (b, new) for b, new in zip(buffers, updated, strict=True)}
        return result

    def fall_back(
        self, func: Any, name: str, reason: str, args: Any, kwargs: Any, flush: bool = False
    ) -> Any:
        tensors = tensors_in(args, kwargs)
        changes = is_change(func, kwargs) or func == DATA
        split = [t for t in tensors if self._names.get(id(t)) in self.recorded.split]
        if getattr(func, "__name__", "") in _BY_IDENTITY and not changes:
            split = []
        # Gathering on the tape keeps the trainers in step even if only one of them gets here.
        copies = {}
        for parameter in () if changes or kwargs.get("sparse") else split:
            if parameter.numel() and not tracing.has_gradient_hooks(parameter):
                copies[id(parameter)] = self._record(RULES[whole], (parameter,), {})
        pending = any(type(t) is DeferredTensor for t in tensors)
        if pending or split:
            self.runner.report(Fallback(self._module(), name, reason))
        if name in ("register_hook", "retain_grad") and pending:
            self.tape.run_up_to(args[0], self.flush)
        elif pending or copies or changes or flush:
            self.flush()
        if copies:
            args, kwargs = replace(args, kwargs, lambda t: copies.get(id(t), t))
        versions = [tracing.version(copy) for copy in copies.values()]
        with self._pause():
            result = func(*args, **kwargs)
        if versions != [tracing.version(copy) for copy in copies.values()]:
            raise RuntimeError(
                f"{name} changes {self._names[id(split[0])]} during the forward pass, but got a "
                'gathered copy of it. Pin that parameter to "replicate".'
            )
        return result

    def _module(self) -> str:
        """The name of the innermost module whose code is running."""
        return self.recorded.innermost(frame for frame, _ in traceback.walk_stack(None))

    @contextmanager
    def _pause(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            with self.bypassed():
                yield
        finally:
            self.paused = before

    def bypassed(self) -> Any:
        return tracing.without_mode(self)

    def _eager_module(self, module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.paused:
            self.flush()
        with self._pause():
            return self.plain_module(module, call, args, kwargs)

    def function(self, cls: type, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Called for each custom autograd or script function, which must get real tensors."""
        if self.paused:
            return apply(*args, **kwargs)
        if cls is CheckpointFunction and self.recorded.staged:
            with self._marked_checkpoint(args[0]):
                return args[0](*args[2:])
        if cls is CheckpointFunction:
            return self.reentrant(apply, *args)
        reason = _NO_RULE
        ours = any(
            type(t) is DeferredTensor or id(t) in self._names for t in tensors_in(args, kwargs)
        )
        with tracing.without_mode(self):
            try:
                if ours and cls in RULES:
                    return self._record(RULES[cls], args, kwargs)
            except Unrecordable as error:
                reason = str(error)
        return self.fall_back(apply, cls.__name__, reason, args, kwargs, flush=True)

    def before_function(self) -> None:
        if not self.paused:
            self._awaited = set(map(id, self.tape.live().values()))
            self.flush()

    def in_function(self, cls: type, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Called inside a Function that `function` did not see, whose inputs are real by now."""
        split = self.recorded.split
        if not self.paused and any(
            id(t) in self._awaited or self._names.get(id(t)) in split
            for t in tensors_in(args, kwargs)
        ):
            bound = f"its rule needs it to be called as {cls.__name__}.apply(...)"
            reason = bound if cls in RULES else _NO_RULE
            self.runner.report(Fallback(self._module(), cls.__name__, reason))
        with self._pause():
            return method(*args, **kwargs)

    def reach(self, parameter: Tensor, access: Callable[[], Any]) -> Any:
        if not self.paused:
            self.flush()
        with self._pause():
            return access()

    def reentrant(self, apply: Callable[..., Any], function: Any, *args: Any) -> Any:
        self.flush("the start of a checkpoint")
        with self._pause():
            return apply(self.runner.repeating(function), *args)

    @contextmanager
    def _marked_checkpoint(self, function: Any) -> Iterator[None]:
        """Running the tape here would drain the pipeline, so the stage recomputes these ops."""
        tape, outer = self.tape, self.tape.mark.checkpoint
        self._checkpoints += 1
        repeats = torch.is_grad_enabled() and not recompute.leaves_no_trace(function)
        states = self._buffer_states() if repeats else {}
        before = {name: state for name, state in states.items() if not state[2]}
        tape.set_mark(tape.mark.stage, outer or self._checkpoints)
        try:
            yield
        finally:
            tape.set_mark(tape.mark.stage, outer)
        for name, now in self._buffer_states().items() if before else ():
            if now != before.get(name, now):
                raise RuntimeError(
                    f"{name} changes inside torch.utils.checkpoint. PyTorch would change it again "
                    "in backward, but a stage repeats only the ops. Remove that checkpoint, and "
                    "name the module in the plan's recompute, which changes it once."
                )

    def _buffer_states(self) -> dict[str, tuple[int, int, bool]]:
        """Each one's identity and version, and whether the tape has yet to write to it."""
        with self._pause():
            return {
                name: (id(one), tracing.version(one), id(one) in self.tape.writes)
                for name, one in self.recorded.buffers().items()
            }

    def checkpoint(self, start: Any, function: Any) -> Generator[None, Any, None]:
        """Called for each checkpoint, so that its ops run inside it and are recorded again."""
        if self.paused:
            yield from start(function)
            return
        if self.recorded.staged:
            with self._marked_checkpoint(function):
                yield
            return
        self.flush("the start of a checkpoint")
        steps = start(self.runner.repeating(function))
        with (
            set_checkpoint_early_stop(False),
            self._pause(),
        ):  # so that all trainers recompute alike
            next(steps)
        try:
            yield
            self.flush("the end of a checkpoint")
        except BaseException:
            steps.close()
            raise
        next(steps, None)


def tensors_in(args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
    found: list[Tensor] = []
    freeze(args, kwargs, found)
    return found


def replace(args: Any, kwargs: Any, swap: Callable[[Tensor], Tensor]) -> tuple[Any, Any]:
    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            return swap(value)
        return type(value)(map(visit, value)) if type(value) in (list, tuple) else value

    return visit(tuple(args)), {key: visit(value) for key, value in kwargs.items()}


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__"):
        return str(getattr(func.__self__, "__name__", name))
    return str(name).removesuffix(".default")


def is_change(func: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether a call is of a kind that changes its arguments."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if name in _CHANGING or (name.endswith("_") and not name.endswith("__")):
        return True
    return kwargs.get("inplace") is True or any(
        kwargs.get(option) is not None for option in ("out", "max_norm")
    )


@lru_cache(maxsize=1024)
def _pure_form(func: Any) -> Any:
    """`Tensor.add` for `Tensor.add_` and for ``+=``."""
    name = getattr(func, "__name__", "")
    homes = [home for home in (Tensor, torch, F) if getattr(home, name, None) is func]
    if not homes or not is_change(func, {}) or name == "detach_":
        return None
    return getattr(homes[0], _AUGMENTED.get(name, name[:-1]), None)
