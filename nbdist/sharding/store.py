"""What a job asks of whatever holds its parameters: the mesh, the servers, or a dynamic table."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from nbdist.plan import ParamInfo, Placement, Resolved

if TYPE_CHECKING:
    from nbdist.job.job import Job


@dataclass(eq=False)
class Slot:
    """One parameter of a job, under whichever placement it has now."""

    index: int
    info: ParamInfo
    param: nn.Parameter
    module: nn.Module
    """The first module that registers the parameter."""
    store: Store
    placement: Placement | None = None
    """None until the first move: the parameter is as the user made it, and trainer0's counts."""

    @property
    def name(self) -> str:
        return self.info.name


@dataclass
class Content:
    """A whole parameter with all that moves with it. The gradient is the mean over trainers."""

    value: Tensor
    grad: Tensor | None = None
    state: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ParamGroup:
    """One of the optimizer's groups as it is at this step; the same on trainers in lockstep."""

    options: dict[str, Any]
    slots: tuple[Slot, ...]


class Store(ABC):
    """Holds some of a job's parameters. Each trainer has one store of each kind per job.

    Methods marked *together* are called on all trainers in the same order, and may use
    collectives. The others may be called on one trainer alone: a store that needs its peers for
    those asks them through the coordinator. Writes and scalings are made by every trainer,
    as they would be on DDP's replicas, and must take effect once.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.slots: list[Slot] = []
        """Kept up to date by the job."""

    @property
    def lockstep(self) -> bool:
        """Whether the trainers must end each backward, and take each step, together."""
        return bool(self.slots)

    # Moves. Nothing that `stage` does may harm the placement in force.

    def keeps(self, slot: Slot, resolved: Resolved) -> bool:
        """Whether a slot whose placement is unchanged may stay as it is under the new plan."""
        return True

    @abstractmethod
    def export(self, slot: Slot) -> Content | None:
        """*Together.* The whole parameter on trainer0, and None on the others."""

    @abstractmethod
    def stage(self, slot: Slot, placement: Placement, resolved: Resolved) -> None:
        """*Together.* Prepare to hold the slot, from ``slot.store.export(slot)`` or more directly.

        ``slot.store`` and ``slot.placement`` are still the old ones, and may be this store.
        """

    @abstractmethod
    def abandon(self) -> None:
        """Forget what was staged: the move failed."""

    @abstractmethod
    def release(self, slot: Slot) -> None:
        """Free the placement that was in force. The move is decided, or the job is closing."""

    @abstractmethod
    def adopt(self, slot: Slot) -> None:
        """Put the staged placement in force, after `release`. Must not wait for other trainers."""

    def localize(self, slot: Slot) -> None:
        """*Together.* The job is closing: give a table's module all of its rows."""
        raise TypeError(f"{slot.name} is not a table.")

    def quiesce(self) -> None:  # noqa: B027
        """*Together.* Before a move or a save: bring in updates that are local or under way."""

    def arrange(self, resolved: Resolved) -> None:  # noqa: B027
        """A plan came in force, even if no slot moved. Must not wait for other trainers."""

    # Values

    @abstractmethod
    def read(self, slot: Slot) -> Tensor:
        """The whole value on the parameter's device, outside autograd.

        The job keeps the result until the next step. If the user's code changes it in place, the
        job notices and calls `write`, so such a change must not reach anyone else before that.
        """

    @abstractmethod
    def write(self, slot: Slot, value: Tensor) -> None:
        """Replace the whole value."""

    @abstractmethod
    def read_state(self, slot: Slot) -> dict[str, Any]:
        """A copy of the whole optimizer state."""

    @abstractmethod
    def write_state(self, slot: Slot, state: dict[str, Any]) -> None:
        """Replace the whole optimizer state."""

    def intercept(self, slot: Slot, func: Any, args: Any, kwargs: Any) -> Any:
        """Run a torch function on the parameter without reading all of it, if this store can.

        Only asked for slots whose kind is not "dense".
        """
        return NotImplemented

    # Gradients. As in plain PyTorch they add up until cleared, and outlive a step.

    @abstractmethod
    def add_grad(self, slot: Slot, grad: Tensor, sync: bool) -> None:
        """Take this trainer's whole gradient, unscaled, as backward produces it.

        It may be sparse, and may come twice in one backward. ``sync`` is false under `no_sync`.
        A store whose gradients come by another way reports them to ``job.backward.arrived``.
        """

    def flush_grads(self) -> None:  # noqa: B027
        """This trainer's backward has ended: deliver all its gradients, `no_sync` ones too."""

    def finish_grads(self, used: Sequence[Slot]) -> None:  # noqa: B027
        """Follows `flush_grads` on all trainers in lockstep (then *together*), else on this one.

        ``used`` are this store's slots for which any of them had a gradient.
        """

    @abstractmethod
    def has_grad(self, slot: Slot) -> bool:
        """Whether ``.grad`` is a tensor. Called often."""

    @abstractmethod
    def read_grad(self, slot: Slot) -> Tensor:
        """A copy of the whole gradient: the mean over the trainers in lockstep."""

    @abstractmethod
    def write_grad(self, slot: Slot, grad: Tensor | None) -> None:
        """Replace the whole gradient. None comes per slot from ``zero_grad``: make it cheap."""

    @abstractmethod
    def scale_grad(self, slot: Slot, factor: Tensor | float) -> None:
        """Multiply the gradient by a scalar. Comes per slot from clipping: make it cheap."""

    def zero_grad(self, slot: Slot) -> None:
        """Fill the gradient with zeros."""
        param = slot.param
        self.write_grad(slot, torch.zeros(param.shape, dtype=param.dtype, device=param.device))

    @abstractmethod
    def grad_norms(self, slots: Sequence[Slot], order: float) -> Tensor:
        """The norm of each whole gradient, in float64; not finite if any element is not.

        ``order`` is positive, and may be infinite. The job asks once for all slots with a gradient.
        """

    # Steps

    def start_forward(self) -> None:  # noqa: B027
        """The model's forward is about to run on this trainer."""

    def commit(self, step: int, groups: Sequence[ParamGroup]) -> None:  # noqa: B027
        """Apply the gradients of ``step`` (counted from 0). Must not wait for other trainers.

        In lockstep, all trainers have voted for the step by now, and one commit decides it. A
        trainer that was stopped in between commits late, during recovery and before `recover`.
        """

    def recover(self, replaced: frozenset[str]) -> None:  # noqa: B027
        """*Together.* Discard every gradient and all that is under way.

        Raise `RuntimeError`, naming the tensors, if a replaced worker held any: the job then ends.
        """

    def settle(self) -> None:  # noqa: B027
        """A cell has ended on this trainer: report what failed late. Must not wait for trainers."""

    def memory(self) -> dict[tuple[Any, str], int]:
        """Bytes held in this process by (device, kind), if nothing else reports them."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Free whatever is left, after `release` of every slot. Must not wait for trainers."""
