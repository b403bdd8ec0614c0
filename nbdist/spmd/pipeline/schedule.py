"""GPipe's schedule as plain data: what one trainer computes, sends and receives, in order.

All actions of a pipeline have one order, by *tick*: stage ``s`` computes the ``m``-th microbatch at
tick ``m + s``, and then sends the results. Each trainer keeps the actions that it has a part in.
So its transfers are launched in an order that all peers share, as NCCL demands, and each receive is
launched one microbatch ahead of its use. Backward has the ticks in reverse.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import torch

from nbdist.plan import PP, Layout, Mesh
from nbdist.sharding.tiles import Tile
from nbdist.spmd.graph import Graph
from nbdist.spmd.pipeline.tasks import WHOLE, Key, StagedBatch, StagedValue, Task
from nbdist.spmd.transfers import Collective, MeshPosition
from nbdist.traffic import Label


class Parcel(NamedTuple):
    """A tensor in a message, and the keys that it has at the two ends."""

    source: Hashable
    target: Hashable
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class StageMessage(NamedTuple):
    """One transfer. Its ends are positions in the pipeline, and may be the same."""

    sender: int
    receiver: int
    parcels: tuple[Parcel, ...]
    label: Label

    @classmethod
    def of(
        cls, sender: int, receiver: int, parcels: Iterable[Parcel], kind: str, phase: str
    ) -> "StageMessage":
        """Wide dtypes come first, so that each parcel is aligned in the packed bytes."""
        ordered = tuple(sorted(parcels, key=lambda parcel: -parcel.dtype.itemsize))
        sizes = tuple((parcel.name, parcel.nbytes) for parcel in ordered if parcel.nbytes)
        return cls(sender, receiver, ordered, Label(kind, phase, sizes))


class TaskRun(NamedTuple):
    """A task on the batch of ``owner``. In backward, the ``reached`` results have a gradient."""

    owner: int
    number: int
    task: Task
    reached: tuple[int, ...] = ()


class OutputPiece(NamedTuple):
    """The ``tile`` of a microbatch's output that the trainer at ``holder`` has."""

    holder: int
    key: Key
    tile: Tile
    dim: int | None
    rows: range
    parcel: Parcel
    """From the holder to the batch's owner."""


class OwnedBatch(NamedTuple):
    """A graph, and the positions of the trainers that have recorded it."""

    graph: Graph
    owners: tuple[int, ...]
    differentiable: bool
    staged: StagedBatch


StageAction = StageMessage | TaskRun
Reached = tuple[tuple[int, ...], ...]
"""For each trainer of the pipeline, the positions of its outputs that have a gradient."""


class BackwardSchedule(NamedTuple):
    """A backward pass, and the parameters that get a gradient in it on any stage."""

    actions: list[StageAction]
    parameters: frozenset[str]


def stage_mesh(mesh: Mesh) -> Mesh:
    """The trainers of one stage, given those of a pipeline."""
    return Mesh(tuple(axis for axis in mesh.axes if axis[0] != PP))


def stage_place(place: MeshPosition) -> MeshPosition:
    """A trainer's place in its stage, given that in its pipeline."""
    mesh = stage_mesh(place.mesh)
    axes = tuple(mesh.sizes)
    return MeshPosition(mesh, place.along(axes), place.mesh.index(place.position, axes))


