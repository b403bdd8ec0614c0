"""The facts about a job that all of its parts and stores share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from nbdist import comm
from nbdist._torch import autograd
from nbdist.plan import Plan
from nbdist.sharding.store import Content, ParamGroup, Slot, Store

_NOT_OPTIONS = ("params", "param_names")


class JoinHooks(Protocol):
    """What a job reports while it is inside `Job.join`."""

    def start_forward(self) -> None: ...
    def sync_buffers(self) -> None: ...
    def reducing(self, used: int) -> None: ...
    def updating(self, optimizer: Optimizer, scaling: dict[str, Any]) -> None: ...
    def step_ends(self) -> None: ...


@dataclass(eq=False)
class JobState:
    name: str
    uid: str
    """The same on all trainers, and never used again."""
    model: nn.Module
    optimizers: tuple[Optimizer, ...]
    """No parameter is in two of them."""
    slots: list[Slot] = field(default_factory=list)
    intercepted: list[Slot] = field(default_factory=list)
    """The slots that are not replicated."""
    stores: list[Store] = field(default_factory=list)
    """The first is the mesh's."""
    plan: Plan = field(default_factory=Plan)
    step: int = 0
    stepped: set[Optimizer] = field(default_factory=set)
    """The optimizers that have done their part of the step that is under way."""
    updates: int = 0
    """How often any optimizer has stepped."""
    last_update: dict[Optimizer, int] = field(default_factory=dict)
    """What ``updates`` was after each optimizer's latest step."""
    reductions: int = 0
    """How many backwards have ended with their gradients reduced."""
    version: int = 0
    """How many moves there have been."""
    closed: str | None = None
    """Why the job has ended, if it has."""
    read_kept: Callable[[Slot, bool], Content | None] = lambda slot, with_state: None
    """Once it has: reads a slot, if the job's tensors have been kept."""
    resumed: bool = False
    """Whether it has taken over the whole of an earlier job."""
    depth: int = 0
    """How many calls of the model are running."""
    called: bool = False
    """Whether the model itself has been called, and not only its submodules."""
    saved_together: Any = None
    """While a compiled region runs, what `saved.together` has made for it."""
    sync: bool = True
    """False under `Job.no_sync`."""
    unsynced: int = 0
    """How many backwards have run under `Job.no_sync` since the last reduction."""
    after_step: list[Callable[[], None]] = field(default_factory=list)
    """Called once a step is wholly over: at the next forward, or the end of the cell."""
    autosave: Callable[[], None] | None = None
    """Called as each step ends."""
    join: JoinHooks | None = None
    _optimizer_by_param: dict[int, Optimizer] = field(default_factory=dict)

    @property
    def phase(self) -> str | None:
        """Which pass is running, if any."""
        return "backward" if autograd.in_backward() else "forward" if self.depth else None

    @property
    def computing(self) -> bool:
        """Whether parameters are read for the model's own ops, and so in ``param_dtype``."""
        return bool(self.depth) or (self.called and autograd.in_backward_op())

    @property
    def mode(self) -> tuple[Any, ...]:
        """What tells passes apart. `Job.no_sync` may surround only the backward that is to come."""
        microbatch = self.unsynced if self.sync else None
        return microbatch, self.model.training, torch.is_grad_enabled()

    @property
    def lockstep(self) -> bool:
        """Whether the trainers end each backward, and take each step, together."""
        return any(store.lockstep for store in self.stores)

    def groups(self, only: Optimizer | None = None) -> list[ParamGroup]:
        slots = {id(slot.param): slot for slot in self.slots}
        return [
            ParamGroup(
                {key: value for key, value in group.items() if key not in _NOT_OPTIONS},
                tuple(slots[id(param)] for param in group["params"] if id(param) in slots),
                optimizer,
            )
            for optimizer in (self.optimizers if only is None else (only,))
            for group in optimizer.param_groups
        ]

    def optimizer_of(self, slot: Slot) -> Optimizer | None:
        """As of the latest move or step."""
        return self._optimizer_by_param.get(id(slot.param))

    def index_optimizers(self) -> None:
        self._optimizer_by_param = {
            id(param): optimizer
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            for param in group["params"]
        }

    def updated_since(self, slot: Slot, updates: int) -> bool:
        """Whether the slot's optimizer has stepped since there had been so many ``updates``."""
        optimizer = self.optimizer_of(slot)
        return (self.last_update.get(optimizer, 0) if optimizer else self.updates) > updates

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError(
                f"This model belongs to job {self.name!r}, which has ended: {self.closed}."
            )

    def kept(self, slot: Slot, with_state: bool = False) -> Content:
        """A copy of a slot of a job that has ended. Raises unless that has been kept."""
        if (content := self.read_kept(slot, with_state)) is None:
            self.check_open()
        assert content is not None
        return content

    def set_step(self, step: int) -> None:
        self.step = step
        self.stepped.clear()
        comm.meter.set_step(step)

    def run_after_step(self) -> None:
        for callback in list(self.after_step):
            callback()
