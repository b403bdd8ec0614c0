"""Runs a round over the stages: forward now, and backward when autograd comes to it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbdist._torch import autograd, tracing
from nbdist._torch.comm import untraced
from nbdist._torch.compiler import Compiler, CompileScope
from nbdist.plan import Resolved
from nbdist.sharding.reshard import cut
from nbdist.sharding.saved import unchanged
from nbdist.spmd.completion import Completion
from nbdist.spmd.executor import Executor, remember
from nbdist.spmd.graph import Graph
from nbdist.spmd.pipeline.mailbox import Mailbox, rows_of
from nbdist.spmd.pipeline.schedule import (
    OwnedBatch,
    PipelineSchedule,
    StageMessage,
    TaskRun,
    stage_place,
)
from nbdist.spmd.pipeline.tasks import StagedBatch
from nbdist.spmd.pipeline.unread import UnreadOutputs
from nbdist.spmd.rounds import Round, Share


class PipelineExecutor(Executor):
    """An `Executor` for a plan with stages. Off a parameter's stages, ``tile`` gives an empty one.

    ``microbatches`` is how many the latest round had.
    """

    def __init__(
        self,
        model: nn.Module,
        resolved: Resolved,
        completion: Completion,
        tile: Callable[[str], Tensor],
        share: Share,
        scope: CompileScope,
        unread: UnreadOutputs,
    ) -> None:
        super().__init__(model, resolved, completion, tile, unread.sharing(share), scope=scope)
        self.unread, self._parts = unread, completion.parts
        self._batches: dict[bytes, StagedBatch] = {}
        self.microbatches = 0

    def close(self) -> None:
        super().close()
        self._batches.clear()

    def lower(self, graphs: Sequence[tuple[Graph, bytes, tuple[int, ...]]]) -> PipelineSchedule:
        batches = []
        for graph, digest, owners in graphs:
            if (staged := self._batches.get(digest)) is None:
                self.lowered += 1
                place = stage_place(self.place)
                staged = StagedBatch(graph, self.layouts, place, self._parts, self._reduce_dtype)
                remember(self._batches, digest, staged)
            batches.append(OwnedBatch(graph, owners, staged.differentiable, staged))
        return PipelineSchedule(self.place, batches, self.layouts)

    def play(
        self,
        round: Round,
        inputs: Sequence[Tensor],
        anchor: Tensor,
        token: Tensor,
        seed: int,
        compiler: Compiler | None,
    ) -> Any:
        schedule: PipelineSchedule = round.programs
        self.microbatches = schedule.microbatches
        # A trainer that waits for a stage can't serve a gather, so all of those come first.
        tiles = [self.tile(name) for name in schedule.parameters]
        run = _PipelineRun(self, round, token.device, seed, compiler)
        mailbox = run.forward(inputs, tiles)
        return _AttachPipeline.apply(run, mailbox, token, *inputs, *tiles)


class _Saved(NamedTuple):
    """What a task's backward needs. One that is recomputed has no ``results``."""

    inputs: list[Tensor]
    results: list[Tensor]
    reached: set[int]


