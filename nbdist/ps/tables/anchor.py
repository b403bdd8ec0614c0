"""How the user's own optimizer trains a local table.

A table shows one empty parameter, its anchor. The anchor's ``.grad`` is the summed gradient of the
touched rows, so whatever edits gradients in place (clipping, `GradScaler`, ``zero_grad``) works
unchanged. A hook on every optimizer's step applies it, and hides it from the optimizer itself.
"""

from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbdist import runtime
from nbdist.ps.tables.gradient import RowGradient, summed
from nbdist.ps.tables.rules import RowOptimizer, family
from nbdist.ps.tables.shard import TableShard
from nbdist.ps.tables.table import ShardedTable


class Binding(Protocol):
    """What connects a module to its rows: a `Local`, or a job."""

    table: ShardedTable
    anchor: nn.Parameter

    @property
    def device(self) -> torch.device:
        """Where looked-up rows go."""

    @property
    def trained(self) -> bool:
        """Whether the anchor needs a gradient."""

    def before_lookup(self) -> None:
        """Do what has to wait for the shards, so that the lookup itself does not."""

    def add(self, gradient: RowGradient) -> None:
        """Take a gradient from backward."""

    def claim(self, optimizer: Optimizer) -> None:
        """Raise if ``optimizer``, which holds the anchor and is about to step, can't train it."""


class _Bindings:
    """Kept by the anchor's id and not on it, so that anchors copy and pickle plainly."""

    def __init__(self) -> None:
        self.by_anchor: WeakValueDictionary[int, Any] = WeakValueDictionary()
        register_optimizer_step_pre_hook(_before_step)
        register_optimizer_step_post_hook(_after_step)


def register(anchor: nn.Parameter, binding: Binding) -> None:
    runtime.state(_Bindings).by_anchor[id(anchor)] = binding


def binding_of(parameter: Tensor) -> Binding | None:
    return runtime.state(_Bindings).by_anchor.get(id(parameter))


class Anchor(nn.Parameter):
    """The empty parameter that stands for a table in an optimizer."""

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        local = binding_of(self)
        return local.read() if isinstance(local, Local) else None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if isinstance(local := binding_of(self), Local):
            local.write(value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None


class Local:
    """A table in this process, and its gradient."""

    def __init__(self, anchor: nn.Parameter, table: ShardedTable) -> None:
        self.anchor, self.table = anchor, table
        self.hidden = False
        self._parts: list[RowGradient] = []
        self._shown = False
        anchor.__class__ = Anchor
        register(anchor, self)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.anchor.is_meta else self.anchor.device

    @property
    def trained(self) -> bool:
        return self.anchor.requires_grad

    def before_lookup(self) -> None:
        self.table.catch_up()

    def add(self, gradient: RowGradient) -> None:
        self._drop_if_zeroed()
        self._parts.append(gradient)
        if len(self._parts) > 64:  # Perhaps nobody ever steps or clears.
            self._parts = [summed(self._parts)]

    def claim(self, optimizer: Optimizer) -> None:
        if self.anchor.requires_grad or self._parts:
            family(optimizer)

    def total(self) -> RowGradient | None:
        self._drop_if_zeroed()
        self._parts = [summed(self._parts)] if self._parts else []
        return self._parts[0] if self._parts else None

    def read(self) -> Tensor | None:
        if self.hidden:  # An optimizer looks once at a parameter that has no gradient.
            self.hidden = False
            return None
        if not self._parts:
            return None
        self._parts, self._shown = [summed(self._parts)], True
        values = self._parts[0].values
        # Some norms are undefined for an empty tensor.
        return values if len(values) else values.new_zeros(1, values.shape[1])

    def write(self, value: Tensor | None) -> None:
        if value is None:
            self._parts, self._shown = [], False
            return
        current = self.read()
        if current is None or value.shape != current.shape:
            raise ValueError(
                "A DynamicEmbedding's gradient has one row per touched key. It can be set to None, "
                "or to a tensor of the shape it has now."
            )
        if len(self._parts[0].keys):
            self._parts = [self._parts[0]._replace(values=value.detach())]

    def step(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        gradient = self.total()
        # A fused optimizer does GradScaler's unscaling and skipping itself.
        overflow, factor = (getattr(optimizer, name, None) for name in ("found_inf", "grad_scale"))
        if gradient is not None and not overflow:
            scale = 1.0 if factor is None else 1 / float(factor)
            rule = RowOptimizer.of(optimizer, group)
            keys, values = gradient.keys, gradient.values
            self.table.scatter(
                TableShard.update, keys, values, everywhere=True, scale=scale, rule=rule
            )
            self.table.stepped()
            self.table.catch_up()
        self.hidden = True

    def _drop_if_zeroed(self) -> None:
        """After ``zero_grad(set_to_none=False)`` no row counts as touched, as in a sparse one."""
        if self._shown and not self._parts[0].values.any():
            keys, values, _ = self._parts[0]
            self._parts[0] = RowGradient(keys[:0], values[:0], True)
        self._shown = False


def _tables(optimizer: Optimizer) -> list[tuple[Binding, dict[str, Any]]]:
    if not runtime.state(_Bindings).by_anchor:
        return []
    found = ((binding_of(p), group) for group in optimizer.param_groups for p in group["params"])
    return [(binding, group) for binding, group in found if binding is not None]


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    tables = _tables(optimizer)
    for binding, _ in tables:
        binding.claim(optimizer)
    local = [
        (binding, group)
        for binding, group in tables
        if isinstance(binding, Local) and (binding.anchor.requires_grad or binding.total())
    ]
    if not local:
        return None
    given: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")

    # The closure is the last thing to run before an optimizer reads its gradients: after the
    # user's own hooks, and after the user's closure has made them.
    def closure() -> Any:
        loss = None if given is None else given()
        with torch.no_grad():
            for binding, group in local:
                binding.step(optimizer, group)
        return loss

    return args[:1], {**kwargs, "closure": closure}


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for binding, _ in _tables(optimizer):
        if isinstance(binding, Local):
            binding.hidden = False
