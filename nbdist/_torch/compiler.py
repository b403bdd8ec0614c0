"""Compiles nbdist's own entry points with the user's backend, and falls back where that fails."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from nbdist._torch.dynamo import CompileOptions, forget_graphs

_TOO_OFTEN = "it has been compiled too often. TORCH_LOGS=recompiles shows what keeps changing"
_dynamo_log = logging.getLogger("torch._dynamo.convert_frame")
_serials = count()
_reorder_cache = torch._C._dynamo.eval_frame._set_lru_cache  # type: ignore[attr-defined]


class CompileWarning(UserWarning):
    """Part of a compiled model runs eagerly. The results are the same."""


class _UsesData(Exception):
    """A graph takes a tensor's ``.data``, through which changes leave no new version."""


class _Backend:
    """The user's backend, unless it fails on a graph. ``strict`` refuses ``.data``."""

    def __init__(self, compiler: "Compiler", strict: bool) -> None:
        self.compiler, self._strict, self.__name__ = compiler, strict, "nbdist"

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        exc = torch._dynamo.exc
        graphs = (one.graph for one in graph.modules() if isinstance(one, torch.fx.GraphModule))
        targets = (node.target for one in graphs for node in one.nodes)
        if self._strict and torch._C._autograd._get_data_attr in targets:  # type: ignore[attr-defined]
            raise _UsesData
        try:
            return self.compiler.options.backend(graph, inputs)
        except (exc.RestartAnalysis, exc.SkipFrame, *exc.exceptions_allowed_to_be_fallback):
            raise
        except Exception as error:
            self.compiler.warn("A graph", f"the backend failed with {_brief(error)}")
            return graph.forward

    def reset(self) -> None:
        getattr(self.compiler.options.backend, "reset", lambda: None)()


class Compiler:
    """All that is compiled with one backend and its options."""

    def __init__(self, options: CompileOptions) -> None:
        self.options = options
        self.backends = _Backend(self, strict=True), _Backend(self, strict=False)
        self.functions: dict[Any, CompiledFunction] = {}
        self._warned: set[str] = set()

    def warn(self, what: str, why: str) -> None:
        """Once for each cause."""
        if why not in self._warned:
            self._warned.add(why)
            message = f"{what} runs eagerly under torch.compile: {why}."
            warnings.warn(message, CompileWarning, stacklevel=1)


class CompiledFunction:
    """``function`` as one graph if it can be, and otherwise with graph breaks.

    It gets code of its own, since Dynamo keeps graphs and their limit by the code. ``users`` is
    how many callers share it, each of which may need graphs of its own.
    """

    def __init__(
        self, compiler: Compiler, function: Any, what: str, whole: bool = True, users: int = 1
    ) -> None:
        self._compiler, self._what, self.whole = compiler, what, whole
        config, dynamic = torch._dynamo.config, compiler.options.dynamic
        limit = config.recompile_limit * users
        settings = {
            "recompile_limit": limit,
            "accumulated_recompile_limit": max(limit, config.accumulated_recompile_limit),
            "skip_nnmodule_hook_guards": False,  # blocks share graphs, but not their hooks
        }
        strict, lenient = compiler.backends
        one = torch.compile(_renamed(function), backend=strict, fullgraph=True, dynamic=dynamic)
        several = torch.compile(_renamed(function), backend=lenient, dynamic=dynamic)
        self._one = one, config._make_closure_patcher(**settings)
        self._several = several, config._make_closure_patcher(**settings, suppress_errors=True)

    def __call__(self, args: Any, before_breaks: Callable[[], None] | None = None) -> Any:
        """``before_breaks`` is called unless all that will run is a graph without ``.data``."""
        failure = None
        if self.whole:
            exc = torch._dynamo.exc
            try:
                return _run(*self._one, args)
            except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
                failure = _reason(error)  # it comes before anything has run
        if before_breaks is not None:
            before_breaks()
        with _given_up() as causes:
            result = _run(*self._several, args)
        if failure is not None:  # only now is it known not to be a mistake in the call
            self.whole = False
        if failure := failure or next(iter(causes), None):
            self._compiler.warn(f"Part of {self._what}", failure)
        return result


class CompileScope:
    """Which compiler, if any, the user has asked for around the code that is running."""

    def __init__(self) -> None:
        self.current: Compiler | None = None
        self._latest: Compiler | None = None
        self._compilers: list[Compiler] = []

    def compiler(self, options: CompileOptions) -> Compiler:
        if isinstance(own := getattr(options.backend, "compiler_fn", None), _Backend):
            return own.compiler
        for compiler in self._compilers:  # backends can be compared, but not hashed
            if compiler.options == options:
                return compiler
        self._compilers.append(Compiler(options))
        return self._compilers[-1]

    @contextmanager
    def within(self, compiler: Compiler | None) -> Iterator[None]:
        before, self.current = self.current, compiler
        try:
            yield
        finally:
            self.current, self._latest = before, compiler or self._latest

    def notice(self, options: CompileOptions) -> None:
        self._latest = self.compiler(options)

    def take(self) -> Compiler | None:
        """The compiler of any code that has run since this was last called."""
        latest, self._latest = self._latest, None
        return self.current or latest


def call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A frame for Dynamo to start from. It does not start from those of PyTorch's own modules."""
    return function(*args, **kwargs)


def _run(function: Callable[..., Any], patch: Callable[[], Any], args: Any) -> Any:
    """Of the graphs that fit, the oldest runs, so a recomputation saves what its forward did."""
    undo, reorders = patch(), _reorder_cache(False)
    try:
        return function(*args)
    finally:
        _reorder_cache(reorders is not False)
        undo()


@contextmanager
def _given_up() -> Iterator[list[str]]:
    """Yields why Dynamo leaves frames to eager mode, which it would log with its own traceback."""
    causes: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        error = record.exc_info[1] if record.exc_info else None
        if error is None and "hit config" not in str(record.msg):
            return True
        causes.append(_TOO_OFTEN if error is None else _reason(error))
        return False

    _dynamo_log.addFilter(note)
    try:
        yield causes
    except Exception:
        if causes:  # it was the caller's mistake, for which Dynamo would skip the frame for good
            forget_graphs()
        raise
    finally:
        _dynamo_log.removeFilter(note)


def _renamed(function: FunctionType) -> FunctionType:
    """Dynamo learns which sizes vary by the name of the code."""
    name = f"{function.__name__}_{next(_serials)}"
    return FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)


def _reason(error: BaseException) -> str:
    if isinstance(getattr(error, "inner_exception", None), _UsesData):
        return ""
    if isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        return _TOO_OFTEN
    what = getattr(error, "gb_type", None) or _brief(error)
    frames = getattr(error, "real_stack", None)
    where = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"Dynamo can't trace it ({what}{where})"


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
