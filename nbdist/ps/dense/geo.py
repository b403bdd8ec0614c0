"""Geo mode: a trainer trains its own copy, and now and then adds its progress to the servers'."""

from typing import Any

import torch
from torch import Tensor

from nbdist import comm
from nbdist.ps import unit
from nbdist.ps.dense.block import HostedBlock
from nbdist.ps.dense.tensor import ServedTensor
from nbdist.ps.ledger import Factor
from nbdist.ps.optimizers import Recipe


class LocalCopy:
    """The gradient and the optimizer state are this trainer's alone."""

    def __init__(
        self, served: ServedTensor, recipe: Recipe | None, options: unit.Options | None
    ) -> None:
        self.served = served
        self._last = served.fetch(HostedBlock.pull, kind="parameter", phase="move").to(
            served.device, copy=True
        )
        self.unit = unit.Unit(self._last.clone(), recipe, options, served.slot.name)
        if state := served.read_state("move"):
            self.unit.state = state
        self.grad = served.read_grad("move") if served.has_grad else None
        served.write_grad(None)
        self._used = False
        self._cast: Tensor | None = None
        self.outdated = False
        """Whether the copy is to be pulled again before its next use."""
        self._changed = self._state_changed = False

    def read(self, phase: str) -> Tensor:
        if self.outdated:
            value = self.served.read(phase)
            with comm.shield():
                progress = self.unit.value - self._last if self._changed else None
                self._last.copy_(value)
                self.unit.value.data.copy_(value if progress is None else progress.add_(value))
                self.outdated, self._cast = False, None
            self.served.forget()
        return self.unit.value

    def cast(self, value: Tensor) -> Tensor:
        """What `read` gave, in ``param_dtype``. It is kept until the value changes."""
        dtype = self.served.slot.param_dtype
        if self._cast is None or self._cast.dtype is not dtype:
            self._cast = value.to(dtype)
        return self._cast

    def write(self, value: Tensor, stamp: Any) -> None:
        self._cast = None
        self.served.write(value, stamp)
        self._last.copy_(value)
        self.unit.value.copy_(self._last)
        self.outdated = self._changed = False

    def read_state(self, phase: str) -> dict[str, Any]:
        return self.unit.state

    def write_state(self, state: dict[str, Any], stamp: Any) -> None:
        self.unit.state, self._state_changed = state, True

    @property
    def has_grad(self) -> bool:
        return self.grad is not None or self._used

    @property
    def has_sparse_grad(self) -> bool:
        return self.grad is not None and self.grad.is_sparse

    def add_grad(self, grad: Tensor, sync: bool) -> None:
        self.grad = unit.add(self.grad, grad)

    def finish_grad(self, step: int) -> None:
        """Trainers in lockstep agree on which tensors have a gradient, even if one's is empty."""
        self._used = True

    def read_grad(self, phase: str) -> Tensor:
        return torch.zeros_like(self._last) if self.grad is None else self.grad.clone()

    def own_grad(self) -> Tensor:
        return self.read_grad("backward")

    def write_grad(self, grad: Tensor | None) -> None:
        self.grad, self._used = None if grad is None else grad.clone(), False

    def scale_grad(self, factor: Factor) -> None:
        if self.grad is not None:
            factor.apply(self.grad)

    def step(self, options: unit.Options) -> None:
        if self.grad is not None:
            self._cast = None
            self.unit.step(self.grad.coalesce() if self.grad.is_sparse else self.grad, options)
            self._changed = self._state_changed = True

    def exchange(self) -> None:
        """Push (local - last) / trainers. The servers' sum is pulled when it is next needed."""
        if self._changed:
            delta = (self.unit.value - self._last).div_(len(comm.world().trainers))
            for part, piece in self.served.cut(delta):
                part.tell(HostedBlock.shift, piece, kind="parameter")
            self._last.copy_(self.unit.value)
            self._changed, self.served.unchecked = False, True
        self.served.forget()
        self.outdated = self.outdated or self.served.slot.param.requires_grad

    def hand_in_state(self) -> None:
        """Moves and checkpoints take the state from the servers."""
        if self._state_changed:
            self.served.write_state(self.unit.state, None)
            self._state_changed = False

    def memory(self) -> dict[str, int]:
        return {
            "parameter": 2 * self._last.nbytes,
            "gradient": unit.held_bytes(self.grad),
            "optimizer": unit.held_bytes(self.unit.state),
        }
