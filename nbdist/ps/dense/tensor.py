"""A trainer's view of a parameter whose gradient and optimizer are with its blocks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nbdist import comm
from nbdist.ps import unit
from nbdist.ps.dense import cutting
from nbdist.ps.dense.block import HostedBlock
from nbdist.ps.ledger import Factor, GradientLedger
from nbdist.ps.pinned import download_sparse, upload
from nbdist.ps.route import Answer, Part, ask
from nbdist.ps.wire import Method
from nbdist.sharding.store import Slot, unreadable_grad

_SUM = "the sum of the finished passes"


class ServedTensor:
    """Its ledger has one term at most: the blocks fold each backward pass into a running sum."""

    def __init__(self, slot: Slot, parts: Sequence[Part], mode: str) -> None:
        self.slot, self.parts, self.mode = slot, parts, mode
        self.shape, self.device = torch.Size(slot.info.shape), slot.param.device
        self.blocks = [part.block for part in parts]
        self.coming: list[Answer] | None = None
        """The pull that is under way."""
        self.unchecked = False
        """Whether an update may have failed since the last answer."""
        self._ledger: GradientLedger[str] = GradientLedger()
        self._unsent: Tensor | None = None
        self._pushed = False
        self._kept: Tensor | None = None

    def cut(self, entry: Any) -> Iterator[tuple[Part, Any]]:
        return zip(self.parts, cutting.cut(entry, self.shape, self.blocks), strict=True)

    def join(self, entries: Sequence[Any]) -> Any:
        return cutting.join(entries, self.shape, self.blocks)

    def fetch(self, operation: Method, *args: Any, kind: str, phase: str) -> Any:
        """Ask every block, and join the answers."""
        answers = ask([(part, operation, *args) for part in self.parts])
        return self._join(answers, kind, phase)

    # Values

    @property
    def needs_pull(self) -> bool:
        return self.coming is None and (self._kept is None or self.slot.param.requires_grad)

    def pulls(self) -> list[tuple[Any, ...]]:
        """The requests of a `read`. Geo mode trains on what it pulls, so that is not cast."""
        dtype = None if self.mode == "geo" else self.slot.param_dtype
        return [(part, HostedBlock.pull, dtype) for part in self.parts]

    def read(self, phase: str) -> Tensor:
        """Trainers keep a frozen tensor, instead of pulling it at each step."""
        if self.needs_pull:
            self.coming = ask(self.pulls())
        if self.coming is not None:
            answers, self.coming = self.coming, None
            self._kept = upload(self._join(answers, "parameter", phase), self.device)
            self.unchecked = False
        assert self._kept is not None
        return self._kept

    def forget(self) -> None:
        """The value may change."""
        answers, self.coming, self._kept = self.coming, None, None
        for part, _, _ in answers or ():
            rows, dtype = part.block.stop - part.block.start, self.slot.param_dtype
            size = rows * self.shape[1:].numel() * (dtype or self.slot.dtype).itemsize
            part.record("parameter", "forward", size, False)

    def write(self, value: Tensor, stamp: Any) -> None:
        self.forget()
        self._write("value", value, stamp, "parameter")

    def read_state(self, phase: str) -> dict[str, Any]:
        return self.fetch(HostedBlock.state, kind="optimizer", phase=phase)

    def write_state(self, state: dict[str, Any], stamp: Any) -> None:
        self._write("state", state, stamp, "optimizer")

    # Gradients

    @property
    def has_grad(self) -> bool:
        return bool(self._ledger.terms) or self._unsent is not None or self._pushed

    def expect_grad(self) -> None:
        """The blocks were made with a gradient."""
        self._ledger.reset(_SUM)

    def add_grad(self, grad: Tensor, sync: bool) -> None:
        self._unsent = unit.add(self._unsent, grad)
        if sync:
            self.flush_grad()

    def flush_grad(self) -> None:
        grad, self._unsent = self._unsent, None
        if grad is None:
            return
        self._pushed, cleared, dtype = True, not self._ledger.terms, self.slot.reduce_dtype
        if grad.is_cpu and not grad.is_sparse:
            for part, piece in self.cut(grad):
                part.push(piece, dtype, cleared)
            return
        grad = download_sparse(grad.coalesce().to(dtype)) if grad.is_sparse else grad.to(dtype)
        for part, piece in self.cut(grad):
            part.tell(HostedBlock.push, piece, cleared, kind="gradient", phase="backward")

    def pushed_there(self) -> None:
        """The module that runs beside the block has pushed a gradient for this trainer."""
        self._pushed = True

    def finish_grad(self, step: int) -> None:
        factor = self.grad_factor()
        for part in self.parts:
            part.route.tell((part.key, HostedBlock.reduce, step, factor))
        self._ledger.reset(_SUM)
        self._pushed = False

    def read_grad(self, phase: str) -> Tensor:
        grad = self.fetch(
            HostedBlock.grad, (self.grad_factor() or 0.0), kind="gradient", phase=phase
        )
        if grad is None:
            return torch.zeros(self.shape, dtype=self.slot.dtype, device=self.device)
        return upload(grad, self.device, copy=True)

    def own_grad(self) -> Tensor:
        if self._pushed:
            raise unreadable_grad(self.slot)
        if self._unsent is None:
            return self.read_grad("backward")
        reduced = self.read_grad("backward") if self._ledger.terms else None
        return unit.add(reduced, self._unsent.clone())

    def write_grad(self, grad: Tensor | None) -> None:
        self._rescale_pushed(None)
        self._ledger.reset()
        self._unsent, self._pushed = None, False
        if grad is not None:
            self._ledger.reset(_SUM)
            self._write("grad", grad, None, "gradient")

    def scale_grad(self, factor: Factor) -> None:
        self._ledger.scale(factor)
        if self._unsent is not None:
            factor.apply(self._unsent)
        self._rescale_pushed(factor)

    def norm(self, of_blocks: Sequence[float], order: float) -> float:
        if not (factor := abs(self.grad_factor() or 0.0)):
            return 0.0
        if len(of_blocks) == 1:
            return of_blocks[0] * factor
        if any(map(math.isnan, of_blocks)):
            return math.nan
        norms = torch.tensor(of_blocks, dtype=torch.float64, device="cpu")
        return torch.linalg.vector_norm(norms, order).item() * factor

    def commit(self) -> float | None:
        """The factor for this step's update, or None if there is no gradient to apply."""
        if (factor := self.grad_factor()) is None:
            return None
        self._ledger.reset(_SUM)
        if self._kept is not None:
            # It may be the server's own memory: a graph that saved it must not be used any more.
            torch.autograd.graph.increment_version(self._kept)
        self.forget()
        self.unchecked = True
        return factor

    def reset(self) -> None:
        self._ledger.reset()
        self._unsent, self._pushed, self.unchecked = None, False, False
        self.coming = self._kept = None

    def grad_factor(self) -> float | None:
        """What the blocks' gradient is to be multiplied by, or None if it is cleared."""
        return next(iter(self._ledger.weights()), None)

    def _rescale_pushed(self, factor: Factor | None) -> None:
        for part in self.parts if self._pushed else ():
            part.tell(HostedBlock.rescale, None if factor is None else float(factor))

    def _write(self, what: str, content: Any, stamp: Any, kind: str) -> None:
        """It is sent from a copy, since the caller may go on changing its own."""
        with comm.shield():
            for part, piece in self.cut(unit.map_tensors(content, lambda t: t.detach().clone())):
                part.tell(HostedBlock.write, what, piece, stamp, kind=kind)
                part.route.flush()
        self.unchecked = True

    def _join(self, answers: Sequence[Answer], kind: str, phase: str) -> Any:
        return self.join([one.result(kind, phase) for one in answers])