class _PipelineRun:
    """Each task has an autograd graph of its own, which starts from leaves.

    So a microbatch's backward is one call of the engine, made when its gradients have arrived.
    """

    def __init__(
        self,
        executor: PipelineExecutor,
        round: Round,
        device: torch.device,
        seed: int,
        compiler: Compiler | None,
    ) -> None:
        self._executor, self._round, self._device = executor, round, device
        self._seed, self._compiler = seed, compiler
        self._schedule: PipelineSchedule = round.programs
        self._here = self._schedule.place.position
        self.own = self._schedule.batches.get(self._here)
        self._tiles: dict[str, Tensor] = {}
        self._saved: dict[int, _Saved] = {}
        self._freed: set[tuple[int, int]] = set()
        self._blanks: list[Callable[[], Tensor]] = []

    def forward(self, inputs: Sequence[Tensor], tiles: Sequence[Tensor]) -> Mailbox:
        schedule, mailbox = self._schedule, Mailbox(self._schedule.place, self._device)
        with tracing.unintercepted():
            for source, tensor in zip(
                self.own.graph.inputs if self.own else (), inputs, strict=True
            ):
                mailbox.put(("input", source.value), tensor.detach().unsqueeze(0))
            for name, tile in zip(schedule.parameters, tiles, strict=True):
                mailbox.put(name, tile.detach() if schedule.holds(name) else None)
                self._blanks.append(
                    partial(torch.zeros, tile.shape, dtype=tile.dtype, device=tile.device)
                )
        with _own_saved_tensors():
            for action in schedule.forward:
                if isinstance(action, StageMessage):
                    mailbox.launch(action)
                else:
                    self._forward(action, mailbox)
        mailbox.finish()
        for owner, batch in schedule.batches.items():
            for value in batch.graph.postponed:
                messages = schedule.collecting(owner, [value], "forward")
                self._executor.unread.hold(
                    schedule.place, owner, value, messages, mailbox, self._device
                )
        return mailbox

    def outputs(self, mailbox: Mailbox) -> list[Tensor]:
        schedule, outputs = self._schedule, list[Tensor]()
        for value in self.own.graph.outputs if self.own else ():
            assert self.own is not None
            meta, pieces = self.own.graph.metas[value], schedule.distinct_pieces(self._here, value)
            if value in self.own.graph.postponed:
                messages = schedule.collecting(self._here, [value], "forward")
                unread, place = self._executor.unread, schedule.place
                outputs.append(unread.stand_in(place, value, meta, pieces, messages, self._device))
            else:
                outputs.append(mailbox.assembled(meta, pieces))
        return outputs

    def backward(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of the inputs and of the tiles."""
        schedule, retain = self._schedule, autograd.retains_graph()
        flags = self._round.compare(grads)
        reached = tuple(tuple(at for at, flag in enumerate(one) if flag) for one in flags)
        used = {(owner, at) for owner, positions in enumerate(reached) for at in positions}
        if used & self._freed:
            raise RuntimeError(_FREED)
        self._freed |= set() if retain else used

        mailbox = Mailbox(schedule.place, self._device)
        for value, grad in zip(self.own.graph.outputs if self.own else (), grads, strict=True):
            if grad is not None:
                grad = grad.to_dense()
                for piece in schedule.pieces(self._here, value):
                    mailbox.put(piece.parcel.target, cut(rows_of(grad, piece), piece.tile)[None])
        actions, trained = schedule.backward(reached)
        last = max((at for at, one in enumerate(actions) if isinstance(one, TaskRun)), default=-1)
        for at, action in enumerate(actions):
            if isinstance(action, StageMessage):
                mailbox.launch(action)
            else:
                self._backward(action, mailbox, retain)
            for name, tile in self._tiles.items() if at == last else ():
                mailbox.put(name, tile.grad)
                tile.grad = None
        mailbox.finish()
        if not self._saved:
            self._tiles.clear()

        inputs = (
            mailbox.pop(("input", s.value)) for s in (self.own.graph.inputs if self.own else ())
        )
        found = [None if grad is None else grad[0] for grad in inputs]
        for name, blank in zip(schedule.parameters, self._blanks, strict=True):
            grad = mailbox.pop(name) if schedule.holds(name) else None
            # Every trainer gets a gradient if any stage has one, so that all end backward alike.
            found.append(blank() if grad is None and name in trained else grad)
        return found

    def _forward(self, run: TaskRun, mailbox: Mailbox) -> None:
        task, graph = run.task, run.task.program.graph
        trains = task.program.differentiable
        for _, meta, name in graph.sources:
            if name is not None:
                if name not in self._tiles:
                    self._tiles[name] = _leaf(mailbox.get(name), False)
                if trains and meta.requires_grad:
                    _train(self._tiles[name])
        inputs = [
            _leaf(mailbox.get((run.owner, key)), trains and source.meta.requires_grad)
            for key, source in zip(task.reads, graph.inputs, strict=True)
        ]
        reached = set[int]()
        if task.recomputed:
            constants = [tensor.detach() for tensor in inputs]
            results = self._run(run, constants, lambda name: self._tiles[name].detach(), reached)
        else:
            results = self._run(run, inputs, self._tiles.__getitem__, reached)
        for key, result in zip(task.writes, results, strict=True):
            mailbox.put((run.owner, key), result.detach())
        if trains:
            self._saved[run.number] = _Saved(inputs, [] if task.recomputed else results, reached)

    def _backward(self, run: TaskRun, mailbox: Mailbox, retain: bool) -> None:
        if run.number not in self._saved:
            raise RuntimeError(_FREED)
        inputs, results, reached = (
            self._saved[run.number] if retain else self._saved.pop(run.number)
        )
        reached.clear()
        reached.update(run.reached)
        if run.task.recomputed:
            results = self._run(run, inputs, self._tiles.__getitem__, reached)
        pairs = [(results[at], mailbox.pop((run.owner, run.task.writes[at]))) for at in run.reached]
        if pairs := [
            (root, grad) for root, grad in pairs if grad is not None and root.requires_grad
        ]:
            roots, grads = zip(*pairs, strict=True)
            torch.autograd.backward(roots, grads, retain_graph=retain)
        for key, leaf in zip(run.task.reads, inputs, strict=True):
            mailbox.put((run.owner, key), leaf.grad)
            leaf.grad = None

    def _run(
        self, run: TaskRun, inputs: list[Tensor], tile: Callable[[str], Tensor], reached: set[int]
    ) -> list[Tensor]:
        program, seed = run.task.program, hash((self._seed, run.number))
        return self._executor.run(
            program, inputs, self._device, seed, self._compiler, reached, tile
        )


_FREED = (
    "Trying to backward through the graph a second time: the stages have freed what they saved. "
    "Pass retain_graph=True to the first backward, on every trainer."
)


def _leaf(tensor: Tensor | None, requires_grad: bool) -> Tensor:
    assert tensor is not None
    return tensor.detach().requires_grad_(requires_grad)


def _train(tile: Tensor) -> None:
    """Its microbatches' gradients are added up in at least single precision."""
    if not tile.requires_grad:
        tile.requires_grad_()
        tile.grad_dtype = torch.promote_types(tile.dtype, torch.float32)  # type: ignore[attr-defined]


@contextmanager
def _own_saved_tensors() -> Iterator[None]:
    """Hide the tasks from a checkpoint around the model, which would rerun it for each of them."""
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (tensor.detach(), tracing.version(tensor)), lambda saved: unchanged(*saved)
    )
    with nullcontext() if autograd.can_hook_saved_tensors() else hooks:
        yield


class _AttachPipeline(torch.autograd.Function):
    """The whole round as one node, followed by a token as in `ScatterOutputs`."""

    @staticmethod
    def forward(ctx: Any, run: _PipelineRun, mailbox: Mailbox, token: Tensor, *_: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.run, outputs = run, run.outputs(mailbox)
        if run.own is not None:
            graph = run.own.graph
            pairs = zip(outputs, graph.outputs, strict=True)
            ctx.mark_non_differentiable(*(t for t, v in pairs if not graph.metas[v].requires_grad))
        return *outputs, token.new_empty(0)

    @staticmethod
    @untraced
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        found = zip(ctx.run.backward(grads[:-1]), ctx.needs_input_grad[3:], strict=True)
        return None, None, None, *(grad if needed else None for grad, needed in found)