class PipelineSchedule:
    """The part of the trainer at ``place`` in one round.

    A stage knows a batch's tensor as ``(owner, key)`` and a parameter by its name. The owner knows
    an input as ``("input", value)``, and a piece of an output as ``("output", key, holder)``.
    """

    def __init__(
        self, place: MeshPosition, batches: Sequence[OwnedBatch], layouts: Mapping[str, Layout]
    ) -> None:
        self.place, self.all, self._layouts = place, tuple(batches), layouts
        mesh, self._mesh = place.mesh, stage_mesh(place.mesh)
        self._axes = tuple(self._mesh.sizes)
        self.stage, self._member = (
            mesh.index(place.position, (PP,)),
            self._member_of(place.position),
        )
        self._at = [mesh.peers(first, self._axes) for first in mesh.peers(0, (PP,))]
        owned = {owner: batch.staged for batch in batches for owner in batch.owners}
        self.batches = dict(sorted(owned.items()))
        self._backwards: dict[Reached, BackwardSchedule] = {}
        self._runs: list[tuple[int, TaskRun]] = []  # with their ticks
        start = 0
        for owner, batch in self.batches.items():
            for task in batch.tasks:
                run = TaskRun(owner, len(self._runs), task)
                self._runs.append((start + task.microbatch + task.stage, run))
            start += batch.microbatches
        self.microbatches = start

    @cached_property
    def parameters(self) -> list[str]:
        """Those to ask the job for. All trainers ask for those on the mesh, to gather in step."""
        return [
            name
            for name, (_, stages) in self._uses.items()
            if self.stage in stages or name in self._layouts
        ]

    @cached_property
    def forward(self) -> list[StageAction]:
        first, last = list[StageMessage](), list[StageMessage]()
        ticked: list[tuple[tuple[int, int], StageAction]] = []
        for owner, batch in self.batches.items():
            for stage, keys in self._inputs(batch).items():
                parcels = [self._input(owner, batch, key) for key in keys]
                first += [_forward(owner, member, parcels) for member in self._at[stage]]
            sent = (v for v in batch.graph.outputs if v not in batch.graph.postponed)
            last += self.collecting(owner, sent, "forward")
        for (home, stage), parcels in self._loans(self._uses).items():
            ends = self._peer(home), self._peer(stage)
            first.append(StageMessage.of(*ends, parcels, "parameter", "forward"))
        for tick, run in self._runs:
            batch, task = self.batches[run.owner], run.task
            ticked.append(((tick, task.stage), run))
            for stage, keys in _grouped(
                (stage, key) for key in task.writes for stage in self._readers[batch].get(key, ())
            ).items():
                if stage != task.stage:
                    parcels = [self._crossing(run.owner, batch, key) for key in keys]
                    message = _forward(self._peer(task.stage), self._peer(stage), parcels)
                    ticked.append(((tick, task.stage), message))
        return self._own(first, ticked, last)

    def backward(self, outputs: Reached) -> BackwardSchedule:
        if outputs not in self._backwards:
            self._backwards[outputs] = self._backward(outputs)
        return self._backwards[outputs]

    def pieces(self, owner: int, output: int) -> list[OutputPiece]:
        """What every trainer of the output's stage has of it. Replicas are listed too."""
        batch, found, start = self.batches[owner], [], 0
        for key, dim in batch.pieces(output):
            name, meta, layout, stage = batch.values[key]
            assert stage is not None
            rows = range(start, start := start + (0 if dim is None else meta.shape[dim]))
            for member, holder in enumerate(self._at[stage]):
                ends = (owner, key), ("output", key, holder)
                shape = 1, *layout.local_shape(meta.shape, self._mesh, member)
                tile = layout.ranges(meta.shape, self._mesh, member)
                parcel = Parcel(*ends, name, shape, meta.dtype)
                found.append(OutputPiece(holder, key, tile, dim, rows, parcel))
        return found

    def distinct_pieces(self, owner: int, output: int) -> list[OutputPiece]:
        """Enough to put the output together. Of replicas, the owner's counterpart sends."""
        mesh, values = self.place.mesh, self.batches[owner].values

        def sends(piece: OutputPiece) -> bool:
            axes = [axis for axis in self._axes if axis not in values[piece.key].layout.axes]
            return mesh.index(piece.holder, axes) == mesh.index(owner, axes)

        return list(filter(sends, self.pieces(owner, output)))

    def collecting(self, owner: int, outputs: Iterable[int], phase: str) -> list[StageMessage]:
        """The messages that bring these outputs to their owner."""
        pieces = (piece for value in outputs for piece in self.distinct_pieces(owner, value))
        return [
            StageMessage.of(holder, owner, parcels, "activation", phase)
            for holder, parcels in _grouped((one.holder, one.parcel) for one in pieces).items()
        ]

    def collectives(self, outputs: Reached | None = None) -> list[Collective]:
        """What this trainer calls in forward or, given ``outputs``, in backward.

        Members are positions in the pipeline, and a "send" is listed for its receiver.
        """
        found, here = [], self.place.position
        for action in self.forward if outputs is None else self.backward(outputs).actions:
            if isinstance(action, StageMessage):
                if action.sender != action.receiver == here and action.label.tensors:
                    found.append(Collective("send", (action.sender, here), action.label))
                continue
            program, calls = action.task.program, []
            if outputs is None or action.task.recomputed:
                calls += program.forward_collectives()
            calls += program.backward_collectives(action.reached)
            positions = dict(zip(program.place.ranks, self._at[self.stage], strict=True))
            found += [c._replace(members=tuple(positions[m] for m in c.members)) for c in calls]
        return found

    def _backward(self, outputs: Reached) -> BackwardSchedule:
        first, last = list[StageMessage](), list[StageMessage]()
        ticked: list[tuple[tuple[int, int], StageAction]] = []
        reached: set[tuple[int, Key]] = set()
        for owner, batch in reversed(self.batches.items()):
            values = (batch.graph.outputs[position] for position in outputs[owner])
            pieces = [piece for value in values for piece in self.pieces(owner, value)]
            reached.update((owner, piece.key) for piece in pieces)
            for holder, parcels in _grouped((one.holder, one.parcel) for one in pieces).items():
                first.append(_backward(owner, holder, parcels))

        # A stage sends a value's gradient after the last of its tasks that adds to it.
        last_added: dict[tuple[int, int, Key], int] = {}
        trained: dict[str, set[int]] = defaultdict(set)
        runs, graded = [], {}
        for tick, run in reversed(self._runs):
            owner, task, graph = run.owner, run.task, run.task.program.graph
            roots = tuple(at for at, key in enumerate(task.writes) if (owner, key) in reached)
            if not roots:
                continue
            if (graph, roots) not in graded:
                graded[graph, roots] = graph.reached(roots)
            for key, source in zip(task.reads, graph.inputs, strict=True):
                if source.value in graded[graph, roots]:
                    reached.add((owner, key))
                    last_added[owner, task.stage, key] = run.number
            for value, _, name in graph.sources:
                if name is not None and value in graded[graph, roots]:
                    trained[name].add(task.stage)
            runs.append((tick, run._replace(reached=roots)))

        due = _grouped((number, key) for (_, _, key), number in last_added.items())
        inputs: dict[tuple[int, int], list[Parcel]] = defaultdict(list)
        for tick, run in runs:
            owner, stage, batch = run.owner, run.task.stage, self.batches[run.owner]
            ticked.append(((-tick, -stage), run))
            sources = _grouped((batch.values[key].stage, key) for key in due.get(run.number, ()))
            for source, keys in sources.items():
                if source is None:
                    inputs[owner, stage] += [self._input(owner, batch, key) for key in keys]
                elif source != stage:
                    parcels = [self._crossing(owner, batch, key) for key in keys]
                    message = _backward(self._peer(stage), self._peer(source), parcels)
                    ticked.append(((-tick, -stage), message))
        for (owner, stage), parcels in inputs.items():
            last.append(_backward(self._at[stage][self._member_of(owner)], owner, parcels))
        uses = {name: (self._uses[name][0], stages) for name, stages in trained.items()}
        for (home, stage), parcels in self._loans(uses).items():
            ends = self._peer(stage), self._peer(home)
            last.append(StageMessage.of(*ends, parcels, "gradient", "backward"))
        return BackwardSchedule(self._own(first, ticked, last), frozenset(trained))

    def _own(
        self,
        first: Iterable[StageAction],
        ticked: list[tuple[tuple[int, int], StageAction]],
        last: Iterable[StageAction],
    ) -> list[StageAction]:
        ticked.sort(key=lambda pair: pair[0])
        return [
            action
            for action in (*first, *(action for _, action in ticked), *last)
            if (
                action.task.stage == self.stage
                if isinstance(action, TaskRun)
                else self.place.position in action[:2]
            )
        ]

    @cached_property
    def _readers(self) -> dict[StagedBatch, dict[Key, list[int]]]:
        """The stages that read each value."""
        return {
            batch.staged: _grouped(
                dict.fromkeys((key, t.stage) for t in batch.staged.tasks for key in t.reads)
            )
            for batch in self.all
        }

    @cached_property
    def _uses(self) -> dict[str, tuple[Parcel, set[int]]]:
        """Each parameter's tile, and the stages that read it."""
        uses: dict[str, tuple[Parcel, set[int]]] = {}
        for program, stage in {run.task.program: run.task.stage for _, run in self._runs}.items():
            for value, meta, name in program.graph.sources:
                if name is not None:
                    shape = program.forms[value].shape(meta.shape, program.place, 1)
                    tile = Parcel(name, name, name, shape, meta.dtype)
                    uses.setdefault(name, (tile, set()))[1].add(stage)
        return uses

    def holds(self, name: str) -> bool:
        """Whether the job has this parameter's tile for this trainer."""
        return not (stages := self._holders(name)) or self.stage in stages

    def _holders(self, name: str) -> tuple[int, ...]:
        return self._layouts[name].stages if name in self._layouts else ()

    def _loans(self, uses: Mapping[str, tuple[Parcel, Collection[int]]]) -> dict[Any, list[Parcel]]:
        """Tiles by the stage that has them and another that reads them, unlike in the example."""
        return _grouped(
            ((holders[0], stage), tile)
            for name, (tile, stages) in uses.items()
            if (holders := self._holders(name))
            for stage in sorted(stages)
            if stage not in holders
        )

    def _inputs(self, batch: StagedBatch) -> dict[int, list[Key]]:
        keys = [(source.value, WHOLE) for source in batch.graph.inputs]
        return _grouped((stage, key) for key in keys for stage in self._readers[batch][key])

    def _input(self, owner: int, batch: StagedBatch, key: Key) -> Parcel:
        return self._parcel(("input", key[0]), (owner, key), batch.values[key])

    def _crossing(self, owner: int, batch: StagedBatch, key: Key) -> Parcel:
        return self._parcel((owner, key), (owner, key), batch.values[key])

    def _parcel(self, source: Hashable, target: Hashable, value: StagedValue) -> Parcel:
        shape = 1, *value.layout.local_shape(value.meta.shape, self._mesh, self._member)
        return Parcel(source, target, value.name, shape, value.meta.dtype)

    def _member_of(self, position: int) -> int:
        return self.place.mesh.index(position, self._axes)

    def _peer(self, stage: int) -> int:
        """This trainer's counterpart in a stage."""
        return self._at[stage][self._member]


def _forward(sender: int, receiver: int, parcels: Iterable[Parcel]) -> StageMessage:
    return StageMessage.of(sender, receiver, parcels, "activation", "forward")


def _backward(sender: int, receiver: int, parcels: Iterable[Parcel]) -> StageMessage:
    """The gradients of tensors that went the other way."""
    back = (one._replace(source=one.target, target=one.source) for one in parcels)
    return StageMessage.of(sender, receiver, back, "activation", "backward")


def _grouped(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    groups: dict[Any, list[Any]] = {}
    for key, item in pairs:
        groups.setdefault(key, []).append(item)
    return groups
