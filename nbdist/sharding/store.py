"""What a job asks of whatever holds its parameters: the mesh, the servers, or a dynamic table."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nbdist.plan import Layout, ParamInfo, Placement, Plan, Resolved
from nbdist.sharding.tiles import Tile

_NO_CASTS = Plan()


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

    def __post_init__(self) -> None:
        self.name = self.info.name
        self.follow(_NO_CASTS)

    def follow(self, plan: Plan) -> None:
        """Take the dtypes of the plan in force."""
        info, computed = self.info, self.info.computed(plan)
        self.dtype: torch.dtype = getattr(torch, info.dtype)
        """As it is stored. In a pass, ``param.dtype`` gives `param_dtype`."""
        self.param_dtype: torch.dtype | None = None
        """As it is computed with, if that differs."""
        if computed is not info:
            self.param_dtype = getattr(torch, computed.dtype)
        self.reduce_dtype: torch.dtype = getattr(torch, info.reduced(plan).dtype)

    @property
    def layout(self) -> Layout:
        """The placement of a slot that is on the mesh."""
        layout = self.placement or Layout.replicated(len(self.info.shape))
        assert isinstance(layout, Layout)
        return layout

    @property
    def trained(self) -> bool:
        """Whether a step may change the parameter."""
        return self.param.requires_grad or self.param.grad is not None

    @property
    def intercepted(self) -> bool:
        """Whether the parameter's value, gradient and optimizer state are held elsewhere."""
        return not self.store.is_plain(self)


@dataclass
class Content:
    """A whole parameter with all that moves with it. The gradient is the mean over trainers."""

    value: Tensor
    grad: Tensor | None = None
    state: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ContentSpec:
    """What every trainer must know of a `Content` to take part in moving it. It holds no rows."""

    grad: Literal["dense", "sparse"] | None = None
    state: dict[str, Any] = field(default_factory=dict)


class Source(ABC):
    """Where a move takes a parameter from: the store that holds it, or a checkpoint."""

    @abstractmethod
    def specs(self, slots: Sequence[Slot]) -> list[ContentSpec]:
        """*Together.* Describe the slots, in a number of exchanges that does not grow with them."""

    @abstractmethod
    def export(self, slot: Slot, spec: ContentSpec) -> Content | None:
        """*Together*, with no exchange. The whole parameter on trainer0, and None on the others."""

    def read_shard(self, slot: Slot, tile: Tile) -> Content | None:
        """Part of the parameter, if each trainer can read its own. ``tile`` may be empty."""
        return None

    def block_reader(self, slot: Slot, tile: Tile) -> Callable[[torch.device], Tensor] | None:
        """What a server calls to read a block's value itself, if it can. It is pickled."""
        return None

    def saved_table(self, slot: Slot) -> Any:
        """What to copy a table's rows from, if not from the module's own table."""
        return None


class Move(NamedTuple):
    """One slot's part in a change of plan. The slot still has its old store and placement."""

    slot: Slot
    placement: Placement
    source: Source
    spec: ContentSpec

    def content(self) -> Content | None:
        return self.source.export(self.slot, self.spec)


def specs_of(slots: Sequence[Slot], source: Callable[[Slot], Source]) -> dict[Slot, ContentSpec]:
    """*Together.* Ask each source once."""
    by_source: dict[Source, list[Slot]] = {}
    for slot in slots:
        by_source.setdefault(source(slot), []).append(slot)
    described = (zip(own, one.specs(own), strict=True) for one, own in by_source.items())
    return {slot: spec for pairs in described for slot, spec in pairs}


def unreadable_grad(slot: Slot) -> RuntimeError:
    return RuntimeError(
        f"{slot.name}.grad can't be read here: this trainer's part is already mixed with others', "
        "and the mean is not complete. Read it after a backward() outside no_sync(), or in a hook "
        "from the parameter's register_post_accumulate_grad_hook(), added before the forward."
    )


@dataclass(frozen=True)
class ParamGroup:
    """One of an optimizer's groups as it is at this step; the same on trainers in lockstep."""

    options: dict[str, Any]
    slots: tuple[Slot, ...]
    optimizer: Optimizer


