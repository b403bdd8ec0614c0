"""Send parameters to their blocks, and fetch them from there, when a plan changes."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nbdist import comm, ps
from nbdist.plan import PlanError
from nbdist.ps import unit, wire
from nbdist.ps.dense.block import HostedBlock
from nbdist.ps.dense.block_server import BlockServer
from nbdist.ps.dense.geo import LocalCopy
from nbdist.ps.dense.tensor import ServedTensor
from nbdist.ps.optimizers import Recipe
from nbdist.ps.route import ask
from nbdist.sharding import coordinator
from nbdist.sharding.agreement import attempt
from nbdist.sharding.reshard import spec_of
from nbdist.sharding.store import Content, ContentSpec, Move, Slot
from nbdist.sharding.tiles import whole_tile
from nbdist.traffic import Label


def create_blocks(
    moves: Sequence[tuple[Move, ServedTensor]],
    recipes: Mapping[Slot, Recipe | None],
    options: Mapping[Slot, unit.Options],
) -> None:
    """*Together.* Have trainer0 make the blocks, one parameter at a time, or refuse on all."""
    failure = None
    for move, served in moves:
        contents = _contents(move, served)  # collective, so also after a failure
        if move.spec.grad is not None:
            served.expect_grad()
        try:
            if contents and failure is None:
                _create(served, contents, recipes[move.slot], options.get(move.slot))
        except (ps.RemoteError, pickle.PicklingError, TypeError) as error:
            failure = f"{move.slot.name} could not be placed with its optimizer. {error}"

    def report() -> None:
        if failure is not None:
            raise PlanError(failure)

    attempt("placing parameters on servers", report, PlanError)


def _contents(move: Move, served: ServedTensor) -> list[Any]:
    """*Together.* On trainer0, each block's value, gradient and optimizer state."""
    whole = whole_tile(served.shape)
    tiles = [(((b.start, b.stop),), *whole[1:]) if whole else () for b in served.blocks]
    readers = [move.source.block_reader(move.slot, tile) for tile in tiles]
    if all(readers):
        return [(reader, None, {}) for reader in readers if comm.world().rank == 0]
    if (content := move.content()) is None:
        return []
    return [x for _, x in served.cut((content.value.detach(), content.grad, dict(content.state)))]


def _create(
    served: ServedTensor, contents: list[Any], recipe: Recipe | None, options: unit.Options | None
) -> None:
    replies = []
    for part, pieces in zip(served.parts, contents, strict=True):
        where = part.name, part.block.start, part.block.device.device
        sync = served.mode == "sync"
        replies.append(
            part.route.handle.call(
                BlockServer.create, part.key, where, sync, recipe, options, pieces
            )
        )
        for kind, piece in zip(("parameter", "gradient", "optimizer"), pieces, strict=True):
            part.record(kind, "move", wire.nbytes(piece), outgoing=True)
    for reply in replies:
        reply.result(f"placing {served.slot.name}")


class Leaving:
    """A parameter that a move takes from its blocks. ``holder`` has this trainer's gradient."""

    def __init__(
        self, served: ServedTensor, holder: ServedTensor | LocalCopy, options: unit.Options | None
    ) -> None:
        self.served, self.holder, self.options = served, holder, options[0] if options else {}
        self.sparse_mean: Tensor | None = None
        """Outside sync mode: the mean of the trainers' gradients, if all of them are sparse."""

    def export(self, spec: ContentSpec) -> Content | None:
        """*Together.* The whole parameter on trainer0."""
        served, grad = self.served, None
        if spec.grad == "dense" and served.mode != "sync":
            grad = self._dense_mean()
        if comm.world().rank != 0:
            return None
        if spec.grad is not None and served.mode == "sync":
            grad = self.holder.read_grad("move")
        elif spec.grad == "sparse" and self.sparse_mean is not None:
            grad = self.sparse_mean.to(served.device)
        value = served.fetch(HostedBlock.pull, kind="parameter", phase="move").to(
            served.device, copy=True
        )
        return Content(
            value, grad, unit.state_on(served.device, served.read_state("move"), self.options)
        )

    def _dense_mean(self) -> Tensor:
        served, group = self.served, coordinator.everyone()
        total = torch.zeros(served.shape, dtype=served.slot.param.dtype, device=served.device)
        if self.holder.has_grad:
            total.add_(self.holder.read_grad("move"))
        label = Label("gradient", "move", ((served.slot.name, total.nbytes),))
        group.all_reduce(total, label).wait()
        return total.div_(group.size)


def describe(leaving: Sequence[Leaving]) -> list[ContentSpec]:
    """*Together.* One exchange, which also carries each trainer's own sparse gradients."""
    answers = iter(
        ask([(part, HostedBlock.outline) for one in leaving for part in one.served.parts])
    )
    notes = []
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
        notes.append((grad, spec_of(no_rows, None, state).state))
    specs, every = [], coordinator.everyone().share_object(notes, "describing what moves")
    for one, of_trainers in zip(leaving, zip(*every, strict=True), strict=True):
        grads = [grad for grad, _ in of_trainers if grad is not None]
        for grad in grads:
            if isinstance(grad, Tensor):
                one.sparse_mean = unit.add(one.sparse_mean, grad, 1 / len(every))
        dense = any(isinstance(grad, str) and grad == "dense" for grad in grads)
        specs.append(
            ContentSpec("dense" if dense else "sparse" if grads else None, of_trainers[0][1])
        )
    return specs
