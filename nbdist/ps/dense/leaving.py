"""Read parameters from their blocks when a plan changes. Each new owner reads its own part."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nbdist.ps import unit
from nbdist.ps.dense import pieces
from nbdist.ps.dense.block import HostedBlock
from nbdist.ps.dense.geo import LocalCopy
from nbdist.ps.dense.tensor import ServedTensor
from nbdist.ps.route import Answer, ask
from nbdist.sharding import coordinator
from nbdist.sharding.reshard import Elementwise, arrived, spec_of, uncut
from nbdist.sharding.store import Content, ContentSpec
from nbdist.sharding.tiles import Tile, shape_of, whole_tile
from nbdist.traffic import Label


class Leaving:
    """A parameter that a move takes from its blocks. ``holder`` has this trainer's gradient."""

    def __init__(
        self, served: ServedTensor, holder: ServedTensor | LocalCopy, options: unit.Options | None
    ) -> None:
        self.served, self.holder, self.options = served, holder, options[0] if options else {}
        self.spec = ContentSpec()
        self.factor = 0.0
        """Trainer0's scale of the blocks' gradient."""
        self.mean: Tensor | None = None
        """Outside sync mode: the mean of the trainers' gradients, which no block has."""

    def in_blocks(self, entries: pieces.Entries) -> list[pieces.Name]:
        return [name for name in entries if name != pieces.GRAD or self.mean is None]

    def read(self, tile: Tile, spec: ContentSpec) -> Content:
        served = self.served
        entries = pieces.entries_of(spec, served.slot.dtype)
        assembly, names = pieces.Assembly(tile, entries, served.device), self.in_blocks(entries)
        coming: deque[tuple[Tile, Answer]] = deque()

        def receive() -> None:
            box, answer = coming.popleft()
            assembly.put(box, piece := answer.result())
            for kind, size in pieces.bytes_by_kind(piece).items():
                answer.part.record(kind, "move", size, outgoing=False)
            if self.mean is not None and pieces.GRAD in entries:
                whole = Content(self.mean, self.mean)
                assembly.put(
                    box, pieces.piece_of(whole, whole_tile(served.shape), box, [pieces.GRAD])
                )

        for part in served.parts:
            for box in pieces.boxes(pieces.in_block(tile, part.block), entries):
                (answer,) = ask([(part, HostedBlock.piece, box, names, self.factor)])
                coming.append((box, answer))
                if len(coming) == pieces.IN_FLIGHT:
                    receive()
        while coming:
            receive()
        content = assembly.finish()
        content.state = {
            key: content.state[key]
            if isinstance(entry, Elementwise)
            else uncut(arrived(entry, served.device), shape_of(tile))
            for key, entry in spec.state.items()
        }
        return content

    def average_dense_grads(self) -> None:
        """*Together.*"""
        served, group = self.served, coordinator.everyone()
        total = torch.zeros(served.shape, dtype=served.slot.dtype, device=served.device)
        if self.holder.has_grad:
            total.add_(self.holder.read_grad("move"))
        label = Label("gradient", "move", ((served.slot.name, total.nbytes),))
        group.all_reduce(total, label).wait()
        self.mean = total.div_(group.size)


def describe(leaving: Sequence[Leaving]) -> list[ContentSpec]:
    """*Together.* One exchange, which also carries each trainer's own sparse gradients."""
    answers = iter(
        ask([(part, HostedBlock.outline) for one in leaving for part in one.served.parts])
    )
    notes: list[tuple[Any, ...]] = []
    for one in leaving:
        served, holder = one.served, one.holder
        sparse, states = zip(*(next(answers).result() for _ in served.parts), strict=True)
        grad: Tensor | str | None = None
        if holder.has_grad:
            is_sparse = holder.has_sparse_grad if isinstance(holder, LocalCopy) else all(sparse)
            grad = "sparse" if is_sparse else "dense"
        if grad == "sparse" and served.mode != "sync":
            grad = holder.read_grad("move").cpu()
        state = unit.state_on(served.device, served.join(states), one.options)
        no_rows = torch.empty((0, *served.shape[1:]) if served.shape else (), device=served.device)
        notes.append((grad, spec_of(no_rows, None, state).state, served.grad_factor() or 0.0))
    every = coordinator.everyone().share_object(notes, "describing what moves")
    for one, of_trainers in zip(leaving, zip(*every, strict=True), strict=True):
        grads = [grad for grad, _, _ in of_trainers if grad is not None]
        _, state, one.factor = of_trainers[0]
        dense = any(isinstance(grad, str) and grad == "dense" for grad in grads)
        one.spec = ContentSpec("dense" if dense else "sparse" if grads else None, state)
        if one.served.mode == "sync":
            continue
        if dense:
            one.average_dense_grads()
        for grad in () if dense else grads:
            one.mean = unit.add(one.mean, grad, 1 / len(every))
    return [one.spec for one in leaving]
