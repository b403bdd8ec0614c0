"""The facts about a job that all of its parts and stores share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from nbdist import comm
from nbdist._torch import autograd
from nbdist.plan import Plan
from nbdist.sharding.store import ParamGroup, Slot, Store

_NOT_OPTIONS = ("params", "param_names")


@dataclass(eq=False)
class JobState:
    name: str
    uid: str
    """The same on all trainers, and never used again."""
    model: nn.Module
    optimizer: Any
    slots: list[Slot] = field(default_factory=list)
    intercepted: list[Slot] = field(default_factory=list)
    """The slots that are not replicated."""
    stores: list[Store] = field(default_factory=list)
    """The first is the mesh's."""
    plan: Plan = field(default_factory=Plan)
    step: int = 0
    version: int = 0
    """How many moves there have been."""
    closed: str | None = None
    """Why the job has ended, if it has."""
    depth: int = 0
    """How many calls of the model are running."""
    sync: bool = True
    """False under `Job.no_sync`."""
    unsynced: int = 0
    """How many backwards have run under `Job.no_sync` since the last reduction."""
    after_step: list[Callable[[], None]] = field(default_factory=list)
    """Called once a step is wholly over: at the next forward, or the end of the cell."""

    @property
    def phase(self) -> str | None:
        """Which pass is running, if any."""
        return "backward" if autograd.in_backward() else "forward" if self.depth else None

    @property
    def mode(self) -> tuple[Any, ...]:
        """What tells passes apart. `Job.no_sync` may surround only the backward that is to come."""
        microbatch = self.unsynced if self.sync else None
        return microbatch, self.model.training, torch.is_grad_enabled()

    @property
    def lockstep(self) -> bool:
        """Whether the trainers end each backward, and take each step, together."""
        return any(store.lockstep for store in self.stores)

    def groups(self) -> list[ParamGroup]:
        slots = {id(slot.param): slot for slot in self.slots}
        return [
            ParamGroup(
                {key: value for key, value in group.items() if key not in _NOT_OPTIONS},
                tuple(slots[id(param)] for param in group["params"] if id(param) in slots),
            )
            for group in (self.optimizer.param_groups if self.optimizer else ())
        ]

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError(
                f"This model belongs to job {self.name!r}, which has ended: {self.closed}."
            )

    def set_step(self, step: int) -> None:
        self.step = step
        comm.meter.set_step(step)

    def run_after_step(self) -> None:
        for callback in list(self.after_step):
            callback()
