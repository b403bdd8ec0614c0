"""A round is one run of the trainers' tapes: it all-gathers inputs, and sends each its outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nbdist.spmd.partition import Program
from nbdist.spmd.transfers import Collective, MeshPosition, group
from nbdist.traffic import Label

Share = Callable[[Sequence[int], bytes, str], list[bytes]]
"""From some ranks, this one's message and what it is doing, to the message of each."""

OUT_OF_STEP = (
    "Trainers that share a model axis are out of step: {}. They must all call the model, and "
    "backward on its results, the same number of times and in the same order."
)


@dataclass(frozen=True)
class ProgramSet:
    """One program for each set of trainers whose graphs are equal. Usually there is one."""

    place: MeshPosition
    all: tuple[Program, ...]

    @cached_property
    def own(self) -> Program | None:
        return next((p for p in self.all if self.place.position in p.owners), None)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The bytes of each trainer's inputs."""
        sizes = [0] * len(self.place.ranks)
        for program in self.all:
            for owner in program.owners:
                sizes[owner] = sum(source.meta.nbytes for source in program.graph.inputs)
        return tuple(sizes)

    @cached_property
    def pooling(self) -> Collective:
        everyone = range(len(self.place.ranks))
        tensors = tuple(
            (p.graph.names[value], tuple(meta.nbytes * (i in p.owners) for i in everyone))
            for p in self.all
            for value, meta, _ in p.graph.inputs
        )
        return Collective("all_gather", self.place.ranks, Label("activation", "forward", tensors))


class GatherInputs(torch.autograd.Function):
    """From this trainer's inputs to every program's, stacked. All get the whole gradient."""

    @staticmethod
    def forward(ctx: Any, programs: ProgramSet, anchor: Tensor, *inputs: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.programs = programs
        pool = anchor.new_empty(sum(programs.sizes), dtype=torch.uint8)
        pieces = pool.split(programs.sizes)
        own = pieces[programs.place.position]
        if inputs:
            torch.cat([tensor.view(-1).view(torch.uint8) for tensor in inputs], out=own)
        group(programs.place.ranks).all_gather(
            pool, own, programs.sizes, programs.pooling.label
        ).wait()
        results, constants = [], []
        for program in programs.all:
            start = 0
            for _, meta, _ in program.graph.inputs:
                stop = start + meta.nbytes
                stacked = torch.cat([pieces[owner][start:stop] for owner in program.owners])
                results.append(stacked.view(meta.dtype).view(len(program.owners), *meta.shape))
                constants += [] if meta.requires_grad else results[-1:]
                start = stop
        ctx.mark_non_differentiable(*constants)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        programs, own = ctx.programs, []
        for program, ours in zip(programs.all, by_program(programs, grads, "inputs"), strict=True):
            if program is programs.own:
                index = program.owners.index(programs.place.position)
                own = [None if grad is None else grad[index] for grad in ours]
        return None, None, *own


def by_program(programs: ProgramSet, items: Sequence[Any], end: str) -> list[Sequence[Any]]:
    """Cut a list of all programs' ``"inputs"`` or ``"outputs"`` into each program's."""
    pieces, start = [], 0
    for program in programs.all:
        stop = start + len(getattr(program.graph, end))
        pieces.append(items[start:stop])
        start = stop
    return pieces


@dataclass
class Round:
    """``tag`` is equal on all trainers. ``watched`` outputs get only part of their gradient.

    Backward notes in ``reached``, for each program, which of its outputs any trainer's loss uses.
    """

    programs: Any
    """What the executor has lowered the graphs to: a `ProgramSet`, or a pipeline's schedule."""
    tag: bytes
    share: Share
    reached: Sequence[set[int]]
    watched: list[tuple[str, Any, Mapping[int, Any]]] = field(default_factory=list)

    def compare(self, grads: Sequence[Tensor | None]) -> list[bytes]:
        """Begin the backward pass. For each trainer, which of its outputs have a gradient."""
        _refuse_what_would_be_wrong(self)
        message = self.tag + bytes(grad is not None for grad in grads)
        messages = self.share(self.programs.place.ranks, message, "the backward pass")
        if not all(one.startswith(self.tag) for one in messages):
            raise RuntimeError(OUT_OF_STEP.format("another is not in this backward pass"))
        return [one[len(self.tag) :] for one in messages]


class ScatterOutputs(torch.autograd.Function):
    """From every program's outputs to this trainer's, followed by a token.

    It is one node for the whole round, and the token chains it to the next, so that a trainer
    takes part in the backward pass of outputs that only other trainers' losses use.
    """

    @staticmethod
    def forward(ctx: Any, round: Round, token: Tensor, *results: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.round, ctx.device, programs = round, token.device, round.programs
        exits = [(p, transfer) for p in programs.all for transfer in p.exits]
        waits = [(p, way.start(tensor)) for (p, way), tensor in zip(exits, results, strict=True)]
        arrived = [(program, wait()) for program, wait in waits]
        own = [tensor[0].detach() for program, tensor in arrived if program is programs.own]
        if programs.own is not None:
            graph = programs.own.graph
            pairs = zip(own, graph.outputs, strict=True)
            ctx.mark_non_differentiable(*(t for t, v in pairs if not graph.metas[v].requires_grad))
        return *own, token.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        round, programs, own = ctx.round, ctx.round.programs, grads[:-1]
        flags = round.compare(own)
        waits: list[Any] = []
        for program, reached in zip(programs.all, round.reached, strict=True):
            reached.clear()
            for index, transfer in enumerate(program.exits):
                if not any(flags[owner][index] for owner in program.owners):
                    waits.append(None)
                    continue
                reached.add(index)
                grad = own[index] if program is programs.own else None
                if grad is None:
                    shape = (int(program is programs.own), *transfer.shape[1:])
                    piece = torch.zeros(shape, dtype=transfer.dtype, device=ctx.device)
                else:
                    piece = grad.to_dense().unsqueeze(0)
                waits.append(transfer.reverse.start(piece))
        return None, None, *(None if wait is None else wait() for wait in waits)


def _refuse_what_would_be_wrong(round: Round) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "create_graph=True is not supported through a model that is split along a model axis. "
            'Use a plan with data axes only, such as mesh={"dp": n}.'
        )
    for name, reference, hooks in round.watched:
        tensor = reference()
        if hooks or (tensor is not None and tensor.retains_grad):
            raise RuntimeError(
                f"{name} was given a gradient hook or retain_grad() after the model had gone on to "
                "use it, so it would see only part of its gradient. Do that as soon as the tensor "
                "is made: in forward, or in a forward hook of the module that returns it."
            )


class JoinToken(torch.autograd.Function):
    """The identity, with an autograd edge to the token, so that backward visits every round."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, token: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return grad, None
