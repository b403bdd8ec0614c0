"""Runs what the user has compiled, region by region, with the gathers outside the graphs.

For a region's call its parameters are replaced by their gathered values, so Dynamo sees plain
tensors under every placement. Under a model axis nothing is compiled here: the forward is recorded
as always, and the executor compiles its programs.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from nbdist import runtime
from nbdist._torch import autograd, calls, compiler, dynamo, listening
from nbdist._torch.compiler import CompiledFunction, Compiler, CompileScope
from nbdist.job.regions import Region, regions
from nbdist.sharding import parameter, saved
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot

_UNTRACED = tuple(
    f"nbdist.{name}"
    for name in """
    runtime rpc comm sharding ps checkpoint job spmd.executor spmd.rounds spmd.transfers
    """.split()  # noqa: SIM905
)
"""A compiled training step runs hooks from these in its backward and in the optimizer's step."""


class _Lent(NamedTuple):
    """A gathered value that stands in a module's table of parameters."""

    table: dict[str, Any]
    name: str
    value: Tensor
    param: Tensor


class _Compilations(WeakSet["Compilation"]):
    """Of all of this trainer's jobs."""


class Compilation:
    def __init__(self, state: JobState) -> None:
        self._state = state
        self.scope = CompileScope()
        self.modules: set[int] = set()
        self._slots: dict[int, Slot] = {}
        """Of the parameters that are not plain, by their ids."""
        self._classes: Counter[type] = Counter()
        self._undo: dict[nn.Module, Callable[[], None]] = {}
        self.used: dict[nn.Module, Compiler | None] = {}
        """What compiled each region's latest forward, and so must compile its recomputation."""
        self._lent: list[_Lent] = []
        dynamo.divert(_taker, _UNTRACED)
        runtime.state(_Compilations).add(self)

    def arrange(self) -> None:
        """A plan has come in force. Graphs are kept, and regions are found again on their use."""
        self._unwrap()
        with dynamo.originals(self._state.model) as model:
            modules = list(model.modules())
        self.modules, self._classes = set(map(id, modules)), Counter(map(type, modules))
        managed = (slot for slot in self._state.slots if hasattr(slot.param, "_nbdist_handler"))
        self._slots = {id(slot.param): slot for slot in managed}
        dynamo.keep_out_of_graphs(type(slot.param) for slot in self._slots.values())
        for module in modules:
            dynamo.divert_in_place(module)
        for module in modules:
            if dynamo.options_of(getattr(module, "forward", None)):
                self._cut(module)

    def reset(self) -> None:
        """After a recovery. An interrupt may have struck while a region was being left."""
        self._take_back(0)
        self.scope.current = self._state.saved_together = None

    def remove(self) -> None:
        if self.used:
            dynamo.forget_graphs()  # or it would go on skipping the code between regions
        self.modules, self.used = set(), {}
        self._unwrap()

    def _unwrap(self) -> None:
        while self._undo:
            self._undo.popitem()[1]()

    def run(
        self, module: nn.Module, options: dynamo.CompileOptions, call: Any, args: Any, kwargs: Any
    ) -> Any:
        """Call a compiled module of the job."""
        if module not in self._undo and listening.listener() is None:
            self._cut(module)
        with self.scope.within(self.scope.compiler(options)):
            return call(*args, **kwargs)

    def _cut(self, module: nn.Module) -> None:
        for region in regions(module, self._state.model):
            if region.module not in self._undo:
                own = dynamo.options_of(region.module.forward)
                call = partial(self._call, region, own and self.scope.compiler(own))
                self._undo[region.module] = calls.wrap(region.module, call, innermost=True)

    def _call(
        self, region: Region, own: Compiler | None, call: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """The module's hooks run eagerly, around its compiled ``forward``."""
        module, using = region.module, own or self.scope.current
        if listening.listener() is not None:
            return call(*args, **kwargs)
        if autograd.in_backward():
            using = using or self.used.get(module)
        elif torch.is_grad_enabled() or module.training:
            self.used[module] = using
        if using is None:
            return call(*args, **kwargs)
        if region.eager is not None:
            if region.eager:
                using.warn(type(module).__name__, region.eager)
            return call(*args, **kwargs)
        with self.scope.within(using):
            compiled = partial(self._forward, region, self._function(region, using))
            return calls.with_forward(module, compiled, call, args, kwargs)

    def _function(self, region: Region, using: Compiler) -> CompiledFunction:
        cls = type(region.module)
        if (key := (cls, region.nested)) not in using.functions:
            whole, users = not region.nested, max(self._classes[cls], 1)
            using.functions[key] = CompiledFunction(
                using, compiler.call, cls.__name__, whole, users
            )
        return using.functions[key]

    def _forward(
        self, region: Region, function: CompiledFunction, /, *args: Any, **kwargs: Any
    ) -> Any:
        swapped = [
            (table, name, slot)
            for table, name in (region.entries if self._slots else ())
            if (slot := self._slots.get(id(table.get(name)))) is not None
        ]
        slots = dict.fromkeys(slot for _, _, slot in swapped)
        values: dict[Slot, Tensor] = {slot: parameter.whole(slot.param) for slot in slots}
        addresses: dict[Slot, int] = {}

        def watch() -> None:
            """A plain tensor's ``.data`` has a version counter of its own, and can be replaced."""
            for slot, value in values.items():
                slot.param._nbdist_handler.watch()  # type: ignore[attr-defined]
                addresses[slot] = value.data_ptr()

        outer = len(self._lent)
        try:
            for table, name, slot in swapped:
                self._lent.append(_Lent(table, name, values[slot], slot.param))
                table[name] = values[slot]
            with saved.together(self._state):
                return function((region.module.forward, args, kwargs), watch)
        finally:
            self._take_back(outer)
            for slot, address in addresses.items():
                if values[slot].data_ptr() != address:
                    slot.param.data = values[slot].detach()

    def _take_back(self, keep: int) -> None:
        for table, name, value, param in self._lent[keep:]:
            if table.get(name) is value:
                table[name] = param
        del self._lent[keep:]


def compiled_names(model: nn.Module) -> tuple[str, ...]:
    """The modules that are compiled, or that a job's latest forward has run compiled."""
    marked = {dynamo.original(module) for module in model.modules() if dynamo.is_compiled(module)}
    for one in runtime.state(_Compilations):
        marked.update(module for module, using in one.used.items() if using)
    with dynamo.originals(model) as plain:
        return tuple(name for name, module in plain.named_modules() if module in marked)


def warn_of_graph_break(slot: Slot, callback: Any) -> None:
    """Compiled code is using a parameter that no region has gathered for it."""
    for one in runtime.state(_Compilations):
        if id(slot.module) in one.modules:
            one.scope.compiler(dynamo.options_behind(callback)).warn(
                f"An op on {slot.name}",
                "it uses a distributed parameter outside the call of a compiled module that holds "
                "it. Compile that module, as in module.compile()",
            )


def _taker(module: nn.Module) -> Callable[..., Any] | None:
    return next((c.run for c in runtime.state(_Compilations) if id(module) in c.modules), None)