class Store(Source):
    """Holds some of a job's parameters. Each trainer has one store of each kind per job.

    Methods marked *together* are called on all trainers in the same order, and may use
    collectives. The others may be called on one trainer alone: a store that needs its peers for
    those asks them through the coordinator. Writes and scalings are made by every trainer,
    as they would be on DDP's replicas, and must take effect once.
    """

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        """Kept up to date by the job."""

    @property
    def lockstep(self) -> bool:
        """Whether the trainers must end each backward, and take each step, together."""
        return bool(self.slots)

    def is_plain(self, slot: Slot) -> bool:
        """Whether the parameter is an ordinary one, with its own value, gradient and state."""
        return False

    # Moves. Nothing that `stage` does may harm the placement in force.

    def keeps(self, slot: Slot, resolved: Resolved) -> bool:
        """Whether a slot whose placement is unchanged may stay as it is under the new plan."""
        return True

    @abstractmethod
    def stage(self, moves: Sequence[Move], resolved: Resolved) -> None:
        """*Together.* Prepare to hold these slots, in a number of exchanges that is fixed."""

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

    def quiesce(self) -> None:
        """*Together.* Before a move or a save: bring in updates that are local or under way."""

    def arrange(self, resolved: Resolved) -> None:
        """A plan came in force, even if no slot moved. Must not wait for other trainers."""

    # Values

    @abstractmethod
    def read(self, slot: Slot) -> Tensor:
        """The whole value on the parameter's device, outside autograd.

        The job keeps the result until the next step. If the user's code changes it in place, the
        job notices and calls `write`, so such a change must not reach anyone else before that.
        """

    def read_cast(self, slot: Slot) -> Tensor:
        """As `read`, but in the slot's ``param_dtype``. `write` takes a changed one back."""
        return self.read(slot).to(slot.param_dtype)

    def forget_cast(self, slot: Slot) -> None:
        """User code has reached the memory of a plain slot, and may have changed it."""

    def read_once(self, slot: Slot) -> Tensor:
        """A copy of the whole value, for saving. It alone travels, and nothing keeps it."""
        return self.read(slot).detach().clone()

    def reread(self, slot: Slot, cast: bool = False) -> None:
        """The job has answered a read with the copy that it keeps."""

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
        A store whose gradients come by another way is given a function to report them.
        """

    def flush_grads(self) -> None:
        """This trainer's backward has ended: deliver all its gradients, `no_sync` ones too."""

    def finish_grads(self, used: Sequence[Slot]) -> None:
        """Follows `flush_grads` on all trainers in lockstep (then *together*), else on this one.

        ``used`` are this store's slots for which any of them had a gradient.
        """

    @abstractmethod
    def has_grad(self, slot: Slot) -> bool:
        """Whether ``.grad`` is a tensor. Called often."""

    @abstractmethod
    def read_grad(self, slot: Slot) -> Tensor:
        """A copy of the whole gradient: the mean over the trainers in lockstep."""

    def own_grad(self, slot: Slot) -> Tensor:
        """As `read_grad`, plus what `add_grad` has taken and not yet averaged.

        It is asked in backward and after `no_sync`, and never for a table.
        """
        raise unreadable_grad(slot)

    @abstractmethod
    def write_grad(self, slot: Slot, grad: Tensor | None) -> None:
        """Replace the whole gradient. None comes per slot from ``zero_grad``: make it cheap."""

    @abstractmethod
    def scale_grad(self, slot: Slot, factor: Tensor | float) -> None:
        """Multiply the gradient by a scalar."""

    def scale_grads(self, slots: Sequence[Slot], factor: Tensor | float) -> None:
        """Clipping scales all gradients by one factor."""
        for slot in slots:
            self.scale_grad(slot, factor)

    def zero_grad(self, slot: Slot) -> None:
        """Fill the gradient with zeros."""
        param = slot.param
        self.write_grad(slot, torch.zeros(param.shape, dtype=slot.dtype, device=param.device))

    @abstractmethod
    def grad_norms(self, slots: Sequence[Slot], order: float) -> Tensor:
        """The norm of each whole gradient, in float64; not finite if any element is not.

        ``order`` is positive, and may be infinite. The job asks once for all slots with a gradient.
        """

    # Steps

    def start_forward(self) -> None:
        """The model's forward is about to run on this trainer."""

    def commit(self, step: int, groups: Sequence[ParamGroup]) -> None:
        """Apply the gradients of ``step`` (counted from 0). Must not wait for other trainers.

        It is called for each optimizer as that steps, with its ``groups``.
        In lockstep, all trainers have voted for the step by now, and one commit decides it. A
        trainer that was stopped in between commits late, during recovery and before `recover`.
        """

    def end_step(self) -> None:
        """Follows the `commit` of a step's last optimizer. Must not wait for other trainers."""

    def recover(self) -> None:
        """*Together.* Discard every gradient and all that is under way."""

    def settle(self) -> None:
        """A cell has ended on this trainer: report what failed late. Must not wait for trainers."""

    def memory(self) -> dict[tuple[Any, str], int]:
        """Bytes held in this process by (device, kind), if nothing else reports them."""
        return {}

    def close(self) -> None:
        """Free whatever is left, after `release` of every slot. Must not wait for trainers."""
